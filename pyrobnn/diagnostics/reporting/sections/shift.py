"""Scores on test sets that drift away from the training data."""

import numpy as np

from pyrobnn.diagnostics.plots.scores import LABELS, draw_curves
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    Evidence,
    Gallery,
    Key,
    Part,
    Section,
    Table,
    Text,
    column,
)
from pyrobnn.diagnostics.scores.evaluation import evaluate
from pyrobnn.errors import DataError

ORDER = 60

_SHOWN = {"regression": ("nll", "rmse", "coverage"), "classification": ("nll", "accuracy", "ece")}


def build(evidence: Evidence) -> Section | None:
    """Return the section, if shifted test sets were given."""
    if not evidence.shifts:
        return None
    shifts, entries = list(evidence.shifts), evidence.entries
    by_method: dict[str, list[dict[str, float]]] = {entry.name: [] for entry in entries}
    for shift, data in evidence.shifts.items():
        try:
            for entry in entries:
                by_method[entry.name].append(evaluate(entry.post, data, seed=evidence.seed))
        except DataError as error:
            raise DataError(f"In shifts[{shift!r}]: {error}") from None
    pictures = []
    for score in _SHOWN[entries[0].post.task]:
        ax = panel()
        curves = {name: [scores[score] for scores in series] for name, series in by_method.items()}
        draw_curves(ax, shifts, curves, evidence.colors)
        ax.set_ylabel(LABELS[score])
        pictures.append(picture(ax, f"{LABELS[score]} against the shift"))
    nll = np.array([[scores["nll"] for scores in series] for series in by_method.values()])
    means, names = nll.mean(axis=1), [evidence.method(entry) for entry in entries]
    cells = [column(values.tolist(), min) for values in (*nll.T, means)]
    headers = [shift if isinstance(shift, str) else f"{shift}°" for shift in shifts]
    parts: list[Part] = [
        Text(
            "Every method grows less accurate as the test data drifts. One that knows this also "
            "grows less sure, so its NLL rises slowly and it stays calibrated."
        ),
        Key(names),
        Gallery(pictures),
        Table(["NLL", *headers, "Mean"], list(zip(names, *cells, strict=True))),
    ]
    best = int(np.nan_to_num(means, nan=np.inf).argmin())
    sentence = f"Under shift, {entries[best].name} has the lowest mean NLL, {means[best]:.3f}."
    return Section("Shift", parts, sentences=[sentence] if len(entries) > 1 else [])
