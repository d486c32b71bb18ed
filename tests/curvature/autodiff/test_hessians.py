import pytest
import torch

from pyrobnn.curvature import DiagonalHessian, SoftmaxHessian
from tests.curvature.dense import close

WEIGHTS = torch.tensor([0.5, 2.0, 0.0], dtype=torch.float64)
CASES = {
    "softmax": (SoftmaxHessian(1), (4,), lambda f: f.logsumexp(0), 3),
    "pixels": (SoftmaxHessian(1), (3, 2, 2), lambda f: f.logsumexp(0).sum(), 8),
    "tokens": (SoftmaxHessian(-1), (2, 3), lambda f: f.logsumexp(-1).sum(), 4),
    "poisson": (DiagonalHessian(torch.exp), (), torch.exp, 1),
    "gaussian": (
        DiagonalHessian(lambda f: WEIGHTS),
        (2, 3),
        lambda f: (WEIGHTS * f**2).sum() / 2,
        6,
    ),
}


def outer_sum(columns):
    flat = columns.reshape(*columns.shape[:2], -1)
    return torch.einsum("cni,cnj->nij", flat, flat)


@pytest.mark.parametrize("name", CASES)
def test_matches_the_autograd_hessian(name):
    hessian, shape, loss, count = CASES[name]
    output = torch.randn(5, *shape, dtype=torch.float64)
    size = output[0].numel()
    rows = [torch.autograd.functional.hessian(loss, row).reshape(size, size) for row in output]
    expected = torch.stack(rows)
    v = torch.randn(2, *output.shape, dtype=torch.float64)
    close(hessian.multiply(output, v), (expected @ v.reshape(2, 5, size, 1)).reshape(v.shape))
    assert hessian.root(output).shape == (count, *output.shape)
    close(outer_sum(hessian.root(output)), expected)
    close(outer_sum(hessian.sample(output, 20_000, torch.Generator())), expected, 0.03)


def test_the_softmax_root_survives_extreme_logits():
    output = torch.tensor([[25.0, 0, -1], [0, 1e4, -1e4], [0, 1, -torch.inf], [-torch.inf, 0, 0]])
    probs = output.double().softmax(1)
    expected = probs.diag_embed() - probs[:, :, None] * probs[:, None]
    actual = outer_sum(SoftmaxHessian(1).root(output)).double()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-16)
