"""From cells of text to numbers, dates and categories. What is ambiguous is refused.

A column's *form* is how its cells were written, as JSON values: the decimal "mark", the "unit"
(a per cent or currency sign), the "order" in dates, and the first and last of their "years".
"""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute

from pyrobnn.data.tables.names import first_row, label, listing, loose
from pyrobnn.errors import DataError

Form = dict[str, Any]

GAPS = {"", "na", "n/a", "#n/a", "nan", "<na>", "nat", "null", "?", "\\n"}
# These could name a category, so they are gaps only among numbers and dates.
NUMERIC_GAPS = GAPS | {"none", "-", "--", "–", "—", ".", "n.a.", "missing"}
NUMERIC_GAPS |= {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
_MOST_MERGED = 5000  # more different texts are identifiers or notes
_SPACE, _CURRENCY = " \u00a0\u2009\u202f", "$€£¥₹"
_SPELLINGS = {  # how -1234.5 and 0.4 are also written
    "[−–]": "-",
    f"^([-+(]?)[{_CURRENCY}][{_SPACE}]*|[{_SPACE}]*[{_CURRENCY}](\\)?)$": r"\1\2",
    r"^\((.*)\)$|^(.*)-$": r"-\1\2",
    f"[{_SPACE}]*%$": "e-2",
}
_NUMBER = {
    mark: rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{group}'’{_SPACE}]\d{{3}})+|[1-9]\d?"
    rf"(?:[{group}]\d\d)+[{group}]\d{{3}})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][-+]?\d+)?"
    for mark, group in (".,", ",.")
}
_OPEN = r"\D*[1-9]\d{0,2}[.,]\d{3}\D*"  # as 1,234, which shows no decimal mark
_DIGITS = r"(?!\d\d?\.\d\d?\.\d$)(\d{4}|\d\d?)([-/.]) ?(\d\d?)[-/.] ?(\d{4}|\d\d?)"
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_WORDY = rf"(?i:(?:[a-z]+, )?(?:(\d\d?)[-. ]+{_MONTH}|{_MONTH} (\d\d?))[-, ]+(\d{{4}}|\d\d))"
_TIME = r"[T ,]+\d{1,2}:\d\d.*"
_DATE = re.compile(rf"(?:{_DIGITS}|{_WORDY})(?:{_TIME})?")
_PERIODS = {  # months and quarters, and how to write their first day
    r"([12]\d{3})[-/](0[1-9]|1[0-2])": lambda m: f"{m[1]}-{m[2]}-1",
    r"(0[1-9]|1[0-2])/([12]\d{3})": lambda m: f"{m[2]}-{m[1]}-1",
    r"([12]\d{3})[- ]?Q([1-4])": lambda m: f"{m[1]}-{3 * int(m[2]) - 2}-1",
    r"Q([1-4])[- /]([12]\d{3})": lambda m: f"{m[2]}-{3 * int(m[1]) - 2}-1",
    rf"(?i:{_MONTH}([- ]\d{{4}}|-\d\d))": lambda m: f"1 {m[0]}",
}
_PERIOD = re.compile("|".join(_PERIODS))
_DAY_NUMBER = r"[2-5]\d{4}(\.\d+)?|(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d"
_DATE_NAME = re.compile(r"(^|.* )(dat(e|um)|fecha|day|dt|timestamp)\b|.*date$|.* (on|at)$")
_NUMERAL = re.compile(
    rf"[-+−–({_CURRENCY}\s]*(\d+([.,'’\s]\d+)*[.,]?|[.,]\d+)([eE][-+]?\d+)?[-)%{_CURRENCY}\s]*"
)


def is_value(text: str) -> bool:
    """Tell whether a cell looks like a number or a date."""
    return bool(_NUMERAL.fullmatch(text) or _DATE.fullmatch(text) or _PERIOD.fullmatch(text))


def kind_of(cells: pd.Series) -> str:
    """Return "number" or "date" if half of the cells are such, and else "category"."""
    texts = [t for t in cells[:: len(cells) // 100 + 1].tolist() if t.lower() not in NUMERIC_GAPS]
    texts = texts if len(texts) > 20 else _present(cells)[:200].tolist()
    dates = sum(bool(_DATE.fullmatch(text) or _PERIOD.fullmatch(text)) for text in texts)
    numbers = sum(bool(_NUMERAL.fullmatch(t)) and not _is_code(t) for t in texts)
    if not texts or 2 * (numbers + dates) < len(texts):
        return "category"
    spellings = set(_present(cells).unique()) if 2 * len(set(texts)) <= min(len(texts), 60) else ()
    if any(re.fullmatch(r"\d+[.,]\d*[1-9]", t) and f"{t}0" in spellings for t in spellings):
        return "category" if len(spellings) <= 30 else "number"  # labels, as 1.1 and 1.10
    if _DATE_NAME.match(loose(cells.name)):  # such as 20240131, or a spreadsheet's day count 45322
        numbers *= not all(re.fullmatch(_DAY_NUMBER, text) for text in texts)
    return "number" if numbers >= max(dates, 1) else "date"


def decimal_marks(
    cells: Mapping[str, pd.Series], known: Mapping[str, str | None], separator: str | None
) -> dict[str, str | None]:
    """Choose each column's mark by its own cells, else as `known`, else by the other columns."""
    marked = {n for n, text in cells.items() if any(map(characters(text).__contains__, b".,"))}
    shown = {name: _shown_mark(cells[name]) if name in marked else None for name in cells}
    proven = set(shown.values()) - {None}
    as_before = all(mark in (None, known.get(n) or mark) for n, mark in shown.items())
    shared = next(iter(proven)) if len(proven) == 1 else None
    marks = {
        n: mark or (known.get(n) if as_before else None) or shared for n, mark in shown.items()
    }
    for name in (name for name, mark in marks.items() if mark is None and name in marked):
        doubtful = cells[name].str.contains("[.,]" if separator == ";" or proven else ",")
        if doubtful.any() and (doubtful := doubtful & cells[name].str.fullmatch(_OPEN)).any():
            raise DataError(
                f"{cite(cells[name], doubtful)}, which could be in thousands or have three "
                f"decimals. Name the decimal mark: --decimal . or --decimal ,"
            )
    return marks


def numbers(cells: pd.Series, mark: str, known: Form) -> tuple[pd.Series, Form]:
    """Read numbers such as -1,234.5, (12), 12-, $3 and 40%; other cells give NaN."""
    values, unit = _cast(cells, mark), ""
    if values is None:
        text = _present(cells)
        if (values := _cast(text, mark)) is None:
            plain = text.str.fullmatch(_NUMBER[mark])
            odd = text[~plain].str.normalize("NFKC") if 0 < (~plain).sum() < 1000 else text[~plain]
            unit = _unit(cells, odd[odd.str.contains(r"\d")], text)
            for pattern, spelling in _SPELLINGS.items():
                odd = substitute(odd, pattern, spelling)
            text = pd.concat([text[plain], odd[odd.str.fullmatch(_NUMBER[mark])]])
            values = _cast(text.str.replace(rf"[^-+\deE{mark}]", "", regex=True), mark)
    assert values is not None
    values, before = values.replace([np.inf, -np.inf], np.nan), known.get("unit", unit)
    values = values.reindex(cells.index)
    if before != unit and ("%" in (before, unit) or (before and unit)) and values.any():
        raise DataError(
            f"{cite(cells, values.fillna(0) != 0)}, but the training table had "
            f"{f'the sign {before}' if before else 'no sign'} there. Write it in the same way."
        )
    return values, {"unit": unit}


def dates(cells: pd.Series, order: str | None, known: Form) -> tuple[pd.Series, Form]:
    """Read dates, with or without a time, as UTC; other cells give NaT."""
    text, form = _present(cells), dict[str, Any]()
    counts = _cast(text, ".")
    if counts is not None and counts.between(1e4, 1e5).all():  # a spreadsheet's day counts
        text = pd.to_datetime(counts, unit="D", origin="1899-12-30").dt.round("s")
    try:
        moments = pd.Series(pa.array(text).cast(pa.timestamp("us")).to_numpy(False), text.index)
    except pa.ArrowInvalid:
        days = text.str.replace(_TIME + "$", "", regex=True)
        parts = {day: match for day in days.unique() if (match := _DATE.fullmatch(_in_full(day)))}
        if unclear := [match for match in parts.values() if match[1] and len(match[1]) < 4]:
            same = known.get("order") if known.get("between") == unclear[0][2] else None
            form = {"order": order or _order(cells, unclear, same), "between": unclear[0][2]}
        # Years before 2000 suggest dates of birth or the like, which do not lie ahead.
        ahead = 0 if any("68" < (m[4] or m[9]) <= "99" for m in parts.values()) else 5
        first, last = known.get("years", (1999, date.today().year + ahead - 10))
        years = range(first - 30, last + 11)
        iso = {day: _iso(cells, match, form.get("order"), years) for day, match in parts.items()}
        time = substitute(text, r"^.*?(?:[T ,]+(\d{1,2}:\d\d.*))?$", r"\1")
        moments = _each(days, iso.get)
        moments += _each(time, "1970-01-01 {}".format) - pd.Timestamp(0)
    if moments.notna().any():
        form["years"] = [moments.min().year, moments.max().year]
        if text.dtype.kind != "M" and text[:50].str.contains(_TIME).any():
            form["zoned"] = zoned = has_zone(text[:50])
            check_zones(str(cells.name), zoned, known.get("zoned", zoned))
    return moments.reindex(cells.index), form


def has_zone(texts: pd.Series) -> bool:
    """Tell whether some time of day names its zone."""
    return bool(texts.str.contains(r"\d:\d\d[\d:.]* ?(?:Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)$").any())


def check_zones(name: str, zoned: bool, in_training: bool) -> None:
    """Raise if only one of two sets of times names its zone, as they may then be hours apart."""
    if zoned != in_training:
        has, had = ("no", "a") if in_training else ("a", "no")
        raise DataError(
            f"The times in column {name!r} have {has} time zone, but in training they had {had} "
            f"time zone. Write them alike, as in 2024-01-31 09:00{'+01:00' * in_training}."
        )


def categories(
    cells: pd.Series, gaps: set[str], known: tuple[str, ...], notes: list[str]
) -> pd.Series:
    """Merge spellings of a word (Red, red, red.) into the commonest; codes like Aa and AA stay."""
    if cells[: 2 * _MOST_MERGED].nunique() > _MOST_MERGED:
        return cells.mask(cells.str.lower().isin(gaps)).astype("string[pyarrow]")
    commonest, words = {_stem(word): word for word in known}, {}
    texts = cells.value_counts().index.tolist()
    for text in (text for text in texts if text.lower() not in gaps):
        word = label(text)
        words[text] = word if word in known else commonest.setdefault(_stem(word), word)
    if merged := [f"{text!r} as {word!r}" for text, word in words.items() if label(text) != word]:
        notes.append(f"Column {cells.name!r} is read with {listing(merged, 3)}.")
    spelled = pd.Series([words.get(text, np.nan) for text in texts], dtype=object).infer_objects()
    if list(words.values()) == texts:
        return cells.astype(spelled.dtype)
    codes = pyarrow.compute.index_in(pa.array(cells), pa.array(texts, pa.string()))
    return spelled.take(codes.to_numpy()).set_axis(cells.index)


def unread(cells: pd.Series, values: pd.Series) -> np.ndarray:
    """Mark the cells that gave no number or date, and are no gaps."""
    stray = values.isna().to_numpy(copy=True)
    stray[stray] = ~cells[stray].str.lower().isin(NUMERIC_GAPS)
    return stray


def cite(cells: pd.Series, chosen: Any) -> str:
    """Name the first `chosen` cell."""
    first = cells[chosen]
    return f"Column {cells.name!r} has {first.iloc[0]!r} in {first_row(first, np.array([True]))}"


def characters(cells: pd.Series) -> bytes:
    """Return a column's text in one piece, which is far quicker to search than its cells."""
    return bytes(pa.table([pa.array(cells)], [""])[0].combine_chunks().buffers()[2] or b"")


def substitute(cells: pd.Series, pattern: str, replacement: str) -> pd.Series:
    """Do as `str.replace` with references to groups, which pandas 2 refuses for Arrow's text."""
    result = pyarrow.compute.replace_substring_regex(pa.array(cells), pattern, replacement)
    return pd.Series(result, cells.index, cells.dtype, cells.name)


def _present(cells: pd.Series) -> pd.Series:
    return cells[~cells.str.lower().isin(NUMERIC_GAPS)]


def _is_code(text: str) -> bool:
    """Tell a numeral such as 1.2.3 or 12 34 from a number."""
    digits = re.sub(r"^[^\d.,]+|\D+$", "", text)
    return not any(re.fullmatch(pattern, digits) for pattern in _NUMBER.values())


def _stem(word: str) -> str:
    stem = word.casefold().removesuffix(".")
    return stem if len(stem) > 2 or stem == "no" else word


def _shown_mark(cells: pd.Series) -> str | None:
    """Return the decimal mark that most of the first telling cells need."""
    for part in (cells[:50], cells):
        part = part[part.str.contains(r"[.,]\d")]
        texts = [t for t in part[~part.str.fullmatch(_OPEN)][:50] if _NUMERAL.fullmatch(t)]
        last = [(re.findall("[.,]", text)[-1], text) for text in texts]
        if votes := Counter(m if text.count(m) == 1 else ",."[m == ","] for m, text in last):
            return votes.most_common(1)[0][0]
    return None


def _cast(cells: pd.Series, mark: str) -> pd.Series | None:
    """Convert cells that are all plain numbers."""
    with suppress(pa.ArrowInvalid):
        if mark == "." or b"." not in characters(cells):
            plain = cells if mark == "." else cells.str.replace(",", ".", regex=False)
            return pd.Series(pa.array(plain).cast(pa.float64()).to_numpy(False), cells.index)
    return None


def _unit(cells: pd.Series, odd: pd.Series, present: pd.Series) -> str:
    signs = [sign for sign in "%" + _CURRENCY if odd.str.contains(sign, regex=False).any()]
    if len(signs) > 1:
        raise DataError(f"Column {cells.name!r} mixes currencies or units: {listing(signs)}.")
    if signs == ["%"] and len(bare := present[present.str.fullmatch("[^%％]*[1-9][^%％]*")]):
        raise DataError(
            f"{cite(bare, bare != '')}, where other cells have a per cent sign. Write it in "
            f"all of them or in none."
        )
    return "".join(signs)


def _in_full(day: str) -> str:
    """Write a period, or a date without marks, as a date."""
    for pattern, spell in _PERIODS.items() if _PERIOD.fullmatch(day) else ():
        day = re.sub(f"^{pattern}$", spell, day)
    return re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", day)


def _each(texts: pd.Series, spell: Any) -> pd.Series:
    """Convert each distinct text to a time once."""
    codes, distinct = texts.factorize()
    spelled = [spell(text) for text in distinct.tolist()]
    times = pd.to_datetime(spelled, format="mixed", errors="coerce", utc=True)
    return pd.Series(times.tz_localize(None).as_unit("us")[codes], texts.index)


def _order(cells: pd.Series, matches: list[re.Match[str]], known: str | None) -> str:
    most = [max(int(match[group]) for match in matches) for group in (1, 3, 4)]
    if known and most[known.index("m")] <= 12 and most[known.index("d")] <= 31:
        return known
    if most[1] > 12:
        return "mdy"
    day_leads = most[0] > 12 or all(match[2] == "." for match in matches)
    year_may_lead = all(len(m[4]) < 4 and m[2] == "-" for m in matches) and most[2] < 32
    if day_leads and most[0] <= 31 and not year_may_lead:
        return "dmy"
    raise DataError(
        f"{cite(cells, cells.str.startswith(matches[0][0]))}, and no cell shows which number is "
        f"the day. Pass --dates dmy, --dates mdy or --dates ymd."
    )


def _iso(cells: pd.Series, match: re.Match[str], order: str | None, years: range) -> str:
    if match[1]:
        letters = order if order and len(match[1]) < 4 else "ymd"
        year, month, day = (int(match.group(1, 3, 4)[letters.index(c)]) for c in "ymd")
    else:
        year, day = int(match[9]), int(match[5] or match[8])
        month = _MONTHS.index((match[6] or match[7]).lower()) + 1
    if year < 100:
        near = [year + century for century in (1900, 2000) if year + century in years]
        if len(near) != 1:
            raise DataError(
                f"{cite(cells, cells.str.startswith(match[0]))}, which could be in {year + 1900} "
                f"or {year + 2000}. Write the years with four digits."
            )
        year = near[0]
    return f"{year}-{month:02}-{day:02}" if month <= 12 else ""
