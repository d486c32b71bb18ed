"""How columns, categories and rows are named: in a table, and in messages."""

from __future__ import annotations

import numbers
import re
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.errors import DataError
from pyrobnn.settings import suggest

if TYPE_CHECKING:
    from pandas import Series


def label(value: Any) -> str:
    """Spell a category or a class, so that 3, 3.0 and " 3" are one label."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and value % 1 == 0:
        return str(int(float(value))) if isinstance(value, float | np.floating) else str(value)
    return unicodedata.normalize("NFC", " ".join(str(value).split()))


def labels_of(values: Series) -> Series:
    """Return the `label` of each value. Gaps stay."""
    return values.astype(object).map({value: label(value) for value in values.dropna().unique()})


def loose(name: Any) -> str:
    """Reduce a name to what survives retyping: no case, padding or choice of word separator."""
    text = unicodedata.normalize("NFKC", str(name)).casefold()
    return " ".join(re.sub(r"[_-]", " ", text).split())


def find_column(name: str, names: Iterable[Any]) -> Any:
    """Return the one of `names` that equals `name`, or else the one that loosely does."""
    names = list(names)
    matches = [n for n in names if str(n) == name] or [n for n in names if loose(n) == loose(name)]
    if not matches:
        raise DataError(f"The table has no column {name!r}. {suggest(name, map(str, names))}")
    if len(matches) > 1:
        raise DataError(
            f"The table has {len(matches)} columns for {name!r}: {matches}. Rename one."
        )
    return matches[0]


def first_row(values: Any, chosen: np.ndarray) -> str:
    """Name the first `chosen` row of a Series or frame by its index: "line 7" or "row 5"."""
    return f"{values.index.name or 'row'} {values.index[int(np.argmax(chosen))]}"


def listing(items: Iterable[Any], most: int = 6) -> str:
    """Join the first few items with commas."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most] + ["..."] * (len(texts) > most))
