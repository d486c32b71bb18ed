"""Plots of a sensitivity sweep."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.plots.scores import LABELS, draw_curves
from pyrobnn.diagnostics.sweeps.sensitivity import hyperparameters, scores, tradeoff
from pyrobnn.errors import SettingError
from pyrobnn.settings import check_choice

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes


def plot_sweep(sweep: xr.Dataset, by: str, *, score: str = "nll", ax: Axes | None = None) -> Axes:
    """Plot a score against the shift, a line for each value of `by`, averaged over the others."""
    values = _one_model(sweep, by, score)
    ax = style.axes(ax)
    _legend(ax, by, draw_sweep(ax, values, by))
    return ax


def plot_tradeoff(sweep: xr.Dataset, by: str, *, ax: Axes | None = None) -> Axes:
    """Plot each setting's NLL on the first test set against that on the rest, coloured by `by`."""
    if _one_model(sweep, by, "nll").sizes["shift"] < 2:
        raise SettingError("A trade-off needs a sweep over at least two test sets.")
    ax = style.axes(ax)
    _legend(ax, by, draw_tradeoff(ax, tradeoff(sweep), by))
    return ax


def draw_sweep(ax: Axes, values: xr.DataArray, by: str | None) -> dict[Any, str]:
    """Draw one model's scores, and return the colour of each value of `by`."""
    means = values.mean([dim for dim in values.dims if dim not in ("shift", by)])
    curves = {"all": means} if by is None else {v: means.sel({by: v}) for v in means[by].values}
    colors = _colors(list(curves))
    draw_curves(ax, means["shift"].values.tolist(), curves, colors)
    ax.set_ylabel(LABELS.get(str(values.name), str(values.name)))
    return colors


def draw_tradeoff(ax: Axes, settings: pd.DataFrame, by: str) -> dict[Any, str]:
    """Draw one model's rows of `tradeoff`, and return the colour of each value of `by`."""
    groups, frontier = dict(list(settings.groupby(by))), settings[settings["frontier"]]
    colors = _colors(list(groups))
    ax.plot(frontier["reference"], frontier["shifted"], color=style.INK, linewidth=0.8, zorder=0)
    for value, group in groups.items():
        ax.scatter(group["reference"], group["shifted"], 22, colors[value], alpha=0.8)
    low, high = settings["reference"].min(), settings["reference"].max()
    if low > 0 and high > 10 * low:
        ax.set_xscale("log", subs=[2, 5])
        ax.xaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}")
    ax.set(xlabel="NLL on the first test set", ylabel="Mean NLL on the others")
    return colors


def spell(value: Any) -> str:
    """Write a value of the grid."""
    return f"{value:g}" if isinstance(value, float) else str(value)


def _one_model(sweep: xr.Dataset, by: str, score: str) -> xr.DataArray:
    values = scores(sweep, score)
    check_choice("by", by, hyperparameters(sweep))
    if values.sizes["model"] > 1:
        first = values["model"].values.tolist()[0]
        raise SettingError(f"The sweep has several models; pick one: sweep.sel(model={first!r}).")
    return values


def _colors(values: list[Any]) -> dict[Any, str]:
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    if any(isinstance(value, str) for value in values):
        return style.colors(sorted(values))
    ramp = colormaps["viridis"](np.linspace(0.88, 0.05, len(values)))
    return dict(zip(sorted(values), map(to_hex, ramp), strict=True))


def _legend(ax: Axes, by: str, colors: dict[Any, str]) -> None:
    from matplotlib.lines import Line2D

    dots = [Line2D([], [], color=color, marker="o", linestyle="") for color in colors.values()]
    style.legend(ax, dots, [f"{by} = {spell(value)}" for value in colors])
