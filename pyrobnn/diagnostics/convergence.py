"""R-hat and effective sample size of what a network computes, not of its weights."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pyrobnn.diagnostics import adapter
from pyrobnn.diagnostics.draws import NUM_PROBES, thin
from pyrobnn.diagnostics.metrics import Array

MAX_RHAT = 1.05
MIN_ESS = 100
MIN_LENGTH = 8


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
        status: "converged"; "short", with too few draws to judge; "broken", with NaN or
            infinity; "stuck", if a chain's predictions never change; "unmixed", by R-hat; or
            "sparse", by ESS.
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
    found = {name: _mixing(values) for name, values in quantities.items()}
    mixing = {name: value for name, value in found.items() if value is not None}
    status = "converged"
    if any(value.rhat > MAX_RHAT for value in mixing.values()):
        status = "unmixed"
    elif any(value.ess_bulk < MIN_ESS for value in mixing.values()):
        status = "sparse"
    return Convergence(status, mixing, chains, length)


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
    rhat, bulk, tail = adapter.convergence(values[..., columns])
    rhat = np.where(np.isnan(rhat), np.inf, rhat)
    return Mixing(
        rhat=float(np.quantile(rhat, 0.9, method="nearest")),
        worst_rhat=float(rhat.max()),
        ess_bulk=float(np.quantile(np.nan_to_num(bulk), 0.1, method="nearest")),
        ess_tail=float(np.quantile(np.nan_to_num(tail), 0.1, method="nearest")),
        worst=int(columns[rhat.argmax()]),
    )
