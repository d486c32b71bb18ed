"""Weights as products of matrices (Kim, Nam, Yun, Yang and Lee, 2025)."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.factors import Factor
from pyrobnn.models.priors.isotropic import Isotropic
from pyrobnn.models.sites import Site, normal_site
from pyrobnn.network import Block
from pyrobnn.settings import Count, Positive, Settings, Whole


@dataclass(frozen=True)
class Expanded(Settings, Prior):
    """W = P₁ ⋯ P_left V Q₁ ⋯ Q_right and b = P₁ ⋯ P_left v, with normal entries in every factor.

    This is another prior on W than `Isotropic`, not the same one in other coordinates: its tails
    are heavier and its entries depend on each other. Each P is out × out and each Q is in × in. A
    convolution shares them between its taps, and an `FRN` layer has only Ps. The factors start at
    the identity and V at the network's weights. Stored draws hold W and b.

    The sites are "<parameter>:base" for V and v, and "<weight>:left0", "<weight>:right0" and so
    on for the factors. Embeddings, transposed convolutions and other norm layers stay `Isotropic`.

    Attributes:
        left: The number of factors on the output side.
        right: The number on the input side.
        scale: The standard deviation of V's entries. Left out, it is `Isotropic`'s.
        factor_scale: That of the factors' entries, whose mean is 0. Left out, it is 1 / sqrt(n)
            for an n × n factor, so that W has V's variance at any width and depth.
        rank: Left out, the factors are full matrices. Otherwise each is diag(u) + AᵀB, with A and
            B of shape (rank, n); 0 gives diagonal factors.
        max_width: A side wider than this gets no full factors, which cost width² entries each.
        outer: Also expand the image side of a first convolution and the output side of the last
            layer. First and last mean the order in which the network registers its layers.
    """

    left: Whole = 1
    right: Whole = 1
    _: KW_ONLY
    scale: Positive | None = None
    factor_scale: Positive | None = None
    rank: Whole | None = None
    max_width: Count = 512
    outer: bool = False
    merges = True

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        left, right = self._factors(block)
        if not left and not right:
            return self._base.sites(block, like)
        scale = self._base.gaussian_scale(block)
        sites = [normal_site(f"{n}:base", shape, scale, like) for n, shape in block.shapes.items()]
        return sites + [s for factor in left + right for s in factor.sites(self.factor_scale, like)]

    def assemble(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        left, right = self._factors(block)
        if not left and not right:
            return self._base.assemble(block, values)
        weight = values[f"{block.weight}:base"]
        shape, (outputs, inputs) = weight.shape, block.shape[:2]
        lead = shape[: weight.ndim - len(block.shape)]
        if len(block.shape) == 2:
            for factor in right:
                weight = factor.after(weight, values)
        else:
            if right:  # Q acts on the input channels, so the taps join the rows
                weight = weight.reshape(*lead, outputs, inputs, -1).mT.reshape(*lead, -1, inputs)
                for factor in right:
                    weight = factor.after(weight, values)
                weight = weight.reshape(*lead, outputs, -1, inputs).mT
            weight = weight.reshape(*lead, outputs, -1)
        for factor in reversed(left):
            weight = factor.before(weight, values)
        if block.bias is None:
            return {block.weight: weight.reshape(shape)}
        bias = values[f"{block.bias}:base"].unsqueeze(-1)
        for factor in reversed(left):
            bias = factor.before(bias, values)
        return {block.weight: weight.reshape(shape), block.bias: bias.squeeze(-1)}

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        left, right = self._factors(block)
        if not left and not right:
            return self._base.initialize(block, weights)
        values = {f"{name}:base": weights[name] for name in block.shapes}
        for factor in left + right:
            values |= factor.identity(self.factor_scale, weights[block.weight])
        return values

    def describe(self, block: Block) -> str:
        (left, no_left), (right, no_right) = self._sides(block)
        reasons = "; ".join(dict.fromkeys(filter(None, (no_left, no_right))))
        if not left and not right:
            return f"{self._base.describe(block)}, not expanded: {reasons or 'depth 0'}"
        settings = [f"{left=}", f"{right=}", f"scale={self._base.gaussian_scale(block):.3g}"]
        settings += [] if self.factor_scale is None else [f"factor_scale={self.factor_scale:.3g}"]
        settings += [] if self.rank is None else [f"rank={self.rank}"]
        return f"Expanded({', '.join(settings)}){reasons and ': '}{reasons}"

    @property
    def _base(self) -> Isotropic:
        return Isotropic(self.scale)

    def _sides(self, block: Block) -> tuple[tuple[int, str], tuple[int, str]]:
        """Return, for left and right, the depth and any reason why it is less than was asked."""
        dense = block.kind == "matrix" and block.shape[1:] == (block.fan_in,)  # as in an LSTM
        if block.kind not in ("linear", "conv", "frn") and not dense:
            return ((0, "no dense, conv or FRN weight"),) * 2

        def side(depth: int, width: int, end: bool, name: str) -> tuple[int, str]:
            if depth and end and not self.outer:
                return 0, f"the {name} side stays plain"
            if depth and self.rank is None and width > self.max_width:
                return 0, f"a side of {width} passes max_width (rank= has no limit)"
            return depth, ""

        left = side(self.left, block.shape[0], block.last, "output")
        if block.kind == "frn":
            return left, (0, "FRN has no input side" if self.right else "")
        return left, side(self.right, block.shape[1], block.first and block.kind == "conv", "image")

    def _factors(self, block: Block) -> tuple[list[Factor], list[Factor]]:
        (left, _), (right, _) = self._sides(block)
        return (
            [Factor(f"{block.weight}:left{i}", block.shape[0], self.rank) for i in range(left)],
            [Factor(f"{block.weight}:right{i}", block.shape[1], self.rank) for i in range(right)],
        )
