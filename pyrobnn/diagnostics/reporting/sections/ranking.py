"""The ranking by held-out log score, with cost, and the stacking weights."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyrobnn.diagnostics.plots import LABELS, plot_ranking, plot_stacking
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Evidence,
    Gallery,
    Heading,
    Name,
    Part,
    Section,
    Table,
    Text,
    column,
    number,
    three_figures,
)
from pyrobnn.diagnostics.scores.metrics import standard_error

ORDER = 10

_GLOSSARY = {
    "regression": "RMSE is the error of the mean, and CRPS that of the whole distribution; both "
    "are in the target's units, and lower is better. Coverage is the share of targets inside the "
    "central 90% intervals, and width is their mean length.",
    "classification": "Brier is the squared error of the probabilities. ECE is the mean gap "
    "between confidence and accuracy over 15 bins. For both, lower is better.",
}
_BASELINES = (
    "The grey rows are baselines from scikit-learn, on the same columns. Part of the training rows "
    "chose the linear model's penalty and the number of trees."
)
_GREY = "#b9c0cc"
_BEST: dict[str, Any] = {
    "accuracy": max,
    "coverage": lambda values: min(values, key=lambda value: abs(value - 0.9)),
    "width": None,
}


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are posteriors."""
    if not evidence.entries:
        return None
    table, best = evidence.table, evidence.entries[0]
    rows = [(evidence.method(e), e.scores, e.post.record.seconds) for e in evidence.entries]
    rows += [(Name(one.name, _GREY), one.scores, one.seconds) for one in evidence.baselines]
    rows.sort(key=lambda row: (math.isnan(row[1].summary["nll"]), row[1].summary["nll"]))
    names, scores, seconds = zip(*rows, strict=True)
    figures = {key: [one.summary[key] for one in scores] for key in best.scores.summary}
    with np.errstate(invalid="ignore"):
        gaps = [scores[0].log_score - one.log_score for one in scores[1:]]
    columns: dict[str, Any] = {
        "Method": names,
        "NLL": column(figures.pop("nll"), min),
        "Behind the best": [
            "–",
            *(f"{number(g.mean())} ± {number(standard_error(g))}" for g in gaps),
        ],
        **{
            LABELS[key]: column(values, _BEST.get(key, min), _form(key, values))
            for key, values in figures.items()
        },
        "Fit time": [f"{spent:,.1f} s" for spent in seconds],
    }
    parts: list[Part] = [
        Text(
            "NLL, the negative log-likelihood, measures how surprised a method is by the true "
            "targets. Lower is better, and it rewards both accuracy and honest uncertainty. The "
            "± is the standard error of the difference, paired row by row."
        ),
        Table(list(columns), list(zip(*columns.values(), strict=True))),
        Text(_GLOSSARY[best.post.task], note=True),
    ]
    if evidence.baselines:
        parts.append(Text(_BASELINES, note=True))
    if table["elpd"].notna().sum() > 1 and evidence.preprocessing is None:
        parts += _comparison(evidence)
    return Section("Ranking", parts)


def _comparison(evidence: Evidence) -> list[Part]:
    size = WIDTH / 2, 0.75 + 0.37 * evidence.table["elpd"].notna().sum()
    ax, weights = (
        plot(evidence.table, ax=panel(size), colors=evidence.colors)
        for plot in (plot_ranking, plot_stacking)
    )
    return [
        Heading(Name("Gaps and stacking")),
        Text(
            "The same scores, summed. Left: a bar that reaches the dashed line is within "
            "one standard error of the best. Right: each method's share in the mixture that "
            "predicts these rows best. Shared weight means that they err on different rows."
        ),
        Gallery(
            [
                picture(ax, "Differences in total log score, with standard errors"),
                picture(weights, "Stacking weights"),
            ],
            columns=2,
        ),
    ]


def _form(key: str, values: Any) -> Callable[[float], str]:
    if key in ("accuracy", "coverage"):
        return lambda value: f"{value:.1%}"
    return number if key in ("brier", "ece") else three_figures(values)
