"""The search for one number."""

import math
from collections.abc import Callable

_LOGIT_GRID = [-1.5, -0.75, 0, 0.75, 1.5]


def minimize_on_grid(
    loss: Callable[[float], float], grid: list[float], tolerance: float | None = None
) -> float:
    """Find the best point of an even grid, and refine it between its neighbours."""
    from scipy.optimize import minimize_scalar

    losses = [loss(point) for point in grid]
    best = losses.index(min(losses))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    options = {"xatol": tolerance or (grid[1] - grid[0]) / 20}
    refined = minimize_scalar(loss, bounds=bounds, options=options)
    return float(refined.x) if refined.fun < losses[best] else grid[best]


def best_logit_scale(total_nll: Callable[[float], float]) -> float:
    """Return the best factor on logits, given the summed NLL of held-out rows under any factor.

    A N(0, 0.7²) prior on its logarithm keeps a few easy rows from sending it to infinity.
    """
    return math.exp(minimize_on_grid(lambda at: total_nll(math.exp(at)) + at**2, _LOGIT_GRID))
