"""A table file as examples to learn from, or as rows to predict."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pyrobnn.data import cells
from pyrobnn.data.columns import as_numbers, find_column, listing, loose, place
from pyrobnn.data.preprocessing import TASKS, Preprocessing
from pyrobnn.data.sheets import read_sheet
from pyrobnn.errors import DataError, SettingError
from pyrobnn.settings import check_choice

_MOST_NUMBERED_CLASSES = 20
_CLASS_WORDS = re.compile(r"\b(class|label|category|type|species|digit|cultivar)\b")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """What a table file cannot say for itself. Each field is also a command-line option.

    Attributes:
        task: "regression" or "classification"; left out, it is inferred from the target.
        missing: What a row with a gap gets: an "error"; "drop"; or "fill", with the training
            mean and a flag. Rows that lack the target are dropped under "fill" too.
        category: Columns to read as categories, even if they hold numbers.
        ignore: Columns to leave out.
        decimal: "." or ",", where the cells leave it open.
        dates: "dmy", "mdy" or "ymd", where the cells leave it open.
        encoding: The text's encoding, where it is neither Unicode nor Windows-1252.
    """

    task: str | None = None
    missing: str = "error"
    category: Sequence[str] = ()
    ignore: Sequence[str] = ()
    decimal: str | None = None
    dates: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        check_choice("missing", self.missing, ("error", "drop", "fill"))
        choices = {"task": TASKS, "decimal": cells.DECIMALS, "dates": cells.DATE_ORDERS}
        for name, known in choices.items():
            if getattr(self, name) is not None:
                check_choice(name, getattr(self, name), known)
        for name in ("category", "ignore"):
            if not isinstance(getattr(self, name), list | tuple):
                raise SettingError(f'{name} must be a list of column names, such as ["site"].')


@dataclass(frozen=True)
class Table:
    """Inputs and a target, with the task and sentences that say how they were read."""

    x: pd.DataFrame
    y: pd.Series
    task: str
    notes: tuple[str, ...] = ()


def read_table(path: Path, target: str | None, options: TableOptions) -> Table:
    """Read the examples in `path`. With no `target`, it is the last column."""
    with _naming(path):
        sheet = read_sheet(path, [target] if target else [], options.encoding)
        names = list(sheet.cells)
        target = find_column(target, names) if target else names[-1]
        ignored = {find_column(name, names) for name in options.ignore} - {target}
        texts = {find_column(name, names) for name in options.category}
        kinds = {name: "text" if name in texts else None for name in names if name not in ignored}
        frame = cells.parse(sheet, kinds, options.decimal, options.dates)
        notes = sheet.notes
        if empty := [name for name in frame if name != target and frame[name].isna().all()]:
            frame = frame.drop(columns=empty)
            notes.append(f"Empty columns are left out: {listing(map(repr, empty))}.")
        frame = frame[_complete(frame[[target]], options.missing.replace("fill", "drop"), notes)]
        frame = frame[_complete(frame, options.missing, notes)]
        if len(frame) < 2:
            raise DataError(f"Only {len(frame)} usable rows are left, too few to learn from.")
        task, reason = _task(frame[target], options.task)
        notes.append(f"The task is {task}: {reason}.")
        return Table(frame.drop(columns=target), frame[target], task, tuple(notes))


def read_inputs(
    path: Path, preprocessing: Preprocessing, options: TableOptions
) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """Read rows to predict, each column as the kind that it had in training.

    Returns:
        The inputs, under their training names and without any rows that "drop" removes; all the
        file's cells as text, on the same index of line numbers; and notes.
    """
    with _naming(path):
        sheet = read_sheet(path, [c.name for c in preprocessing.columns], options.encoding)
        columns = preprocessing.match(sheet.cells.columns)
        kinds = {name: column.kind for name, column in columns.items()}
        for name, column in columns.items():
            if any(category.lower() in cells.GAPS for category in column.categories):
                kinds[name] = "text"
        frame = cells.parse(sheet, kinds, options.decimal, options.dates)
        frame = frame[_complete(frame, options.missing, sheet.notes)]
        return frame.rename(columns=lambda name: columns[name].name), sheet.cells, sheet.notes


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
        first, count = place(frame, rows.to_numpy()), f"{rows.sum()} of {len(rows)} rows"
        if missing == "error":
            raise DataError(
                f"Column {gaps[rows].iloc[0].idxmax()!r} has no value in {first}; {count} have a "
                f"gap in {names}. Pass --missing drop to leave those rows out, or --missing fill "
                f"to put the training mean in place of a missing input."
            )
        fate = "They are dropped" if missing == "drop" else "The training mean fills each gap"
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
