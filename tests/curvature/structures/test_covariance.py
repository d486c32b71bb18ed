import pytest
import torch
from torch import nn

from pyrobnn.curvature import SoftmaxHessian, compute_curvature
from pyrobnn.curvature.autodiff import linearization
from pyrobnn.errors import IncompatibleError, SettingError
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


def dense_covariance(curvature, precision, scale):
    sizes = torch.tensor([block.size for block in curvature.layout.blocks])
    return (scale * matrix_of(curvature) + precision.repeat_interleave(sizes).diag()).inverse()


def precisions(case, equal=False):
    count = len(case.lin.blocks)
    return torch.linspace(0.3, 0.3 if equal else 2, count, dtype=torch.float64)


def check_covariance(case, curvature, precision):
    covariance, sigma = (
        curvature.covariance(precision, 1.7),
        dense_covariance(curvature, precision, 1.7),
    )
    close(covariance.logdet_precision, -sigma.logdet())
    close(covariance.variances(), sigma.diag())
    traces = [part.sum() for part in sigma.diag().split([b.size for b in case.lin.blocks])]
    close(covariance.block_traces(), torch.stack(traces))
    close(covariance.multiply(torch.eye(len(sigma), dtype=torch.float64)), sigma)
    by_row, flat = case.jacobian @ sigma @ case.jacobian.mT, case.jacobian.flatten(0, 1)
    projected = curvature.project(case.lin, case.x)
    for mean, spread in (
        covariance.output_moments(case.lin, case.x),
        covariance.moments(projected),
    ):
        close(mean, case.output)
        close(spread, by_row)
        assert not mean.requires_grad and not spread.requires_grad
    mean, joint = covariance.joint_moments(case.lin, case.x)
    close(mean, case.output)
    close(joint, flat @ sigma @ flat.T)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", zoo.ZOO)
def test_matches_dense_algebra(name, structure):
    case = problem(name)
    check_covariance(case, case.curvature(structure, rank=4), precisions(case))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_equal_precisions_and_the_last_layer(structure):
    for case in (problem("conv"), Problem("conv", lambda blocks: blocks[-1:])):
        check_covariance(case, case.curvature(structure, rank=4), precisions(case, equal=True))


@pytest.mark.parametrize("structure", STRUCTURES)
def test_one_row_and_one_column_at_a_time(structure, monkeypatch):
    case = Problem("embedding")
    whole = case.curvature(structure)
    monkeypatch.setattr(linearization, "_ONE_ROW", 1)
    monkeypatch.setattr(case.lin, "_budget", 1)
    curvature = case.curvature(structure)
    close(matrix_of(curvature), matrix_of(whole))
    check_covariance(case, curvature, precisions(case))


@pytest.mark.parametrize("equal", [True, False])
@pytest.mark.parametrize("structure", STRUCTURES)
def test_draws_have_the_covariance(structure, equal):
    case = problem("mlp")
    curvature, precision = case.curvature(structure, rank=4), precisions(case, equal)
    covariance, sigma = (
        curvature.covariance(precision, 30),
        dense_covariance(curvature, precision, 30),
    )
    # The draws are a linear map of the generator's noise, which can be solved for exactly.
    draws = covariance.sample(200, torch.Generator().manual_seed(1))
    noise = torch.randn(draws.shape, dtype=draws.dtype, generator=torch.Generator().manual_seed(1))
    root = torch.linalg.lstsq(noise, draws).solution
    close(noise @ root, draws)
    close(root.T @ root, sigma)


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize("name", ["mlp", "conv", "lstm", "transformer", "head"])
def test_moments_are_differentiable_in_the_inputs(name, structure):
    case = Problem("mlp", lambda blocks: blocks[-1:]) if name == "head" else problem(name)
    covariance = case.curvature(structure, rank=4).covariance(precisions(case))
    start = (case.x["x"] if name == "transformer" else case.x)[:2]

    def score(x):
        x = {"x": x, "padding": case.x["padding"][:2]} if name == "transformer" else x
        moments = (*covariance.output_moments(case.lin, x), *covariance.joint_moments(case.lin, x))
        return sum(part.sin().sum() for part in moments)

    x, step = start.clone().requires_grad_(), 1e-6 * torch.randn_like(start)
    (grad,) = torch.autograd.grad(score(x), x)
    close((grad * step).sum(), (score(start + step) - score(start - step)) / 2, 1e-5)
    with torch.no_grad():
        assert not score(x).requires_grad


@pytest.mark.parametrize("structure", STRUCTURES)
def test_float32_under_a_tiny_prior_precision(structure):
    contrasts = {}
    for dtype in (torch.float32, torch.float64):
        net, x = zoo.build("mlp", rows=300, dtype=dtype)
        lin = linearize(net)
        curvature = compute_curvature(structure, lin, batched(x, 64), SoftmaxHessian(1))
        covariance = curvature.covariance(torch.tensor([2e-6, 1e-6]))
        spread = covariance.output_moments(lin, x[:9])[1]
        results = spread, covariance.variances(), covariance.sample(3, torch.Generator())
        assert all(result.dtype == dtype and result.isfinite().all() for result in results)
        assert covariance.logdet_precision.isfinite()
        spread = covariance.output_moments(lin, x[:9], dtype=torch.float64)[1]
        assert (torch.linalg.eigvalsh(spread) > 0).all()
        contrasts[dtype] = spread[:, 0, 0] + spread[:, 1, 1] - 2 * spread[:, 0, 1]
    close(contrasts[torch.float32], contrasts[torch.float64], 0.01)


def test_full_survives_rounding_that_outweighs_the_prior():
    net, x = zoo.build("mlp", rows=3)
    lin = linearize(net)
    covariance = compute_curvature("full", lin, lambda: [x], UNIT).covariance(
        torch.tensor([1e-6, 2e-6]), 1e14
    )
    assert covariance.logdet_precision.isfinite()
    assert ((covariance.variances() > 0) & (covariance.variances() <= 1.001e6)).all()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_weights_without_curvature_keep_the_prior(structure):
    net, x = nn.Linear(2, 1, bias=False), torch.zeros(6, 2)
    lin = linearize(net)
    covariance = compute_curvature(structure, lin, lambda: [x], UNIT).covariance(
        torch.tensor([4.0])
    )
    close(covariance.variances(), torch.full((2,), 0.25), 1e-6)
    close(covariance.output_moments(lin, x + 1)[1], torch.full((6, 1, 1), 0.5), 1e-6)


def test_conjugate_regression():
    net, x = nn.Linear(1, 1).double(), torch.tensor([[-1.0], [0], [1], [2]]).double()
    lin = linearize(net)
    for structure in ("full", "kron", "lowrank"):
        curvature = compute_curvature(structure, lin, lambda: [x], UNIT)
        covariance = curvature.covariance(torch.ones(1), 1 / 0.5**2)
        expected = torch.tensor([[0.047091, -0.022161], [-0.022161, 0.069252]]).double()
        close(covariance.multiply(torch.eye(2).double()), expected, 1e-5)
        variance = covariance.output_moments(lin, x[:1] + 4)[1]
        assert variance.item() == pytest.approx(0.360111, abs=1e-6)


def test_mismatches_are_refused():
    case = problem("mlp")
    curvature = case.curvature("diag")
    for bad in ([1.0], [1.0, 0.0], [1.0, float("nan")]):
        with pytest.raises(SettingError, match="2 positive numbers"):
            curvature.covariance(torch.tensor(bad))
    covariance = curvature.covariance(torch.ones(2))
    with pytest.raises(IncompatibleError, match="another curvature"):
        covariance.moments(case.curvature("diag").project(case.lin, case.x))
    with pytest.raises(IncompatibleError, match="other blocks"):
        covariance.output_moments(problem("reused").lin, case.x)
