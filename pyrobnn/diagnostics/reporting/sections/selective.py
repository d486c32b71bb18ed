"""Risk-coverage curves: the error that is left when a method sets aside the rows it doubts."""

import math

from pyrobnn.diagnostics.plots.scores import draw_risk_coverage
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    Evidence,
    Gallery,
    Section,
    Table,
    Text,
    column,
    three_figures,
)

ORDER = 24

_KEPT = (1.0, 0.9, 0.75, 0.5)
_FEWEST_ROWS = 10


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are posteriors and enough rows for a curve."""
    entries = evidence.entries
    if not entries or len(entries[0].scores.log_score) < _FEWEST_ROWS:
        return None
    regression = entries[0].post.task == "regression"
    risk = "RMSE" if regression else "error rate"
    axes, curves = [panel(evidence.size(2.3)) for _ in entries], []
    for ax, entry in zip(axes, entries, strict=True):
        assert entry.scores.errors is not None
        draw_risk_coverage(ax, entry.scores.errors, evidence.colors[entry.name])
        curves.append(entry.scores.errors.risks()[0])
    top, pictures = max(ax.get_ylim()[1] for ax in axes), []
    for ax, entry in zip(axes, entries, strict=True):
        ax.set_ylim(0, top)
        pictures.append(picture(ax, f"Risk and coverage of {entry.name}", evidence.method(entry)))
    values = [[curve[math.ceil(kept * len(curve)) - 1] for curve in curves] for kept in _KEPT]
    values.append([curve.mean() for curve in curves])
    form = three_figures(values[0]) if regression else "{:.1%}".format
    cells = [column(curve, min, form) for curve in values]
    headers = ["Method", "All rows", *(f"Surest {kept:.0%}" for kept in _KEPT[1:]), "Area"]
    reading = Text(
        f"Suppose that a method answers only for the rows it is surest of, and passes the rest "
        f"on. The curve is its {risk} on those rows, and the dashed line what it expects itself. "
        f"A curve that falls to the left means that it knows where it errs; a flat one, that its "
        f"doubt is no guide. The area is the curve's mean height, and lower is better."
    )
    table = Table(headers, list(zip(map(evidence.method, entries), *cells, strict=True)))
    return Section("Abstaining", [reading, Gallery(pictures, evidence.columns), table])
