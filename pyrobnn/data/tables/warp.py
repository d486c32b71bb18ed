"""The scale on which a target that is never negative is modelled."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import log_ndtr, ndtr
from torch import Tensor

from pyrobnn.data.tables.outliers import rounded
from pyrobnn.data.tables.surrogate import Surrogate, some_rows

_FEWEST_ROWS = 10
_SKEWED = 0.5
_MISSING_NEGATIVES = 2.0
_OFFSETS = (0.03, 0.1, 0.3, 1.0, 3.0)  # times the median
_KNEE = 1.5  # times the largest target
_GAIN, _GAIN_A_ROW = 3.0, 0.01  # in nats


@dataclass(frozen=True, kw_only=True)
class Warp:
    """y = max(0, exp(w) - offset), where the network models (w - shift) / scale.

    Above y = `knee` the curve goes on as a straight line, so that a wide prediction keeps a
    sensible mean. With a knee at zero there is no curve, and y = max(0, w).
    """

    offset: float = 1.0
    knee: float = 0.0
    shift: float = 0.0
    scale: float = 1.0

    @property
    def floor(self) -> float:
        """The w at which y reaches zero."""
        return math.log(self.offset)

    @property
    def bend(self) -> float:
        """The w at the knee."""
        return math.log(self.knee + self.offset)

    def forward(self, y: Tensor) -> Tensor:
        """Return w. Values below zero are at the floor."""
        straight = (y - self.knee).clamp_min(0) / (self.knee + self.offset)
        return (y.clamp(0, self.knee) + self.offset).log() + straight

    def inverse(self, w: Tensor) -> Tensor:
        """Return y."""
        curve = self.offset * (w.clamp(self.floor, self.bend) - self.floor).expm1()
        return curve + (self.knee + self.offset) * (w - self.bend).clamp_min(0)

    def slope(self, w: Tensor) -> Tensor:
        """Return dy / dw, above the floor."""
        return w.clamp(self.floor, self.bend).exp()


def choose_warp(x: np.ndarray, y: np.ndarray) -> Warp | None:
    """Return the warp that suits targets (N,) given their features (N, D), if any does.

    A skewed target gets the logarithm, with some offset, under which a quick regression has the
    best leave-one-out log score in the target's own units. Failing that, it gets a floor if the
    plain regression expects negative targets that did not occur: two, or a fifth of one if the
    skew suggests a bound as well.
    """
    if len(y) < _FEWEST_ROWS or y.min() < 0 or not y.std():
        return None
    is_skewed = np.mean(((y - y.mean()) / y.std()) ** 3) > _SKEWED
    if not is_skewed and len(y) * ndtr(-y.mean() / y.std()) < _MISSING_NEGATIVES / 10:
        return None
    warps, total = [Warp()], len(y)
    if is_skewed:
        low, median = np.quantile(y[y > 0], [0.05, 0.5])
        offsets = [low / 1000] * bool(y.min() > 0) + [share * median for share in _OFFSETS]
        warps += [Warp(offset=rounded(one), knee=rounded(_KNEE * y.max())) for one in offsets]
    rows, rng = some_rows(total), np.random.default_rng(0)
    w = np.column_stack([warp.forward(torch.tensor(y)).numpy() for warp in warps])
    shifts, scales = w.mean(0), w.std(0)
    w, y = w[rows], y[rows]
    z = (w - shifts) / scales
    fit = Surrogate(x[rows], z[:, :2], rng)
    fit.fit(z)
    below_zero = ndtr((-shifts[0] / scales[0] - fit.fitted[:, 0]) / fit.spread[:, 0])
    latent = fit.uncensored(z, y == 0, rng)
    errors = (z - fit.fitted) / fit.spread
    slopes = np.column_stack([warp.slope(torch.tensor(w[:, at])) for at, warp in enumerate(warps)])
    densities = -(errors**2) / 2 - np.log(math.sqrt(math.tau) * fit.spread * scales * slopes)
    scores = np.where(y[:, None] == 0, log_ndtr(errors), densities).sum(0)
    scores[0] += _GAIN + _GAIN_A_ROW * len(y)
    scores[1:2] += _GAIN  # the plain logarithm
    best = int(scores.argmax())
    if not best and total * below_zero.mean() < _MISSING_NEGATIVES / (10 if is_skewed else 1):
        return None
    shift, scale = shifts[best] + scales[best] * latent[:, best].mean(), latent[:, best].std()
    return replace(warps[best], shift=float(shift), scale=float(scales[best] * scale))
