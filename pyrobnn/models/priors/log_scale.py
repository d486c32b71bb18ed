"""The prior of a parameter that a network uses as the logarithm of a scale."""

from dataclasses import dataclass

from torch import Tensor

from pyrobnn.models.priors.base import Prior
from pyrobnn.models.sites import Site, normal_site
from pyrobnn.network import Block
from pyrobnn.settings import Positive, Settings


@dataclass(frozen=True)
class LogScale(Settings, Prior):
    """Each entry is N(0, spread²), and the network multiplies other weights by its exponential.

    As with `Hierarchical`, the joint mode says nothing of such a scale, so `MAP` and the Adam steps
    before a chain hold it. Samplers and VI infer it.

    Attributes:
        spread: The standard deviation. At 1, 95% of the scale's prior is within a factor of 7.
    """

    spread: Positive = 1.0

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        shapes = block.shapes.items()
        return [normal_site(name, shape, self.spread, like, "scale") for name, shape in shapes]
