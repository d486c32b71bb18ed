"""Scores on known and on new groups of rows, for a table in which a column names groups."""

from pyrobnn.diagnostics.plots.scores import LABELS
from pyrobnn.diagnostics.reporting.parts import Cell, Evidence, Section, Table, Text, number
from pyrobnn.diagnostics.scores.groups import score_groups

ORDER = 12

_SHOWN = {"regression": ("nll", "rmse", "coverage"), "classification": ("nll", "accuracy", "ece")}


def build(evidence: Evidence) -> Section | None:
    """Return the section, if the training rows were given and the table has groups."""
    by_entry = [
        (entry, kind, scores)
        for entry in evidence.entries
        for kind, scores in score_groups(
            entry.post, evidence.scored, evidence.train, seed=evidence.seed
        ).items()
    ]
    if not by_entry:
        return None
    best = by_entry[0][0]
    shown, name = _SHOWN[best.post.task], getattr(best.post.preprocessing, "group", "")
    rows = [
        [evidence.method(entry), Cell(kind, "words"), number(scores["rows"], 0)]
        + [number(scores[score]) for score in shown]
        for entry, kind, scores in by_entry
    ]
    reading = Text(
        f"The column {name!r} names groups of rows. Known groups have other rows among the "
        f"training rows, and new groups have none. Go by the kind that you will predict; the "
        f"ranking mixes both."
    )
    figures = [
        f"on {kind}, {' and '.join(f'{LABELS[s]} {number(scores[s])}' for s in shown[1:])}"
        for entry, kind, scores in by_entry
        if entry is best
    ]
    table = Table(["Method", "Tested on", "Rows", *(LABELS[score] for score in shown)], rows)
    sentence = f"By {name!r}, {best.name} scores: {'; '.join(figures)}."
    return Section("Known and new groups", [reading, table], sentences=[sentence])
