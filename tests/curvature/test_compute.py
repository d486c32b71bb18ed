import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from pyrobnn.curvature import (
    GGN,
    SoftmaxHessian,
    compute,
    compute_curvature,
    memory_needed,
    restore_curvature,
)
from pyrobnn.curvature.autodiff.patches import Patches
from pyrobnn.errors import DataError, DivergenceError, FormatError, SettingError
from pyrobnn.network import find_blocks
from tests import zoo
from tests.curvature.dense import (
    STRUCTURES,
    UNIT,
    Problem,
    batched,
    close,
    linearize,
    matrix_of,
    problem,
)

ATTENTION = [
    f"encoder.layers.0.{name}"
    for name in ("self_attn.in_proj_weight", "self_attn.out_proj", "norm1", "norm1.bias")
] + ["encoder.layers.0.norm2", "encoder.layers.0.norm2.bias"]
DIAGONAL = {
    "conv": ["1", "1.bias", "5", "5.bias"],
    "conv1d": ["2", "4", "4.bias"],
    "sequence": ["norm", "norm.bias"],
    "embedding": ["places"],
    "lstm": ["lstm.weight_ih_l0", "lstm.weight_hh_l0"],
    "transformer": ATTENTION,
    "tied": ["words", "head.bias"],
    "custom": [
        "standardised",
        "normed.bias",
        "normed.parametrizations.weight.original0",
        "normed.parametrizations.weight.original1",
        "unused",
        "head",
    ],
    "bag": ["0"],
}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_structures_match_the_dense_ggn(name):
    case = problem(name)
    close(matrix_of(case.curvature("full")), case.ggn)
    close(matrix_of(case.curvature("diag")), case.ggn.diag().diag())
    close(matrix_of(case.curvature("lowrank", rank=1000)), case.ggn)
    kron = case.curvature("kron")
    assert list(kron.diagonal_blocks) == DIAGONAL.get(name, [])
    ours, exact = (case.lin.layout.to_matrices(m.diag()) for m in (matrix_of(kron), case.ggn))
    for block, mine, expected in zip(case.lin.blocks, ours, exact, strict=True):
        if block.name in kron.diagonal_blocks:
            close(mine, expected)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_kronecker_factors_are_those_of_rows_taken_one_by_one(name):
    case = problem(name)
    alone = compute_curvature("kron", linearize(case.net), batched(case.x, 1), case.hessian)
    close(matrix_of(alone), matrix_of(case.curvature("kron")))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(3, 2), (3,)),
        (lambda: nn.Linear(3, 2, bias=False), (4, 5, 3)),
        (lambda: nn.Conv1d(2, 3, 4, padding="same"), (2, 6)),
        (lambda: nn.Conv1d(2, 3, 2, padding="valid", stride=3, bias=False), (2, 9)),
        (
            lambda: nn.Conv2d(2, 3, (2, 3), stride=(2, 1), padding=(0, 2), dilation=(1, 2)),
            (2, 5, 4),
        ),
        (lambda: nn.Conv2d(1, 2, (2, 3), padding="same", dilation=(3, 1)), (1, 4, 3)),
        (lambda: nn.Conv2d(1, 2, 3, padding=1, padding_mode="reflect"), (1, 3, 4)),
        (lambda: nn.Conv3d(2, 3, (1, 2, 2), stride=(1, 2, 1), padding=(1, 0, 1)), (2, 2, 4, 2)),
        (lambda: nn.Embedding(6, 3, padding_idx=2), (4,)),
        (
            lambda: zoo.Wired(lambda m, x: torch.cat([m.f(x), m.f(x**2)], 1), f=nn.Linear(3, 2)),
            (3,),
        ),
    ],
)
@pytest.mark.parametrize("by_lines", [False, True])
def test_kfac_is_exact_for_one_layer_under_a_unit_gaussian(layer, shape, by_lines, monkeypatch):
    monkeypatch.setattr(Patches, "favours_gram", lambda self: by_lines)
    net = layer().double()
    lookup = isinstance(net, nn.Embedding)
    x = torch.randint(6, (7, *shape)) if lookup else torch.randn(7, *shape, dtype=torch.float64)
    lin = linearize(net)
    jacobian = zoo.dense_jacobian(net, x, lin.layout.shapes).flatten(0, 1)
    for size in (3, 7):
        curvature = compute_curvature("kron", lin, batched(x, size), UNIT)
        assert not curvature.diagonal_blocks
        close(matrix_of(curvature), jacobian.T @ jacobian)


def test_against_curvlinops():
    curvlinops = pytest.importorskip("curvlinops")
    net = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(36, 4))
    net, x = net.double(), torch.randn(9, 2, 4, 3, dtype=torch.float64)
    lin, hessian = linearize(net), SoftmaxHessian(1)
    loss, data = nn.CrossEntropyLoss(reduction="sum"), [(x, torch.zeros(9, dtype=torch.long))]
    arguments = net, loss, list(net.parameters()), data
    eye = torch.eye(lin.layout.size, dtype=torch.float64)
    expected = curvlinops.GGNLinearOperator(*arguments) @ eye[:, :2]
    close(GGN(lin, batched(x, 4), hessian).multiply(eye[:2]), expected.T)
    kfac = curvlinops.KFACLinearOperator(
        *arguments, fisher_type="type-2", separate_weight_and_bias=False
    )
    close(matrix_of(compute_curvature("kron", lin, batched(x, 4), hessian)), kfac @ eye)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_monte_carlo_tends_to_the_exact_curvature(structure):
    case = problem("mlp")
    first, again = (
        matrix_of(case.curvature(structure, mc_samples=400, generator=torch.Generator()))
        for _ in range(2)
    )
    exact = matrix_of(case.curvature(structure))
    assert 1e-4 < (first - exact).norm() / exact.norm() < 0.05
    assert torch.equal(first, again)


@pytest.mark.parametrize("name", ["conv", "lstm"])
def test_matrix_free_lowrank_finds_the_top_eigenpairs(name, monkeypatch):
    monkeypatch.setattr(compute, "_holds_matrix", lambda blocks: False)
    case, seen = problem(name), []
    curvature = case.curvature("lowrank", rank=3, on_output=seen.append)
    values, vectors = torch.linalg.eigh(case.ggn)
    close(matrix_of(curvature), vectors[:, -3:] * values[-3:] @ vectors[:, -3:].T, 0.01)
    close(torch.cat(seen), case.output)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_the_last_layer_costs_one_forward_pass_and_no_backward(structure, monkeypatch):
    case, passes, outputs = Problem("conv", lambda blocks: blocks[-1:]), [], []
    case.net.register_forward_hook(lambda _, x, y: passes.append((len(y), torch.is_grad_enabled())))
    lin = linearize(case.net, case.lin.blocks)
    lin.survey(case.x)
    passes.clear()
    monkeypatch.delattr(torch.autograd, "grad")
    curvature = compute_curvature(
        structure, lin, case.batches, case.hessian, on_output=outputs.append
    )
    curvature.covariance(torch.ones(1)).output_moments(lin, case.x)
    assert passes == [(6, False), (1, False), (7, False)]
    close(torch.cat(outputs), case.output)
    if structure != "kron":
        close(matrix_of(curvature), case.ggn.diag().diag() if structure == "diag" else case.ggn)


def test_a_large_vocabulary_has_a_diagonal_factor():
    net = nn.Sequential(nn.Embedding(30522, 8), nn.Flatten(), nn.Linear(48, 2))
    lin, x = linearize(net), torch.randint(1, 30522, (20, 6))
    curvature = compute_curvature("kron", lin, lambda: [x], SoftmaxHessian(1))
    assert curvature.tensors()["rows/0"].shape == (30522,)
    assert memory_needed("kron", lin.blocks, torch.float32) < 2e7
    covariance = curvature.covariance(torch.tensor([4.0, 1.0]))
    table = covariance.variances()[: 30522 * 8].view(30522, 8)
    close(table[0], torch.full((8,), 0.25), 1e-6)
    assert table[x[0, 0]].sum() < 1.999
    assert (covariance.output_moments(lin, x)[1].diagonal(dim1=1, dim2=2) > 0).all()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_saved_tensors_restore_the_curvature(structure):
    net, x = zoo.build("embedding", dtype=torch.float32)
    lin = linearize(net)
    curvature = compute_curvature(structure, lin, lambda: [x], SoftmaxHessian(1))
    tensors = load(save(curvature.tensors()))
    restored = restore_curvature(structure, tensors, lin.blocks)
    assert restored.diagonal_blocks == curvature.diagonal_blocks
    first, second = (c.covariance(torch.ones(3)) for c in (curvature, restored))
    close(second.output_moments(lin, x)[1], first.output_moments(lin, x)[1], 1e-6)
    close(second.sample(2, torch.Generator()), first.sample(2, torch.Generator()), 1e-6)
    assert memory_needed(structure, lin.blocks, torch.float32) > sum(
        tensor.nbytes for tensor in tensors.values()
    )
    for blocks in (lin.blocks[1:], find_blocks(nn.Linear(2, 2))):
        with pytest.raises(FormatError, match="network"):
            restore_curvature(structure, tensors, blocks)
    with pytest.raises(FormatError, match="impossible"):
        restore_curvature(structure, {k: t / 0 for k, t in tensors.items()}, lin.blocks)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_bad_data_is_refused(structure):
    lin = linearize(nn.Linear(2, 1))
    with pytest.raises(DataError, match="one row"):
        compute_curvature(structure, lin, lambda: [torch.zeros(0, 2)], UNIT)
    with pytest.raises(DivergenceError, match="not finite"):
        compute_curvature(structure, lin, lambda: [torch.full((3, 2), torch.nan)], UNIT)
    with pytest.raises(SettingError, match="mc_samples"):
        compute_curvature(structure, lin, list, UNIT, mc_samples=0)
