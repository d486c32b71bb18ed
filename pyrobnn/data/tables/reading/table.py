"""A table file as examples to learn from, or as rows to predict."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd
import pyarrow as pa

from pyrobnn.data.tables import cells as read
from pyrobnn.data.tables.columns import as_numbers
from pyrobnn.data.tables.names import find_column, first_row, listing, loose
from pyrobnn.data.tables.reading.grids import SEPARATORS, read_grids
from pyrobnn.data.tables.reading.sheets import find_table
from pyrobnn.data.tables.reading.totals import totals
from pyrobnn.errors import DataError
from pyrobnn.settings import check, field_hints

if TYPE_CHECKING:
    from pyrobnn.data.tables.preprocessing import Preprocessing

_MOST_NUMBERED_CLASSES = 20
_CLASS_WORDS = re.compile(r"\b(class|label|category|type|species|digit|cultivar)\b")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """What a table file cannot say for itself. Each field is also a command-line option.

    Attributes:
        task: "regression" or "classification"; left out, it is inferred from the target.
        missing: What a row with a gap gets: "fill", the default, keeps it unless it lacks the
            target; "drop" leaves it out; "error" stops.
        header: Whether the first row holds names, where the cells leave it open.
        category: Columns to read as categories, even if they hold numbers.
        ignore: Columns to leave out.
        decimal: "." or ",", where the cells leave it open.
        dates: "dmy", "mdy" or "ymd", where the cells leave it open.
        encoding: The text's encoding, where it is neither Unicode nor Windows-1252.
    """

    task: Literal["regression", "classification"] | None = None
    missing: Literal["error", "drop", "fill"] | None = None
    header: bool | None = None
    category: Sequence[str] = ()
    ignore: Sequence[str] = ()
    decimal: Literal[".", ","] | None = None
    dates: Literal["dmy", "mdy", "ymd"] | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name, hint in field_hints(type(self)).items():  # type: ignore[arg-type]
            check(name, getattr(self, name), hint)


@dataclass(frozen=True)
class Table:
    """Inputs and a target. A file also gives `notes` on its `reading`, and its `cells` as text."""

    x: pd.DataFrame
    y: pd.Series
    task: str
    notes: tuple[str, ...] = ()
    reading: dict[str, Any] | None = None
    cells: pd.DataFrame | None = None


def read_table(path: Path, target: str | None, options: TableOptions) -> Table:
    """Read the examples in `path`. With no `target`, it is the last column."""
    with _naming(path):
        notes: list[str] = []
        grids, dialect = read_grids(path, options.encoding, {}, notes)
        cells, holds_data, header = find_table(grids, [target or ""], options.header, notes)
        cells = cells[holds_data] if header else _without_margin(cells[holds_data])
        names, separator = list(cells), dialect.get("separator", ",")
        if separator != ",":
            notes.append(f"Cells are separated by {SEPARATORS.get(separator, repr(separator))}.")
        if not header:
            notes.append(f"There is no line of names, so the columns are named 1 to {len(names)}.")
            if target and target not in names:
                raise DataError(
                    f"It has no column {target!r}. {notes[-1]} If there is one, pass --header."
                )
        elif target and target.isdecimal() and target not in names:
            raise DataError(
                f"It has no column {target!r}, as its first row is read as names: "
                f"{listing(map(repr, names), 12)}. Give one of those, or pass --no-header."
            )
        target = find_column(target, names) if target else names[-1]
        ignored = {find_column(name, names) for name in options.ignore} - {target}
        kinds = {name: read.kind_of(cells[name]) for name in names if name not in ignored}
        kinds |= dict.fromkeys({find_column(n, names) for n in options.category} - ignored, "text")
        if options.task == "regression" and cells[target][:20].str.fullmatch(r"[\d.]+").any():
            kinds[target] = "number"
        frame, forms = _parse(cells, kinds, options, separator, {}, notes)
        if (sums := totals(cells, frame.select_dtypes("number"))).any():
            notes.append(f"Skipped as totals: line {listing(cells.index[sums])}.")
            frame, cells = frame[~sums], cells[~sums]
        _refuse_unread(cells, frame)
        if kinds[target] == "number" and options.task != "regression":
            frame[target] = _labels_apart(cells[target], frame[target], options.task, notes)
        for name in frame.select_dtypes("number"):
            days = frame[name].dropna()
            if days.between(36526, 51135).all() and days.nunique() > 2 and not (days % 1).any():
                notes.append(f"If {name!r} holds a spreadsheet's day counts, format them as dates.")
        if empty := [name for name in frame if name != target and frame[name].isna().all()]:
            frame = frame.drop(columns=empty)
            notes.append(f"Empty columns are left out: {listing(map(repr, empty))}.")
        missing = options.missing or "fill"
        frame = frame[_complete(frame[[target]], missing.replace("fill", "drop"), notes)]
        frame = frame[_complete(frame, missing, notes)]
        if len(frame) < 2:
            raise DataError(f"Only {len(frame)} usable rows are left, too few to learn from.")
        task, reason = _task(frame[target], options.task)
        notes.append(f"The task is {task}: {reason}.")
        reading = {**dialect, "header": header, "names": names, "missing": missing, "forms": forms}
        return Table(frame.drop(columns=target), frame[target], task, tuple(notes), reading, cells)


def read_inputs(
    path: Path, preprocessing: Preprocessing, options: TableOptions
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Read rows to predict as the training table was read, unless their own cells show otherwise.

    Returns:
        The inputs, under their training names and without the rows that cannot be predicted; all
        the file's rows as text, on the same index of line numbers; and notes.
    """
    known, target = preprocessing.reading or {}, preprocessing.target
    names = known.get("names") or [*(column.name for column in preprocessing.columns), target]
    used = [column.name for column in preprocessing.columns if column.num_features]
    forms = {name: known.get("forms", {}).get(name, {}) for name in used}
    with _naming(path):
        notes: list[str] = []
        mark = options.decimal or forms[used[0]].get("mark")
        hints = known | {"lone": len(used) == 1 and used[0], "decimal": mark}
        grids, dialect = read_grids(path, options.encoding, hints, notes)
        header = options.header
        if header is None:
            header = _has_names(grids.values(), used, names, known.get("header", True))
        labels = [text for column in preprocessing.columns for text in column.categories]
        cells, holds_data, header = find_table(grids, used, header, notes, labels)
        if not header:
            if options.header is None and known.get("header", True) and cells.shape[1] > 1:
                raise DataError(
                    f"It has no line of names, such as {used[0]!r}. Add one, or pass --no-header "
                    f"if its columns are in the training table's order."
                )
            cells = _by_position(cells, names, target, used)
        columns = preprocessing.match(n for n in cells if n in (*used, target) or n not in names)
        kinds = {name: column.kind for name, column in columns.items()}
        before = {name: dict(forms[column.name]) for name, column in columns.items()}
        separator = dialect.get("separator", ",") if cells.shape[1] > 1 else known.get("separator")
        is_other = (separator == ";") != (known.get("separator") == ";") and bool(known)
        for name, column in columns.items():
            before[name]["categories"] = column.categories
            if before[name].get("text") or read.GAPS & {c.lower() for c in column.categories}:
                kinds[name] = "text"
            if "unit" in before[name]:  # numbers, even if they name groups
                kinds[name] = "number"
            if is_other and before[name].pop("mark", None) == ",":
                separator = ";"  # so 1.234 is in doubt
        rows = cells[holds_data]
        frame, _ = _parse(rows, kinds, options, separator, before, notes)
        if (strays := _strays(rows, frame).any(axis=1)).any():
            sums = totals(rows, frame.select_dtypes("number"))
            lead, last = rows.iloc[:, 0], rows.index[-1]  # a footer: a word below numbers
            sums[-1] |= read.kind_of(lead[:-1]) != "category" and not re.search(r"\d", lead[last])
            notes.append(f"Not predicted, as summaries: line {listing(rows.index[strays & sums])}.")
            frame = frame[~(strays & sums)]
            _refuse_unread(rows.loc[frame.index], frame)
        missing = options.missing or known.get(
            "missing", "fill" if preprocessing.fill_gaps else "error"
        )
        frame = frame[_complete(frame, missing, notes)]
        return frame.rename(columns=lambda name: columns[name].name), cells, notes


def read_past(
    cells: pd.DataFrame, preprocessing: Preprocessing, options: TableOptions
) -> pd.Series:
    """Read the target from the cells of `read_inputs`, as training did; NaN if it is not there."""
    values, known = preprocessing.find(cells, preprocessing.target), preprocessing.reading or {}
    if values is None:
        return pd.Series(float("nan"), cells.index)
    name, form = str(values.name), known.get("forms", {}).get(preprocessing.target, {})
    frame = _parse(cells, {name: "number"}, options, known.get("separator"), {name: form}, [])[0]
    _refuse_unread(cells, frame)
    return frame[name]


def _has_names(
    grids: Iterable[pd.DataFrame], used: list[str], names: list[str], had_names: bool
) -> bool | None:
    """Tell whether a file to predict has a line of names. With None, its cells must decide."""
    tops = [grid.head(200 if had_names else 1).fillna("").to_numpy(object) for grid in grids]
    seen = {loose(text) for top in tops for text in top.flat}
    if had_names:
        return bool(seen & set(map(loose, used))) or None
    return len(seen) > 3 and set(used) <= seen <= set(names)


def _without_margin(cells: pd.DataFrame) -> pd.DataFrame:
    """Drop the empty columns at the right, which a separator at the end of each line leaves."""
    while cells.shape[1] > 1 and not read.characters(cells.iloc[:, -1]):
        cells = cells.iloc[:, :-1]
    return cells


def _by_position(
    cells: pd.DataFrame, names: list[str], target: str, used: list[str]
) -> pd.DataFrame:
    """Name the columns of a file that has the training table's, with or without the target."""
    widths = range(_without_margin(cells).shape[1], cells.shape[1] + 1)
    layouts = [each for each in (names, [n for n in names if n != target]) if len(each) in widths]
    if not layouts and len(used) == 1 == cells.shape[1]:
        layouts = [used]
    if len(layouts) > 1 and target != names[-1]:
        raise DataError(
            "Its last column is empty, so it may have the target or lack it. Add a line of "
            "names and pass --header."
        )
    if not layouts:
        raise DataError(
            f"It has {cells.shape[1]} columns and no names. It needs the training table's "
            f"{len(names)} in their order, or all of them but the target."
        )
    return cells.iloc[:, : len(layouts[0])].set_axis(layouts[0], axis=1)


def _labels_apart(
    cells: pd.Series, values: pd.Series, task: str | None, notes: list[str]
) -> pd.Series:
    """Keep classes such as 1.1 and 1.10, or 1 and 01, apart; 1 and 1.0 are one class."""
    if values[:5000].nunique() > 1000:
        return values
    spellings = cells[values.notna()].drop_duplicates()
    spellings = spellings.str.replace(r"^\+|[.,]0*$", "", regex=True).drop_duplicates()
    twins = spellings[values[spellings.index].duplicated(keep=False)]
    if task and (len(twins) or (values % 1).any()):
        return read.categories(cells, read.NUMERIC_GAPS, (), notes)
    if len(twins):
        same = twins[values[twins.index] == values[twins.index[0]]]
        notes.append(
            f"In {cells.name!r}, {' and '.join(same[:2])} are read as one number. If they are "
            f"different classes, pass --task classification."
        )
    return values


def _parse(
    cells: pd.DataFrame,
    kinds: Mapping[str, str],
    options: TableOptions,
    separator: str | None,
    known: Mapping[str, read.Form],
    notes: list[str],
) -> tuple[pd.DataFrame, dict[str, read.Form]]:
    """Convert the columns in `kinds`. "text" is a category in which only an empty cell is a gap."""
    numeric = {name: cells[name] for name, kind in kinds.items() if kind == "number"}
    marks: Mapping[str, str | None] = dict.fromkeys(numeric, options.decimal)
    if not options.decimal:
        marks = read.decimal_marks(numeric, {n: f.get("mark") for n, f in known.items()}, separator)
    parsed, forms = {}, {}
    for name, kind in kinds.items():
        before = known.get(name, {})
        if kind == "number":
            parsed[name], forms[name] = read.numbers(cells[name], marks[name] or ".", before)
            forms[name]["mark"] = marks[name]
        elif kind == "date":
            parsed[name], forms[name] = read.dates(cells[name], options.dates, before)
            if order := forms[name].get("order"):
                words = "/".join({"d": "day", "m": "month", "y": "year"}[c] for c in order)
                notes.append(f"Dates in {name!r} are read as {words}.")
        else:
            gaps, forms[name] = {""} if kind == "text" else read.GAPS, {"text": kind == "text"}
            parsed[name] = read.categories(cells[name], gaps, before.get("categories", ()), notes)
        pa.default_memory_pool().release_unused()  # or it would sit beside NumPy's memory
    if commas := [repr(name) for name, mark in marks.items() if mark == ","]:
        notes.append(f"The comma is the decimal mark in {listing(commas)}.")
    return pd.DataFrame(parsed, copy=False), forms


def _strays(cells: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
    typed = frame.select_dtypes(["number", "datetime"])
    return pd.DataFrame(
        {n: read.unread(cells[n], typed[n]) for n in typed}, frame.index, dtype=bool
    )


def _refuse_unread(cells: pd.DataFrame, frame: pd.DataFrame) -> None:
    for name, stray in _strays(cells, frame).items():
        if stray.any():
            wanted = "a date" if frame[name].dtype.kind == "M" else "a finite number"
            raise DataError(
                f"{read.cite(cells[name], stray)}, which is not {wanted} like the column's others. "
                f"Correct or empty the cell, delete the line if it holds units or remarks, or pass "
                f"--category {name!r} to train on the column as categories."
            )


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{path}: {error}") from None


def _complete(frame: pd.DataFrame, missing: str, notes: list[str]) -> pd.Series:
    """Return which rows to keep, and note what becomes of the gaps."""
    gaps = frame.isna()
    rows = gaps.any(axis=1)
    if rows.any():
        names = listing(repr(name) for name in frame if gaps[name].any())
        first, count = first_row(frame, rows.to_numpy()), f"{rows.sum()} of {len(rows)} rows"
        if missing == "error":
            raise DataError(
                f"Column {gaps[rows].iloc[0].idxmax()!r} has no value in {first}; {count} have a "
                f"gap in {names}. Pass --missing drop to leave those rows out, or --missing fill "
                f"to keep those that have a target."
            )
        fate = "They are dropped" if missing == "drop" else "They are kept"
        notes.append(f"{count} have a gap in {names}, the first in {first}. {fate}.")
    return ~rows | (missing == "fill")


def _task(y: pd.Series, task: str | None) -> tuple[str, str]:
    """Check the given task against the target, or infer one; return it with the reason."""
    distinct, name = y.nunique(), repr(y.name)
    if y.dtype.kind == "M":
        raise DataError(f"The target {name} holds dates; it must hold numbers or classes.")
    if task == "regression":
        as_numbers(y, str(y.name))
    elif (task or y.dtype.kind != "f") and distinct > max(10, len(y) / 2):
        raise DataError(
            f"The target {name} has {distinct} different values in {len(y)} rows, too many for "
            f"classes: {listing(y.unique(), 3)}. For regression it must hold plain numbers."
        )
    if task:
        return task, "it was given"
    if y.dtype.kind != "f":
        return "classification", f"{name} holds {distinct} different texts"
    whole = (y % 1 == 0).all()
    if distinct == 2 and whole:
        return "classification", f"{name} has two values"
    if not whole or distinct > max(_MOST_NUMBERED_CLASSES, min(100, len(y) / 10)):
        return "regression", f"{name} holds numbers"
    span = f"{name} holds {distinct} whole numbers from {y.min():g} to {y.max():g}"
    numbered = y.min() in (0, 1) and y.max() - y.min() + 1 == distinct <= _MOST_NUMBERED_CLASSES
    if numbered or _CLASS_WORDS.search(loose(y.name)):
        return "classification", f"{span}. If they are amounts or ratings, pass --task regression"
    return "regression", f"{span}. If they stand for classes, pass --task classification"
