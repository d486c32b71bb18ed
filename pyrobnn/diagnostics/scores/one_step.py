"""Scores of forecasts that are made one step ahead, knowing every earlier target."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrobnn.data.tables.partition import groups_of, times_of
from pyrobnn.data.tables.preprocessing import raw_pair
from pyrobnn.diagnostics.scores.evaluation import score
from pyrobnn.posterior import Posterior

_HISTORY = 5000  # the latest training rows


class OneStep(NamedTuple):
    """The forecasts, and their scores with "persistence_rmse", that of repeating the last value."""

    prediction: Any
    summary: dict[str, float]


def one_step(post: Posterior, data: Any, train: Any, seed: int = 0) -> OneStep | None:
    """Forecast each row of `data` from the rows before it, if the posterior can use those."""
    table = post.preprocessing
    if table is None or table.autocorrelation is None:
        return None
    pairs = [raw_pair(part) for part in (train, data) if part is not None]
    x = pd.concat([table.frame(x) for x, _ in pairs], ignore_index=True)
    y = pd.Series(np.concatenate([table.observed(y).numpy() for _, y in pairs]))
    times, first = times_of(table.find(x, table.time)), len(y) - len(pairs[-1][1])
    if not (table.drifts[0].horizons(table.features(x[first:])[0]) > 0).any():
        return None
    rows = np.append(np.argsort(times[:first], kind="stable")[-_HISTORY:], np.arange(first, len(y)))
    x, y, times, is_new = x.iloc[rows], y.iloc[rows], times[rows], rows >= first
    prediction = post.forecast(x, y, rows=is_new, seed=seed)
    summary = score(prediction, y[is_new].to_numpy(), with_doubt=False).summary
    groups = table.find(x, table.group)
    keys = [np.zeros(len(y)) if groups is None else groups_of(groups), times]
    last = y.groupby(keys).mean().groupby(level=0).shift().reindex(pd.MultiIndex.from_arrays(keys))
    errors = pd.Series((y.to_numpy() - last.to_numpy())[is_new])
    return OneStep(prediction, summary | {"persistence_rmse": float((errors**2).mean() ** 0.5)})
