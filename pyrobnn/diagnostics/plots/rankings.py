"""Plots of the table that `compare` returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from pyrobnn import arviz_compat
from pyrobnn.diagnostics.plots import style
from pyrobnn.errors import SettingError

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes


def plot_ranking(
    table: pd.DataFrame, *, ax: Axes | None = None, colors: Mapping[str, str] | None = None
) -> Axes:
    """Plot each total log score less the best's, with the standard error of that difference."""
    table, palette = _ranked(table, colors)
    drawn, heights = arviz_compat.plot_compare(table, style.SCRATCH)
    ax = style.axes(ax)
    style.copy_marks(drawn, ax)
    ax.scatter(-table["elpd_diff"], heights, 60, palette, zorder=5)
    ax.set_yticks(heights, [style.literal(name, 28) for name in table.index])
    half = (heights[0] - heights[1]) / 2
    ax.set(xlabel="Total log score, less the best's", ylim=(heights[-1] - half, heights[0] + half))
    return ax


def plot_stacking(
    table: pd.DataFrame, *, ax: Axes | None = None, colors: Mapping[str, str] | None = None
) -> Axes:
    """Plot each posterior's share in the mixture that predicts the compared rows best."""
    table, palette = _ranked(table, colors)
    ax = style.axes(ax)
    bars = ax.barh(range(len(table)), table["weight"], 0.55, color=palette)
    ax.bar_label(bars, [f"{abs(weight):.0%}" for weight in table["weight"]], padding=4)
    ax.set_yticks(range(len(table)), [style.literal(name, 28) for name in table.index])
    ax.set(xlim=(0, 1.1), ylim=(len(table) - 0.5, -0.5), xlabel="Stacking weight")
    ax.xaxis.set_major_formatter("{x:.0%}")
    return ax


def _ranked(
    table: pd.DataFrame, colors: Mapping[str, str] | None
) -> tuple[pd.DataFrame, list[str]]:
    if not {"elpd", "elpd_diff", "dse", "weight"} <= set(getattr(table, "columns", ())):
        raise SettingError("table must be the DataFrame that `compare(posts, data)` returns.")
    table = table.dropna(subset="elpd").sort_values("elpd_diff", kind="stable")
    if len(table) < 2:
        raise SettingError("A ranking needs at least two posteriors with a finite log score.")
    palette = style.colors(table.index) | dict(colors or {})
    return table, [palette[name] for name in table.index]
