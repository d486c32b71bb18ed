"""The prediction of a target that was modelled through a `Warp`, in the target's own units."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.special import stdtr
from torch import Tensor
from torch.special import log_ndtr, ndtr

from pyrobnn.data.tables.warp import Warp
from pyrobnn.posterior.predictions.multimodal import Multimodal
from pyrobnn.posterior.predictions.normals import Normals
from pyrobnn.posterior.predictions.regression import RegressionPrediction

_HERMITE, _LEGENDRE, _PRECISIONS = 24, 12, 64
_SURPRISE = 1e-4  # the least chance that a score allows a zero, and a negative target
_BREAKS = (1e-5, 0.05, 0.5, 0.95, 1 - 1e-5)


def warped(base: RegressionPrediction, warp: Warp) -> RegressionPrediction:
    """Return the prediction of y = warp.inverse(warp.shift + warp.scale · z), in float64.

    Zero has the probability of all that lies below the warp's floor. So `log_prob` is a log
    probability at zero, and a log density above it. Nothing lies below zero, but one stray
    target must not decide a mean score. So `log_prob` gives zero at least 10⁻⁴, and spreads as
    much again below it, as a half-Cauchy with the targets' typical spread.

    Args:
        base: The prediction of z, in the network's units: a mixture of normals or of Student's t.
        warp: From there to the target.
    """

    def through(block: Any) -> Any:
        if isinstance(block, Multimodal):
            return replace(block, flat=through(block.flat))
        return Warped(block, warp, None if isinstance(block, Normals) else block.likelihood.df)

    return base.rescaled(0.0, 1.0).with_blocks(map(through, base.blocks))


@dataclass(frozen=True)
class Warped:
    """The warped mixtures of some rows, with the methods of `Normals`.

    Attributes:
        base: Their mixtures of z, with one target a row.
        df: The degrees of freedom of Student's t, above 2, or `None` for normals.
    """

    base: Any
    warp: Warp
    df: float | None
    is_discrete = False

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, rows: slice) -> "Warped":
        return replace(self, base=self.base[rows])

    @property
    def row_size(self) -> int:
        return 2 * self.base.row_size

    @property
    def weights(self) -> Tensor:
        return self.base.weights

    @classmethod
    def cat(cls, parts: Sequence["Warped"], axis: int) -> "Warped":
        return replace(parts[0], base=parts[0].base.cat([part.base for part in parts], axis))

    def average(self, values: Tensor) -> Tensor:
        return self.base.average(values)

    def moments(
        self, dtype: torch.dtype = torch.float64, split: bool = True
    ) -> tuple[Tensor, Tensor | float, Tensor]:
        loc, epistemic, noise = self._components()
        if self.df is None:
            mean, square = _normal_moments(self.warp, loc, (epistemic + noise).sqrt())
        else:  # a t is a normal whose precision is Gamma(df / 2, df / 2)
            reach = math.sqrt(4 / self.df)
            lowest = max(-200, -30 / (self.df - 2) - 6 * reach)
            logs = torch.linspace(lowest, 5 * reach, max(_PRECISIONS, round(-2 * lowest))).double()
            shares = (self.df / 2 * (logs - logs.exp())).softmax(0)
            mean, square = loc.new_zeros(2, *loc.shape)
            for share, log in zip(shares.tolist(), logs.tolist(), strict=True):
                given = _normal_moments(self.warp, loc, (noise * math.exp(-log)).sqrt())
                mean, square = mean + share * given[0], square + share * given[1]
        total, spread = (square - mean.square()).clamp_min(0), torch.zeros_like(mean)
        if split and epistemic.any():  # the errors of many components average out
            nodes, weights = np.polynomial.hermite_e.hermegauss(
                _HERMITE // (1 + 3 * (len(loc) > 16))
            )
            for node, weight in zip(nodes, weights / weights.sum(), strict=True):
                given = _normal_moments(self.warp, loc + node * epistemic.sqrt(), noise.sqrt())
                spread = spread + weight * (given[0] - mean).square()
        return mean, spread.minimum(total), (total - spread).clamp_min(0)

    def check(self, y: Tensor) -> None:
        """Any finite target is allowed."""

    def log_probs(self, y: Tensor) -> Tensor:
        densities = self.base.log_probs(self._z(y)) - self._slope(self._z(y)).log()[:, 0]
        if (zeros := y[:, 0] == 0).any():
            loc, epistemic, noise = (part[:, zeros, 0] for part in self._components())
            t = (self.warp.floor - loc) / (epistemic + noise).sqrt()
            densities[:, zeros] = (
                log_ndtr(t)
                if self.df is None
                else t.new_tensor(stdtr(self.df, t.numpy(force=True))).log()
            ).clamp_min(math.log(_SURPRISE))
        spread = self._slope(y.new_zeros(()))
        below = (2 * _SURPRISE / math.pi / spread).log() - (y[:, 0] / spread).square().log1p()
        return below.where(y[:, 0] < 0, densities).masked_fill(y[:, 0].isnan(), 0)

    def cumulative(self, y: Tensor) -> Tensor:
        return self.base.cumulative(self._z(y)).where(y >= 0, 0)

    def density(self, y: Tensor) -> Tensor:
        return (self.base.density(self._z(y)) / self._slope(self._z(y))).where(y > 0, 0)

    def quantile(self, q: float) -> Tensor:
        return self.warp.inverse(self.warp.shift + self.warp.scale * self.base.quantile(q))

    def crps(self, y: Tensor) -> Tensor:
        """Integrate (F - [y ≤ t])² dt along z, by Gauss-Legendre between the points of note."""
        z, breaks = self._z(y), [self.base.quantile(q).double() for q in _BREAKS]
        floor, bend = self._z(y.new_tensor([0.0, self.warp.knee]))
        bend = bend.expand_as(z).clamp(z.minimum(breaks[0]), z.maximum(breaks[-1]))
        edges, total = torch.stack([z, bend, *breaks]).sort(0).values.maximum(floor), (-y).relu()
        for low, high in itertools.pairwise(edges):
            for node, weight in zip(*np.polynomial.legendre.leggauss(_LEGENDRE), strict=True):
                at = torch.lerp(low, high, (node + 1) / 2)
                miss = self.base.cumulative(at) - (at >= z).double()
                total = total + weight / 2 * (high - low) * miss.square() * self._slope(at)
        return total

    def sample(self) -> Tensor:
        loc, epistemic, noise = self._components()
        if self.df is None:
            return self.warp.inverse(loc + (epistemic + noise).sqrt() * torch.randn_like(loc))
        t = torch.distributions.StudentT(loc.new_tensor(self.df), loc, noise.sqrt())
        return self.warp.inverse(t.sample())

    def _z(self, y: Tensor) -> Tensor:
        return (self.warp.forward(y) - self.warp.shift) / self.warp.scale

    def _slope(self, z: Tensor) -> Tensor:
        return self.warp.scale * self.warp.slope(self.warp.shift + self.warp.scale * z)

    def _components(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return each one's centre in w, the variance of that, and the noise's squared scale."""
        loc, epistemic, noise = self.base.moments(torch.float64)
        noise = noise if self.df is None else noise * (self.df - 2) / self.df
        shift, scale = self.warp.shift, self.warp.scale
        return (
            shift + scale * loc,
            scale**2 * (epistemic + 0 * loc),
            scale**2 * noise.expand_as(loc),
        )


def _normal_moments(warp: Warp, loc: Tensor, scale: Tensor) -> Tensor:
    """Return E[y] and E[y²] for w ~ N(loc, scale²), from partial normal and lognormal moments."""
    low, high = (warp.floor - loc) / scale, (warp.bend - loc) / scale
    above, density = ndtr(-high), (-high.square() / 2).exp() / math.sqrt(math.tau)
    slope = (warp.knee + warp.offset) * scale
    first = slope * (density - high * above)
    second = slope.square() * ((1 + high.square()) * above - high * density)
    mean, square = warp.knee * above + first, warp.knee * (warp.knee * above + 2 * first) + second
    if warp.knee:

        def power(k: int) -> Tensor:
            """E[exp(k w)] between the floor and the bend."""
            ends = [_log_partial(k, end, loc, scale).exp() for end in (low, high)]
            return ends[1] - ends[0]

        share, once, twice = power(0), power(1), power(2)
        mean = mean + once - warp.offset * share
        square = square + twice - warp.offset * (2 * once - warp.offset * share)
    return torch.stack([mean, square]).clamp_min(0)


def _log_partial(k: int, end: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    """Return log E[exp(k w); w < loc + end · scale], without overflow at any scale."""
    z = end - k * scale
    tail = k * (loc + end * scale) - end.square() / 2 + (torch.special.erfcx(-z / 2**0.5) / 2).log()
    return tail.where(z < 0, k * loc + (k * scale).square() / 2 + log_ndtr(z))
