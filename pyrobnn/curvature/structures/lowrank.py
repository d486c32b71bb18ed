"""Curvature kept as its top eigenpairs, G ≈ Uᵀ diag(λ) U; the prior alone acts elsewhere."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.jacobians import Jacobian
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.structures.base import Covariance, Curvature


class LowRankCurvature(Curvature):
    """The structure "lowrank", from eigenvalues (k,) and eigenvectors (k, P).

    Its covariance is the prior's less a correction that nearly cancels it where the data are
    informative, so all its algebra is in float64.
    """

    def __init__(
        self, layout: BlockLayout, dtype: torch.dtype, values: Tensor, vectors: Tensor
    ) -> None:
        super().__init__("lowrank", layout, dtype, vectors.device)
        self._values, self._vectors = values.double(), vectors.to(dtype)
        root = self._vectors.double() * self._values.sqrt()[:, None]
        self.roots = [matrix.contiguous() for matrix in layout.to_matrices(root)]
        self.grams = torch.stack([b.flatten(1) @ b.flatten(1).T for b in self.roots])

    def _width(self) -> int:
        return 2 * len(self.roots) * len(self._values)

    def _tensors(self) -> dict[str, Tensor]:
        return {"eigenvalues": self._values, "eigenvectors": self._vectors}

    def _covariance(self, precision: Tensor, scale: float) -> Covariance:
        return _LowRankCovariance(self, precision, scale)

    def _project(self, jacobians: Sequence[Jacobian]) -> tuple[Tensor, Tensor]:
        """Return J_b J_bᵀ, (N, C, C, blocks), and J_b B_bᵀ, (N, C, k, blocks)."""
        grams, products = [], []
        for jacobian, root in zip(jacobians, self.roots, strict=True):
            part = jacobian.double().compact()
            grams.append(part.gram(root.new_ones(root.shape[1:])))
            products.append(part.times(root))
        return torch.stack(grams, dim=-1), torch.stack(products, dim=-1)


class _LowRankCovariance(Covariance):
    """Woodbury's identity, with B = √λ U and the prior's covariance S.

    If scale · B S Bᵀ = Q diag(μ) Qᵀ, then Σ = S − scale · S Bᵀ Q diag(1 / (1 + μ)) Qᵀ B S.
    """

    def __init__(self, curvature: LowRankCurvature, precision: Tensor, scale: float) -> None:
        super().__init__(curvature)
        self._layout, self._roots, self._grams = curvature.layout, curvature.roots, curvature.grams
        self._prior = precision.reciprocal()
        self._sizes = precision.new_tensor(self._layout.block_sizes)
        gains, rotation = torch.linalg.eigh(scale * torch.tensordot(self._prior, self._grams, 1))
        self._gains, self._rotation = gains.clamp_min(0), scale**0.5 * rotation
        self._shrink = self._rotation * (1 + self._gains).rsqrt()

    @cached_property
    def logdet_precision(self) -> Tensor:
        return self._gains.log1p().sum() - self._sizes @ self._prior.log()

    def block_traces(self) -> Tensor:
        explained = (self._grams * (self._shrink @ self._shrink.T)).sum((1, 2))
        return (self._sizes * self._prior - explained * self._prior**2).clamp_min(0)

    def _variances(self) -> Tensor:
        parts = [
            prior - prior**2 * torch.tensordot(self._shrink.T, root, 1).square().sum(0)
            for prior, root in zip(self._prior, self._roots, strict=True)
        ]
        return self._layout.from_matrices(parts).clamp_min(0)

    def _multiply(self, vectors: Tensor) -> Tensor:
        prior = self._layout.spread(self._prior)
        return self._correct(prior * vectors, prior, self._shrink)

    def mahalanobis(self, vectors: Tensor) -> Tensor:
        pairs = zip(self._layout.to_matrices(vectors), self._roots, strict=True)
        products = (matrix.flatten(-2) @ root.flatten(1).T for matrix, root in pairs)
        from_data = (sum(products, next(products)) @ self._rotation).square().sum(1)
        return from_data + vectors.square() @ self._layout.spread(self._prior).reciprocal()

    def _colour(self, noise: Tensor) -> Tensor:
        prior, root = self._layout.spread(self._prior), (1 + self._gains).sqrt()
        shrink = self._rotation * (root * (1 + root)).rsqrt()
        return self._correct(prior.sqrt() * noise, prior, shrink)

    def _correct(self, vectors: Tensor, prior: Tensor, shrink: Tensor) -> Tensor:
        """Return (I − S Bᵀ shrink shrinkᵀ B) v."""
        pairs = zip(self._layout.to_matrices(vectors), self._roots, strict=True)
        products = (matrix.flatten(-2) @ root.flatten(1).T for matrix, root in pairs)
        inner = sum(products, next(products)) @ shrink @ shrink.T
        back = self._layout.from_matrices([torch.tensordot(inner, root, 1) for root in self._roots])
        return vectors - prior * back

    def _spread(self, part: tuple[Tensor, Tensor]) -> Tensor:
        gram, half = part[0] @ self._prior, part[1] @ self._prior @ self._shrink
        return gram - half @ half.mT
