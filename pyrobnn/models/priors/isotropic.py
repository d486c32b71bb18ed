"""Independent normal weights."""

import math
from dataclasses import dataclass

from torch import Tensor

from pyrobnn.models.priors.base import Prior
from pyrobnn.models.sites import Site, normal_site
from pyrobnn.network import Block
from pyrobnn.settings import Positive, Settings


def default_scale(block: Block) -> float:
    """Return sqrt(8 / fan_in).

    That is twice the scale which keeps unit signals at unit scale through ReLU layers. At that
    scale itself, classifiers cannot reach confident logits and sharp functions are smoothed over.
    Norm layers and embeddings have no fan-in, and get 1.
    """
    unit = block.kind in ("embedding", "frn") or (block.kind == "vector" and block.fan_in == 1)
    return 1.0 if unit else math.sqrt(8 / block.fan_in)


@dataclass(frozen=True)
class Isotropic(Settings, Prior):
    """Every weight and bias of a layer is an independent N(0, scale²).

    Attributes:
        scale: The standard deviation; a prior precision δ is `scale=δ ** -0.5`. Left out, it is
            sqrt(8 / fan_in), and Laplace retunes it.
    """

    scale: Positive | None = None

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        scale = self.gaussian_scale(block)
        return [normal_site(name, shape, scale, like) for name, shape in block.shapes.items()]

    def gaussian_scale(self, block: Block) -> float:
        return default_scale(block) if self.scale is None else float(self.scale)

    def describe(self, block: Block) -> str:
        origin = ", from fan-in" if self.scale is None else ""
        return f"Isotropic(scale={self.gaussian_scale(block):.3g}{origin})"
