"""The calibration stage: the scales under which a posterior predicts held-out rows best.

A classifier gets a factor on its mean logits, which is temperature scaling (Guo et al., 2017) for
one network. A regression gets one on its spread and one on its noise. The logarithm of each has
the prior N(0, 0.7²), so that a few easy rows cannot send it to infinity.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from pyrobnn.inference.calibration.held_out import HeldOut, total_nll
from pyrobnn.inference.calibration.search import minimize_on_grid
from pyrobnn.posterior.base import Scales

_GRID = [-1.5, -0.75, 0, 0.75, 1.5]
_SPREADS, _HARMLESS = (1.0, 0.5, 0.25, 0.1, 0.03), 0.002  # the latter in nats a row


def calibrate(members: Sequence[HeldOut]) -> Scales:
    """Return the best scales for the average of posteriors that held out the same rows."""
    best = best_noise_and_spread if members[0].readout.is_regression else best_mean
    return best(lambda scales: total_nll([member.under(scales) for member in members]))


def best_mean(loss: Callable[[Scales], float]) -> Scales:
    """Minimise a summed negative log score over the factor on the mean."""
    best = minimize_on_grid(
        lambda at: loss(Scales(math.exp(at))) + at**2, _GRID, 0.002, extend=True
    )
    return Scales(math.exp(best))


def best_noise_and_spread(loss: Callable[[Scales], float]) -> Scales:
    """Likewise. Rows tell these two's shares poorly, so the prior also holds for their ratio."""
    from scipy.optimize import minimize

    def penalized(logs: np.ndarray) -> float:
        noise, spread = map(float, logs)
        total = loss(Scales(1.0, math.exp(spread), math.exp(noise)))
        return total + noise**2 + spread**2 + (noise - spread) ** 2

    options = {"initial_simplex": [[0, 0], [0.3, 0], [0, 0.3]], "xatol": 0.02, "fatol": 0.05}
    noise, spread = minimize(penalized, [0.0, 0.0], method="Nelder-Mead", options=options).x
    return Scales(1.0, math.exp(spread), math.exp(noise))


def widest_harmless(loss: Callable[[float], float], rows: float) -> float:
    """Return the largest factor up to 1 on a spread whose summed `loss` is next to the best.

    Doubt shows its worth on rows unlike these, so it is kept wherever it costs them nothing.
    """
    losses = [loss(factor) for factor in _SPREADS]
    limit = min(losses) + _HARMLESS * rows
    return next(factor for factor, total in zip(_SPREADS, losses, strict=True) if total <= limit)
