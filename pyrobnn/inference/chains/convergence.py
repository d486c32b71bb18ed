"""R-hat and effective sample size of what a network computes, not of its weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pyrobnn import arviz_compat
from pyrobnn.arviz_compat import Array

# The rule of ArviZ and Stan (Vehtari et al., 2021), and the looser one beyond which chains fail.
MAX_RHAT, MIN_ESS_PER_CHAIN = 1.01, 100
USABLE_RHAT, USABLE_ESS = 1.05, 100
MIN_LENGTH, NUM_PROBES = 8, 100


@dataclass(frozen=True)
class Mixing:
    """How the chains mixed in one quantity.

    A quantity with many columns is judged by the edge of its worst tenth: the very worst of a
    hundred noisy estimates would condemn even independent draws.

    Attributes:
        rhat: The 90th percentile of rank-normalised split R-hat over the columns.
        worst_rhat: Its largest value.
        ess_bulk: The 10th percentile of the bulk ESS.
        ess_tail: The 10th percentile of the tail ESS.
        worst: The column with the largest R-hat.
    """

    rhat: float
    worst_rhat: float
    ess_bulk: float
    ess_tail: float
    worst: int


@dataclass(frozen=True)
class Convergence:
    """The mixing of each quantity that varies, and a status.

    Attributes:
        status: "converged", with R-hat under 1.01 and bulk and tail ESS over 100 a chain; "nearly
            converged", short of that, but with R-hat up to 1.05 and a bulk ESS of 100 in all;
            "sparse", with less ESS; "unmixed", with a higher R-hat; "stuck", if a chain's
            predictions never change; "broken", with NaN or infinity; or "short", with too few draws
            to judge.
    """

    status: str
    mixing: dict[str, Mixing]
    num_chains: int
    length: int

    @property
    def rhat(self) -> float:
        """The largest R-hat of any quantity, or NaN."""
        return max((mixing.rhat for mixing in self.mixing.values()), default=float("nan"))

    @property
    def ess(self) -> float:
        """The smallest bulk ESS of any quantity, or NaN."""
        return min((mixing.ess_bulk for mixing in self.mixing.values()), default=float("nan"))

    @property
    def ess_tail(self) -> float:
        """The smallest tail ESS of any quantity, or NaN."""
        return min((mixing.ess_tail for mixing in self.mixing.values()), default=float("nan"))

    @property
    def needed_ess(self) -> int:
        """The bulk and tail ESS that converged chains exceed."""
        return MIN_ESS_PER_CHAIN * self.num_chains

    @property
    def shortfall(self) -> float:
        """How many times longer the chains must be to converge: ESS and 1 / (R-hat - 1) grow so."""
        if not math.isfinite(self.ess + self.ess_tail):
            return math.nan
        by_ess = self.needed_ess / max(1, min(self.ess, self.ess_tail))
        return max(by_ess, min(self.rhat - 1, 1) / (MAX_RHAT - 1))

    @property
    def usable(self) -> bool:
        """Whether the chains have converged, or nearly."""
        return self.status in ("converged", "nearly converged")


def convergence(quantities: Mapping[str, Array]) -> Convergence:
    """Judge Markov chains from (chain, draw, ...) arrays, one of them named "prediction"."""
    predictions = quantities["prediction"]
    chains, length = predictions.shape[:2]
    if length < MIN_LENGTH:
        return Convergence("short", {}, chains, length)
    if not all(np.isfinite(values).all() for values in quantities.values()):
        return Convergence("broken", {}, chains, length)
    if (predictions == predictions[:, :1]).all(axis=(1, 2)).any():
        return Convergence("stuck", {}, chains, length)
    by_name = {name: _mixing(values) for name, values in quantities.items()}
    mixing = {name: value for name, value in by_name.items() if value is not None}
    result = Convergence("converged", mixing, chains, length)
    if result.rhat > USABLE_RHAT:
        return replace(result, status="unmixed")
    if result.ess < USABLE_ESS:
        return replace(result, status="sparse")
    if result.rhat >= MAX_RHAT or min(result.ess, result.ess_tail) <= result.needed_ess:
        return replace(result, status="nearly converged")
    return result


def thin(size: int, limit: int | None) -> Array:
    """Pick at most `limit` of `size` indices, at random but always the same, in order."""
    if limit is None or size <= limit:
        return np.arange(size)
    return np.sort(np.random.default_rng(0).choice(size, limit, replace=False))


def split(values: Array) -> Array:
    """Return (chain, draw, ...) with a lone chain cut in two, so that it has a counterpart."""
    if len(values) > 1:
        return values
    half = values.shape[1] // 2
    return values[0, values.shape[1] - 2 * half :].reshape(2, half, *values.shape[2:])


def _mixing(values: Array) -> Mixing | None:
    values = split(values.reshape(*values.shape[:2], -1))
    # A constant, such as a fixed noise scale, would show an R-hat of NaN and a perfect ESS.
    varying = np.flatnonzero((values != values[:1, :1]).any(axis=(0, 1)))
    if not len(varying):
        return None
    columns = varying[thin(len(varying), NUM_PROBES)]
    rhat, bulk, tail = arviz_compat.convergence(values[..., columns])
    rhat = np.where(np.isnan(rhat), np.inf, rhat)
    return Mixing(
        rhat=float(np.quantile(rhat, 0.9, method="nearest")),
        worst_rhat=float(rhat.max()),
        ess_bulk=float(np.quantile(np.nan_to_num(bulk), 0.1, method="nearest")),
        ess_tail=float(np.quantile(np.nan_to_num(tail), 0.1, method="nearest")),
        worst=int(columns[rhat.argmax()]),
    )
