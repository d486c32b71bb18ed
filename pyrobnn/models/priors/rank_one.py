"""One set of weights under random row and column gains: the rank-1 multiplicative baseline."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.entries import check_entries, is_matrix, stand_in, with_scale
from pyrobnn.models.priors.isotropic import Isotropic
from pyrobnn.models.sites import Site
from pyrobnn.network import Block

_GAIN_SCALE = 0.25  # a gain is then 1 ± 0.5 with probability 95%, and hardly ever changes sign


@dataclass(frozen=True)
class RankOne(Prior):
    """W = W₀ ⊙ (1 + u)(1 + w)ᵀ, with an entry of u for each output and of w for each input.

    W₀, the bias and norm layers have the prior `Isotropic()`, and VI keeps one value of each: its
    uncertainty is all in u and w. Samplers draw everything. The sites are "<weight>:base",
    "<weight>:rows" and "<weight>:columns", and the gains start at 1.

    Attributes:
        entries: The prior of each entry of u and w: `Isotropic`, `ScaleMixture` or `IID`.
            `Isotropic()` has the scale 0.25.
    """

    entries: Prior = field(default_factory=Isotropic)

    def __post_init__(self) -> None:
        check_entries("RankOne", self.entries)

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        base = [replace(site, point=True) for site in Isotropic().sites(_base(block), like)]
        gains = (site for part in _gains(block) for site in self._entries.sites(part, like))
        return base + [replace(site, role="factor") for site in gains]

    def assemble(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not is_matrix(block):
            return super().assemble(block, values)
        base = values[_base(block).weight]
        rows, columns = (1 + values[part.weight] for part in _gains(block))
        matrix = base.flatten(1 - len(block.shape)) * rows.unsqueeze(-1) * columns.unsqueeze(-2)
        bias = {block.bias: values[block.bias]} if block.bias else {}
        return {block.weight: matrix.reshape(base.shape)} | bias

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        parameters = (weights[name] for name in block.shapes)
        values = dict(zip(_base(block).shapes, parameters, strict=True))
        for part in _gains(block):
            zeros = weights[block.weight].new_zeros(part.shape)
            values |= self._entries.initialize(part, {part.weight: zeros})
        return values

    def describe(self, block: Block) -> str:
        if not is_matrix(block):
            return self.describe_bias(block)
        return f"RankOne(entries={self._entries.describe(block)})"

    def describe_bias(self, block: Block) -> str:
        return f"{Isotropic().describe(block)}: under RankOne, VI keeps one value"

    @property
    def _entries(self) -> Prior:
        return with_scale(self.entries, _GAIN_SCALE)


def _base(block: Block) -> Block:
    return replace(block, weight=f"{block.weight}:base") if is_matrix(block) else block


def _gains(block: Block) -> list[Block]:
    sides = {"rows": math.prod(block.shape[:1]), "columns": math.prod(block.shape[1:])}
    parts = [stand_in(block, f"{block.weight}:{name}", (size,)) for name, size in sides.items()]
    return parts if is_matrix(block) else []
