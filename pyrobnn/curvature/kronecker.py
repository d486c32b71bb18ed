"""The algebra of one block's curvature, rows ⊗ columns, in its factors' eigenbases."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn.curvature.wide import decompose_wide, is_wide

_ROUNDS, _TOLERANCE = 200, 1e-6


@dataclass(frozen=True)
class Eigenbasis:
    """A matrix (U ⊗ V) diag(values) (U ⊗ V)ᵀ that acts on m × n matrices, flattened by rows.

    Adding a multiple of the identity only shifts `values`, so inverses and roots of
    scale · rows ⊗ columns + δ I are exact, and no factor is damped.

    Attributes:
        left: U, (m, m), as a tensor or as `Reflections`, or `None` for the identity.
        right: V, (n, n), likewise.
        values: The eigenvalues, (m, n).
    """

    left: Any
    right: Any
    values: Tensor

    @classmethod
    def of_factors(cls, rows: Tensor, columns: Tensor) -> "Eigenbasis":
        """Decompose rows ⊗ columns in float64. A factor with one axis is a diagonal matrix."""
        (row_values, left), (column_values, right) = decompose(rows), decompose(columns)
        return cls(left, right, torch.outer(row_values, column_values))

    def apply(self, spectrum: Tensor, matrices: Tensor) -> Tensor:
        """Multiply (..., m, n) by the matrix with these eigenvectors and eigenvalues `spectrum`."""
        rotated = between(self.left, matrices, self.right, transpose=True)
        return between(self.left, spectrum * rotated, self.right)

    def diagonal(self, spectrum: Tensor) -> Tensor:
        """Return the diagonal, as (m, n), of the matrix that `apply` multiplies by."""
        left, right = (None if u is None else u.to_dense() ** 2 for u in (self.left, self.right))
        return between(left, spectrum, right)


def decompose(matrix: Tensor) -> tuple[Tensor, Any]:
    """Return the float64 eigenvalues, clamped at zero, and eigenvectors of a PSD matrix.

    A tensor with one axis is a diagonal matrix, and has `None` for eigenvectors.
    """
    if matrix.ndim == 1:
        return matrix.double().clamp_min(0), None
    if is_wide(matrix):
        return decompose_wide(matrix)
    # Dead units and padding leave rows of zeros, on many of which LAPACK fails to converge.
    matrix, live = matrix.double(), matrix.diagonal().nonzero()[:, 0]
    if len(live) == len(matrix):
        values, vectors = torch.linalg.eigh(matrix)
    else:
        values, block = matrix.new_zeros(len(matrix)), (live[:, None], live)
        vectors = torch.ones_like(values).diag()
        values[live], vectors[block] = torch.linalg.eigh(matrix[block])
    return values.clamp_min(0), vectors


def separate(values: Tensor) -> tuple[Tensor, Tensor, float]:
    """Approximate positive precisions D, (m, n), by an outer product r cᵀ.

    It minimises KL(N(0, 1 / r cᵀ) ‖ N(0, 1 / D)), which is convex in ln r and ln c. At the optimum
    D / r cᵀ averages 1 along every row and column, so draws cost as much under D as D's own do.

    Returns:
        r, c and that divergence in nats.
    """
    m, n = values.shape
    columns = values.new_ones(n)
    for _ in range(_ROUNDS):
        rows = values @ columns.reciprocal() / n
        previous, columns = columns, rows.reciprocal() @ values / m
        if (columns / previous - 1).abs().max() < _TOLERANCE:
            break
    ratio = values / torch.outer(rows, columns)
    return rows, columns, float((ratio - 1 - ratio.log()).sum() / 2)


def between(
    left: Tensor | None, matrices: Tensor, right: Tensor | None, *, transpose: bool = False
) -> Tensor:
    """Return left · matrices · rightᵀ, or with `transpose` leftᵀ · matrices · right."""
    if right is not None:
        matrices = matrices @ (right if transpose else right.T)
    if left is not None:
        matrices = (left.T if transpose else left) @ matrices
    return matrices
