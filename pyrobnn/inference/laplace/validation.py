"""Tuning a Laplace posterior by what it predicts, where the evidence alone is not enough."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from pyrobnn.data.inputs import take
from pyrobnn.data.rows import Batch, Rows
from pyrobnn.inference.laplace.expansion import Expansion, Tuned
from pyrobnn.network.probe import probe
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.gaussian import MAX_OUTPUTS, Predictive
from pyrobnn.posterior.links import spread_cost

Build = Callable[[Tuned], GaussianPosterior]

_VALID_ROWS, _TRAINING_ROWS = 2000, 600
_PROJECTION_BUDGET = 2**27
_NOISE_GRID, _RATIO_GRID = [-2.0, -1, 0, 1, 2, 3], [-6.0, -3, 0, 3, 6, 9, 12]


def tune_on_rows(build: Build, start: Tuned, free: Tensor, rows: Rows, batch_size: int) -> Tuned:
    """Minimise the held-out NLL over one factor on the `free` precisions and one on the noise.

    Args:
        build: Makes the posterior for a candidate.
        start: The evidence's optimum, whose ratios between layers are kept.
        free: Which blocks' precisions may change.
        rows: The held-out rows, of which 2000 at most are used.
        batch_size: For reading them.
    """
    first = build(start)
    score = _Rows(first, rows, _VALID_ROWS, batch_size).nll
    logs = {"ratio": 0.0, "noise": 0.0}

    def candidate(ratio: float, noise: float) -> Tuned:
        # At a fixed ratio of prior to noise, the two directions hardly interact.
        precision = start.precision * math.exp(ratio - 2 * noise)
        return Tuned(precision.where(free, start.precision), start.noise_factor * math.exp(noise))

    def search(name: str, grid: list[float]) -> None:
        logs[name] = _minimize(lambda at: score(build(candidate(**logs | {name: at}))), grid)

    for _ in range(2 if first.values and free.any() else 1):
        if first.values:
            search("noise", _NOISE_GRID)
        if free.any():
            search("ratio", _RATIO_GRID)
    return candidate(**logs)


def correct_for_softmax(
    build: Build,
    expansion: Expansion,
    start: Tuned,
    groups: Tensor,
    likelihood_temperature: float,
    rows: Rows,
    batch_size: int,
) -> Tuned:
    """Scale a classifier's curvature up to its average over the posterior, and retune the prior.

    At the mode, a confidently classified row has almost no curvature, yet it forbids large moves.
    So the Laplace posterior is too wide and its predictions are underconfident. The Gaussian that
    maximises the linearised network's ELBO has the curvature averaged over itself instead (Opper
    and Archambeau, 2009). We approximate that average by s · G, with one number s ≥ 1: the rate at
    which spread really costs the training rows log-likelihood, measured on up to 600 of them, over
    the rate tr(GΣ) / 2 that the expansion predicts. Where the expansion is exact, s = 1.
    """

    def plain(tuned: Tuned) -> GaussianPosterior:
        posterior = build(tuned)
        posterior.predictive = Predictive()
        return posterior

    tuned, some = start, _Rows(plain(start), rows, _TRAINING_ROWS, batch_size)
    for _ in range(6):
        posterior, old = plain(tuned), tuned.curvature_factor
        determined = expansion.sizes.sum() - tuned.precision @ posterior.covariance.block_traces()
        real = len(rows) * some.spread_cost(posterior) / likelihood_temperature
        factor = max(1.0, 2 * old * real / max(float(determined), 1e-3))
        if abs(math.log(factor / old)) < 0.1:
            break
        tuned = expansion.maximize_evidence(tuned, groups, likelihood_temperature / factor)
        tuned = tuned._replace(curvature_factor=factor)
    return tuned


def sampled_networks_underfit(posterior: GaussianPosterior, rows: Rows, batch_size: int) -> bool:
    """Tell whether drawn networks lose over half a nat a row on the linearised prediction."""
    batches, sampled = _some(rows, 200, batch_size), posterior.predictive
    losses = []
    for predictive in (sampled, replace(sampled, linearized=True)):
        posterior.predictive = predictive
        scores = [posterior.predict(x, num_samples=16).log_prob(y) for x, y in batches]
        losses.append(-float(torch.cat(scores).mean()))
    posterior.predictive = sampled
    return losses[0] > losses[1] + 0.5


class _Rows:
    """Some rows on which to score posteriors that share one mode and curvature.

    The network's share of the work is done once, if its result fits in memory.
    """

    def __init__(self, first: GaussianPosterior, rows: Rows, limit: int, batch_size: int) -> None:
        self._batches, self._count = _some(rows, limit, batch_size), min(limit, len(rows))
        self._linearization = first.linearization
        found = probe(first.model.network, take(self._batches[0][0], slice(2)))
        outputs, width = (
            found.output[0].numel(),
            min(found.activations, first.curvature.layout.size),
        )
        self._by_moments = first.predictive.linearized and outputs <= MAX_OUTPUTS
        small = self._count * outputs * width <= _PROJECTION_BUDGET
        self._projected = None
        if self._by_moments and (small or first.model.only_head_is_random(found)):
            project = first.curvature.project
            self._projected = [project(self._linearization, x) for x, _ in self._batches]

    def nll(self, posterior: GaussianPosterior) -> float:
        """Return the mean negative log predictive density."""
        total = 0.0
        for index, (x, y) in enumerate(self._batches):
            if self._by_moments:
                prediction = posterior.from_moments(*self._moments(posterior, index))
            else:
                prediction = posterior.predict(x)
            total -= float(prediction.log_prob(y).sum())
        return total / self._count

    def spread_cost(self, posterior: GaussianPosterior) -> float:
        """Return the mean over rows of `links.spread_cost`."""
        total, logits = 0.0, posterior.model.likelihood.logits
        for index, (x, _) in enumerate(self._batches):
            if self._by_moments:
                mean, covariance = self._moments(posterior, index)
                blocks = posterior.logit_covariance(mean, covariance)
                total += float(spread_cost(logits(mean).flatten(0, -2), blocks).sum())
            else:
                drawn = posterior.sample_functions(x, 8)
                mode = logits(self._linearization.output(x)).reshape(drawn.shape[1:])
                gap = drawn.softmax(-1) - (2 * mode - drawn).softmax(-1)
                total += float((gap * (drawn - mode)).sum()) / (4 * len(drawn))
        return total / self._count

    def _moments(self, posterior: GaussianPosterior, index: int) -> tuple[Tensor, Tensor]:
        if self._projected is not None:
            return posterior.covariance.moments(self._projected[index], dtype=torch.float64)
        x, _ = self._batches[index]
        return posterior.covariance.output_moments(self._linearization, x, dtype=torch.float64)


def _some(rows: Rows, limit: int, batch_size: int) -> list[Batch]:
    if len(rows) > limit:
        rows = rows.subset(
            torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:limit]
        )
    return list(rows.batches(batch_size))


def _minimize(loss: Callable[[float], float], grid: list[float]) -> float:
    """Find the best point of an even grid, and refine it between its neighbours."""
    from scipy.optimize import minimize_scalar

    losses = [loss(point) for point in grid]
    best = losses.index(min(losses))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    refined = minimize_scalar(loss, bounds=bounds, options={"xatol": (grid[1] - grid[0]) / 20})
    return float(refined.x) if refined.fun < losses[best] else grid[best]
