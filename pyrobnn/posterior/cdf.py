"""Quantiles and the CRPS of distributions that are known only by their CDF."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_FARTHEST = 700.0  # sinh overflows soon after
_BISECTIONS, _MOST_BISECTIONS = 24, 70
_TAIL = 1e-4  # the CRPS squares what lies beyond
_NODES, _CELLS = 24, 48


@dataclass(frozen=True)
class CDF:
    """The distributions of many entries, in float64.

    All searches and integrals run along u, where y = center + width · sinh(u). That is fine in the
    bulk and reaches any tail in a few steps.

    Attributes:
        at: Returns P(Y ≤ y) for each entry.
        density: Returns its derivative; `None` for a distribution on whole numbers.
        center: Roughly the middle of each distribution.
        width: Roughly its spread.
    """

    at: Callable[[Tensor], Tensor]
    density: Callable[[Tensor], Tensor] | None
    center: Tensor
    width: Tensor

    def quantile(self, q: float) -> Tensor:
        """Return the least y with P(Y ≤ y) ≥ q."""
        with torch.no_grad():
            low, high = self._bracket(q, -1), self._bracket(q, 1)
            for _ in range(_BISECTIONS if self.density else _MOST_BISECTIONS):
                if self.density is None and (self._point(high) - self._point(low) <= 1).all():
                    break
                middle = (low + high) / 2
                below = self.at(self._point(middle)) < q
                low, high = middle.where(below, low), high.where(below, middle)
            low, high = self._point(low), self._point(high)
            if self.density is None:
                return high
            density = self.density(high).nan_to_num(0).clamp_min(1e-300)
        # One Newton step finishes the search and carries gradients.
        step = (q - self.at(high)) / density
        return high + step.where(step.abs() <= 2 * (high - low), 0)

    @torch.no_grad()
    def crps(self, y: Tensor) -> Tensor:
        """Return the integral of F² below `y` and of (1 - F)² from there on."""
        split = ((y - self.center) / self.width).asinh()
        low, high = self._bracket(_TAIL, -1), self._bracket(1 - _TAIL, 1)
        total = torch.zeros_like(y)
        for start, stop, goal in ((low.minimum(split), split, 0), (split, high.maximum(split), 1)):
            rule = (
                self._cells(start, stop, y, goal)
                if self.density is None
                else self._nodes(start, stop)
            )
            for point, weight in zip(*rule, strict=True):
                total += weight * (self.at(point) - goal).square()
        return total

    def _nodes(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        """Gauss-Legendre points and weights, on either side of the centre."""
        rule = np.polynomial.legendre.leggauss(_NODES)
        nodes, weights = (start.new_tensor(part).reshape(-1, *[1] * start.ndim) for part in rule)
        middle = torch.zeros_like(start).clamp(start, stop)
        halves = ((start, middle), (middle, stop))
        u = torch.cat([torch.lerp(left, right, (nodes + 1) / 2) for left, right in halves])
        spans = torch.cat([weights * (right - left) / 2 for left, right in halves])
        return self._point(u), spans * self.width * u.cosh()

    def _cells(self, start: Tensor, stop: Tensor, y: Tensor, end: int) -> tuple[Tensor, Tensor]:
        """Runs of whole numbers, single ones unless the distribution is wide: middles and sizes."""
        steps = torch.linspace(0, 1, _CELLS + 1).to(start).reshape(-1, *[1] * start.ndim)
        edges = self._point(torch.lerp(start, stop, steps))
        edges = edges.maximum(y) if end else edges.minimum(y)
        edges[0 if end else -1] = y
        sizes, order = edges.diff(dim=0).sort(dim=0, descending=True)
        used = int((sizes > 0).sum(0).max())
        return (edges[:-1].gather(0, order) + (sizes - 1).clamp_min(0) / 2)[:used], sizes[:used]

    def _bracket(self, q: float, side: int) -> Tensor:
        """Return a u below (side -1) or at or above (side 1) each entry's quantile `q`."""
        reach = torch.ones_like(self.center)
        while True:
            short = (self.at(self._point(side * reach)) < q) == (side > 0)
            short &= reach < _FARTHEST
            if not short.any():
                return side * reach
            reach = (1.5 * reach + 0.5).clamp_max(_FARTHEST).where(short, reach)

    def _point(self, u: Tensor) -> Tensor:
        y = self.center + self.width * u.sinh()
        return y.floor() if self.density is None else y
