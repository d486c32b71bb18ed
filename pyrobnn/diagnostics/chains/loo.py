"""Pareto-smoothed importance sampling: leave-one-out scores, and the influence of new rows.

Vehtari, Gelman and Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC".
"""

import math
from dataclasses import dataclass

import numpy as np

from pyrobnn import arviz_compat
from pyrobnn.arviz_compat import Array

MIN_DRAWS = 100
_SATURATED = 1e-6
_NUDGE = 1e-9


@dataclass(frozen=True)
class ParetoK:
    """The tail index of each row's importance weights.

    Attributes:
        values: k for each row: infinite where the fit failed, and NaN at a saturated row, to
            whose label every draw gives probability 1, so that its weights need no check.
        limit: The largest k that this many draws can bear, min(0.7, 1 − 1 / log10(draws)).
    """

    values: Array
    limit: float

    @property
    def num_bad(self) -> int:
        """The number of rows above the limit."""
        return int((self.values > self.limit).sum())

    @property
    def largest(self) -> float:
        """The largest k, or NaN if every row is saturated."""
        return float(np.fmax.reduce(self.values))


@dataclass(frozen=True)
class Loo:
    """PSIS-LOO on training rows.

    Attributes:
        log_score: Each row's log predictive density, as if it had been left out.
        p_loo: The in-sample log score less their sum: the effective number of parameters.
        pareto_k: Whether each row's estimate can be trusted.
    """

    log_score: Array
    p_loo: float
    pareto_k: ParetoK


def loo(log_likelihood: Array, efficiency: float = 1.0) -> Loo | None:
    """Estimate leave-one-out scores from the (chain, draw, row) log-likelihood of training rows.

    `efficiency` is ESS over the number of draws. Returns `None` with under `MIN_DRAWS` draws or
    a log-likelihood that is not finite.
    """
    count = log_likelihood.shape[0] * log_likelihood.shape[1]
    if count < MIN_DRAWS or not np.isfinite(log_likelihood).all():
        return None
    # The tail grows as efficiency falls; it must stay within the draws.
    efficiency = min(1.0, max(efficiency, MIN_DRAWS / count))
    log_score, k = arviz_compat.loo(untie(log_likelihood), efficiency)
    k = np.where(_saturated(log_likelihood), np.nan, np.where(np.isfinite(k), k, np.inf))
    in_sample = np.logaddexp.reduce(log_likelihood.reshape(count, -1)) - math.log(count)
    limit = min(0.7, 1 - 1 / math.log10(count))
    return Loo(log_score, float((in_sample - log_score).sum()), ParetoK(k, limit))


def influence(log_likelihood: Array, efficiency: float = 1.0) -> ParetoK | None:
    """Return the Pareto k of the weights p(y | draw), which would add a held-out row to the fit.

    LOO removes a row with their reciprocals. A large k here says that few draws explain the row.
    """
    result = loo(-log_likelihood, efficiency)
    return None if result is None else result.pareto_k


def untie(log_likelihood: Array) -> Array:
    """Lower tied rows of (chain, draw, row) by at most 1e-9 of their size, so that PSIS runs.

    ArviZ 1.x raises if a row's least likely draws are all equal. A saturated row, whose LOO
    score is exact, gets even steps and so a low k. Any other tie means repeated draws, from
    which LOO can learn nothing; it gets steps with a heavy tail, and so a k that ArviZ flags.
    """
    flat = log_likelihood.reshape(-1, log_likelihood.shape[-1])
    count = len(flat)
    if count < 5:
        return log_likelihood
    tied = np.isfinite(flat).all(axis=0) & ((flat == flat.min(axis=0)).sum(axis=0) >= 5)
    rank = np.arange(1.0, count + 1)[:, None]
    steps = np.where(_saturated(log_likelihood)[tied], rank / count, rank**-2)
    flat = flat.copy()
    flat[:, tied] -= _NUDGE * steps * np.maximum(1, np.abs(flat[:, tied]))
    return flat.reshape(log_likelihood.shape)


def _saturated(log_likelihood: Array) -> Array:
    return np.abs(log_likelihood).max(axis=(0, 1)) < _SATURATED
