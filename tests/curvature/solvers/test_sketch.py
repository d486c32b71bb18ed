import pytest
import torch

from pyrobnn.curvature import DiagonalHessian
from pyrobnn.curvature.solvers.sketch import priority_sample, sketch, sketch_bytes
from pyrobnn.data.inputs.arguments import take
from pyrobnn.errors import DivergenceError
from tests import zoo
from tests.curvature.dense import batched, close, linearize, problem


def run(case, size, scales=None, seed=0, hessian=None, **options):
    lin = case.lin
    return sketch(
        lin,
        [lin.output(x) for x in case.batches()],
        lambda rows: batched(take(case.x, rows), 5)(),
        hessian or case.hessian,
        size=size,
        scales=torch.ones(len(lin.blocks)).double() if scales is None else scales,
        generator=torch.Generator().manual_seed(seed),
        **options,
    )


def matrix_of(spectrum, size):
    return spectrum.filter(torch.eye(size, dtype=torch.float64), spectrum.values)


@pytest.mark.parametrize("name", zoo.ZOO)
def test_keeping_every_row_gives_the_dense_eigenpairs(name):
    case = problem(name)
    scales = torch.linspace(0.5, 2, len(case.lin.blocks), dtype=torch.float64)
    spread = case.lin.layout.spread(scales)
    expected, eye = spread[:, None] * case.ggn * spread, torch.eye(len(spread)).double()
    spectrum = run(case, 1000, scales)
    close(matrix_of(spectrum, len(eye)), expected)
    values, vectors = torch.linalg.eigh(expected)
    close(spectrum.values, values.flip(0)[: len(spectrum.values)])
    close(spectrum.filter(eye, torch.ones(2)), vectors[:, -2:] @ vectors[:, -2:].T, 1e-7)
    projector = spectrum.filter(eye, torch.ones_like(spectrum.values))
    close(projector @ projector, projector, 1e-4)


@pytest.mark.parametrize("mc_samples", [0, 1])
def test_dropping_rows_is_unbiased_and_stays_in_the_image(mc_samples):
    case = problem("mlp")
    size = len(case.ggn)
    draws = [matrix_of(run(case, 5, seed=seed, mc_samples=mc_samples), size) for seed in range(300)]
    assert (torch.stack(draws).mean(0) - case.ggn).norm() < 0.12 * case.ggn.norm()
    assert (draws[0] - case.ggn).norm() > 0.2 * case.ggn.norm()
    kernel = torch.linalg.eigh(case.ggn)[1][:, : size - 14]
    assert (draws[0] @ kernel).abs().max() < 1e-9


def test_priority_sampling_is_unbiased_for_each_item():
    weights = torch.tensor([0, 100, 1, 2, 3, 4, 0.5], dtype=torch.float64)
    generator, counts = torch.Generator().manual_seed(0), torch.zeros_like(weights)
    for _ in range(4000):
        chosen, chances = priority_sample(weights, 4, generator)
        counts[chosen] += 1 / chances / 4000
    assert len(chosen) == 4
    torch.testing.assert_close(counts, (weights > 0).double(), atol=0.1, rtol=0)


def test_repeated_rows_add_no_eigenpairs_in_float32():
    net, x = zoo.build("mlp", rows=3, dtype=torch.float32)
    lin, x = linearize(net), x.repeat(4, 1)
    spectrum = sketch(
        lin,
        [lin.output(x)],
        lambda rows: batched(x[rows], 7)(),
        DiagonalHessian(lambda output: torch.full_like(output, 1e8)),
        size=100,
        scales=torch.ones(2).double(),
        generator=torch.Generator(),
    )
    assert len(spectrum.values) == 9


def test_zero_and_broken_curvature():
    case = problem("mlp")
    assert not len(run(case, 9, hessian=DiagonalHessian(torch.zeros_like)).values)
    with pytest.raises(DivergenceError, match="not finite"):
        run(case, 9, hessian=DiagonalHessian(lambda output: output * torch.nan))


def test_a_dense_layer_is_never_written_out():
    net = torch.nn.Sequential(torch.nn.Linear(500, 500), torch.nn.Linear(500, 2))
    assert sketch_bytes(linearize(net), torch.randn(2, 500))(10) < 4 * 500 * 500 / 4
