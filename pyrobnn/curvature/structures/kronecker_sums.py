"""Gaussians over m × n matrices whose precision is a sum of Kronecker products, rows ⊗ columns.

Matrices are flattened by rows, so a product takes W to rows · W · columns. All is in float64.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.whitening import KroneckerRoot
from pyrobnn.curvature.kronecker import between, decompose
from pyrobnn.errors import SettingError

Term: TypeAlias = tuple[Tensor, Tensor]

_ROUNDS, _TOLERANCE = 1000, 1e-10
_EXACT_SIZE, _PROBES, _LANCZOS_STEPS = 1024, 8, 40


class NearestProduct(NamedTuple):
    """One Kronecker product that stands for a sum of them.

    Attributes:
        rows: (m, m).
        columns: (n, n).
        frobenius_error: ‖sum - product‖ / ‖sum‖.
        kl_error: KL(N(0, product⁻¹) ‖ N(0, sum⁻¹)) in nats, which can be large where the
            Frobenius error is tiny. Beyond 1024 weights it is estimated by Lanczos quadrature.
    """

    rows: Tensor
    columns: Tensor
    frobenius_error: float
    kl_error: float


def root_of_sum(terms: Sequence[Term]) -> KroneckerRoot:
    """Return T with T Tᵀ = (Σ rows ⊗ columns)⁻¹, exactly, for one or two terms.

    One term must be positive definite. The bases that turn its factors into identities can also
    make the other's diagonal, g and a, and there the sum is the diagonal 1 + g aᵀ.
    """
    terms = _checked(terms)
    if len(terms) > 2:
        raise SettingError(
            f"Only a sum of one or two Kronecker products has an exact form, not one of "
            f"{len(terms)}. nearest_product approximates it, and reports the error."
        )
    for first, *other in (terms, terms[::-1]):
        if (root := _inverse_root(first)) is None:
            continue
        if not other:
            return root
        assert root.left is not None and root.right is not None
        (g, left), (a, right) = map(decompose, root.pull_factors(*other[0]))
        assert left is not None and right is not None
        return KroneckerRoot(root.left @ left, root.right @ right, (1 + g.outer(a)).rsqrt())
    raise SettingError("One term must have two positive definite factors; add a multiple of I.")


def nearest_product(terms: Sequence[Term]) -> NearestProduct:
    """Find the product nearest to a sum in Frobenius norm, by the power method.

    That is the best rank-one approximation of Σ vec(rows) vec(columns)ᵀ. Each iterate is a
    non-negative mix of the terms' factors, so the rounds need only their inner products, and the
    result is positive definite if one term is.
    """
    terms = _checked(terms)
    rows, columns = (torch.stack(side) for side in zip(*terms, strict=True))
    row_gram, column_gram = (side.flatten(1) @ side.flatten(1).T for side in (rows, columns))
    mix = row_gram.new_ones(len(terms))
    for _ in range(_ROUNDS):
        previous, mix = mix, row_gram @ (column_gram @ mix)
        mix = mix / (mix @ column_gram @ mix).sqrt()
        if (change := mix - previous) @ column_gram @ change < _TOLERANCE**2:
            break
    row_mix = column_gram @ mix
    product = torch.tensordot(row_mix, rows, 1), torch.tensordot(mix, columns, 1)
    if (root := _inverse_root(product)) is None:
        raise SettingError("The nearest product is singular; add a positive definite term.")
    left_over = 1 - row_mix @ row_gram @ row_mix / (row_gram * column_gram).sum()
    whitened = [root.pull_factors(*term) for term in terms]
    return NearestProduct(*product, float(left_over.clamp_min(0).sqrt()), _kl_to_sum(whitened))


def kl_divergence(first: KroneckerRoot, second: KroneckerRoot, shift: Tensor) -> float:
    """Return KL(N(shift, T₁ T₁ᵀ) ‖ N(0, T₂ T₂ᵀ)) for a `shift` (m, n), in O(m³ + n³)."""
    m, n = shift.shape
    scale, other = (root.scale.double().expand(m, n) for root in (first, second))
    left, left_logdet, shift = _relative(first.left, second.left, shift.double())
    right, right_logdet, shift = _relative(first.right, second.right, shift.T)
    left, right = (None if factor is None else factor.square() for factor in (left, right))
    moments = between(left, scale.square(), right) + shift.T.square()
    logdet = n * left_logdet + m * right_logdet + float((scale / other).log().sum())
    return float((moments / other.square()).sum() - m * n) / 2 - logdet


def _relative(
    first: Tensor | None, second: Tensor | None, shift: Tensor
) -> tuple[Tensor | None, float, Tensor]:
    """Return second⁻¹ first, the log of its determinant's size, and second⁻¹ shift."""
    if first is second:
        return None, 0.0, shift if first is None else torch.linalg.solve(first.double(), shift)
    ratio = None if first is None else first.double()
    if second is not None:
        factors = torch.linalg.lu_factor(second.double())
        ratio = torch.diag(shift.new_ones(len(shift))) if ratio is None else ratio
        ratio, shift = (torch.linalg.lu_solve(*factors, part) for part in (ratio, shift))
    assert ratio is not None
    return ratio, float(torch.linalg.slogdet(ratio).logabsdet), shift


def _checked(terms: Sequence[Term]) -> list[Term]:
    """Return the terms in float64; raise unless their factors are symmetric and of two sizes."""
    factors = [factor for term in terms for factor in term]
    shapes = {tuple(getattr(factor, "shape", None) for factor in term) for term in terms}
    square = all(isinstance(f, Tensor) and f.ndim == 2 and len(f) == len(f.T) for f in factors)
    if len(shapes) != 1 or len(factors) != 2 * len(terms) or not square:
        raise SettingError("Each term must be a pair of tensors (m, m) and (n, n), the same sizes.")
    if not all((f - f.T).abs().max() <= 1e-4 * f.abs().max() for f in factors):
        raise SettingError("The factors of a precision must be finite and symmetric.")
    return [(rows.double(), columns.double()) for rows, columns in terms]


def _inverse_root(term: Term) -> KroneckerRoot | None:
    """Return the root of one product's inverse, or `None` if it is singular to rounding."""
    inverses = []
    for factor in term:
        lower, failed = torch.linalg.cholesky_ex(factor)
        if failed or (lower.diagonal().square() < 1e-12 * factor.diagonal()).any():
            return None
        eye = torch.diag(factor.new_ones(len(factor)))
        inverses.append(torch.linalg.solve_triangular(lower.T, eye, upper=True))
    return KroneckerRoot(inverses[0], inverses[1], term[0].new_ones(1, 1))


def _kl_to_sum(terms: Sequence[Term]) -> float:
    """Return KL(N(0, I) ‖ N(0, S⁻¹)) = Σ (λ - 1 - ln λ) / 2 over the eigenvalues of the sum S."""
    like, (m, n) = terms[0][0], map(len, terms[0])
    trace = sum(float(rows.trace() * columns.trace()) for rows, columns in terms)

    def multiply(matrices: Tensor) -> Tensor:
        products = (rows @ matrices @ columns for rows, columns in terms)
        return sum(products, next(products))

    if m * n <= _EXACT_SIZE:
        units = torch.diag(like.new_ones(m * n)).view(-1, m, n)
        logdet = float(torch.linalg.slogdet(multiply(units).flatten(1)).logabsdet)
        return max(0.0, (trace - m * n - logdet) / 2)
    generator = torch.Generator().manual_seed(0)
    probes = (torch.randint(2, (m, n), generator=generator).to(like) for _ in range(_PROBES))
    return m * n * sum(_quadrature(multiply, 2 * p - 1) for p in probes) / (2 * _PROBES)


def _quadrature(multiply: Callable[[Tensor], Tensor], start: Tensor) -> float:
    """Estimate vᵀ (S - I - ln S) v along the unit vector of `start` (Ubaru et al., 2017)."""
    vector, previous = start / start.norm(), torch.zeros_like(start)
    diagonal, beside = [], [0.0]
    for _ in range(_LANCZOS_STEPS):
        image = multiply(vector) - beside[-1] * previous
        diagonal.append(float((image * vector).sum()))
        image -= diagonal[-1] * vector
        beside.append(float(image.norm()))
        if beside[-1] <= 1e-10 * diagonal[0]:
            break
        vector, previous = image / beside[-1], vector
    matrix = start.new_tensor(diagonal).diag() + start.new_tensor(beside[1:-1]).diag(-1)
    values, vectors = torch.linalg.eigh(matrix)  # it reads the lower triangle
    values = values.clamp_min(1e-300)
    return float(vectors[0].square() @ (values - 1 - values.log()))
