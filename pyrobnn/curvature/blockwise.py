"""Curvature with independent blocks, each Kronecker-factored (KFAC) or diagonal.

For a layer with inputs or patches a and gradients g at its output, over all M positions of all
rows, KFAC takes G ≈ (Σ g gᵀ / M) ⊗ (Σ a aᵀ) (Martens and Grosse, 2015; Grosse and Martens,
2016). Steps of a sequence and repeated calls are positions too. An embedding's inputs are
one-hot, so their factor is the diagonal of token counts.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from pyrobnn.curvature.base import Covariance, Curvature
from pyrobnn.curvature.jacobians import Dense, Factored, Jacobian, Lookup
from pyrobnn.curvature.kronecker import Eigenbasis
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.errors import IncompatibleError
from pyrobnn.network import Block


class BlockwiseSum:
    """Adds up, in float64, Kronecker factors for the `factored` blocks and diagonals for the rest."""

    def __init__(self, layout: BlockLayout, factored: Collection[Block]) -> None:
        self._blocks, self._factored = layout.blocks, factored
        self._sums: dict[str, Tensor] = {}
        self._positions: dict[str, int] = {}

    def add(self, jacobians: Sequence[Jacobian], *, new_rows: bool) -> None:
        """Add some columns of some rows. Only a row's first columns come with `new_rows`."""
        for block, part in zip(self._blocks, jacobians, strict=True):
            name = block.name
            if block not in self._factored:
                self._add(f"diagonal/{name}", part.square_sum())
            elif isinstance(part, Dense):
                raise IncompatibleError(
                    f"The network uses {name!r} as a plain layer for some rows and otherwise for "
                    f"others, so it has no Kronecker factors. Use the structure 'diag'."
                )
            elif isinstance(part, Lookup):
                self._add(f"columns/{name}", _gram(part.grads.flatten(0, 2).T, False))
                if new_rows:
                    ids = part.ids[part.counted]
                    self._add(f"rows/{name}", ids.bincount(minlength=part.tokens))
                    self._count(f"columns/{name}", len(ids))
            elif part.inputs.numel():
                self._add_factors(name, part, new_rows)

    def tensors(self) -> dict[str, Tensor]:
        """Return the sums, with each gradient factor divided by its number of positions."""
        return {
            key: total.div_(max(1, self._positions.get(key, 1)))
            for key, total in self._sums.items()
        }

    def _add_factors(self, name: str, part: Factored, new_rows: bool) -> None:
        # Rounding in float32 would hide small eigenvalues, and dense layers can afford float64.
        precise = part.inputs.shape[-1] == 1
        self._add(f"rows/{name}", _gram(part.grads.flatten(1), precise))
        if new_rows:
            self._add(f"columns/{name}", _gram(part.inputs.flatten(1), precise))
            self._count(f"rows/{name}", part.inputs[0].numel())

    def _add(self, key: str, term: Tensor) -> None:
        if key in self._sums:
            self._sums[key] += term
        else:
            self._sums[key] = term.double()

    def _count(self, key: str, positions: int) -> None:
        self._positions[key] = self._positions.get(key, 0) + positions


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

    def _colour(self, noise: Tensor) -> Tensor:
        return self._apply((spectrum.sqrt_() for spectrum in self._spectra()), noise)

    def _apply(self, spectra: Iterator[Tensor], vectors: Tensor) -> Tensor:
        triples = zip(self._bases, spectra, self._layout.to_matrices(vectors), strict=True)
        return self._layout.from_matrices([basis.apply(s, m) for basis, s, m in triples])

    def _spread(self, part: list[Jacobian], diagonal: bool) -> Tensor:
        grams = (j.gram(weights, diagonal) for j, weights in zip(part, self._weights, strict=True))
        return sum(grams, next(grams))


def _gram(features: Tensor, precise: bool) -> Tensor:
    features = features.double() if precise else features
    return features @ features.T
