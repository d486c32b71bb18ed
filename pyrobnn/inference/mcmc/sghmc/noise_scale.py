"""Keeping a learned noise scale σ from throwing an SGHMC chain about.

With n targets and χ² = Σ residual² / σ², the force on log σ is about χ² - n. So its curvature is
2n at the mode, with an exponential wall below and a constant slope above. Left to itself, log σ
falls faster than the step size can follow, and bounces from the wall far up the slope.
"""

import math
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from pyrobnn.inference.targets import DirectTarget, Target
from pyrobnn.models.likelihoods.noise import NOISE

_MAX_DECAY = 0.5


@dataclass(frozen=True)
class NoiseScale:
    """The entries of a position that hold log σ, and the number of targets that each explains."""

    where: slice
    count: float

    @classmethod
    def of(cls, target: Target) -> Self | None:
        """Return the target's learned noise scale, if it has one."""
        if not isinstance(target, DirectTarget) or NOISE not in target.layout.slices:
            return None
        where = target.layout.slices[NOISE]
        rows = target.num_data * target.model.likelihood.mean_weight
        return cls(where, rows * target.output[0].numel() / (where.stop - where.start))

    def damp(self, step_size: Tensor, decay: Tensor) -> None:
        """Raise εγ, (chains, size), to critical damping here. Friction leaves the target alone."""
        critical = 2 * math.sqrt(2 * self.count) * step_size
        decay[:, self.where].clamp_min_(critical.clamp_max(_MAX_DECAY))

    def soften(self, gradient: Tensor) -> None:
        """Cap the wall's force in a full-batch `gradient`, at a χ² whose chance is below 1e-12."""
        gradient[:, self.where].clamp_min_(-self.count - 10 * math.sqrt(2 * self.count) - 50)
