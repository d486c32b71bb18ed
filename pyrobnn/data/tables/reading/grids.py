"""A table file as a grid of text, which pyarrow or openpyxl parses, and CSV written safely."""

import codecs
import csv
import gzip
import importlib.util
import io
import re
import zipfile
import zlib
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from bs4 import UnicodeDammit

from pyrobnn.data.tables.cells import substitute
from pyrobnn.data.tables.names import label, loose
from pyrobnn.errors import DataError, SettingError
from pyrobnn.files import replacing

TEXT = pd.ArrowDtype(pa.string())
SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_QUOTED = rb'"(?:[^"]|"")*+"'
_LONE_CELL = r"[^,;|\t]*|[^\w,]*\d[\d. ]*,\d+[^\w,]*"
_SPACED = r'(?:(?:[-+]?\d*[.,]?\d+(?:[eE][-+]?\d+)?|\?|"[^"]*")(?:[ \t]+|$)){2,}'


def read_grids(
    path: Path, encoding: str | None, known: dict[str, Any], notes: list[str]
) -> tuple[dict[str, pd.DataFrame], dict[str, str]]:
    """Read delimited text, xlsx or Parquet, gzipped or not. The content decides, not the suffix.

    Returns:
        Each sheet's cells by line number, null beyond the end of a short line; and the "encoding"
        and "separator" of a text. Only Parquet's columns have names.
    """
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        if content.startswith(b"PAR1"):
            frame = pd.read_parquet(io.BytesIO(content))
            frame = frame.reset_index(drop=not any(frame.index.names)).rename(columns=label)
            return {"": frame.apply(_spell).set_axis(frame.index + 1).rename_axis("row")}, {}
        if content.startswith(b"PK\x03\x04"):
            return _workbook(content), {}
        content, encoding = _as_utf8(content, encoding, known.get("encoding"), notes)
        if hint := re.match(rb'"?sep=([ -~\t])"?[,;]*(?=\n)', content):
            content = content[hint.end() :]
        choices = hint[1].decode() if hint else "".join(SEPARATORS)
        separator, width = _separator(content[:200_000].decode(errors="ignore"), choices, known)
        grid = _parse(_unpadded(content, separator.encode()), separator, width)
        if len(grid) < content.count(b"\n"):  # some cells span lines
            _check_quotes(content, separator.encode())
            spans = sum(grid[at].str.count("\n").fillna(0).to_numpy(int) for at in grid)
            grid.index += np.cumsum(spans) - spans
        return {"": grid.rename_axis("line")}, {"encoding": encoding, "separator": separator}
    except (OSError, EOFError, zlib.error, pa.ArrowException, csv.Error) as error:
        raise DataError(f"Cannot read it: {getattr(error, 'strerror', None) or error}.") from None


def csv_text(frame: pd.DataFrame) -> str:
    """Return CSV in which text stays text: what a spreadsheet would run gets a leading quote."""

    def guard(value: Any) -> Any:
        runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        is_number = runs and re.fullmatch(r"[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?", value)
        return f"'{value}" if runs and not is_number else value

    safe = frame.apply(lambda c: c if c.dtype.kind in "fiub" else c.astype(object).map(guard))
    return safe.rename(columns=guard).to_csv(index=False, lineterminator="\n")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Save `csv_text` as UTF-8; a failed write leaves any earlier file whole."""
    with replacing(path) as scratch:
        scratch.write_bytes(csv_text(frame).encode())


def _as_utf8(
    content: bytes, given: str | None, known: str | None, notes: list[str]
) -> tuple[bytes, str]:
    try:
        wanted = [codecs.lookup(given).name] if given else []
    except LookupError:
        raise SettingError(f"{given!r} is not an encoding; try utf-8 or cp1252.") from None
    others = ["utf-8", known or "utf-8", "windows-1252", "latin-1"]
    decoded = UnicodeDammit(content or b"\n", wanted, user_encodings=others)
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or "utf-8"
    if wanted not in ([], [encoding]) or re.search("[\x01-\x08]", text[:4096]):
        raise DataError(f"It is not {given or 'readable'} text. Save it as CSV, xlsx or Parquet.")
    if not given and not encoding.startswith("utf"):
        notes.append(f"The text is not UTF-8, so it is read as {encoding}; --encoding overrides.")
    for unseen in filter(text.__contains__, "\ufeff\u200b\u200e\u200f\u2060\x00\x1a"):
        text = text.replace(unseen, "")
    text = text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text
    text = text if text[-1:] == "\n" and text[-2:-1].strip() else text.rstrip("\n ") + "\n"
    return text.encode(errors="replace"), encoding


def _separator(head: str, choices: str, known: dict[str, Any]) -> tuple[str, int]:
    """Return the separator that cuts the most lines into one number of cells, and that number."""
    lines = [line.strip(" ") for line in head.split("\n")[:200] if line.strip()]
    lines = [line for line in lines if not line.startswith("# ")] or lines
    if known.get("lone"):  # a lone column, whose spaces and commas part nothing
        choices = choices if known.get("separator") == " " else choices.replace(" ", "")
        is_named = loose(known["lone"]) in (loose(line.strip('"')) for line in lines[:1])
        has_commas = known["decimal"] == "," and all(re.fullmatch(_LONE_CELL, x) for x in lines)
        if is_named or has_commas:
            return "\x1f", 1
    grids = {}
    for separator in choices or " ":
        cut = (
            x[:100_000].expandtabs(1).strip() if separator == " " else x[:100_000] for x in lines
        )
        rows = csv.reader(cut, delimiter=separator, skipinitialspace=True)
        grids[separator] = [*Counter(len(r) for r in rows if len(r) > 1).most_common(1), (1, 0)][0]
    best = max(grids, key=lambda separator: (separator != " ", grids[separator][1]))
    spaces = grids.get(" ", (1, 0))[1]
    if spaces > len(lines) / 2:
        are_numbers = 2 * sum(bool(re.fullmatch(_SPACED, x[:2000])) for x in lines) > len(lines)
        wins_ties = are_numbers and (best == "," or "  " in lines[-1])
        if grids[best][1] < (spaces + wins_ties if are_numbers else min(2, spaces)):
            best = " "
    return (best, grids[best][0]) if grids[best][1] else (",", 1)


def _unpadded(content: bytes, separator: bytes) -> bytes:
    """Remove the spaces that would count as cells or hide a quotation mark."""
    if separator == b" ":
        # Of the comments on top, the last may hold the names, as NumPy writes them.
        content = re.sub(rb"\A(#.*\n)*# ", lambda m: b"\n" * m[0].count(b"\n"), content)
        return re.sub(rb"(?m)(%b)|^ +| +$|( ) +" % _QUOTED, rb"\1\2", content.replace(b"\t", b" "))
    if b'"' in content and separator + b' "' in content:
        content = re.sub(rb"(?<![^\n%b]) *(%b)" % (re.escape(separator), _QUOTED), rb"\1", content)
    return re.sub(rb"\n(?=\n)", b"\n ", content)  # pyarrow would give a blank line empty cells


def _check_quotes(content: bytes, separator: bytes) -> None:
    edge = rb"[^\n%b]" % re.escape(separator)
    for match in re.finditer(rb'(?<!%b) *(?:%b *(?!%b)|("))' % (edge, _QUOTED, edge), content):
        if match[1]:
            line = content.count(b"\n", 0, match.start()) + 1
            raise DataError(f"A quotation mark from line {line} on is unpaired.")


def _parse(content: bytes, separator: str, width: int, block: int = 0) -> pd.DataFrame:
    """Parse the rows of `width` cells, and then those of each other width."""
    others: dict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: Any) -> str:
        others[row.actual_columns][row.number] = row.text + "\n"
        return "skip"

    names = [str(at) for at in range(width)]
    block = block or min(2**26, 2**14 * width)  # small blocks leave the least memory idle
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=block),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:  # a row may be longer than a block
        if block > min(len(content), 2**26):
            raise
        return _parse(content, separator, width, 16 * block)
    aside = np.array([number for rows in others.values() for number in rows], dtype=int)
    lines = np.delete(np.arange(len(table) + len(aside)), aside - 1) + 1
    grid = table.to_pandas(types_mapper=pd.ArrowDtype).set_axis(lines)
    parts = [
        _parse("".join(rows.values()).encode(), separator, count).set_axis(list(rows))
        for count, rows in others.items()
    ]
    return pd.concat([grid, *parts]).sort_index() if parts else grid


def _spell(values: pd.Series) -> pd.Series:
    """Spell typed cells. The number 1.234 gains a zero, so that it cannot be read as 1234."""
    if values.dtype.kind in "fiu":
        text = pd.Series(pa.array(values).cast(pa.string()), values.index, TEXT)
        return substitute(text, r"(\.\d{3})$", r"\10").fillna("")
    text = values.map(label, na_action="ignore").astype(object).fillna("").astype(TEXT)
    is_float = values.astype(object).map(lambda value: isinstance(value, float)).astype(bool)
    return text.mask(is_float & text.str.contains(r"\.\d{3}$"), text + "0")


def _workbook(content: bytes) -> dict[str, pd.DataFrame]:
    if importlib.util.find_spec("openpyxl") is None:
        raise DataError("Reading xlsx needs openpyxl: `pip install openpyxl`, or save as CSV.")
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile, zlib.error):
        raise DataError("It is a zip archive but no readable xlsx; unpack or resave it.") from None
    shown_first = sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    frames = {s.title: pd.DataFrame(list(s.values), dtype=object) for s in shown_first}
    frames = {t: f.loc[: f.last_valid_index()] for t, f in frames.items()}
    return {t: f.apply(_spell).set_axis(f.index + 1).rename_axis("line") for t, f in frames.items()}
