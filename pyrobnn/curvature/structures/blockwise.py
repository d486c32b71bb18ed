"""Curvature with independent blocks, each Kronecker-factored (KFAC) or diagonal."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.jacobians import Jacobian
from pyrobnn.curvature.kronecker import Eigenbasis
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.structures.base import Covariance, Curvature


class BlockwiseCurvature(Curvature):
    """The structures "kron" and "diag"."""

    def __init__(
        self, structure: str, layout: BlockLayout, dtype: torch.dtype, sums: Mapping[str, Tensor]
    ) -> None:
        super().__init__(structure, layout, dtype, next(iter(sums.values())).device)
        self._sums = dict(sums)
        if structure == "kron":
            names = (block.name for block in layout.blocks)
            self.diagonal_blocks = tuple(name for name in names if f"diagonal/{name}" in sums)

    @cached_property
    def bases(self) -> list[Eigenbasis]:
        """Each block's eigendecomposition."""
        sums = self._sums
        with torch.inference_mode(False):
            return [
                Eigenbasis(None, None, sums[f"diagonal/{name}"].double())
                if f"diagonal/{name}" in sums
                else Eigenbasis.of_factors(sums[f"rows/{name}"], sums[f"columns/{name}"])
                for name in (block.name for block in self.layout.blocks)
            ]

    @cached_property
    def _rotations(self) -> list[list[Tensor | None]]:
        pairs = ((basis.left, basis.right) for basis in self.bases)
        with torch.inference_mode(False):
            return [[None if u is None else u.to(self.dtype) for u in pair] for pair in pairs]

    def _tensors(self) -> dict[str, Tensor]:
        return self._sums

    def _covariance(self, precision: Tensor, scale: float) -> Covariance:
        return _BlockwiseCovariance(self, precision, scale)

    def _project(self, jacobians: Sequence[Jacobian]) -> list[Jacobian]:
        pairs = zip(jacobians, self._rotations, strict=True)
        return [part.rotate(*rotation).compact() for part, rotation in pairs]


class _BlockwiseCovariance(Covariance):
    def __init__(self, curvature: BlockwiseCurvature, precision: Tensor, scale: float) -> None:
        super().__init__(curvature)
        self._bases, self._layout = curvature.bases, curvature.layout
        self._precision, self._scale = precision, scale

    @cached_property
    def logdet_precision(self) -> Tensor:
        return -torch.stack([spectrum.log_().sum() for spectrum in self._spectra()]).sum()

    def block_traces(self) -> Tensor:
        return torch.stack([spectrum.sum() for spectrum in self._spectra()])

    def _spectra(self) -> Iterator[Tensor]:
        """Yield the eigenvalues of Σ, block by block."""
        for basis, precision in zip(self._bases, self._precision, strict=True):
            yield torch.add(precision, basis.values, alpha=self._scale).reciprocal_()

    @cached_property
    def _weights(self) -> list[Tensor]:
        with torch.inference_mode(False):
            return [spectrum.to(self.curvature.dtype) for spectrum in self._spectra()]

    def _variances(self) -> Tensor:
        pairs = zip(self._bases, self._spectra(), strict=True)
        return self._layout.from_matrices([basis.diagonal(spectrum) for basis, spectrum in pairs])

    def _multiply(self, vectors: Tensor) -> Tensor:
        return self._apply(self._spectra(), vectors)

    def mahalanobis(self, vectors: Tensor) -> Tensor:
        whitened = self._apply((spectrum.rsqrt_() for spectrum in self._spectra()), vectors)
        return whitened.square().sum(1)

    def _colour(self, noise: Tensor) -> Tensor:
        return self._apply((spectrum.sqrt_() for spectrum in self._spectra()), noise)

    def _apply(self, spectra: Iterator[Tensor], vectors: Tensor) -> Tensor:
        triples = zip(self._bases, spectra, self._layout.to_matrices(vectors), strict=True)
        return self._layout.from_matrices([basis.apply(s, m) for basis, s, m in triples])

    def _spread(self, part: list[Jacobian]) -> Tensor:
        grams = (j.gram(weights) for j, weights in zip(part, self._weights, strict=True))
        return sum(grams, next(grams))
