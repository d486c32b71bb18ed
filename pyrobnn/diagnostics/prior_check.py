"""Prior predictive checks: the data that a model expects before it has seen any."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field

from pyrobnn import seeds
from pyrobnn.arviz_compat import Array
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.diagnostics.chains.draws import Draws, collect
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference import fit
from pyrobnn.inference.method import Method
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN
from pyrobnn.models.display import Printed, Summary
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Posterior
from pyrobnn.settings import check

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS, _MAX_TARGETS = 500, 2**14
_TAIL = 0.01
_MIN_DRAWS = 100
_TOO_WIDE = 10.0
_RESCALE = "Standardise the data, or set the prior's scale, as in Isotropic(scale=...)."


@dataclass(frozen=True, repr=False)
class PriorCheck(Printed):
    """The real targets beside sets of targets that the prior made up for the same inputs.

    Attributes:
        observed: The real targets, (rows, ...), of at most 500 rows.
        replicated: The made-up ones, (draws, rows, ...).
        table: For each statistic of a set, the "observed" value, and the "low", "median" and
            "high" ones of the made-up sets: their 1st, 50th and 99th percentiles.
        warnings: Each way in which the prior is at odds with the data; empty if there is none.
    """

    observed: Array
    replicated: Array
    table: pd.DataFrame
    warnings: tuple[str, ...]

    def _summary(self) -> Summary:
        rows = [[str(name), *(f"{v:.4g}" for v in row)] for name, row in self.table.iterrows()]
        return Summary(
            f"Prior predictive: {len(self.replicated):,} draws on {len(self.observed):,} rows",
            () if self.warnings else ("The prior covers the data, and is not far too wide.",),
            self.warnings,
            [["statistic", *self.table.columns], *rows],
        )


def check_prior(
    model: BNN,
    data: Any,
    *,
    num_samples: int = 400,
    preprocessing: Preprocessing | None = None,
    seed: int = 0,
) -> PriorCheck:
    """Draw networks and noise from the priors, and compare their targets with the real ones.

    Nothing is trained. `Point()` and `Frozen()` weights keep the network's values.

    Args:
        model: A `BNN`.
        data: Labelled rows, as for `fit`, as is `preprocessing`.
        num_samples: How many sets of targets to make up; at least 100.
        seed: Chooses the draws.
    """
    import pandas as pd

    enough = Field(ge=_MIN_DRAWS, description=f"a whole number of at least {_MIN_DRAWS}")
    check("num_samples", num_samples, Annotated[int, enough])
    prior, draws = prior_draws(model, data, num_samples, preprocessing, seed)
    sets = np.concatenate([draws.observed[None], draws.replicated[0]]).reshape(num_samples + 1, -1)
    sets = sets[:, (sets[0] != prior.model.likelihood.ignore_index) & ~np.isnan(sets[0])]
    table = pd.DataFrame(
        {
            name: [values[0], *np.quantile(values[1:], [_TAIL, 0.5, 1 - _TAIL])]
            for name, values in _statistics(sets, prior.task).items()
        },
        index=["observed", "low", "median", "high"],
    ).T
    return PriorCheck(draws.observed, draws.replicated[0], table, _warnings(table, prior.task))


def prior_draws(
    model: BNN, data: Any, count: int, preprocessing: Preprocessing | None, seed: int
) -> tuple[Posterior, Draws]:
    """Return the prior with the face of a posterior, and its draws on a subset of the rows."""
    # `fit` checks the data, binds the model to them and converts units, whatever the method.
    prior = fit(
        model, data, _NoUpdate(), progress=False, distributed=False, preprocessing=preprocessing
    )
    x, y = prior.observed(data)
    max_rows = min(_MAX_ROWS, max(2, _MAX_TARGETS // y[0].numel()))
    draws = collect(prior, x, y, max_rows=max_rows, num_samples=count, seed=seed)
    if draws.replicated.dtype == np.int64:  # torch's counts wrap round at 2⁶³
        draws.replicated[draws.replicated <= -(2**62)] = 2**62
    return prior, draws


def _statistics(sets: Array, task: str) -> dict[str, Array]:
    if task == "regression":
        return {"mean": sets.mean(1), "s.d.": sets.std(1)}
    shares = [np.bincount(labels).max() / len(labels) for labels in sets]
    return {"share of the commonest class": np.array(shares)}


def _warnings(table: pd.DataFrame, task: str) -> tuple[str, ...]:
    sentences = []
    if task == "classification":
        # Chance alone makes a set less even than data that were balanced by design.
        row = table.iloc[0]
        if row["median"] > max(0.9, row["observed"] + 0.05):
            sentences.append(
                f"A typical network from the prior gives {row['median']:.0%} of the rows one "
                f"class, and the commonest real class has {row['observed']:.0%}. {_RESCALE}"
            )
        elif row["observed"] > row["high"]:
            sentences.append(
                f"The commonest class has {row['observed']:.0%} of the rows, and the prior "
                f"expects at most {row['high']:.0%}. Give the last bias a wider prior."
            )
        return tuple(sentences)
    mean, spread = table.loc["mean"], table.loc["s.d."]
    for name, row, below in (
        ("mean", mean, mean["observed"] < mean["low"]),
        ("s.d.", spread, False),
    ):
        if below or row["observed"] > row["high"]:
            sentences.append(
                f"The targets' {name} is {row['observed']:.3g}, but the prior expects "
                f"{row['low']:.3g} to {row['high']:.3g}. {_RESCALE}"
            )
    # A prior that is a few times too wide does no harm, since the data soon narrow it.
    if spread["median"] > _TOO_WIDE * spread["observed"] > 0:
        sentences.append(
            f"The prior's targets typically spread {spread['median'] / spread['observed']:.3g} "
            f"times as far as the real ones. {_RESCALE}"
        )
    return tuple(sentences)


class _Prior(Posterior):
    """Draws every site from its prior, a few networks at a time."""

    form = "prior"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem.model, problem.target_shape)
        self._sites = self.model.sites() + self.model.likelihood.sites(problem.probe.output)

    def start(self, index: int) -> Values:
        return self.model.network.state_dict({})

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        size = self._chunk_size()
        for at in range(0, count, size):
            shape = torch.Size([min(size, count - at)])
            with seeds.seeded(seed, "prior", at):
                values = {site.name: site.distribution.sample(shape) for site in self._sites}
            yield values


@dataclass(frozen=True, kw_only=True)
class _NoUpdate(Method):
    """The method that ignores the targets."""

    name = "prior"
    trains_points = trains_statistics = True  # nothing may be trained

    def check(self, model: BNN) -> None:
        model.require_network("check_prior")
        if not model.random_blocks():
            raise IncompatibleError(
                "Every prior is Point() or Frozen(), so there is no prior over networks to "
                "check. Give some layer a prior such as Isotropic()."
            )

    def revisits_data(self, problem: Problem) -> bool:
        return False

    def infer(self, problem: Problem) -> Posterior:
        return _Prior(problem)
