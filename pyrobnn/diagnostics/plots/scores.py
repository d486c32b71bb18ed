"""Plots of scored predictions: calibration, risk, shift and unfamiliar inputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.comparison import check_posts
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.scores.calibration import coverage_range
from pyrobnn.diagnostics.scores.evaluation import Scores, check_posterior, doubt, evaluate, score
from pyrobnn.diagnostics.scores.selective import Errors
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
DOUBTS = {
    "entropy": "entropy",
    "mutual_information": "mutual information",
    "epistemic_std": "epistemic s.d.",
}
_CURVE_POINTS = 200


def plot_calibration(
    posts: Mapping[str, Posterior], data: Any, *, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Plot accuracy against confidence, or the coverage of intervals against their level."""
    scores, colors, ax = _score(posts, data, seed), style.colors(posts), style.axes(ax)
    handles = [draw_calibration(ax, scores[n], colors[n], band=len(posts) == 1) for n in posts]
    style.legend(ax, handles, list(posts))
    return ax


def plot_risk_coverage(
    posts: Mapping[str, Posterior], data: Any, *, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Plot the RMSE or the error rate on the surest rows, against the share of rows kept.

    Rows are ordered by predictive variance, or by the probability of the top class. A dashed
    line is the risk that the posterior expects itself.
    """
    scores, colors, ax = _score(posts, data, seed), style.colors(posts), style.axes(ax)
    errors = {name: scored.errors for name, scored in scores.items() if scored.errors is not None}
    handles = [draw_risk_coverage(ax, errors[name], colors[name]) for name in posts]
    ax.set_ylim(bottom=0)
    style.legend(ax, handles, list(posts))
    return ax


def plot_ood(
    post: Posterior, data: Any, x_out: Any, *, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Plot histograms of entropy or epistemic s.d. on familiar rows and on unfamiliar inputs."""
    check_posterior(post)
    inside, outside = (doubt(post.predict(x, seed=seed)) for x in (post.observed(data)[0], x_out))
    ax = style.axes(ax)
    style.legend(ax, draw_doubt(ax, inside, outside, style.ACCENT), ["Familiar", "Unfamiliar"])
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
    check_some(posts)
    curves: dict[str, list[float]] = {name: [] for name in posts}
    for name, post in posts.items():
        for data in shifts.values():
            scores = evaluate(post, data, seed=seed)
            check_choice("score", score, scores)
            curves[name].append(scores[score])
    ax = style.axes(ax)
    handles = draw_curves(ax, list(shifts), curves, style.colors(posts))
    ax.set_ylabel(LABELS.get(score, score.capitalize()))
    style.legend(ax, handles, list(posts))
    return ax


def draw_calibration(ax: Axes, scores: Scores, color: str, *, band: bool = True) -> Any:
    """Draw one calibration curve, with the 99% range of a calibrated model if `band`."""
    rows = scores.rows
    ax.plot([0, 1], [0, 1], color=style.MUTED, linewidth=0.8, linestyle=style.DASHED, zorder=1)
    if (bins := scores.reliability) is not None:
        stated, observed = bins.confidence, bins.accuracy
        share = bins.count / bins.count.sum()
        if band:
            counts = np.ceil(share * rows - 1e-9).astype(int)
            pairs = zip(stated.clip(1e-9, 1 - 1e-9), counts, strict=True)
            low, high = np.transpose([coverage_range(*pair) for pair in pairs])
            ax.vlines(stated, low, high, color=style.FAINT, linewidth=7, zorder=0)
        ax.scatter(stated, observed, 10 + 110 * np.sqrt(share), color, zorder=3, clip_on=False)
        (line,) = ax.plot(stated, observed, color=color, linewidth=1, alpha=0.6)
        ax.set(xlabel="Stated confidence", ylabel="Share right")
    else:
        stated = np.linspace(0, 1, 41)
        observed = scores.coverage(stated)
        if band:
            ranges = [(0, 0), *(coverage_range(level, rows) for level in stated[1:-1]), (1, 1)]
            ax.fill_between(stated, *np.transpose(ranges), color=style.FAINT, linewidth=0, zorder=0)
        (line,) = ax.plot(stated, observed, color=color, linewidth=2)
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


def draw_risk_coverage(ax: Axes, errors: Errors, color: str) -> Any:
    """Draw the actual and the expected risk, from the surest twentieth of the rows to all."""
    actual, expected = errors.risks()
    rows = len(actual)
    kept = np.unique(np.linspace(max(1, rows // 20), rows, _CURVE_POINTS).round().astype(int))
    ax.plot(kept / rows, expected[kept - 1], color=color, linewidth=0.9, linestyle=style.DASHED)
    (line,) = ax.plot(kept / rows, actual[kept - 1], color=color, linewidth=2)
    ax.set(xlabel="Share of rows kept", ylabel="RMSE" if errors.squared else "Error rate")
    ax.set_xlim(0, 1.02)
    return line


def draw_doubt(
    ax: Axes, inside: Mapping[str, Array], outside: Mapping[str, Array], color: str
) -> list[Any]:
    """Draw the first measure of doubt on familiar rows, in grey, and on unfamiliar ones."""
    measure, shapes = next(iter(inside)), []
    top = max(np.quantile(side[measure], 0.99) for side in (inside, outside)) or 1.0
    for values, fill in ((inside[measure], style.MUTED), (outside[measure], color)):
        counts, edges = np.histogram(values.clip(0, top), bins=30, range=(0, top))
        shapes.append(ax.stairs(counts / len(values), edges, fill=True, color=fill, alpha=0.55))
    ax.set(xlabel=DOUBTS[measure].capitalize(), ylabel="Share of rows")
    return shapes


def check_some(posts: Mapping[str, Posterior]) -> None:
    """Raise unless `posts` names at least one posterior."""
    check_posts(posts)
    if not posts:
        raise SettingError("There is nothing to plot; give posteriors as {'name': post}.")


def _score(posts: Mapping[str, Posterior], data: Any, seed: int) -> dict[str, Scores]:
    check_some(posts)
    rows = {name: post.observed(data) for name, post in posts.items()}
    return {name: score(posts[name].predict(x, seed=seed), y) for name, (x, y) in rows.items()}
