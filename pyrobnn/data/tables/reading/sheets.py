"""Find the table in a sheet: where it starts, and whether its first line holds names."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pyrobnn.data.tables.cells import NUMERIC_GAPS, characters, is_value, substitute
from pyrobnn.data.tables.names import label, listing, loose
from pyrobnn.errors import DataError


def find_table(
    grids: dict[str, pd.DataFrame],
    names: Sequence[str],
    header: bool | None,
    notes: list[str],
    labels: Sequence[str] = (),
) -> tuple[pd.DataFrame, pd.Series, bool]:
    """Return a table's cells, which of its rows hold data, and whether the file names the columns.

    `names` are columns that the caller expects; they help to find the header below any titles.
    `labels` are known values, which tell a last row with one cell from a note. Without a header,
    the columns are named 1, 2, ... Blank lines are no rows.
    """
    wanted = {loose(name) for name in names if header or not re.fullmatch(r"\d{,3}", name)}
    grids.update({title: grid.apply(_trim) for title, grid in grids.items() if not grid.empty})
    tops, key = {title: _top(grid) for title, grid in grids.items()}, functools.cache(loose)
    hits = {t: [len(wanted & set(map(key, r))) for r in top.values()] for t, top in tops.items()}
    title = max(grids, key=lambda t: (max(hits[t], default=0), min(len(tops[t]), 2)))
    if len(grids) > 1:
        notes.append(f"Of the sheets {listing(map(repr, grids))}, only {title!r} is read.")
    if not tops[title] or grids[title].empty:
        raise DataError("It is empty.")
    grid, rows = grids.pop(title), list(tops[title].values())
    if grid.index.name == "row":
        return grid, pd.Series(True, grid.index), True
    at, header = _start(rows, hits[title], header, grid, labels)
    first, titles = list(tops[title])[at], rows[at] if header else [""] * len(rows[at])
    if at:
        notes.append(f"The table starts on line {first}; the lines above are skipped.")
    width = int(grid.loc[first:].iloc[: 1 if header else 100].count(axis=1).mode().max())
    grid = grid.loc[first + header if header or at else 1 :]
    filled = np.array([(grid[c] != "").to_numpy(bool, na_value=False) for c in grid])
    if (long := filled[width:].any(0)).any():
        raise DataError(
            f"Line {grid.index[long][0]} has {grid[long].iloc[0].count()} cells, but the table "
            f"has {width} columns. Put quotation marks around any cell that holds the separator."
        )
    if grid.empty:
        raise DataError(f"There are no rows below the column names on line {first}.")
    count, lead = filled.sum(0), grid.iloc[:, 0].fillna("")
    is_short = grid.iloc[:, min(1, width - 1)].isna().to_numpy()
    idle = (lead == titles[0]).to_numpy(bool) & (header and width > 1)
    idle[idle] = (grid[idle].fillna("") == titles).all(axis=1)
    idle |= is_short & lead.str.startswith("#").to_numpy(bool)
    for row in np.flatnonzero(count)[::-1] if width > 1 else ():
        if not _is_note(grid.iloc[row].fillna("").tolist(), labels):
            break
        idle[row] = width > 2 or is_short[row]
    if idle.any():
        notes.append(f"Skipped as notes or repeated names: line {listing(grid.index[idle])}.")
    is_row = (count > 0) | ~is_short
    used = [c for c in range(width) if titles[c] or not header or filled[c].any()]
    named = [label(titles[c]) or f"{'unnamed ' * header}{c + 1}" for c in used]
    if repeated := [name for name, times in Counter(named).items() if times > 1]:
        raise DataError(f"Line {first} has the name {repeated[0]!r} twice. Rename one column.")
    cells = grid.iloc[:, used].set_axis(named, axis=1).fillna("")
    holds_data = pd.Series(~idle & ((count > 0) | (width == 1)), grid.index)
    return cells[is_row], holds_data[is_row], header


def _trim(cells: pd.Series) -> pd.Series:
    """Remove padding, and the marks by which spreadsheets keep a cell as text."""
    text = characters(cells)
    if np.frombuffer(text, np.int8).min(initial=99) <= ord(" "):  # a space, or beyond ASCII
        stripped = cells.str.strip()
        cells = stripped if len(characters(stripped)) < len(text) else cells
    if b"'" in text or b'"' in text:
        return substitute(cells, r"""^'([-=+@\d].*)$|^="(.*)"$""", r"\1\2")
    return cells


def _top(grid: pd.DataFrame) -> dict[int, list[str]]:
    """Return the first rows that are not empty, by line."""
    rows = grid.head(200).to_numpy(object, na_value="").tolist()
    top = {line: row for line, row in zip(grid.index, rows, strict=False) if any(row)}
    return {0: list(grid), **top} if grid.index.name == "row" else top


def _start(
    rows: list[list[str]],
    hits: list[int],
    header: bool | None,
    grid: pd.DataFrame,
    labels: Sequence[str],
) -> tuple[int, bool]:
    """Return which of the first `rows` starts the table, and whether it holds names."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = sorted(filled)[len(rows) // 2]
    wide = [at for at, count in enumerate(filled) if count >= min(usual, max(2, usual - 1))]
    named = [at for at in wide if hits[at]] or [at for at, n in enumerate(filled) if n > 1]
    at = max(named, key=hits.__getitem__, default=0)
    could_name = not all(map(is_value, rows[at])) and not _recurs(rows[at], grid, 1)
    if hits[at] and (could_name if header is None else header):
        return at, True
    at, below = wide[0], rows[wide[0] + 1 :][:50] or rows[-1:]
    present = [
        [t for t in column if t.lower() not in NUMERIC_GAPS] for column in zip(*below, strict=True)
    ]
    typed = [c for c, texts in enumerate(present) if 2 * sum(map(is_value, texts)) > len(texts)]

    def words(row: list[str]) -> int:
        return sum(not is_value(row[c]) and row[c].lower() not in NUMERIC_GAPS for c in typed)

    def counts_up(row: list[str]) -> bool:  # as 0, 1, 2 or 2010, 2015, 2020 do
        steps = np.diff([int(row[c]) for c in typed if row[c].isdecimal()])
        return len(steps) >= max(2, len(typed) - 2) and 0 < min(steps) == max(steps)

    if header is None:
        odd, recurs = words(rows[at]), _recurs(rows[at], grid, 0.5 if typed else 0.01, typed)
        header = not recurs if not typed else odd > (len(typed) / 2 if recurs else 0)
        if not header and not recurs and counts_up(rows[at]) and not counts_up(below[0]):
            header = True
            if all(any(map(str.isdecimal, present[c])) for c in typed):
                raise DataError(
                    f"Its first row ({listing(rows[at], 4)}) could hold names or values. Pass "
                    f"--header or --no-header."
                )
    while at and not words(rows[at - 1]) and not header and not _is_note(rows[at - 1], labels):
        at -= 1  # rows of data with gaps, which are not as wide as the rest
    return at, header


def _is_note(row: list[str], labels: Sequence[str]) -> bool:
    return not (any(row[1:]) or is_value(row[0]) or row[0] in labels)


def _recurs(row: list[str], grid: pd.DataFrame, share: float, skip: Sequence[int] = ()) -> bool:
    """Tell whether this `share` of a row's words are also in other rows, as names would not be."""
    words = [c for c, text in enumerate(row) if text and c not in skip and not is_value(text)]
    same = grid.head(2000).to_numpy(object, na_value="") == np.array(row, dtype=object)
    repeated = same[~same.all(1)].any(0)[words]
    return bool(words) and repeated.sum() >= share * len(words)
