"""One column of a table, and the standardised features that a network gets from it."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.data.tables import outliers, words
from pyrobnn.data.tables.names import first_row, label, labels_of, listing, loose
from pyrobnn.errors import DataError

if TYPE_CHECKING:
    from pandas import Series

_CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}  # in days
_KINDS = {"M": "date", "m": "duration"} | dict.fromkeys("fiub", "number")
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), 1.0) | dict.fromkeys(
    ("false", "f", "no", "n"), 0.0
)
_ROLES = {"weight": "it holds the rows' weights"} | dict.fromkeys(
    ("event", "censored"), "it says which targets are censored"
)
_ROUNDS = 1.5  # of a cycle, to tell it from a trend
_MOST_CATEGORIES = 1000
_FEWEST_DATES = 5  # fewer texts lose nothing as categories
_HEAVY = 4.0  # a standard deviation, in interquartile ranges
_PACKED = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_IDENTIFIER = re.compile(r"unnamed.*|id|no\.?|nr\.?|#|index|row|row ?(number|no)|.* id")


@dataclass(frozen=True, kw_only=True)
class Column:
    """How a column becomes features: (raw - shifts) / scales, where that is known.

    Attributes:
        name: The name in the training table.
        kind: "number"; "duration", in seconds; "category", an indicator each; "date", days since
            1970 with a sine and a cosine for each of `cycles`;
            "words", a text as `max_tokens` whole numbers, with
            `categories` as the vocabulary; or "ignored", for `reason`.
        flags_gaps: Whether a last feature marks gaps, as it does if the training rows had any.
        fence: The range outside which a number or date is wild, and counts as unknown.
        squash: For numbers with a very long tail, the c and s of raw = asinh((value - c) / s).
        order: For dates in text such as 01/02/2024, the order of their parts, such as "dmy".
        zoned: For dates whose time of day counts, whether they name their time zone.
        is_exposure: Whether raw is the value's logarithm, which then keeps its scale.
    """

    name: str
    kind: str
    shifts: tuple[float, ...] = ()
    scales: tuple[float, ...] = ()
    categories: tuple[str, ...] = ()
    cycles: tuple[str, ...] = ()
    flags_gaps: bool = False
    reason: str = ""
    max_tokens: int = 0
    fence: tuple[float, ...] = ()
    squash: tuple[float, ...] = ()
    order: str = ""
    zoned: bool | None = None
    is_exposure: bool = False

    @classmethod
    def learn(cls, name: str, values: Series, role: str = "") -> Column:
        """Choose the encoding from the dtype of the training `values`, and measure its scales.

        The `role` "time" makes them numbers or dates, and "group" makes them categories. The
        roles "weight", "event" and "censored" give no feature, and "exposure" a logarithm.
        """
        if role in _ROLES:
            return cls(name=name, kind="ignored", reason=_ROLES[role])
        if role == "exposure":
            column = cls(name=name, kind="number", is_exposure=True)
            return dataclasses.replace(column.scaled_to(values), scales=(1.0,))
        present = values.dropna().infer_objects()
        has_gaps = len(present) < len(values)
        kind = _KINDS.get(present.dtype.kind, "category")
        if role == "group":
            kind = "category"
        elif (kind == "category" and role == "time") or holds_dates(present):
            kind = "date"
        if kind == "category":
            present = labels_of(present)
        if role != "time" and (reason := _reason_to_ignore(name, kind, present, has_gaps)):
            return cls(name=name, kind="ignored", reason=reason)
        column = cls(name=name, kind=kind, flags_gaps=has_gaps)
        if kind == "category":
            column = dataclasses.replace(column, categories=tuple(sorted(set(present))))
        else:
            if kind == "date":
                column = dataclasses.replace(column, order=_read_dates(present, name)[1])
            numbers = column._numbers(present)
            column = column._measured(numbers[~np.isnan(numbers)], role == "time" or kind == "date")
            if "day" in column.cycles:
                column = dataclasses.replace(column, zoned=_is_zoned(present))
            if np.isnan(numbers).any():
                column = dataclasses.replace(column, flags_gaps=True)
        return column.scaled_to(present)

    def scaled_to(self, values: Series) -> Column:
        """Return this encoding with the shifts and scales that standardise `values`."""
        raw = self._raw(values)
        raw = raw[~np.isnan(raw[:, 0])]
        spread = np.ones(raw.shape[1]) if self.kind == "category" else raw.std(0)
        spread[1:] = 1.0  # sines and cosines have a scale already
        scales = np.where(spread > 0, spread, 1.0)
        return dataclasses.replace(
            self, shifts=tuple(raw.mean(0).tolist()), scales=tuple(scales.tolist())
        )

    @staticmethod
    def is_identifier(name: str, values: Series) -> bool:
        """Tell whether a column only tells the rows apart: by a text each, or by their numbers."""
        present = values.dropna().infer_objects()
        if present.dtype.kind in "fiu":
            named_so = _IDENTIFIER.fullmatch(loose(name)) is not None
            return named_so and present.is_unique and bool((present % 1 == 0).all())
        is_text = present.dtype.kind == "O" and not holds_dates(present)
        return is_text and len(present) > 10 and present.astype(str).is_unique

    @property
    def num_features(self) -> int:
        """The width of `features`."""
        return self.max_tokens or len(self.shifts) + self.flags_gaps

    def features(self, values: Series) -> np.ndarray:
        """Return the features, (N, num_features): float64, NaN if unknown; int64 for words."""
        if self.kind == "words":
            return words.encode(values.astype(str).tolist(), self.categories, self.max_tokens)
        features = (self._raw(values) - self.shifts) / self.scales
        gaps = values.isna() if self.kind == "category" else np.isnan(features[:, 0])
        return np.column_stack([features, gaps]) if self.flags_gaps else features

    def describe(self) -> str:
        """Say in a few words how the column is read."""
        if self.kind == "ignored":
            return f"ignored, as {self.reason}"
        if self.kind == "words":
            return f"read as up to {self.max_tokens} words, of {len(self.categories):,} known ones"
        text = "read as the exposure" if self.is_exposure else f"read as {self.kind}s"
        if self.kind == "category":
            text = f"read as {len(self.categories)} categories ({listing(self.categories)})"
        if self.cycles:
            text += f", with the time of {' and '.join(self.cycles)}"
        text += ", with their long tail drawn in" * bool(self.squash)
        return text + ", with gaps averaged over" * self.flags_gaps

    def _measured(self, numbers: np.ndarray, is_time: bool) -> Column:
        """Set what the training numbers or days decide. Time may run on without limit."""
        is_wild = outliers.wild(numbers, is_input=not is_time)
        tame, settings = numbers[~is_wild], dict[str, Any]()
        if is_wild.any() and outliers.codes(numbers, not is_time).any():
            settings["flags_gaps"] = True
        if np.ptp(tame) and (is_wild.any() or not is_time):
            settings["fence"] = outliers.fence(numbers, is_wild)
        low, high = np.quantile(tame, [0.25, 0.75])
        if self.kind == "date":
            settings["cycles"] = _cycles(tame)
        elif not is_time and tame.std() > _HEAVY * (high - low) > 0:
            settings["squash"] = float(low + high) / 2, outliers.rounded(high - low)
        return dataclasses.replace(self, **settings)

    def _numbers(self, values: Series) -> np.ndarray:
        if self.kind == "duration":
            return as_seconds(values, self.name)
        if self.kind != "date":
            return as_numbers(values, self.name)
        if self.zoned is not None and values.notna().any():
            from pyrobnn.data.tables import cells

            cells.check_zones(self.name, _is_zoned(values), self.zoned)
        return as_days(values, self.name, self.order)

    def _raw(self, values: Series) -> np.ndarray:
        if self.kind == "category":
            codes = category_codes(values, self.categories)[:, None]
            return np.where(codes < 0, np.nan, codes == np.arange(len(self.categories)))
        numbers = self._numbers(values)
        if self.is_exposure:
            require(values, numbers > 0, f"The exposure {self.name!r} must be above zero")
            numbers = np.log(numbers)
        if self.fence:
            low, high = self.fence
            numbers = np.where((low <= numbers) & (numbers <= high), numbers, np.nan)
        if self.squash:
            numbers = np.arcsinh((numbers - self.squash[0]) / self.squash[1])
        angles = [2 * np.pi * numbers / _CYCLES[cycle] for cycle in self.cycles]
        return np.column_stack([numbers, *map(np.sin, angles), *map(np.cos, angles)])


def category_codes(values: Series, categories: Sequence[str]) -> np.ndarray:
    """Return each value's index in `categories`, or -1.

    Spelling counts only where it has to: Red may be red, 1234 may be 01234, and 1 may be True.
    """
    is_truth = {_meaning(category, True) for category in categories} <= {0.0, 1.0}
    index: dict[str | float, int] = {}
    for spell in (partial(_meaning, is_truth=is_truth), str.casefold):
        spelled = Counter(keys := [spell(category) for category in categories])
        index |= {key: code for code, key in enumerate(keys) if spelled[key] == 1}
    index |= {category: code for code, category in enumerate(categories)}
    codes, distinct = values.factorize()
    positions = [
        index.get(text, index.get(text.casefold(), index.get(_meaning(text, is_truth), -1)))
        for text in map(label, distinct)
    ]
    return np.array([*positions, -1], dtype=np.int64)[codes]


def _meaning(text: str, is_truth: bool) -> str | float:
    """Return the number that a whole numeral stands for, or among truths, a word such as yes."""
    if re.fullmatch(r"\d{1,15}(\.0*)?", text):
        return float(text)
    return _TRUTHS.get(text.casefold(), text) if is_truth else text


def as_numbers(values: Series, name: str) -> np.ndarray:
    """Return float64 values, with NaN for gaps; text and infinities are errors."""
    import pandas as pd

    if values.dtype.kind in "mM":
        raise DataError(f"Column {name!r} must hold numbers, but it holds dates or durations.")
    result = pd.to_numeric(values, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    _refuse(values, ~np.isfinite(result), f"Column {name!r} must hold finite numbers")
    return result


def as_truths(values: Series, name: str) -> np.ndarray:
    """Return booleans from 1 and 0, true and false, or yes and no."""
    codes = category_codes(values, ("0", "1"))
    require(values, codes >= 0, f"Column {name!r} must hold 1 and 0, true and false, or yes and no")
    return codes == 1


def require(values: Series, is_valid: np.ndarray, rule: str) -> None:
    """Raise `DataError` naming the first row that breaks a rule, even by being empty."""
    if not is_valid.all():
        cell = values[~is_valid].iloc[:1]
        shown = "none" if cell.isna().all() else repr(label(cell.iloc[0]))
        raise DataError(f"{rule}, but {first_row(values, ~is_valid)} has {shown}.")


def holds_dates(values: Series) -> bool:
    """Tell whether a column has dates: as such, as 20240131, or as text that a file might."""
    from pyrobnn.data.tables import cells

    present = values.dropna().infer_objects()
    if (kind := present.dtype.kind) not in "Ofiu" or present.dtype == "category":
        return kind == "M"
    if kind != "O" and not (len(present) and 19e6 < present.min() < present.max() < 21e6):
        return False
    if present.nunique() < _FEWEST_DATES:
        return False
    texts = _texts(present)
    return texts.str.fullmatch(_PACKED).all() or (kind == "O" and cells.kind_of(texts) == "date")


def as_days(values: Series, name: str, order: str = "") -> np.ndarray:
    """Return the days since 1970 in float64, with NaN for gaps. `order` is a `Column`'s."""
    moments = _read_dates(values, name, order)[0].dt.tz_localize(None).to_numpy()
    return (moments - np.datetime64(0, "s")) / np.timedelta64(1, "D")


def as_seconds(values: Series, name: str) -> np.ndarray:
    """Return durations in seconds, with NaN for gaps. A bare number has no unit, and is refused."""
    import pandas as pd

    rule = f"Column {name!r} must hold durations, as in '2 days 03:00:00'"
    if values.dtype.kind != "m":
        _refuse(values, pd.to_numeric(values, errors="coerce").notna().to_numpy(), rule)
    seconds = pd.to_timedelta(values, errors="coerce").dt.total_seconds().to_numpy(np.float64)
    _refuse(values, np.isnan(seconds), rule)
    return seconds


def _is_zoned(values: Series) -> bool:
    from pyrobnn.data.tables import cells

    return cells.has_zone(_texts(values.dropna().iloc[:50]))


def _read_dates(values: Series, name: str, order: str = "") -> tuple[Series, str]:
    """Return dates in UTC, and the order of day, month and year if the text needed one."""
    import pandas as pd

    from pyrobnn.data.tables import cells

    texts = values if values.dtype.kind == "M" else _texts(values)
    dates = pd.to_datetime(texts, errors="coerce", utc=True, format="ISO8601")
    if (dates.isna() & values.notna()).any():
        try:
            dates, form = cells.dates(texts.reset_index(drop=True), order or None, {})
        except DataError:
            raise DataError(
                f"Column {name!r} has dates such as {values.dropna().iloc[0]!r}, which can be read "
                f"in several ways. Convert it first, with pandas.to_datetime and a format."
            ) from None
        rule = f"Column {name!r} must hold dates, as in 2024-01-31"
        _refuse(values, cells.unread(texts, dates), rule)
        dates, order = dates.dt.tz_localize("UTC"), form.get("order", "")
    return dates, order


def _texts(values: Series) -> Series:
    texts = values.astype(str).where(values.notna(), "").astype("string[pyarrow]").str.strip()
    return texts.str.removesuffix(".0")  # whole numbers are floats beside a gap


def _refuse(values: Series, unread: np.ndarray, rule: str) -> None:
    unread = unread & values.notna().to_numpy()
    if unread.any():
        raise DataError(
            f"{rule}, but {first_row(values, unread)} has {str(values[unread].iloc[0])!r}."
        )


def _cycles(days: np.ndarray) -> tuple[str, ...]:
    """Return the cycles that the dates go round, and are frequent enough to resolve."""
    steps = np.diff(np.unique(days))
    return tuple(
        cycle
        for cycle, period in _CYCLES.items()
        if steps.sum() >= _ROUNDS * period and steps.min() < period / 2
    )


def _reason_to_ignore(name: str, kind: str, present: Series, has_gaps: bool) -> str:
    distinct = present.nunique()
    if distinct == 0:
        return "it is empty"
    if distinct == 1 and not has_gaps:
        return "it is constant"
    if kind == "category" and distinct > min(max(10, len(present) / 2), _MOST_CATEGORIES):
        return f"{distinct} different texts in {len(present)} rows look like identifiers or notes"
    if kind == "number" and Column.is_identifier(name, present):
        return "it numbers the rows"
    return ""
