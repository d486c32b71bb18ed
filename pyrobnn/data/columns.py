"""One column of a table, and the standardised features that a network gets from it."""

from __future__ import annotations

import dataclasses
import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.data import words
from pyrobnn.errors import DataError, warn
from pyrobnn.settings import suggest

if TYPE_CHECKING:
    from pandas import Series

_CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}  # in days
_MOST_CATEGORIES = 1000
_IDENTIFIER = re.compile(r"unnamed.*|id|no\.?|nr\.?|#|index|row|row ?(number|no)|.* id")


@dataclass(frozen=True, kw_only=True)
class Column:
    """How a column becomes features: (raw - shifts) / scales, with a gap at zero, the mean.

    Attributes:
        name: The name in the training table.
        kind: "number"; "category", an indicator each; "date", days since 1970 with a sine and
            a cosine for each of `cycles`; "words", a text as `max_tokens` whole numbers, with
            `categories` as the vocabulary; or "ignored", for `reason`.
        flags_gaps: Whether a last feature marks gaps, as it does if the training rows had any.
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

    @classmethod
    def learn(cls, name: str, values: Series) -> Column:
        """Choose the encoding from the dtype of the training `values`, and measure its scales."""
        present = values.dropna().infer_objects()
        has_gaps = len(present) < len(values)
        kind = {"M": "date", "f": "number", "i": "number", "u": "number", "b": "number"}.get(
            present.dtype.kind, "category"
        )
        if kind == "category":
            present = present.map(label)
        if reason := _reason_to_ignore(name, kind, present, has_gaps):
            return cls(name=name, kind="ignored", reason=reason)
        column = cls(
            name=name,
            kind=kind,
            categories=tuple(sorted(set(present))) if kind == "category" else (),
            cycles=_cycles(_days(present, name)) if kind == "date" else (),
            flags_gaps=has_gaps,
        )
        raw = column._raw(present)
        spread = np.ones(raw.shape[1]) if kind == "category" else raw.std(0)
        spread[1:] = 1.0  # sines and cosines have a scale already
        scales = np.where(spread > 0, spread, 1.0)
        return dataclasses.replace(
            column, shifts=tuple(raw.mean(0).tolist()), scales=tuple(scales.tolist())
        )

    @property
    def num_features(self) -> int:
        """The width of `features`."""
        return self.max_tokens or len(self.shifts) + self.flags_gaps

    def features(self, values: Series) -> np.ndarray:
        """Return the features, (N, num_features): float64, or int64 for words."""
        if self.kind == "words":
            return words.encode(values.astype(str).tolist(), self.categories, self.max_tokens)
        features = np.nan_to_num((self._raw(values) - self.shifts) / self.scales)
        return np.column_stack([features, values.isna()]) if self.flags_gaps else features

    def describe(self) -> str:
        """Say in a few words how the column is read."""
        if self.kind == "ignored":
            return f"ignored, as {self.reason}"
        if self.kind == "words":
            return f"read as up to {self.max_tokens} words, of {len(self.categories):,} known ones"
        text = f"read as {self.kind}s"
        if self.kind == "category":
            text = f"read as {len(self.categories)} categories ({listing(self.categories)})"
        if self.cycles:
            text += f", with the time of {' and '.join(self.cycles)}"
        return text + (", gaps filled with the mean and flagged" if self.flags_gaps else "")

    def _raw(self, values: Series) -> np.ndarray:
        if self.kind == "number":
            return as_numbers(values, self.name)[:, None]
        if self.kind == "date":
            days = _days(values, self.name)
            angles = [2 * np.pi * days / _CYCLES[cycle] for cycle in self.cycles]
            return np.column_stack([days, *map(np.sin, angles), *map(np.cos, angles)])
        codes = category_codes(values, self.categories)
        new = (codes < 0) & values.notna().to_numpy()
        if new.any():
            warn(
                f"Column {self.name!r} has categories that no training row had, first in "
                f"{place(values, new)}: {listing(values[new].map(label).unique())}. They count "
                f"as the average of the known ones, so trust their rows ({new.sum():,}) less."
            )
        return np.where(codes[:, None] < 0, np.nan, codes[:, None] == range(len(self.categories)))


def label(value: Any) -> str:
    """Spell a category or a class, so that 3, 3.0 and " 3" are one label."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
        return str(int(float(value))) if isinstance(value, float | np.floating) else str(value)
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def loose(name: Any) -> str:
    """Reduce a name to what survives retyping: no case, padding or choice of word separator."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return " ".join(re.sub(r"[_-]", " ", text).split())


def find_column(name: str, names: Iterable[Any]) -> Any:
    """Return the one of `names` that equals `name`, or else the one that loosely does."""
    names = list(names)
    found = [n for n in names if str(n) == name] or [n for n in names if loose(n) == loose(name)]
    if not found:
        raise DataError(f"The table has no column {name!r}. {suggest(name, map(str, names))}")
    if len(found) > 1:
        raise DataError(f"The table has {len(found)} columns for {name!r}: {found}. Rename one.")
    return found[0]


def category_codes(values: Series, categories: Sequence[str]) -> np.ndarray:
    """Return each value's index in `categories`, or -1. Case counts only where it has to."""
    folded = [category.casefold() for category in categories]
    index = {text: code for code, text in enumerate(folded) if folded.count(text) == 1}
    index |= {category: code for code, category in enumerate(categories)}
    codes, distinct = values.factorize()
    found = [index.get(text, index.get(text.casefold(), -1)) for text in map(label, distinct)]
    return np.array([*found, -1], dtype=np.int64)[codes]


def as_numbers(values: Series, name: str) -> np.ndarray:
    """Return float64 values, with NaN for gaps; text and infinities are errors."""
    import pandas as pd

    if values.dtype.kind in "mM":
        raise DataError(f"Column {name!r} must hold numbers, but it holds dates or durations.")
    result = pd.to_numeric(values, errors="coerce").to_numpy(np.float64, na_value=np.nan)
    _refuse(values, ~np.isfinite(result), f"Column {name!r} must hold finite numbers")
    return result


def place(values: Any, chosen: np.ndarray) -> str:
    """Name the first `chosen` row of a Series or frame by its index: "line 7" or "row 5"."""
    return f"{values.index.name or 'row'} {values.index[int(np.argmax(chosen))]}"


def listing(items: Iterable[Any], most: int = 6) -> str:
    """Join the first few items with commas."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most] + ["..."] * (len(texts) > most))


def _days(values: Series, name: str) -> np.ndarray:
    import pandas as pd

    dates = pd.to_datetime(values.astype(str), errors="coerce", utc=True, format="ISO8601")
    _refuse(values, dates.isna().to_numpy(), f"Column {name!r} must hold dates, as in 2024-01-31")
    return ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)


def _refuse(values: Series, unread: np.ndarray, rule: str) -> None:
    unread = unread & values.notna().to_numpy()
    if unread.any():
        raise DataError(f"{rule}, but {place(values, unread)} has {str(values[unread].iloc[0])!r}.")


def _cycles(days: np.ndarray) -> tuple[str, ...]:
    """Return the cycles that the dates go round twice, and are frequent enough to resolve."""
    steps = np.diff(np.unique(days))
    return tuple(
        cycle
        for cycle, period in _CYCLES.items()
        if steps.sum() >= 2 * period and steps.min() < period / 2
    )


def _reason_to_ignore(name: str, kind: str, present: Series, has_gaps: bool) -> str:
    distinct = present.nunique()
    if distinct == 0:
        return "it is empty"
    if distinct == 1 and not has_gaps:
        return "it is constant"
    if kind == "category" and distinct > min(max(10, len(present) / 2), _MOST_CATEGORIES):
        return f"{distinct} different texts in {len(present)} rows look like identifiers or notes"
    named_so = _IDENTIFIER.fullmatch(loose(name)) and present.dtype.kind in "fiu"
    if named_so and distinct == len(present) and (present % 1 == 0).all():
        return "it numbers the rows"
    return ""
