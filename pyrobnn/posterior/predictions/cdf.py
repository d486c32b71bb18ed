"""Quantiles and the CRPS of distributions that are known only by their CDF."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_FARTHEST = 700.0  # sinh overflows soon after
_FREE_STEPS, _MOST_STEPS = 3, 200
_TAIL = 1e-4  # the CRPS squares what lies beyond
_NODES, _CELLS = 24, 48


@dataclass(frozen=True)
class CDF:
    """The distributions of many entries.

    All searches and integrals run along u, where y = center + width · sinh(u). That is fine in the
    bulk and reaches any tail in a few steps.

    Attributes:
        at: Returns P(Y ≤ y) for each entry.
        with_density: Returns that and its derivative; `None` for a distribution on whole numbers.
        center: Roughly the middle of each distribution.
        width: Roughly its spread.
        finest: The shortest distance over which its density changes much, if not `width`.
        differentiable: Whether quantiles should carry gradients, which costs one more pass.
    """

    at: Callable[[Tensor], Tensor]
    with_density: Callable[[Tensor], tuple[Tensor, Tensor]] | None
    center: Tensor
    width: Tensor
    finest: Tensor | None = None
    differentiable: bool = False

    def quantile(self, q: float) -> Tensor:
        """Return the least y with P(Y ≤ y) ≥ q."""
        y = self._search(q)
        if self.with_density is None or not self.differentiable:
            return y
        below, density = self.with_density(y)  # y moves so as to keep P(Y ≤ y) as it is
        return y - (below - below.detach()) / density.detach().where(density > 0, math.inf)

    @torch.no_grad()
    def _search(self, q: float) -> Tensor:
        """Newton's method on the probit of P(Y ≤ y), which is nearly linear, within a bracket.

        A step that leaves the bracket, or is not half as long as the last, gives way to bisection.
        Two or three passes are the rule.
        """
        eps, goal = (
            torch.finfo(self.center.dtype).eps,
            torch.special.ndtri(self.width.new_tensor(q)),
        )
        finest = self.width if self.finest is None else self.finest
        y = self._point(goal.asinh())
        high = last = torch.full_like(y, math.inf)
        low, answer, done = -high, y, torch.zeros_like(y, dtype=torch.bool)
        for turn in range(_MOST_STEPS):
            below, density = self.with_density(y) if self.with_density else (self.at(y), None)
            short = below < q
            low, high = y.where(short, low), high.where(short, y)
            probit = torch.special.ndtri(below)
            if density is None:
                step = ((goal - probit) * self.width).trunc()
                step = torch.where(short, step.clamp_min(1), step.clamp_max(-1))
                best, ends = high, high - low <= (4 * eps * y.abs()).clamp_min(1)
            else:
                step = (goal - probit) * normal_density(probit) / density
                near = step.abs() <= math.sqrt(eps) * finest  # which leaves an error of about eps
                best, ends = (y + step).where(near, y), near | ((below - q).abs() <= 4 * eps * q)
                ends |= high - low <= 4 * eps * (y.abs() + finest)
            answer, done = answer.where(done, best), done | ends
            if done.all():
                break
            cautious = self._between(low, high)
            inside = (low < y + step) & (y + step < high)
            inside &= (high - low).isfinite() | (step.abs() < (cautious - y).abs())
            takes = inside & ((step.abs() <= last / 2) | (turn < _FREE_STEPS))
            new = (y + step).where(takes, cautious).where(~done, y)
            y, last = new, (new - y).abs()
        return answer

    def _between(self, low: Tensor, high: Tensor) -> Tensor:
        """Return the middle of a bracket along u, or a point well beyond its one finite end."""
        left, right = (((end - self.center) / self.width).asinh() for end in (low, high))
        u = ((left + right) / 2).where(high.isfinite(), left + 1 + left.abs() / 2)
        u = u.where(low.isfinite(), right - 1 - right.abs() / 2)
        farthest = min(_FARTHEST, math.log(torch.finfo(u.dtype).max) - 8)
        y = self._point(u.clamp(-farthest, farthest))
        y = y.where(~(right - left < 1e-3), (low + high) / 2)  # where u is the coarser
        return y if self.with_density else y.floor().clamp(low + 1, high - 1)

    @torch.no_grad()
    def crps(self, y: Tensor) -> Tensor:
        """Return the integral of F² below `y` and of (1 - F)² from there on."""
        split = ((y - self.center) / self.width).asinh()
        low, high = self._bracket(_TAIL, -1), self._bracket(1 - _TAIL, 1)
        low, high, total = low.minimum(split), high.maximum(split), torch.zeros_like(y)
        if self.with_density is None:
            rules = [self._cells(low, split, y, 0), self._cells(split, high, y, 1)]
        else:  # the integrand jumps at y, and changes fastest at the centre
            edges = low, split.clamp_max(0), split.clamp_min(0), high
            rules = [self._nodes(start, stop) for start, stop in itertools.pairwise(edges)]
        for rule in rules:
            for point, weight in zip(*rule, strict=True):
                total += weight * (self.at(point) - (point >= y).to(y)).square()
        return total

    def _nodes(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor]:
        """Gauss-Legendre points and weights."""
        rule = np.polynomial.legendre.leggauss(_NODES)
        nodes, weights = (start.new_tensor(part).reshape(-1, *[1] * start.ndim) for part in rule)
        u = torch.lerp(start, stop, (nodes + 1) / 2)
        return self._point(u), weights * (stop - start) / 2 * self.width * u.cosh()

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
        return y.floor() if self.with_density is None else y


def normal_density(z: Tensor) -> Tensor:
    """Return the density of the standard normal."""
    return (-0.5 * z.square()).exp() / math.sqrt(math.tau)


def weighted(weights: Tensor, values: Tensor) -> Tensor:
    """Average along the first axis, under weights that need to sum to 1 only roughly.

    Weights with more than one axis differ from row to row.
    """
    if weights.ndim > 1:
        return (weights.to(values.dtype) * values).sum(0) / weights.sum(0, dtype=values.dtype)
    return torch.tensordot((weights.double() / weights.double().sum()).to(values.dtype), values, 1)
