"""Table files as people save them, read into named columns of text, and CSV written safely."""

import csv
import gzip
import importlib.util
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from pyrobnn.data.columns import label, listing, loose
from pyrobnn.errors import DataError, SettingError
from pyrobnn.files import replacing

Lines = list[tuple[int, list[str]]]  # each row's line number in the file, and its cells

_SEPARATORS = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", " ": "spaces"}
_MARKS = {
    b"\xff\xfe\x00\x00": "utf-32",
    b"\x00\x00\xfe\xff": "utf-32",
    b"\xff\xfe": "utf-16",
    b"\xfe\xff": "utf-16",
}
_INVISIBLE = re.compile("[\ufeff\u200b\u200e\u200f\u2060\x00\x1a]")
_GUARDED = re.compile(r"""^'(?=[-=+@\d])(.*)$|^="(.*)"$""")  # how spreadsheets mark text
_NUMERAL = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?")
_TOTAL = re.compile(r"((grand )?totals?|sum|summe|average|mean):?", re.IGNORECASE)


@dataclass
class Sheet:
    """A table's cells as text.

    Attributes:
        cells: One column a name. The index holds line numbers, so that errors can cite them.
        separator: What parted the cells; empty for xlsx and Parquet.
        notes: Sentences on whatever was unusual in the file.
    """

    cells: pd.DataFrame
    separator: str = ""
    notes: list[str] = field(default_factory=list)


def read_sheet(path: Path, names: Sequence[str] = (), encoding: str | None = None) -> Sheet:
    """Read delimited text, xlsx or Parquet, gzipped or not. The content decides, not the suffix.

    `names` are columns that the caller expects; they help to find the header below any titles.
    """
    notes: list[str] = []
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"Cannot read it: {getattr(error, 'strerror', None) or error}.") from None
    if content.startswith(b"PAR1"):
        return Sheet(_parquet(content))
    if content.startswith(b"PK\x03\x04"):
        return Sheet(_frame(_workbook(content, names, notes), names, notes), "", notes)
    lines, separator = _delimited(_decode(content, encoding, notes))
    if separator != ",":
        notes.append(f"Cells are separated by {_SEPARATORS.get(separator, repr(separator))}.")
    return Sheet(_frame(lines, names, notes), separator, notes)


def csv_text(frame: pd.DataFrame) -> str:
    """Return CSV in which text stays text: what a spreadsheet would run gets a leading quote."""

    def guard(value: Any) -> Any:
        runs = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if runs and not _NUMERAL.fullmatch(value) else value

    safe = frame.apply(lambda c: c if c.dtype.kind in "fiub" else c.astype(object).map(guard))
    return safe.rename(columns=guard).to_csv(index=False, lineterminator="\n")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Save `csv_text` as UTF-8; a failed write leaves any earlier file whole."""
    with replacing(path) as scratch:
        scratch.write_bytes(csv_text(frame).encode())


def _decode(content: bytes, encoding: str | None, notes: list[str]) -> str:
    marked = next((name for mark, name in _MARKS.items() if content.startswith(mark)), None)
    if not marked and content[:200].count(0) > len(content[:200]) / 3:
        marked = "utf-16-le" if content[0] else "utf-16-be"
    try:
        text = content.decode(encoding or marked or "utf-8")
    except LookupError:
        raise SettingError(f"{encoding!r} is not an encoding; try utf-8 or cp1252.") from None
    except UnicodeError as error:
        if encoding or marked:
            raise DataError(f"It is not {encoding or marked} text: {error}.") from None
        text = content.decode("cp1252", errors="backslashreplace")
        notes.append("The text is not UTF-8, so it is read as Windows-1252; --encoding overrides.")
    if re.search("[\x01-\x08]", text[:4096]):
        raise DataError("It is not a table that can be read. Save it as CSV, xlsx or Parquet.")
    return _INVISIBLE.sub("", text)


def _delimited(text: str) -> tuple[Lines, str]:
    hint = re.match(r'"?sep=(.)"?[,;]*(?=[\r\n])', text)
    if hint:
        text, separator = text[hint.end() :], hint[1]
    else:
        separator = _find_separator(text[:1_000_000])
    if separator == " ":
        text = re.sub(r" +(?=[\r\n]|\Z)", "", text)
    try:
        return _split(text, separator), separator
    except DataError:
        unpadded = re.sub(rf'" +(?=[{re.escape(separator)}\r\n]|\Z)', '"', text)
        return _split(unpadded, separator), separator


def _reader(text: str, separator: str, strict: bool) -> Any:
    stream = io.StringIO(text, newline="")
    return csv.reader(stream, delimiter=separator, skipinitialspace=True, strict=strict)


def _find_separator(text: str) -> str:
    """Return the separator that cuts the most of the first rows into one number of cells."""
    agreeing, total = {}, 0
    for separator in _SEPARATORS:
        try:
            rows = list(islice(filter(None, _reader(text, separator, strict=False)), 200))
        except csv.Error:
            rows = []
        widths = Counter(len(row) for row in rows if len(row) > 1)
        agreeing[separator], total = max(widths.values(), default=0), max(total, len(rows))
    spaces = agreeing.pop(" ")
    best = max(agreeing, key=lambda separator: agreeing[separator])
    if spaces > total / 2 and agreeing[best] < min(2, spaces):
        return " "
    return best if agreeing[best] else ","


def _split(text: str, separator: str) -> Lines:
    reader, lines, start = _reader(text, separator, strict=True), [], 1
    try:
        for row in reader:
            lines.append((start, row))
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"A quotation mark from line {start} on is unpaired ({error}).") from None
    return lines


def _need(library: str, kind: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise DataError(f"Reading {kind} needs {library}: `pip install {library}`, or save as CSV.")


def _text(value: Any) -> str:
    """Spell a typed cell. The number 1.234 gains a zero, so that it cannot be read as 1234."""
    text = "" if value is None or pd.isna(value) is True else label(value)
    return (
        text + "0"
        if not isinstance(value, str) and text[-4:-3] == "." and text[-3:].isdecimal()
        else text
    )


def _parquet(content: bytes) -> pd.DataFrame:
    _need("pyarrow", "Parquet")
    try:
        frame = pd.read_parquet(io.BytesIO(content))
    except (OSError, ValueError) as error:
        raise DataError(f"The Parquet file is damaged: {error}") from None
    frame = frame.reset_index(drop=not any(frame.index.names))
    frame.index = pd.RangeIndex(1, len(frame) + 1, name="row")
    return frame.astype(object).map(_text).rename(columns=label)


def _workbook(content: bytes, names: Sequence[str], notes: list[str]) -> Lines:
    _need("openpyxl", "xlsx")
    import openpyxl

    try:
        book = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
    except (OSError, KeyError, ValueError, SyntaxError, zipfile.BadZipFile, zlib.error):
        raise DataError("It is a zip archive but no readable xlsx; unpack or resave it.") from None
    sheets = {
        sheet.title: [(n, list(map(_text, row))) for n, row in enumerate(sheet.values, 1)]
        for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible")
    }

    def promise(title: str) -> tuple[int, bool]:
        rows = [row for _, row in sheets[title][:50] if any(row)]
        return max((_matches(row, names) for row in rows), default=0), len(rows) > 1

    title = max(sheets, key=promise)
    if len(sheets) > 1:
        notes.append(f"Of the sheets {listing(map(repr, sheets))}, only {title!r} is read.")
    return sheets[title]


def _matches(row: list[str], names: Sequence[str]) -> int:
    return len(set(map(loose, row)) & set(map(loose, names)))


def _filled(row: list[str]) -> int:
    return sum(map(bool, row))


def _frame(lines: Lines, names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """Find the header, and keep the rows below it that hold data."""
    lines = [(n, [_GUARDED.sub(r"\1\2", cell.strip()) for cell in row]) for n, row in lines]
    lines = [(number, row) for number, row in lines if any(row)]
    if not lines:
        raise DataError("It is empty.")
    at = _find_header([row for _, row in lines[:100]], names)
    (first, header), body = lines[at], lines[at + 1 :]
    if not _matches(header, names) and all(_NUMERAL.fullmatch(cell) for cell in header if cell):
        raise DataError(f"Line {first} holds numbers; add a line of column names above it.")
    if at:
        notes.append(f"The column names are on line {first}; the lines above are skipped.")
    width, skipped = len(header), []
    while body and _is_footer(body, _filled(header)):
        skipped.append(body.pop()[0])
    rows = {}
    for number, row in body:
        if row == header or (len(row) == 1 < width and row[0].startswith("#")):
            skipped.append(number)
        elif any(row[width:]):
            raise DataError(
                f"Line {number} has {len(row)} cells, but line {first} names {width} columns. "
                f"Put quotation marks around any cell that holds the separator."
            )
        else:
            rows[number] = row[:width] + [""] * (width - len(row))
    if skipped:
        notes.append(
            f"Skipped as totals, notes or repeated names: line {listing(sorted(skipped))}."
        )
    if not rows:
        raise DataError(f"There are no rows below the column names on line {first}.")
    titles = [label(name) or f"unnamed {index}" for index, name in enumerate(header, 1)]
    if repeated := [name for name, count in Counter(titles).items() if count > 1]:
        raise DataError(f"Line {first} has the name {repeated[0]!r} twice. Rename one column.")
    index = pd.Index(list(rows), name="line")
    frame = pd.DataFrame(list(rows.values()), index=index, columns=titles, dtype=object)
    return frame[[t for t, name in zip(titles, header, strict=True) if name or frame[t].any()]]


def _find_header(rows: list[list[str]], names: Sequence[str]) -> int:
    """Return the first row with the most `names`, among those that are wide enough."""
    usual = sorted(map(_filled, rows))[len(rows) // 2]
    wide = [at for at, row in enumerate(rows) if _filled(row) >= min(usual, max(2, usual - 1))]
    best = max(wide, key=lambda at: _matches(rows[at], names))
    if _matches(rows[best], names):
        return best
    named = [at for at, row in enumerate(rows) if _filled(row) > 1 and _matches(row, names)]
    return (named or wide)[0]


def _is_footer(body: Lines, width: int) -> bool:
    row = body[-1][1]
    at, first = next((at, cell) for at, cell in enumerate(row) if cell)
    if _TOTAL.fullmatch(first):
        return not any(other[at : at + 1] == [first] for _, other in body[:-1])
    return width > 2 and at == 0 and _filled(row) == 1 and not _NUMERAL.fullmatch(first)
