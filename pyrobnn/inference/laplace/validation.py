"""Tuning a Laplace posterior on held-out rows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyrobnn.data.rows import Rows
from pyrobnn.inference.laplace.expansion import Tuned
from pyrobnn.posterior import GaussianPosterior

_MAX_ROWS = 2000


def tune_on_rows(
    build: Callable[[Tuned], GaussianPosterior],
    start: Tuned,
    free: Tensor,
    rows: Rows,
    batch_size: int,
) -> Tuned:
    """Minimise the held-out NLL over one factor on the `free` precisions and one on the noise.

    Args:
        build: Makes the posterior for a candidate.
        start: The evidence's optimum, whose ratios between layers are kept.
        free: Which blocks' precisions may change.
        rows: The held-out rows, of which 2000 at most are used.
        batch_size: For reading them.
    """
    from scipy.optimize import minimize_scalar

    if len(rows) > _MAX_ROWS:
        rows = rows.subset(torch.arange(_MAX_ROWS) * len(rows) // _MAX_ROWS)
    batches, first = list(rows.batches(batch_size)), build(start)
    score = first.scorer(batches)

    def candidate(log_ratio: float, log_noise: float) -> Tuned:
        # At a fixed ratio of prior to noise, the two directions hardly interact.
        precision = (start.precision * math.exp(log_ratio - 2 * log_noise)).where(
            free, start.precision
        )
        return Tuned(precision, start.noise_factor * math.exp(log_noise))

    def search(loss: Callable[[float], float], grid: list[float]) -> float:
        losses = [loss(point) for point in grid]
        best = losses.index(min(losses))
        bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
        refined = minimize_scalar(loss, bounds=bounds, options={"xatol": (grid[1] - grid[0]) / 20})
        return float(refined.x) if refined.fun < losses[best] else grid[best]

    log_ratio = log_noise = 0.0
    for _ in range(2 if first.values and free.any() else 1):
        if first.values:
            log_noise = search(
                lambda at: score(build(candidate(log_ratio, at))), [-2, -1, 0, 1, 2, 3]
            )
        if free.any():
            log_ratio = search(
                lambda at: score(build(candidate(at, log_noise))), [-6, -3, 0, 3, 6, 9, 12]
            )
    return candidate(log_ratio, log_noise)
