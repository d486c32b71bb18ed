"""From cells of text to numbers, dates and categories. What is ambiguous is refused."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from pyrobnn.data.columns import label, listing, place
from pyrobnn.data.sheets import Sheet
from pyrobnn.errors import DataError

DECIMALS = (".", ",")
DATE_ORDERS = ("dmy", "mdy", "ymd")

GAPS = {"", "na", "n/a", "#n/a", "nan", "<na>", "nat", "null", "?", "\\n"}
# These could name a category, so they are gaps only among numbers and dates.
_NUMERIC_GAPS = GAPS | {"none", "-", "--", "–", "—", ".", "n.a.", "missing"}
_NUMERIC_GAPS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_DAY_COUNTS = 36526, 51136
_PLAIN = {ord("−"): "-", ord("–"): "-"} | {
    wide: chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)
}
_CURRENCY = re.compile(r"\s*[$€£¥₹]\s*")
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}'’\s]\d{{3}})+|[1-9]\d?(?:{group}\d\d)+"
        rf"{group}\d{{3}})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    )
    for mark, group in ((".", ","), (",", r"\."))
}
_TIME = r"((?:[T ,]+\d{1,2}:\d\d.*)?)"
_DATE = re.compile(rf"(\d{{4}}|\d\d?)([-/.]) ?(\d\d?)\2 ?(\d{{4}}|\d\d?){_TIME}")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_WORDY_DATE = re.compile(
    rf"(?:[a-z]+, )?(?:\d\d?[-. ]+{_MONTH}|{_MONTH} \d\d?)[-, ]+(?:\d{{4}}|\d\d){_TIME}",
    re.IGNORECASE,
)


def parse(
    sheet: Sheet, kinds: Mapping[str, str | None], decimal: str | None, dates: str | None
) -> pd.DataFrame:
    """Convert the columns that `kinds` names, with NaN for gaps, and add to the sheet's notes.

    Args:
        sheet: The cells.
        kinds: For each column "number", "date", "category", "text" (a category in which only an
            empty cell is a gap), or None for whatever most of its cells are.
        decimal: The decimal mark, or None to find it from the cells.
        dates: The order of day, month and year, or None to find it from the cells.
    """
    found = {name: kinds.get(name) or _kind(sheet.cells[name]) for name in sheet.cells}
    readings = {n: _readings(sheet.cells[n]) for n, kind in found.items() if kind == "number"}
    _refuse_units(sheet, found)
    proven = {mark for reading in readings.values() for mark in _proven(reading)}
    parsed, with_commas = {}, []
    for name in kinds:
        cells = sheet.cells[name]
        if found[name] == "number":
            mark = decimal or _decimal(cells, readings[name], proven, sheet.separator)
            parsed[name] = _numbers(cells, readings[name][mark], mark)
            if mark == "," and any("," in text for text in readings[name][mark]):
                with_commas.append(name)
            if kinds[name] is None and _are_day_counts(parsed[name]):
                sheet.notes.append(
                    f"If the numbers in {name!r} are a spreadsheet's day counts, format them as "
                    f"dates there, so that weeks and seasons are seen."
                )
        elif found[name] == "date":
            parsed[name] = _dates(cells, dates, sheet.notes)
        else:
            gaps = {""} if found[name] == "text" else GAPS
            parsed[name] = _categories(cells, gaps, sheet.notes)
    if with_commas:
        sheet.notes.append(f"The comma is the decimal mark in {listing(map(repr, with_commas))}.")
    return pd.DataFrame(parsed, index=sheet.cells.index)


def _refuse_units(sheet: Sheet, kinds: Mapping[str, str | None]) -> None:
    """Raise if the first row has words, and no value, in the columns of numbers."""
    first = sheet.cells.iloc[0][[name for name, kind in kinds.items() if kind == "number"]]
    texts = _present(first)
    values = (_number(text, mark) for text in texts for mark in DECIMALS)
    if len(first) > 1 and texts and all(value is None for value in values):
        raise DataError(
            f"{place(sheet.cells, np.array([True])).capitalize()} seems to hold units or more "
            f"names ({listing(map(repr, texts))}) rather than values. Delete it."
        )


def _are_day_counts(values: pd.Series) -> bool:
    """Tell whether numbers could be dates from 2000 to 2039, as a spreadsheet stores them."""
    present = values.dropna()
    return present.nunique() > 2 and bool(present.isin(range(*_DAY_COUNTS)).all())


def _present(cells: pd.Series) -> list[str]:
    return [text for text in cells.unique() if text.lower() not in _NUMERIC_GAPS]


def _kind(cells: pd.Series) -> str:
    sample = cells.iloc[:: len(cells) // 2000 + 1]
    texts = [text for text in sample if text.lower() not in _NUMERIC_GAPS] or _present(cells)
    numbers = sum(any(_number(text, mark) is not None for mark in DECIMALS) for text in texts)
    dates = sum(bool(_DATE.fullmatch(text) or _WORDY_DATE.fullmatch(text)) for text in texts)
    if not texts or 2 * (numbers + dates) < len(texts):
        return "category"
    return "number" if numbers >= dates else "date"


def _number(text: str, mark: str) -> float | None:
    """Read `text` with `mark` as the decimal mark, as in -1,234.5, (12), 12-, $3 and 40%."""
    if not _NUMBER[mark].fullmatch(text):
        text = _CURRENCY.sub("", text.translate(_PLAIN), count=1)
        text = re.sub(r"^\((.*)\)$|^(.*)-$", r"-\1\2", text)
        text = re.sub(r"\s*%$", "e-2", text)
        if not _NUMBER[mark].fullmatch(text):
            return None
    if mark == "," or not text.replace(".", "").isdecimal():
        text = re.sub(rf"[^-+\deE{mark}]", "", text).replace(",", ".")
    return float(text)


def _readings(cells: pd.Series) -> dict[str, dict[str, float | None]]:
    """Return each distinct cell's value under each decimal mark; None where it has none."""
    texts = _present(cells)
    return {mark: {text: _number(text, mark) for text in texts} for mark in DECIMALS}


def _proven(readings: Mapping[str, Mapping[str, float | None]]) -> list[str]:
    """Return the marks that some cell needs, the one that more cells need first."""
    needs = {
        mark: sum(v is not None and readings[other][t] is None for t, v in readings[mark].items())
        for mark, other in (DECIMALS, DECIMALS[::-1])
    }
    return sorted((mark for mark in needs if needs[mark]), key=lambda mark: -needs[mark])


def _decimal(
    cells: pd.Series,
    readings: Mapping[str, Mapping[str, float | None]],
    proven: set[str],
    separator: str,
) -> str:
    """Choose by the column's own cells, else by the other columns'; 1,234 alone proves nothing."""
    if own := _proven(readings):
        return own[0]
    if len(proven) == 1:
        return next(iter(proven))
    doubtful = [text for text, value in readings["."].items() if value != readings[","][text]]
    if separator != ";" and "," not in proven:
        doubtful = [text for text in doubtful if "," in text]
    if doubtful:
        text = doubtful[0]
        raise DataError(
            f"{_cite(cells, text)}, which could be {readings['.'][text]:g} or "
            f"{readings[','][text]:g}. Name the decimal mark: --decimal . or --decimal ,"
        )
    return "."


def _numbers(cells: pd.Series, values: Mapping[str, float | None], mark: str) -> pd.Series:
    for text, value in values.items():
        if value is None or not np.isfinite(value):
            raise DataError(
                f"{_cite(cells, text)}, which is not a finite number with the decimal mark "
                f"{mark!r}. Correct or empty the cell, or pass --category {cells.name!r} to "
                f"train on the column as categories."
            )
    signs = {sign.strip() for sign in _CURRENCY.findall("".join(values))}
    if len(signs) > 1:
        raise DataError(f"Column {cells.name!r} mixes currencies: {listing(sorted(signs))}.")
    return cells.map(values).astype(np.float64)


def _dates(cells: pd.Series, order: str | None, notes: list[str]) -> pd.Series:
    texts = _present(cells)
    matches = [match for match in map(_DATE.fullmatch, texts) if match]
    if loose_ones := [match for match in matches if len(match[1]) < 4]:
        order = order or _date_order(cells, loose_ones)
        words = "/".join({"d": "day", "m": "month", "y": "year"}[letter] for letter in order)
        notes.append(f"Dates in {cells.name!r} are read as {words}.")
    spelled = {text: text for text in texts if _WORDY_DATE.fullmatch(text)}
    for match in matches:
        letters = order if order and len(match[1]) < 4 else "ymd"
        part = dict(zip(letters, map(int, match.group(1, 3, 4)), strict=True))
        year = part["y"] + (0 if part["y"] > 99 else 2000 if part["y"] < 69 else 1900)
        if part["m"] <= 12:
            spelled[match[0]] = f"{year}-{part['m']:02}-{part['d']:02}{match[5]}"
    dates = pd.to_datetime(cells.map(spelled), format="mixed", errors="coerce", utc=True)
    unread = dates.isna() & cells.isin(texts)
    if unread.any():
        text = cells[unread].iloc[0]
        if re.fullmatch(r"[2-6]\d{4}([.,]\d+)?", text):
            raise DataError(
                f"{_cite(cells, text)}, which seems to be a spreadsheet's day count. Format the "
                f"column as dates there, and save it again."
            )
        raise DataError(
            f"{_cite(cells, text)}, which is not a date like the column's "
            f"others. Write it as in 2024-01-31, or pass --category {cells.name!r}."
        )
    return dates.dt.tz_localize(None)


def _date_order(cells: pd.Series, matches: list[re.Match[str]]) -> str:
    first, second = (max(int(match[group]) for match in matches) for group in (1, 3))
    could_lead_with_year = all(len(m[4]) < 4 and m[2] == "-" and int(m[4]) < 32 for m in matches)
    if second > 12:
        return "mdy"
    day_leads = first > 12 or all(match[2] == "." or match[1] == match[3] for match in matches)
    if day_leads and first <= 31 and not could_lead_with_year:
        return "dmy"
    raise DataError(
        f"{_cite(cells, matches[0][0])}, and no cell shows which number is the day. Pass "
        f"--dates dmy, --dates mdy or --dates ymd."
    )


def _categories(cells: pd.Series, gaps: set[str], notes: list[str]) -> pd.Series:
    """Merge spellings of a word (Red, red, red.) into the commonest; codes like Aa and AA stay."""
    commonest: dict[str, str] = {}
    spelled = {}
    for text in cells.value_counts().index:
        if text.lower() not in gaps:
            word = label(text)
            key = word.translate(_PLAIN).casefold().removesuffix(".")
            spelled[text] = commonest.setdefault(key if len(key) > 2 or key == "no" else word, word)
    if merged := [f"{text!r} as {word!r}" for text, word in spelled.items() if label(text) != word]:
        notes.append(f"Column {cells.name!r} is read with {listing(merged, 3)}.")
    return cells.map(spelled).astype(object)


def _cite(cells: pd.Series, text: str) -> str:
    return f"Column {cells.name!r} has {text!r} in {place(cells, (cells == text).to_numpy())}"
