"""Trying again at a lower rate, when the rate that diverged was ours to choose."""

from collections.abc import Callable

from pyrobnn.errors import DivergenceError
from pyrobnn.posterior import Posterior

DIVERGED = "Training diverged"  # how the note begins
_ATTEMPTS, _FACTOR = 7, 4


def backing_off(fit: Callable[[float], Posterior], given: float | None, first: float) -> Posterior:
    """Return `fit(lr)` at the rate given, or else at the first of first / 4ᵏ that is stable.

    Each attempt starts from the beginning, so `fit` must leave its problem as it was.
    """
    if given is not None:
        return fit(given)
    for attempt in range(_ATTEMPTS):
        lr = float(f"{first / _FACTOR**attempt:.2g}")
        try:
            posterior = fit(lr)
        except DivergenceError as error:
            last = str(error)
            continue
        if attempt:
            note = f"{DIVERGED} at lr={first:g}, so it backed off to lr={lr:g}."
            posterior.record = posterior.record.noting(note)
        return posterior
    raise DivergenceError(
        f"Training diverged at every rate from {first:g} down to {lr:g}, so the rate is not the "
        f"cause. Look in the network and the likelihood for an operation whose value or gradient "
        f"is not finite on these rows, such as a root or logarithm of 0."
    ) from DivergenceError(last)
