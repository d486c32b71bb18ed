"""The search for one number."""

from collections.abc import Callable

_LONGEST_GRID = 32


def minimize_on_grid(
    loss: Callable[[float], float],
    grid: list[float],
    tolerance: float | None = None,
    *,
    extend: bool = False,
) -> float:
    """Find the best point of an even grid, and refine it between its neighbours.

    With `extend`, the grid grows at either end for as long as that end is the best.
    """
    from scipy.optimize import minimize_scalar

    losses = [loss(point) for point in grid]
    while extend and len(grid) < _LONGEST_GRID and losses[-1] < min(losses[:-1]):
        grid = [*grid, 2 * grid[-1] - grid[-2]]
        losses.append(loss(grid[-1]))
    while extend and len(grid) < _LONGEST_GRID and losses[0] < min(losses[1:]):
        grid = [2 * grid[0] - grid[1], *grid]
        losses.insert(0, loss(grid[0]))
    best = losses.index(min(losses))
    bounds = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    options = {"xatol": tolerance or (grid[1] - grid[0]) / 20}
    refined = minimize_scalar(loss, bounds=bounds, options=options)
    return float(refined.x) if refined.fun < losses[best] else grid[best]
