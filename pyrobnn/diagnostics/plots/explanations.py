"""Plots of what a posterior says about its data: effects, importances and residuals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyrobnn.data.inputs.arguments import take
from pyrobnn.data.tables.columns import as_days, holds_dates
from pyrobnn.data.tables.partition import times_of
from pyrobnn.data.tables.surrogate import some_rows
from pyrobnn.diagnostics.explaining.inputs import effects, feature_importance
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.errors import IncompatibleError
from pyrobnn.posterior import Posterior
from pyrobnn.settings import check_choice

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes

_MOST_POINTS, _RUNS = 2000, 16


def plot_effects(
    post: Posterior, data: Any, column: Any = None, *, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Plot one input column's `effects` with their 90% band. Left out, it is the most important."""
    if column is None:
        column = feature_importance(post, data, seed=seed).index[0]
    ax, found = style.axes(ax), effects(post, data, columns=[column], seed=seed)
    handles = draw_effect(ax, found)
    if len(handles) > 1:
        style.legend(ax, handles, found["class"].unique())
    ax.set_xlabel(style.literal(column))
    return ax


def plot_residuals(
    post: Posterior,
    data: Any,
    against: str = "prediction",
    *,
    ax: Axes | None = None,
    seed: int = 0,
) -> Axes:
    """Plot a regression's errors against its "prediction" or the table's "time".

    The line is their running mean, and the band that of the 90% intervals.
    """
    check_posterior(post)
    check_choice("against", against, ("prediction", "time"))
    (x, y), table, ax = post.observed(data), post.preprocessing, style.axes(ax)
    if post.task != "regression" or y[0].numel() > 1:
        raise IncompatibleError("Residuals are for a regression with one target.")
    rows = some_rows(len(y), _MOST_POINTS)
    x = table.frame(x).iloc[rows] if table else take(x, torch.from_numpy(rows))
    prediction = post.predict(x, seed=seed)
    parts = y[rows], prediction.mean, *prediction.interval(0.9)
    seen, mean, low, high = (part.double().flatten().numpy(force=True) for part in parts)
    along, label = mean, "Prediction"
    if against == "time":
        if table is None or table.time is None:
            raise IncompatibleError("The posterior's table has no time column.")
        cells, label = table.find(x, table.time), table.time
        along = times_of(cells)
        if holds_dates(cells):
            along = as_days(cells, label, next(c.order for c in table.columns if c.name == label))
            _as_dates(ax)
    known = np.flatnonzero(~np.isnan(along + seen))
    runs = np.array_split(known[np.argsort(along[known])], np.clip(len(known) // 15, 1, _RUNS))
    middle, center, below, above = (
        [values[run].mean() for run in runs]
        for values in (along, seen - mean, low - mean, high - mean)
    )
    ax.fill_between(middle, below, above, color=style.ACCENT, alpha=0.15, linewidth=0)
    ax.scatter(along, seen - mean, 6, style.MUTED, alpha=0.45, linewidths=0, rasterized=True)
    ax.axhline(0, color=style.INK, linewidth=0.7)
    ax.plot(middle, center, color=style.ACCENT)
    ax.set(xlabel=style.literal(label), ylabel="Actual less predicted")
    return ax


def draw_effect(ax: Axes, found: pd.DataFrame) -> list[Any]:
    """Draw one column's rows of `effects`; return a handle for each class."""
    import pandas as pd

    classes = found.get("class", pd.Series("", found.index))
    handles, colors = [], style.colors(classes.unique())
    for label, rows in found.groupby(classes, sort=False):
        values, color = rows["value"].infer_objects(), colors[label]
        effect, low, high = (rows[name].to_numpy(float) for name in ("effect", "lower", "upper"))
        if values.dtype.kind in "Ob":
            order = np.argsort(effect) if len(colors) == 1 else np.arange(len(rows))
            places = np.arange(len(rows))
            ax.hlines(places, low[order], high[order], color, linewidth=4, alpha=0.35)
            handles += ax.plot(effect[order], places, "o", color=color, markersize=4)
            ax.set_yticks(places, [style.literal(value, 20) for value in values.iloc[order]])
            ax.set_ylim(-0.6, len(rows) - 0.4)
            ax.axvline(0, color=style.MUTED, linewidth=0.7)
            continue
        if values.dtype.kind == "M":
            _as_dates(ax)
        along = values.dt.total_seconds() if values.dtype.kind == "m" else values
        ax.fill_between(along, low, high, color=color, alpha=0.2, linewidth=0)
        handles += ax.plot(along, effect, ".-", color=color, markersize=4)
        ax.axhline(0, color=style.MUTED, linewidth=0.7)
    return handles


def draw_importance(ax: Axes, found: pd.DataFrame) -> None:
    """Draw the rows of `feature_importance` as bars, each with two standard errors."""
    places = -np.arange(len(found))
    ax.barh(places, found["importance"], 0.65, color=style.ACCENT)
    ax.errorbar(
        found["importance"], places, xerr=2 * found["se"], fmt="none", color=style.INK, lw=1
    )
    ax.set_yticks(places, [style.literal(name, 28) for name in found.index])


def _as_dates(ax: Axes) -> None:
    from matplotlib import dates

    ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=6))
    ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
