import pytest
import torch

from pyrobnn.curvature.solvers.lanczos import lanczos
from pyrobnn.errors import DivergenceError
from tests.curvature.dense import close


def solve(spectrum, size, rank, dtype=torch.float64, **options):
    """Run Lanczos on a matrix with this spectrum; also return the true eigenvectors as rows."""
    spectrum = torch.as_tensor(spectrum, dtype=torch.float64)
    basis = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
    matrix = (basis[: len(spectrum)].T * spectrum @ basis[: len(spectrum)]).to(dtype)
    values, vectors = lanczos(lambda v: v @ matrix, size, rank, dtype=dtype, **options)
    return values, vectors.double(), basis


@pytest.mark.parametrize(
    ("spectrum", "size", "rank"),
    [
        (0.97 ** torch.arange(300.0), 300, 6),  # slow decay, so the basis restarts
        ([5, 5, 5, 1], 30, 4),
        ([5] * 8 + [4 - i / 20 for i in range(60)], 90, 8),
        ([3, 2, 1], 3, 3),
        ([2], 1, 5),
    ],
)
def test_finds_the_top_eigenpairs(spectrum, size, rank):
    values, vectors, basis = solve(spectrum, size, rank)
    close(values, torch.as_tensor(spectrum).double()[:rank])
    close(vectors @ vectors.T, torch.eye(len(values), dtype=torch.float64))
    close(vectors.T @ vectors, basis[:rank].T @ basis[:rank], 1e-5)


@pytest.mark.parametrize("rank", [10, 25, 100])
@pytest.mark.parametrize(("dtype", "leak"), [(torch.float64, 1e-11), (torch.float32, 1e-3)])
def test_nothing_comes_from_the_kernel(rank, dtype, leak):
    spectrum = torch.logspace(3, 0, 10, dtype=torch.float64)
    values, vectors, basis = solve(spectrum, 60, rank, dtype)
    close(values, spectrum, 1e-5)
    assert (vectors @ basis[10:].T).norm(dim=1).max() < leak


def test_a_zero_matrix_has_no_eigenpairs():
    values, vectors, _ = solve([], 8, 3)
    assert values.shape == (0,) and vectors.shape == (0, 8)


def test_stopping_early_gives_ritz_pairs():
    spectrum = 0.99 ** torch.arange(200, dtype=torch.float64)
    values, vectors, basis = solve(spectrum, 200, 5, max_steps=2)
    close((vectors @ basis.T) ** 2 @ spectrum, values)
    assert (values < spectrum[:5] - 1e-4).all()


def test_products_that_are_not_finite_raise():
    with pytest.raises(DivergenceError, match="not finite"):
        lanczos(lambda v: v / 0, 5, 2)
