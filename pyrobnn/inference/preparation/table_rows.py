"""What a fit does for a table, before and after the method runs."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from pyrobnn.data.inputs.labels import paired
from pyrobnn.data.tables import imputation, outliers
from pyrobnn.data.tables.copula import Copula, spans
from pyrobnn.data.tables.partition import distinct_rows, groups_of, times_of
from pyrobnn.data.tables.preprocessing import Preprocessing, as_series, raw_pair
from pyrobnn.data.tables.resolution import recording_step
from pyrobnn.errors import PyroBNNWarning
from pyrobnn.inference.preparation.annotations import Annotations
from pyrobnn.inference.preparation.drift_forecast import learn_drifts
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN, Gaussian, Heteroscedastic, StudentT
from pyrobnn.models.likelihoods.mixture import MixtureDensity
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.tables.forecasting import learn_autocorrelation

_Marked = tuple[Any, Annotations]


def in_network_units(
    model: BNN, table: Preprocessing | None, pretrained: bool, *parts: Any
) -> tuple[BNN, Preprocessing | None]:
    """Standardise a given noise along with the target, or leave a target such as a count alone.

    A given noise scale is in the target's own units, and so rules out a warp. So does a network
    that was trained elsewhere, unless the preprocessing comes from a fit, and so does a negative
    target in one of the `parts` of the data.
    """
    if table is None:
        return model, None
    likelihood: Any = model.likelihood
    if not likelihood.standardizes:
        return model, replace(table, target_shift=0.0, target_scale=1.0, warp=None)
    kinds = Gaussian, Heteroscedastic, MixtureDensity, StudentT
    is_open = type(likelihood) in kinds and likelihood.scale is None
    pairs = (raw_pair(part) for part in parts if part is not None)
    is_open &= not any((table.observed(y) < 0).any() for _, y in pairs)
    has_variance = getattr(likelihood, "df", 3) > 2
    if not is_open or not has_variance or (pretrained and table.copula is None):
        table = replace(table, warp=None)
    if isinstance(likelihood, MixtureDensity):
        if likelihood.resolution is None:
            step = recording_step(table.observed(raw_pair(parts[0])[1]).numpy())
            likelihood = replace(likelihood, resolution=step)
        if table.warp and table.warp.knee:
            return model.replace(likelihood=replace(likelihood, logarithm=table.units)), table
    return model.replace(likelihood=likelihood.in_units_of(table.units[1])), table


def prepare(
    problem: Problem, table: Preprocessing | None, training: _Marked, validation: _Marked
) -> tuple[Problem, Preprocessing | None, list[str], list[str], list[Annotations]]:
    """Return the problem, the preprocessing to keep, notes, warnings and the rows' annotations.

    Its rows have no copies, no wild targets and no gaps, and it knows their times and groups.
    """
    (data, marks), (valid, valid_marks) = training, validation
    if table is None or any(column.kind == "words" for column in table.columns):
        return problem, table, [], [], [marks, valid_marks]
    train = _Part(problem.model, table, data, marks)
    copula = Copula.learn(table.columns, train.features, table.group)
    table = replace(table, copula=copula, drifts=(), autocorrelation=None)
    notes = []
    if table.warp is not None:
        scale = "is skewed, so it is modelled on a log scale, and " * bool(table.warp.knee)
        notes.append(f"{table.target!r} {scale}is never predicted below zero.")
    if train.copies:
        notes.append(f"{train.copies:,} rows are copies of others, and count once.")
    problem, doubts = replace(problem, rows=train.rows(copula)), train.warnings
    if valid is not None:
        other = _Part(problem.model, table, valid, valid_marks)
        valid_marks = valid_marks.of(other.kept)
        problem = replace(problem, valid=other.rows(copula))
        doubts += [f"In valid: {text}" for text in other.warnings]
    if (times := table.find(data[0], table.time)) is not None:
        problem = replace(problem, times=times_of(times)[train.kept])
    # Where the network reads the group, the noise is what is left within one, and only other rows
    # of the same groups can measure it.
    unread = any(c.name == table.group and not c.num_features for c in table.columns)
    if unread and (groups := table.find(data[0], table.group)) is not None:
        problem = replace(problem, groups=groups_of(groups)[train.kept])
    return problem, table, notes, doubts, [marks.of(train.kept), valid_marks]


def settle(posterior: Posterior, table: Preprocessing | None, data: Any) -> None:
    """Give the posterior its preprocessing, with what its errors say about later times."""
    posterior.preprocessing = table
    is_exact = posterior.record.censoring is None  # or the errors would not be known
    if table is not None and table.time is not None and table.copula is not None and is_exact:
        part = _Part(posterior.model, table, data, Annotations())
        drifts = learn_drifts(posterior, part.features, part.targets)
        posterior.preprocessing = table = replace(table, drifts=drifts)
        x, y = raw_pair(data)
        with warnings.catch_warnings(action="ignore", category=PyroBNNWarning):  # told already
            learned = learn_autocorrelation(
                posterior, table.frame(x).iloc[part.kept], as_series(y).iloc[part.kept]
            )
        posterior.preprocessing = replace(table, autocorrelation=learned)


class _Part:
    """The rows of a table that count: each observation once, unless its target is wild."""

    def __init__(self, model: BNN, table: Preprocessing, data: Any, marks: Annotations) -> None:
        data = paired(*data)
        self._model, self._table, frame = model, table, table.frame(data[0])
        (features, strange), observed = table.features(frame), table.observed(data[1]).numpy()
        extra = [part.reshape(len(part), -1).numpy() for part in marks.given]
        cells = {f"annotation {at}": c for at, c in enumerate(c for part in extra for c in part.T)}
        self.kept = distinct_rows(frame.assign(**cells) if cells else frame, observed)
        self.copies, self.warnings = len(frame) - len(self.kept), table.wild_cells(frame, strange)
        for column, span in spans(table.columns):
            # Forecasts start from the last time, which must not be a slip of the pen.
            if (
                column.name == table.time
                and (stray := outliers.stray_times(features[:, span[0]])).any()
            ):
                features[np.ix_(stray, span[: len(column.shifts)])] = np.nan
                self.warnings.append(
                    f"Column {column.name!r} has {outliers.point_out(frame.index, stray)}. "
                    f"Such times count as gaps; check them."
                )
        if model.likelihood.standardizes and (wild := outliers.wild(observed[self.kept])).any():
            marked = np.isin(np.arange(len(frame)), self.kept[wild])
            self.warnings.append(
                f"The target {table.target!r} has {outliers.point_out(frame.index, marked)}. "
                f"Such rows are left out; check them."
            )
            self.kept = self.kept[~wild]
        self.features, self.targets = features[self.kept], table.targets(data[1]).numpy()[self.kept]
        self._at_floor = (observed[self.kept] <= 0) & (table.warp is not None)

    def rows(self, copula: Copula) -> Any:
        """Return them whole, as the method reads them."""
        table, x, y = self._table, self.features, self.targets
        if len(y) >= imputation.FEWEST_ROWS:
            if self._at_floor.any():
                y = imputation.uncensor(x, y, self._at_floor)
            if np.isnan(x).any():
                level = y if table.classes or self._model.likelihood.standardizes else np.arcsinh(y)
                x = imputation.impute(table.columns, copula, x, level, len(table.classes or ()))
        return self._model.rows((torch.from_numpy(np.nan_to_num(x)), torch.from_numpy(y)))
