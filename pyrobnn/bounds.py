"""PAC-Bayes bounds on an error rate. docs/certificates.md states them with their conditions.

Throughout, `error` is the Gibbs error on `num_data` independent rows: the error of a network drawn
from the posterior, averaged over draws. `kl` is the posterior's divergence, in nats, from a prior
that saw none of those rows. A bound fails with probability at most `delta`.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

_STAKES = 1 / (1 + np.exp(-np.linspace(-4, 4, 17)))
_MAX_RATE = 1e3


def bernoulli_kl(first: float, second: float) -> float:
    """Return the divergence kl(first ‖ second) between two coins."""
    pairs = [(p, q) for p, q in ((first, second), (1 - first, 1 - second)) if p > 0]
    return sum(p * math.log(p / q) if q > 0 else math.inf for p, q in pairs)


def kl_inverse(error: float, budget: float) -> float:
    """Return the largest v with kl(error ‖ v) ≤ budget, rounded upwards."""
    if not error < 1:
        return 1.0
    return _least_rejected(lambda value: bernoulli_kl(error, value) > budget, error)


def complexity(kl: float, num_data: int, delta: float) -> float:
    """Return (kl + ln(2 √N / δ)) / N. Maurer (2004) proves the bounds that use it for N ≥ 8."""
    return (kl + math.log(2 * math.sqrt(num_data) / delta)) / num_data


def kl_bound(error: float, kl: float, num_data: int, delta: float) -> float:
    """Return the PAC-Bayes-kl bound, kl⁻¹(error, complexity)."""
    return kl_inverse(error, complexity(kl, num_data, delta))


def mcallester(error: float, kl: float, num_data: int, delta: float) -> float:
    """Return error + √(complexity / 2), which is never below `kl_bound`."""
    return error + math.sqrt(complexity(kl, num_data, delta) / 2)


def catoni(
    error: float, kl: float, num_data: int, delta: float, rate: float | None = None
) -> float:
    """Return (1 - exp(-c · error - (kl + ln(1 / δ)) / N)) / (1 - exp(-c)), for c = `rate`.

    It is a bound only for a rate fixed in advance. Left out, the rate is the best one for these
    numbers, and the result serves as an objective alone.
    """
    budget = (kl - math.log(delta)) / num_data
    if rate is None:
        return kl_inverse(error, budget)
    return math.expm1(-rate * error - budget) / math.expm1(-rate)


def catoni_rate(error: float, kl: float, num_data: int, delta: float) -> float:
    """Return the rate at which `catoni` is least, or 1000 if it goes on falling."""
    least = catoni(error, kl, num_data, delta)
    if not 0 < error < least < 1:
        return _MAX_RATE
    return min(math.log(least / (1 - least) * (1 - error) / error), _MAX_RATE)


def mean_upper_bound(values: Sequence[float], delta: float) -> float:
    """Bound the common mean μ of independent `values` in [0, 1], with probability 1 - δ.

    For a stake λ in (0, 1), let W(m) = Π (1 - λ + λ (1 - value) / (1 - m)). Its factors are
    independent and positive, and have mean 1 at m = μ. So W(μ), averaged over a fixed list of
    stakes, has mean 1, and by Markov's inequality it reaches 1 / δ with probability at most δ.
    Since W rises with m, μ otherwise lies below the m at which it does. Unlike Hoeffding's, this
    margin shrinks with the spread of the values, down to about ln(1 / δ) / len(values).
    """
    gains = 1 - np.asarray(values, dtype=np.float64)[:, None]

    def rejected(mean: float) -> bool:
        logs = np.log1p(_STAKES * (gains / (1 - mean) - 1)).sum(0)
        return bool(np.logaddexp.reduce(logs) >= math.log(len(_STAKES) / delta))

    return _least_rejected(rejected, 0.0)


def _least_rejected(rejected: Callable[[float], bool], low: float) -> float:
    """Bisect [low, 1], and return the upper end, which errs on the safe side."""
    high = 1.0
    while high - low > 1e-13:
        middle = (low + high) / 2
        low, high = (low, middle) if rejected(middle) else (middle, high)
    return high
