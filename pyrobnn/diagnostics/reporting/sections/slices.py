"""The groups of rows on which each posterior is worst calibrated."""

from typing import Any

from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.reporting.parts import Cell, Evidence, Section, Table, Text, number
from pyrobnn.diagnostics.reporting.verdict import Finding
from pyrobnn.diagnostics.scores.calibration import FALSE_ALARMS
from pyrobnn.diagnostics.slices import input_slices, rank_slices
from pyrobnn.models import Gaussian

ORDER = 22

_SHOWN = 3


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are held-out rows enough to cut."""
    entries = [entry for entry in evidence.entries if not entry.seen]
    by_input = input_slices(entries[0].post, evidence.data) if entries else []
    if entries and (screening := entries[0].screening) is not None:
        by_input = [(name, rule, picked[screening.kept]) for name, rule, picked in by_input]
    rows, findings, tried = [], [], 0
    for entry in entries:
        table = rank_slices(entry.post, entry.scores, by_input)
        worst = table[table["flagged"]] if table["flagged"].any() else table.head(1)
        shown = list(worst.drop_duplicates("feature").head(_SHOWN).itertuples())
        rows += [[evidence.method(entry), *_cells(piece)] for piece in shown]
        tried = max(tried, len(table))
        # A fault of the whole has been named already, and shows in most slices too.
        known = entry.miscalibration.label if entry.miscalibration else None
        new = [piece for piece in shown if piece.flagged and _fault(piece) != known]
        findings += [_finding(entry, piece) for piece in new[:1]]
    if not rows:
        return None
    reading = Text(
        "A method can be calibrated on average and still be too sure of one kind of row. Here "
        "the rows are cut by each input column, by the prediction and by its stated uncertainty, "
        "and each method's worst slices are listed."
    )
    note = Text(
        f"Of up to {tried:,} slices, some will look bad by luck. The p-values allow for that, so "
        f"a calibrated method has any slice flagged in at most {FALSE_ALARMS:.0%} of reports. "
        f"`diagnostics.worst_slices` lists them all.",
        note=True,
    )
    columns = ["Method", "Slice", "Rows", "Measure", "Stated", "Found", "p", "Standing"]
    return Section("Worst slices", [reading, Table(columns, rows), note], findings=findings)


def _cells(piece: Any) -> list[object]:
    return [
        Cell(piece.slice, "words"),
        number(piece.rows, 0),
        Cell(piece.measure, "words"),
        f"{piece.stated:.1%}",
        Cell(f"{piece.found:.1%}", "bad" if piece.flagged else ""),
        "< 0.001" if piece.p_value < 0.001 else number(piece.p_value),
        Cell(_fault(piece), "flag") if piece.flagged else Cell("no fault shown", "good"),
    ]


def _fault(piece: Any) -> str:
    return "overconfident" if piece.found < piece.stated else "underconfident"


def _finding(entry: Entry, piece: Any) -> Finding:
    where = f"On the {piece.rows:,} rows with {piece.slice.replace('`', chr(39))}"
    if entry.post.task == "regression":
        seen = f"its {piece.stated:.0%} intervals hold {piece.found:.1%} of the targets"
        is_even = type(entry.post.model.likelihood) is Gaussian
        remedy = "`Heteroscedastic()`, which lets the noise vary between rows" * is_even
    else:
        seen = f"it is {piece.stated:.1%} sure on average but {piece.found:.1%} right"
        remedy = ""
    return Finding(entry.name, f"{_fault(piece)} in a slice", f"{where}, {seen}.", remedy)
