"""Tuning a Laplace posterior on a PAC-Bayes objective (Schnaus et al., 2023).

The 0-1 loss is at most the negative log-likelihood in bits. To second order around the mode, the
Gibbs error is then at most (Σ nll + tr(G Σ) / 2) / (N ln 2), which needs no pass over the data.
That is an approximation, so these objectives guide the tuning and certify nothing.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from pyrobnn import bounds
from pyrobnn.inference.calibration.search import minimize_on_grid
from pyrobnn.inference.laplace.expansion import Tuned
from pyrobnn.inference.laplace.tuning import Tuning
from pyrobnn.posterior.forms.gaussian import Predictive

BoundName: TypeAlias = Literal["mcallester", "catoni"]

_DELTA = 0.05
_GRID = [float(at) for at in range(-9, 16, 3)]
_WEIGHT_RANGE = 1e-3, 1e2
_SCALE_ROUNDS = 3


class Terms(NamedTuple):
    """The approximate Gibbs error and the KL divergence."""

    error: float
    kl: float


@dataclass(frozen=True)
class Objective:
    """A `BoundName` on `num_data` rows, each with `positions` labels."""

    name: str
    num_data: int
    positions: int = 1

    def error(self, nll: float) -> float:
        """Turn a summed negative log-likelihood into the error rate that it allows."""
        return nll / (self.num_data * self.positions * math.log(2))

    def value(self, terms: Terms) -> float:
        """Return the objective. Catoni's is flat once vacuous, so there McAllester's leads on."""
        loose = bounds.mcallester(*terms, self.num_data, _DELTA)
        if self.name == "mcallester":
            return loose
        tight = bounds.catoni(*terms, self.num_data, _DELTA)
        return tight if tight < 1 - 1e-9 else max(loose, 1.0)

    def weight(self, terms: Terms) -> float:
        """Return the λ for which λ · Σ nll + KL has the objective's slopes at `terms`."""
        if self.name == "catoni" and self.value(terms) < 1:
            rate = bounds.catoni_rate(*terms, self.num_data, _DELTA)
        else:
            rate = math.sqrt(8 * bounds.complexity(terms.kl, self.num_data, _DELTA))
        low, high = _WEIGHT_RANGE
        return min(max(rate / math.log(2), low), high) / self.positions

    def mode_weight(self, tuning: Tuning, tuned: Tuned) -> float:
        """Return λ for training the mode, whose own share of the KL stands for all of it."""
        expansion = tuning.expansion
        distance = float(tuned.precision @ expansion.squares) / 2
        return self.weight(Terms(self.error(-expansion.log_likelihood), distance))


def measure(objective: Objective, tuning: Tuning, tuned: Tuned, predictive: Predictive) -> Terms:
    """Return the terms of the posterior with these settings, from the expansion alone."""
    expansion, posterior = tuning.expansion, tuning.posterior(tuned, predictive)
    (diagonal, scale), covariance = posterior.precision_terms(), posterior.covariance
    traces = covariance.block_traces()
    curved = max(0.0, float(expansion.sizes.sum() - diagonal @ traces)) / scale  # tr(G Σ)
    kl = covariance.kl_divergence(tuned.precision, expansion.squares + traces)
    return Terms(objective.error(curved / 2 - expansion.log_likelihood), kl)


def scale_curvature(
    objective: Objective, tuning: Tuning, tuned: Tuned, start: Predictive, free: str | None
) -> tuple[Tuned, Predictive]:
    """Minimise the objective over the field `free` of `start`, and over the open prior scales.

    Among all Gaussians at the mode, λ · E nll + KL is least at the precision λ G + prior. So one
    factor on G for all layers loses nothing against an α, β and τ for each. That least value is
    minus the log evidence at the likelihood temperature 1 / λ, which therefore tunes the prior.
    """

    def search(tuned: Tuned) -> Predictive:
        if free is None:
            return start

        def at(log_factor: float) -> Predictive:
            return replace(start, **{free: getattr(start, free) * math.exp(log_factor)})  # type: ignore[arg-type]

        def loss(log_factor: float) -> float:
            return objective.value(measure(objective, tuning, tuned, at(log_factor)))

        return at(minimize_on_grid(loss, _GRID, 0.01))

    best = search(tuned)
    for _ in range(_SCALE_ROUNDS if tuning.free.any() else 0):
        weight = objective.weight(measure(objective, tuning, tuned, best))
        tuned = tuning.by_evidence(1 / weight)
        best = search(tuned)
    return tuned, best
