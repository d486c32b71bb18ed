"""A wide normal mixed with a narrow one, the prior of Bayes by Backprop."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrobnn.errors import SettingError
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.sites import Site
from pyrobnn.network import Block
from pyrobnn.settings import Positive, Settings

_SPIKE_SCALE = math.exp(-6)


@dataclass(frozen=True)
class ScaleMixture(Settings, Prior):
    """Every parameter is from (1 - spike_share) N(0, scale²) + spike_share N(0, spike_scale²).

    With `VI()` this is Bayes by Backprop. As `LowRank(entries=...)` or `RankOne(entries=...)` it
    is the prior of the factors' entries.

    Attributes:
        scale: The standard deviation of the wide component, whatever the layer's width.
        spike_scale: That of the narrow one.
        spike_share: The probability of the narrow one.
    """

    scale: Positive = 1.0
    spike_scale: Positive = _SPIKE_SCALE
    _: KW_ONLY
    spike_share: Positive = 0.5

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.spike_share >= 1:
            raise SettingError(
                f"ScaleMixture(spike_share=...) must be below 1, not {self.spike_share!r}. For "
                f"one normal, use Isotropic(scale)."
            )
        if self.spike_scale > self.scale:
            raise SettingError(
                f"ScaleMixture's spike_scale ({self.spike_scale:g}) must not pass its scale "
                f"({self.scale:g}). Both are standard deviations."
            )

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        entry = NormalMixture(self, like)
        return [Site(name, shape, entry) for name, shape in block.shapes.items()]

    def describe(self, block: Block) -> str:
        return (
            f"ScaleMixture(scale={self.scale:.3g}, spike_scale={self.spike_scale:.3g}, "
            f"spike_share={self.spike_share:g})"
        )


class NormalMixture(dist.TorchDistribution):
    """One entry of a `ScaleMixture`, drawn in the dtype and on the device of `like`.

    Attributes:
        components: The probability and the standard deviation of each, wide first.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real  # type: ignore[assignment]

    def __init__(self, prior: ScaleMixture, like: Tensor) -> None:
        share = float(prior.spike_share)
        self.components = (1 - share, float(prior.scale)), (share, float(prior.spike_scale))
        self._zero = like.new_zeros(())
        super().__init__(validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._zero

    @property
    def variance(self) -> Tensor:
        return self._zero + sum(share * scale**2 for share, scale in self.components)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        (share, wide), (_, narrow) = self.components
        noise = self._zero.new_empty(sample_shape).normal_()
        return torch.where(torch.rand_like(noise) < share, noise * wide, noise * narrow)

    def log_prob(self, value: Tensor) -> Tensor:
        share, wide = self.components[0]
        offset, gap = self._log_odds()
        square = value.square()
        # Unlike logaddexp's, the second derivative of logsigmoid is finite far from the spike.
        spike = -torch.nn.functional.logsigmoid(square * (gap / 2) - offset)
        return spike - square / (2 * wide**2) + math.log(share / wide / math.sqrt(math.tau))

    def add_slope(self, slope: Tensor, value: Tensor, weight: float, scratch: Tensor) -> None:
        """Add -weight · d log p / d value to `slope`, overwriting `scratch`, of the same shape."""
        offset, gap = self._log_odds()
        torch.addcmul(self._zero + offset, value, value, value=-gap / 2, out=scratch)
        spike = scratch.clamp_min_(-50).sigmoid_()  # the floor avoids slow subnormal numbers
        slope.addcmul_(spike, value, value=weight * gap)
        slope.add_(value, alpha=weight / self.components[0][1] ** 2)

    def _log_odds(self) -> tuple[float, float]:
        """Return (c, g) such that the log odds of w being from the spike are c - g w² / 2."""
        (share, wide), (spike_share, narrow) = self.components
        return math.log(spike_share * wide / (share * narrow)), narrow**-2 - wide**-2
