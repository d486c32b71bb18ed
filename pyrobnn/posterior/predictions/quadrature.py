"""Quadrature over one normal output, on an even grid or on one that gathers around a target."""

from collections.abc import Callable

import torch
from torch import Tensor

REACH = 6.0  # standard deviations, on either side
_FINEST = 1e-6  # standard deviations; the narrowest noise that a gathered grid resolves
_BISECTIONS = 24


def even_grid(count: int) -> tuple[Tensor, Tensor]:
    """Return points that stand for a standard normal, and their weights."""
    points = torch.linspace(-REACH, REACH, count, dtype=torch.float64)
    return points, (-points.square() / 2).softmax(0)


def gathered_grid(outputs: Tensor, below: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Move the points of even grids to where the likelihood of a target changes with the output.

    Noise that is narrower than an even grid's step falls between its points. The new points are
    even in u, where z = z* + c · sinh(u) and the target is the median at z*. Their spacing is then
    about a seventh of their distance from z*, which resolves both the noise and the normal.

    Args:
        outputs: Even grids, (grids, points, rows, ...), with one output a row.
        below: Maps outputs (grids, rows, ...) to the probability of a value up to the target.

    Returns:
        The new outputs and the logs of their weights, both shaped like `outputs`.
    """
    first, last = outputs[:, 0], outputs[:, -1]

    def at(z: Tensor) -> Tensor:
        return torch.lerp(first, last, (z / REACH + 1) / 2)

    with torch.no_grad():
        falls, middle = below(first) >= below(last), torch.zeros_like(first)
        for turn in range(1, _BISECTIONS + 1):
            middle += torch.where((below(at(middle)) > 0.5) == falls, REACH, -REACH) / 2**turn
        start, stop = (((end - middle) / _FINEST).asinh() for end in (-REACH, REACH))
        steps = torch.linspace(0, 1, outputs.shape[1]).to(outputs).view(-1, *[1] * first.ndim)
        u = torch.lerp(start, stop, steps)
        z = middle + _FINEST * u.sinh()
        log_weights = (u.cosh().log() - z.square() / 2).log_softmax(0)
    return at(z).transpose(0, 1), log_weights.transpose(0, 1)
