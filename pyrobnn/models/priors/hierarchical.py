"""Normal weights whose scale is inferred for each layer."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

import pyro.distributions as dist
from torch import Tensor

from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.isotropic import default_scale
from pyrobnn.models.sites import Site, normal_site
from pyrobnn.network import Block
from pyrobnn.settings import Positive, Settings


@dataclass(frozen=True)
class Hierarchical(Settings, Prior):
    """A layer's weights and bias are N(0, τ²), where log τ ~ N(log scale, spread²).

    It is written without a funnel, as W = (τ / scale) V with V ~ N(0, scale²). The sites are
    "<weight>:scale" for τ and "<parameter>:base" for V, which is in the weights' own units so that
    step sizes suit it as they suit `Isotropic`.

    Samplers and VI infer τ. The joint mode says nothing about it: there τ grows and V shrinks
    until the weights are hardly regularised. So `MAP` holds τ at `scale`.

    Attributes:
        scale: The median of τ. Left out, it is `Isotropic`'s scale.
        spread: The standard deviation of log τ. At 1, 95% of the prior is within a factor of 7.
    """

    scale: Positive | None = None
    _: KW_ONLY
    spread: Positive = 1.0

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        median = self._median(block)
        entry = dist.LogNormal(like.new_full((), math.log(median)), like.new_full((), self.spread))
        sites = [normal_site(f"{n}:base", shape, median, like) for n, shape in block.shapes.items()]
        return [*sites, Site(f"{block.weight}:scale", (1,), entry, "scale")]

    def assemble(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        ratio = values[f"{block.weight}:scale"] / self._median(block)
        return {
            name: values[f"{name}:base"] * ratio.reshape(ratio.shape[:-1] + (1,) * len(shape))
            for name, shape in block.shapes.items()
        }

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        median = weights[block.weight].new_full((1,), self._median(block))
        return {f"{n}:base": weights[n] for n in block.shapes} | {f"{block.weight}:scale": median}

    def describe(self, block: Block) -> str:
        return f"Hierarchical(scale={self._median(block):.3g}, spread={self.spread:g})"

    def _median(self, block: Block) -> float:
        return default_scale(block) if self.scale is None else float(self.scale)
