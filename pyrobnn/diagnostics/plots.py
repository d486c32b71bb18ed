"""Plots of predictions. Each draws on `ax`, or on a new figure, and returns the axes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.diagnostics import style
from pyrobnn.diagnostics.calibration import coverage_range
from pyrobnn.diagnostics.comparison import check_posts
from pyrobnn.diagnostics.loo import ParetoK
from pyrobnn.diagnostics.metrics import Array
from pyrobnn.diagnostics.scores import Scores, evaluate, score
from pyrobnn.errors import SettingError
from pyrobnn.posterior import Posterior
from pyrobnn.settings import check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LABELS = {
    "nll": "NLL",
    "accuracy": "Accuracy",
    "brier": "Brier",
    "ece": "ECE",
    "rmse": "RMSE",
    "crps": "CRPS",
    "coverage": "90% coverage",
    "width": "90% width",
}


def plot_calibration(
    posts: Mapping[str, Posterior], data: Any, *, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Plot accuracy against confidence, or the coverage of intervals against their level."""
    _check(posts)
    scores = {}
    for name, post in posts.items():
        x, y = post.observed(data)
        scores[name] = score(post.predict(x, seed=seed), y)
    colors, ax = style.colors(posts), style.axes(ax)
    handles = [draw_calibration(ax, scores[name], colors[name], band=False) for name in posts]
    style.legend(ax, handles, list(posts))
    return ax


def plot_shift(
    posts: Mapping[str, Posterior],
    shifts: Mapping[Any, Any],
    *,
    score: str = "nll",
    ax: Axes | None = None,
    seed: int = 0,
) -> Axes:
    """Plot one of `evaluate`'s scores against the shift, given as {angle or name: (x, y)}."""
    _check(posts)
    curves: dict[str, list[float]] = {name: [] for name in posts}
    for name, post in posts.items():
        for data in shifts.values():
            scores = evaluate(post, data, seed=seed)
            check_choice("score", score, scores)
            curves[name].append(scores[score])
    ax = style.axes(ax)
    handles = draw_curves(ax, list(shifts), curves, style.colors(posts))
    ax.set_ylabel(LABELS[score])
    style.legend(ax, handles, list(posts))
    return ax


def draw_calibration(ax: Axes, scores: Scores, color: str, *, band: bool = True) -> Any:
    """Draw one calibration curve, with the 99% range of a calibrated model if `band`."""
    rows = len(scores.log_score)
    ax.plot([0, 1], [0, 1], color=style.MUTED, linewidth=0.8, linestyle=(0, (4, 3)), zorder=1)
    if (bins := scores.reliability) is not None:
        stated, found = bins.confidence, bins.accuracy
        share = bins.count / bins.count.sum()
        if band:
            counts = np.ceil(share * rows - 1e-9).astype(int)
            pairs = zip(stated.clip(1e-9, 1 - 1e-9), counts, strict=True)
            low, high = np.transpose([coverage_range(*pair) for pair in pairs])
            ax.vlines(stated, low, high, color=style.FAINT, linewidth=7, zorder=0)
        ax.scatter(stated, found, 10 + 110 * np.sqrt(share), color, zorder=3, clip_on=False)
        (line,) = ax.plot(stated, found, color=color, linewidth=1, alpha=0.6)
        ax.set(xlabel="Stated confidence", ylabel="Share right")
    else:
        stated = np.linspace(0, 1, 41)
        found = scores.coverage(stated)
        if band:
            ranges = [(0, 0), *(coverage_range(level, rows) for level in stated[1:-1]), (1, 1)]
            ax.fill_between(stated, *np.transpose(ranges), color=style.FAINT, linewidth=0, zorder=0)
        (line,) = ax.plot(stated, found, color=color, linewidth=2)
        ax.set(xlabel="Level of the interval", ylabel="Share of targets inside")
    ax.set(xlim=(0, 1.02), ylim=(0, 1.02))
    return line


def draw_curves(
    ax: Axes, shifts: list[Any], curves: Mapping[Any, Any], colors: Mapping[Any, str]
) -> list[Any]:
    """Draw a line for each of `curves` against shifts that are angles, or else names."""
    if all(isinstance(shift, int | float | np.number) for shift in shifts):
        positions = np.asarray(shifts, dtype=float)
        ax.set_xlabel("Rotation (degrees)")
    else:
        positions = np.arange(len(shifts))
        ax.set_xticks(positions, [style.literal(shift, 16) for shift in shifts])
        ax.tick_params(axis="x", labelrotation=30 if len(shifts) > 3 else 0)
    order = np.argsort(positions)
    return [
        ax.plot(positions[order], np.asarray(values)[order], "o-", color=colors[name], ms=3)[0]
        for name, values in curves.items()
    ]


def draw_pareto_k(ax: Axes, k: ParetoK, color: str) -> None:
    """Draw each row's Pareto k and the limit; a k above 2, or infinite, is a triangle at 2."""
    rows, beyond = np.arange(len(k.values)), k.values > 2
    ax.scatter(rows[~beyond], k.values[~beyond], 6, color, linewidths=0, rasterized=True)
    ax.scatter(rows[beyond], np.full(beyond.sum(), 2), 12, color, marker="^", rasterized=True)
    ax.axhline(k.limit, color=style.INK, linewidth=0.8, linestyle=(0, (4, 3)))
    ax.set(xlabel="Rows checked", ylabel="Pareto k", ylim=(-0.6, 2.1))


def draw_doubt(ax: Axes, inside: Array, outside: Array, color: str) -> None:
    """Draw histograms of doubt on familiar rows, in grey, and on unfamiliar ones."""
    top = max(np.quantile(inside, 0.99), np.quantile(outside, 0.99)) or 1.0
    for values, fill in ((inside, style.MUTED), (outside, color)):
        counts, edges = np.histogram(values.clip(0, top), bins=30, range=(0, top))
        ax.stairs(counts / len(values), edges, fill=True, color=fill, alpha=0.55)
    ax.set_ylabel("Share of rows")


def _check(posts: Mapping[str, Posterior]) -> None:
    check_posts(posts)
    if not posts:
        raise SettingError("There is nothing to plot; give posteriors as {'name': post}.")
