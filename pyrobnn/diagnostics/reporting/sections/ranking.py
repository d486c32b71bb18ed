"""The ranking by held-out log score, with cost, and ArviZ's comparison of the same scores."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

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

ORDER = 10

_GLOSSARY = {
    "regression": "RMSE is the error of the mean, and CRPS that of the whole distribution; both "
    "are in the target's units, and lower is better. Coverage is the share of targets inside the "
    "central 90% intervals, and width is their mean length.",
    "classification": "Brier is the squared error of the probabilities. ECE is the mean gap "
    "between confidence and accuracy over 15 bins. For both, lower is better.",
}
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
    others = [key for key in best.scores.summary if key != "nll"]
    gaps = zip(table["nll_diff"][1:], table["nll_diff_se"][1:], strict=True)
    columns: dict[str, Any] = {
        "Method": [evidence.method(entry) for entry in evidence.entries],
        "NLL": column(table["nll"].tolist(), min),
        "Behind the best": ["–", *(f"{number(gap)} ± {number(error)}" for gap, error in gaps)],
        **{
            LABELS[key]: column(table[key].tolist(), _BEST.get(key, min), _form(key, table[key]))
            for key in others
        },
        "Parameters": [number(count, 0) for count in table["parameters"]],
        "Fit time": [f"{seconds:,.1f} s" for seconds in table["seconds"]],
        "Gradient steps": [number(steps, 0) for steps in table["gradient_steps"]],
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
    if table["elpd"].notna().sum() > 1:
        parts += _comparison(evidence)
    return Section("Ranking", parts)


def _comparison(evidence: Evidence) -> list[Part]:
    size = WIDTH / 2, 0.75 + 0.37 * evidence.table["elpd"].notna().sum()
    ax, weights = (
        plot(evidence.table, ax=panel(size), colors=evidence.colors)
        for plot in (plot_ranking, plot_stacking)
    )
    return [
        Heading(Name("ArviZ's comparison")),
        Text(
            "`az.compare` on the same scores. Left: a bar that reaches the dashed line is within "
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
