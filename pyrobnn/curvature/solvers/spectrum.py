"""Eigenpairs of a curvature, however their vectors are stored."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Spectrum(Protocol):
    """Positive eigenvalues λ with orthonormal eigenvectors U, of shape (k, P)."""

    @property
    def values(self) -> Tensor:
        """λ, (k,) in float64, largest first."""

    def filter(self, vectors: Tensor, gains: Tensor) -> Tensor:
        """Return Uᵀ diag(gains) U v for `vectors` (V, P), over the first `len(gains)` pairs."""


@dataclass(frozen=True)
class Eigenpairs:
    """A `Spectrum` that holds its eigenvectors, (k, P)."""

    values: Tensor
    vectors: Tensor

    def filter(self, vectors: Tensor, gains: Tensor) -> Tensor:
        kept = self.vectors[: len(gains)]
        return ((vectors.to(kept) @ kept.T * gains.to(kept)) @ kept).to(vectors)


def positive_part(matrix: Tensor, floor: float) -> Eigenpairs:
    """Return the eigenpairs of a symmetric matrix above `floor` times the top eigenvalue."""
    values, vectors = torch.linalg.eigh(matrix.double())
    kept = values > floor * values[-1:].clamp_min(0)
    return Eigenpairs(values[kept].flip(0), vectors.T[kept].flip(0))
