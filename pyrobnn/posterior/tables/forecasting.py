"""Predictions for later times that also use the target's own past."""

from __future__ import annotations

from typing import Any

import numpy as np

from pyrobnn.data.inputs.labels import Labels, paired
from pyrobnn.data.tables import outliers
from pyrobnn.data.tables.autocorrelation import MOST_ROWS, Autocorrelation, Errors
from pyrobnn.data.tables.partition import groups_of
from pyrobnn.data.tables.preprocessing import Preprocessing, as_series
from pyrobnn.errors import DataError
from pyrobnn.posterior.tables import predicting
from pyrobnn.posterior.tables.unknowns import Predictor, Unknowns

_DRAWS = 64


def learn_autocorrelation(post: Predictor, x: Any, y: Any) -> Autocorrelation | None:
    """Learn from the errors on training rows, which must be distinct."""
    table = post.preprocessing
    if table is None or not table.drifts or not predicting.is_normal(post):
        return None
    rows = _in_order(table, x)[-MOST_ROWS:]
    errors = _errors(post, table.frame(x).iloc[rows], as_series(y).iloc[rows], 0)[0]
    is_plain = (errors.doubt == 0) & ~np.isnan(errors.values)
    errors = Errors(*(part[is_plain] for part in errors))
    # Errors on rows that the network has seen are smaller than those on new ones.
    size = min(np.square(errors.values).mean(), 1) ** 0.5 if len(errors.values) else 0
    return Autocorrelation.learn(errors._replace(values=errors.values / size)) if size else None


def forecast(post: Predictor, x: Any, y: Any, rows: Any, num_samples: int | None, seed: int) -> Any:
    """Do the work of `Posterior.forecast`."""
    table = post.preprocessing
    assert table is not None
    frame, targets = table.frame(x), as_series(paired(x, y)[1])
    if len(frame) != len(targets):
        raise DataError(f"x has {len(frame)} rows but y has {len(targets)}.")
    wanted = np.arange(len(frame))[slice(None) if rows is None else np.asarray(rows)]
    if not len(wanted):
        raise DataError("rows selects no row.")
    given = Unknowns(table, frame.iloc[wanted])
    if table.autocorrelation is not None and len(order := _in_order(table, frame)):
        errors, levels, scales = _errors(post, frame.iloc[order], targets.iloc[order], seed)
        means, variances, is_informed = table.autocorrelation.forecast(errors)
        moves = np.full((2, len(frame)), np.nan)
        moves[:, order] = levels + scales * means, np.sqrt(variances)
        moves[:, order[~is_informed | (errors.times <= 0)]] = np.nan
        follows = ~np.isnan(moves[0, wanted])
        given.offsets[0, follows, 0], given.factors[follows] = moves[:, wanted[follows]]
        given.offsets[1, follows] = 0
    prediction = predicting.from_unknowns(post, given, num_samples, seed)
    return prediction.labelled(Labels().at(frame.iloc[wanted]) if frame is x else Labels())


def _in_order(table: Preprocessing, x: Any) -> np.ndarray:
    """Return the numbers of the rows that have a time, sorted by group and then by time."""
    times = table.drifts[0].horizons(table.features(x)[0])
    order = np.lexsort((times, _series(table, x)))
    return order[~np.isnan(times[order])]


def _series(table: Preprocessing, x: Any) -> np.ndarray:
    import pandas as pd

    groups = table.find(x, table.group)
    return np.zeros(len(x)) if groups is None else pd.factorize(groups_of(groups))[0]


def _errors(post: Predictor, x: Any, y: Any, seed: int) -> tuple[Errors, np.ndarray, np.ndarray]:
    """Return sorted rows' errors with the clocks stopped, and their offsets and scales."""
    table = post.preprocessing
    assert table is not None
    given, drift = Unknowns(table, x), table.drifts[0]
    times = drift.horizons(table.features(x)[0])
    given.features, given.is_past = drift.stopped(given.features), np.zeros(len(x), bool)
    prediction = predicting.from_unknowns(post, given, _DRAWS, seed, raw=False)
    mean, own, noise = (
        part.double().numpy(force=True).reshape(-1)
        for part in (prediction.mean, prediction.epistemic_std, prediction.aleatoric_std)
    )
    # A gap's doubt is new in every row, and so the past cannot lessen it.
    scales = np.where(given.has_gaps, noise, np.hypot(own, noise))
    levels, spreads = drift.offsets(times.clip(0))[..., 0]
    values, known = np.full(len(x), np.nan), y.notna().to_numpy()
    if known.any():
        values[known] = table.targets(y[known]).numpy()
    values = (values - mean - levels) / scales
    if known.any():
        values[np.flatnonzero(known)[outliers.wild(values[known])]] = np.nan
    doubt = np.where(given.has_gaps, own / scales, 0) ** 2
    return Errors(_series(table, x), times, values, doubt, (spreads / scales) ** 2), levels, scales
