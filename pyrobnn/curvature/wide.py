"""A Kronecker factor too wide to hold: its top eigenpairs, and one eigenvalue for all the rest.

It is stored with k + 1 rows and n > k + 1 columns. With R the first k rows and ρ each entry
of the last, the factor is RᵀR + ρ I. Memory is O(k n), and so is a product with a vector.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def is_wide(factor: Tensor) -> bool:
    """Tell whether a stored factor has this form."""
    return factor.ndim == 2 and len(factor) < factor.shape[1]


def needs_it(side: int, rank: int | None) -> bool:
    """Tell whether a factor of this side is worth cutting to this rank."""
    return rank is not None and side > 4 * (rank + 1)


def trace(factor: Tensor) -> Tensor:
    """Return the trace of a stored factor."""
    return factor[:-1].double().square().sum() + factor[-1].double().sum()


def truncated(root: Tensor, total: Tensor, rank: int) -> Tensor:
    """Store the top eigenpairs of rootᵀ root, and spread the rest of the trace `total` evenly."""
    _, singular, vectors = torch.linalg.svd(root.double(), full_matrices=False)
    values, side = singular[:rank].square(), root.shape[1]
    rest = (total - values.sum()).clamp_min(0) / (side - len(values))
    top = (values - rest).clamp_min(0).sqrt()[:, None] * vectors[:rank]
    return torch.cat([top, rest.expand(1, side)])


def weighted_sum(first: Tensor, a: Any, second: Tensor, b: Any) -> Tensor:
    """Return a · first + b · second, at the first's rank."""
    root = torch.cat([a**0.5 * first[:-1], b**0.5 * second[:-1]])
    total = truncated(root, root.double().square().sum(), len(first) - 1)
    total[-1] += a * first[-1] + b * second[-1]
    return total.to(first)


class Sketch:
    """The running sum of Σ v vᵀ, by an incremental SVD that keeps some spare directions."""

    def __init__(self, rank: int, like: Tensor) -> None:
        self._size = 2 * rank + 4
        self.root = like.new_zeros(self._size, like.shape[1])
        self.total = like.new_zeros((), dtype=torch.float64)

    def add(self, vectors: Tensor) -> None:
        """Take in rows v, (count, side), at O(count · side · rank)."""
        self.total += vectors.square().sum(dtype=torch.float64)
        stacked = torch.cat([self.root, vectors])
        # Subspace iteration starts from the directions so far, and from the largest new rows.
        largest = vectors.square().sum(1).topk(min(self._size, len(vectors))).indices
        basis = torch.cat([self.root, vectors[largest]]).T
        for _ in range(2):
            basis = stacked.T @ (stacked @ torch.linalg.qr(basis).Q)
        basis = torch.linalg.qr(basis).Q
        inside = (stacked @ basis).double()
        values, vectors = torch.linalg.eigh(inside.T @ inside)
        top = (vectors * values.clamp_min(0).sqrt())[:, -self._size :]
        self.root = top.T.to(basis) @ basis.T


@dataclass(frozen=True)
class Reflections:
    """The orthogonal matrix I - A Bᵀ, a product of Householder reflections, with A, B of (n, k)."""

    first: Tensor
    second: Tensor

    @property
    def T(self) -> "Reflections":
        """Its transpose."""
        return Reflections(self.second, self.first)

    def __matmul__(self, matrices: Tensor) -> Tensor:
        return matrices - self.first @ (self.second.T @ matrices)

    def __rmatmul__(self, matrices: Tensor) -> Tensor:
        return matrices - (matrices @ self.first) @ self.second.T

    def to(self, dtype: torch.dtype) -> "Reflections":
        """Return it in another dtype."""
        return Reflections(self.first.to(dtype), self.second.to(dtype))

    def to_dense(self) -> Tensor:
        """Return the matrix itself."""
        return self @ torch.diag(torch.ones_like(self.first[:, 0]))


def decompose_wide(factor: Tensor) -> tuple[Tensor, Reflections]:
    """Return all n eigenvalues of a stored factor, and a whole basis of eigenvectors."""
    _, singular, vectors = torch.linalg.svd(factor[:-1].double(), full_matrices=False)
    values = factor[-1].double().clone()
    values[: len(singular)] += singular.square()
    packed, sizes = torch.geqrf(vectors.T)
    normals = packed.tril(-1)
    normals.diagonal().fill_(1)
    # The compact form of Schreiber and Van Loan (1989).
    coupling = sizes[:, None] * (normals.T @ normals).triu(1) + torch.ones_like(sizes).diag()
    middle = torch.linalg.solve_triangular(coupling, sizes.diag(), upper=True)
    return values, Reflections(normals @ middle, normals)
