import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyrobnn.curvature.kronecker import Eigenbasis
from tests.curvature.dense import close


@st.composite
def factors(draw):
    """A positive semi-definite factor of any rank, sometimes given as a diagonal."""
    size, rank = draw(st.integers(1, 5)), draw(st.integers(0, 6))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    root = torch.randn(size, rank, dtype=torch.float64, generator=generator)
    return (root @ root.T).diag() if draw(st.booleans()) else root @ root.T


def kron(*pair):
    return torch.kron(*(factor.diag() if factor.ndim == 1 else factor for factor in pair))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(factors(), factors(), st.floats(1e-3, 1e3))
def test_shifted_inverses_and_roots_match_dense_algebra(rows, columns, shift):
    basis, product = Eigenbasis.of_factors(rows, columns), kron(rows, columns)
    eye = torch.eye(len(product), dtype=torch.float64)
    units, inverse = eye.view(-1, *basis.values.shape), (product + shift * eye).inverse()
    spectrum = 1 / (basis.values + shift)
    close(basis.apply(basis.values, units).flatten(1), product)
    close(basis.apply(spectrum, units).flatten(1), inverse, 1e-8)
    close(basis.diagonal(spectrum).flatten(), inverse.diag(), 1e-8)
    root = basis.apply(spectrum.sqrt(), units).flatten(1)
    close(root @ root, inverse, 1e-8)
    close(root, root.T)


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(factors(), factors())
def test_factors_rounded_to_float32_have_no_negative_eigenvalue(rows, columns):
    values = Eigenbasis.of_factors(1e4 * rows.float(), 1e4 * columns.float()).values
    assert values.dtype == torch.float64 and (values >= 0).all()
    close(values.flatten().sort().values, 1e8 * torch.linalg.eigvalsh(kron(rows, columns)), 1e-5)
