"""The groups of rows on which each posterior is worst calibrated."""

from typing import Any

from pyrobnn.diagnostics.calibration import FALSE_ALARMS
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.reporting.parts import Cell, Evidence, Section, Table, Text, number
from pyrobnn.diagnostics.slicing import input_slices, rank_slices
from pyrobnn.diagnostics.verdict import Finding

ORDER = 22

_SHOWN = 3


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are held-out rows enough to cut."""
    entries = [entry for entry in evidence.entries if not entry.seen]
    by_input = input_slices(entries[0].post, evidence.data) if entries else []
    rows, findings, tried = [], [], 0
    for entry in entries:
        table = rank_slices(entry.post, entry.scores, by_input)
        worst = table[table["flagged"]] if table["flagged"].any() else table.head(1)
        shown = list(worst.drop_duplicates("feature").head(_SHOWN).itertuples())
        rows += [[evidence.method(entry), *_cells(found)] for found in shown]
        tried = max(tried, len(table))
        # A fault of the whole has been named already, and shows in most slices too.
        known = entry.miscalibration.label if entry.miscalibration else None
        new = [found for found in shown if found.flagged and _fault(found) != known]
        findings += [_finding(entry, found) for found in new[:1]]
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


def _cells(found: Any) -> list[object]:
    return [
        Cell(found.slice, "words"),
        number(found.rows, 0),
        Cell(found.measure, "words"),
        f"{found.stated:.1%}",
        Cell(f"{found.found:.1%}", "bad" if found.flagged else ""),
        "< 0.001" if found.p_value < 0.001 else number(found.p_value),
        Cell(_fault(found), "flag") if found.flagged else Cell("no fault shown", "good"),
    ]


def _fault(found: Any) -> str:
    return "overconfident" if found.found < found.stated else "underconfident"


def _finding(entry: Entry, found: Any) -> Finding:
    where = f"On the {found.rows:,} rows with {found.slice.replace('`', chr(39))}"
    if entry.post.task == "regression":
        seen = f"its {found.stated:.0%} intervals hold {found.found:.1%} of the targets"
        remedy = "`Heteroscedastic()` if the noise varies between rows, or else a wider network"
    else:
        seen = f"it is {found.stated:.1%} sure on average but {found.found:.1%} right"
        remedy = "more training rows of that kind, or a wider network"
    return Finding(entry.name, f"{_fault(found)} in a slice", f"{where}, {seen}.", remedy)
