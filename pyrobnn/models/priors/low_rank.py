"""Weights as a product of two thin factors (Touré and Stephens, 2026)."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.models.priors import factorization
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.entries import check_entries, is_matrix, stand_in, with_scale
from pyrobnn.models.priors.isotropic import Isotropic, default_scale
from pyrobnn.models.sites import Site
from pyrobnn.network import Block
from pyrobnn.network.factored import factor_names
from pyrobnn.settings import Count, Positive, Settings


@dataclass(frozen=True)
class LowRank(Settings, Prior):
    """W = A Bᵀ, with independent entries in A, (outputs, rank), and in B, (inputs, rank).

    A convolution's inputs are its channels times its taps, and an embedding's outputs are its
    tokens. A recurrent layer's packed gates are one matrix. The packed input projection of
    `nn.MultiheadAttention` is three, with a pair of factors each. The sites are "<weight>:a" and
    "<weight>:b". Biases and norm layers are not factored.

    Attributes:
        rank: The number of columns of A and B. With neither this nor `energy`, it is the rank
            that halves the layer's size, within 4 to 32.
        energy: Give each layer the least rank that holds this share of the squared singular
            values of the network's own, trained weight.
        entries: The prior of each entry of A and B, and of all that is not factored: `Isotropic`,
            `ScaleMixture` or `IID`. `Isotropic()` gives W the variance that it would have itself.
        start: "svd" starts at the nearest product to the network's weight. "random" draws factors
            whose product has that weight's mean square, unless the weight is such a product
            already. Left out, it is "svd" with `energy`, `pretrained=True` or `init=`.
        max_norm: Rescale every draw so that ‖W‖₂ is at most this, by capping ‖A‖₂ and ‖B‖₂ at its
            root. A matrix that stays dense is capped too, and its site is "<weight>:base".
        fallback: Whether a matrix stays dense where factors would be no smaller, as does the last
            layer if no rank is given. Left out, it holds under the catch-all pattern "*" alone.
    """

    rank: Count | None = None
    _: KW_ONLY
    energy: Positive | None = None
    entries: Prior = field(default_factory=Isotropic)
    start: Literal["random", "svd"] | None = None
    max_norm: Positive | None = None
    fallback: bool | None = None

    def __post_init__(self) -> None:
        check_entries("LowRank", self.entries)
        super().__post_init__()
        if self.energy is not None and self.energy > 1:
            raise SettingError(f"LowRank(energy=...) is a share, at most 1, not {self.energy!r}.")
        if self.energy is not None and self.rank is not None:
            raise SettingError("LowRank takes a rank or an energy, not both.")

    @property
    def scale(self) -> float | None:
        """The scale of `entries`, which is `None` where it follows from fan-in."""
        return getattr(self.entries, "scale", 1.0)

    def resolve(self, block: Block, weights: Mapping[str, Tensor], named: bool) -> "LowRank":
        prior = replace(self, fallback=not named) if self.fallback is None else self
        if self.energy is None or not is_matrix(block):
            return prior
        if not weights[block.weight].isfinite().all():
            raise IncompatibleError(f"The parameter {block.weight!r} holds NaN or infinity.")
        rank = factorization.rank_for_energy(as_matrix(block, weights[block.weight]), self.energy)
        return replace(prior, rank=rank, energy=None, start=self.start or "svd")

    def for_trained(self) -> "LowRank":
        return replace(self, start=self.start or "svd")

    def rank_of(self, block: Block) -> int | None:
        """Return the rank of the block's factors, or `None` if it has none."""
        return None if self._why_dense(block) else self._rank(block)

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return [
            replace(site, role="factor") if site.name in factor_names(block.weight) else site
            for part, prior in self._parts(block)
            for site in prior.sites(part, like)
        ]

    def assemble(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        bias = {block.bias: values[block.bias]} if block.bias else {}
        if self.rank_of(block) is not None:
            a, b = self._factors(block, values)
            matrix = a @ b.mT
        elif self.max_norm is not None and is_matrix(block):
            matrix = factorization.project(values[f"{block.weight}:base"], self.max_norm)
        else:
            return super().assemble(block, values)
        lead = matrix.shape[: -len(matrix_shape(block))]
        return {block.weight: matrix.reshape(*lead, *block.shape)} | bias

    def factored(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if block.kind not in ("linear", "embedding") or self.rank_of(block) is None:
            return self.assemble(block, values)
        factors = dict(zip(factor_names(block.weight), self._factors(block, values), strict=True))
        return factors | ({block.bias: values[block.bias]} if block.bias else {})

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values, rank = dict(weights), self.rank_of(block)
        if is_matrix(block):
            values[f"{block.weight}:base"] = matrix = as_matrix(block, weights[block.weight])
        if rank is not None:
            # Seeded by the weights, so that chains and members which start afresh differ here too.
            generator = seeds.generator(0, block.weight, str(matrix.flatten()[:8].tolist()))
            keep = self.start == "svd" or factorization.has_rank(matrix, rank, generator)
            find = factorization.svd_factors if keep else factorization.random_factors
            values.update(
                zip(factor_names(block.weight), find(matrix, rank, generator), strict=True)
            )
        starts = (prior.initialize(part, values) for part, prior in self._parts(block))
        return {name: value for start in starts for name, value in start.items()}

    def describe(self, block: Block) -> str:
        part, prior = self._parts(block)[0]
        capped = self.max_norm is not None and is_matrix(block)
        cap = f", max_norm={self.max_norm:g}" if capped else ""
        if reason := self._why_dense(block):
            return f"{prior.describe(part)}{cap}: LowRank keeps it dense, as {reason}"
        (*lead, rows, columns), rank = matrix_shape(block), self._rank(block)
        size = math.prod(lead) * rank * (rows + columns)
        return f"LowRank({rank=}, entries={prior.describe(part)}{cap}): {size:,} numbers"

    def describe_bias(self, block: Block) -> str:
        return self.entries.describe(block)

    def _rank(self, block: Block) -> int:
        rows, columns = matrix_shape(block)[-2:]
        return int(self.rank or min(max(rows * columns // (2 * (rows + columns)), 4), 32))

    def _why_dense(self, block: Block) -> str:
        if not is_matrix(block):
            return "it is no linear map"
        if not self.fallback:
            return ""
        if self.rank is None and block.last and not block.first:
            return "it is the last layer"
        (rows, columns), rank = matrix_shape(block)[-2:], self._rank(block)
        return f"rank {rank} would be no smaller" * (rank * (rows + columns) >= rows * columns)

    def _parts(self, block: Block) -> list[tuple[Block, Prior]]:
        """List the tensors that are sites, as blocks, with the prior of each."""
        rank, shape = self.rank_of(block), matrix_shape(block)
        if rank is not None:
            prior = with_scale(self.entries, (default_scale(block) ** 2 / rank) ** 0.25)
            parts = [
                (stand_in(block, name, (*shape[:-2], side, rank)), prior)
                for name, side in zip(factor_names(block.weight), shape[-2:], strict=True)
            ]
        elif self.max_norm is not None and is_matrix(block):
            parts = [(stand_in(block, f"{block.weight}:base", shape), self.entries)]
        else:
            return [(block, self.entries)]
        return parts + ([(block.split()[1], self.entries)] if block.bias else [])

    def _factors(self, block: Block, values: Mapping[str, Tensor]) -> list[Tensor]:
        factors = [values[name] for name in factor_names(block.weight)]
        if self.max_norm is None:
            return factors
        return [factorization.project(factor, math.sqrt(self.max_norm)) for factor in factors]


def matrix_shape(block: Block) -> tuple[int, ...]:
    """Return the weight's (outputs, inputs), after an axis of 3 for packed query, key and value."""
    rows, columns = math.prod(block.shape[:1]), math.prod(block.shape[1:])
    packed = block.weight.endswith("in_proj_weight") and rows == 3 * columns
    return (3, columns, columns) if packed else (rows, columns)


def as_matrix(block: Block, weight: Tensor) -> Tensor:
    """View a block's weight in its `matrix_shape`."""
    return weight.reshape(matrix_shape(block))
