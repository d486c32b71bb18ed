"""The whole P × P curvature."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.jacobians import Jacobian, times
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.structures.base import Covariance, Curvature


class FullCurvature(Curvature):
    """The structure "full".

    Equal prior precisions share one eigendecomposition of G, after which each costs O(P).
    Unequal ones cost a Cholesky factorisation each.
    """

    def __init__(self, layout: BlockLayout, dtype: torch.dtype, matrix: Tensor) -> None:
        super().__init__("full", layout, dtype, matrix.device)
        self.matrix = matrix.double()

    @cached_property
    def eigen(self) -> tuple[Tensor, Tensor, Tensor]:
        """G's eigenvalues, its eigenvectors as columns, and each block's share of each."""
        with torch.inference_mode(False):
            values, vectors = torch.linalg.eigh(self.matrix)
            return values.clamp_min(0), vectors, self.layout.block_sums(vectors.square())

    def _width(self) -> int:
        return 4 * self.layout.size

    def _tensors(self) -> dict[str, Tensor]:
        return {"matrix": self.matrix}

    def _covariance(self, precision: Tensor, scale: float) -> Covariance:
        return _FullCovariance(self, precision, scale)

    def _project(self, jacobians: Sequence[Jacobian]) -> list[Jacobian]:
        return [part.compact() for part in jacobians]


class _FullCovariance(Covariance):
    """Σ = RᵀR, where the root R comes from eigenvectors or from a Cholesky factor."""

    def __init__(self, curvature: FullCurvature, precision: Tensor, scale: float) -> None:
        super().__init__(curvature)
        self._layout = curvature.layout
        self._cholesky: Tensor | None = None
        self._shares: Tensor | None = None
        self._prior = prior = self._layout.spread(precision)
        if (precision == precision[0]).all():
            values, self._vectors, self._shares = curvature.eigen
            self._whitened = 1 + scale * values / prior
            return
        matrix = curvature.matrix * scale
        matrix.diagonal().add_(prior)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            self._cholesky = factor
            return
        # Rounding in G outweighs the prior: whiten by the prior, and clamp the eigenvalues.
        values, self._vectors = torch.linalg.eigh(matrix / prior.sqrt() / prior.sqrt()[:, None])
        self._whitened = values.clamp_min(1)

    @cached_property
    def logdet_precision(self) -> Tensor:
        if self._cholesky is not None:
            return 2 * self._cholesky.diagonal().log().sum()
        return self._whitened.log().sum() + self._prior.log().sum()

    def block_traces(self) -> Tensor:
        if self._shares is not None:
            return self._shares @ (self._whitened * self._prior).reciprocal()
        return self._layout.block_sums(self._variances())

    @cached_property
    def _root(self) -> Tensor:
        with torch.inference_mode(False):
            if self._cholesky is None:
                return (self._vectors.T * self._whitened.rsqrt()[:, None]).div_(self._prior.sqrt())
            eye = torch.diag(torch.ones_like(self._prior))
            return torch.linalg.solve_triangular(self._cholesky, eye, upper=False)

    @cached_property
    def _root_matrices(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [matrix.contiguous() for matrix in self._layout.to_matrices(self._root)]

    def _variances(self) -> Tensor:
        return self._root.square().sum(0)

    def _multiply(self, vectors: Tensor) -> Tensor:
        return vectors @ self._root.T @ self._root

    def mahalanobis(self, vectors: Tensor) -> Tensor:
        if self._cholesky is not None:
            return (vectors @ self._cholesky).square().sum(1)
        return (vectors * self._prior.sqrt() @ self._vectors).square() @ self._whitened

    def _colour(self, noise: Tensor) -> Tensor:
        return (noise @ self._vectors if self._cholesky is None else noise) @ self._root

    def _spread(self, part: list[Jacobian]) -> Tensor:
        half = times([jacobian.double() for jacobian in part], self._root_matrices)
        return half @ half.mT
