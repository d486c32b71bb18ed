"""From a table's columns to a network's inputs and targets, learned from the training rows."""

from __future__ import annotations

import base64
import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.data.columns import (
    Column,
    as_numbers,
    category_codes,
    find_column,
    label,
    listing,
    loose,
    place,
)
from pyrobnn.data.provenance import fingerprints
from pyrobnn.errors import DataError, FormatError
from pyrobnn.settings import check_choice

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_MOST_FINGERPRINTS = 2_000_000  # a saved header has room for a few times as many
TASKS = ("regression", "classification")


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The encoding of a table. A posterior keeps it, so that it predicts from raw rows.

    Numbers and dates are standardised, and each category gets a centred indicator, so a row of
    zeros is the average training row. Constant columns and identifiers are ignored.

    Attributes:
        columns: The training table's input columns, in order.
        target: The name of the target column.
        target_shift: With `target_scale`, the net sees (y - shift) / scale; 0 and 1 for classes.
        classes: The labels in the order of the logits, or None for regression.
        fill_gaps: Whether a missing input stands for the training mean, or is an error.
        seen: The training rows' fingerprints in base64, so that `certify` can refuse those rows.
    """

    columns: tuple[Column, ...]
    target: str
    target_shift: float = 0.0
    target_scale: float = 1.0
    classes: tuple[str, ...] | None = None
    fill_gaps: bool = False
    seen: str = dataclasses.field(default="", repr=False, compare=False)

    @classmethod
    def learn(cls, x: Any, y: Any, task: str, *, fill_gaps: bool = False) -> Preprocessing:
        """Learn the encoding of the training inputs `x` (N, columns) and targets `y` (N,)."""
        check_choice("task", task, TASKS)
        frame, values = _as_frame(x), _as_series(y)
        if len(frame) != len(values) or len(frame) < 2:
            raise DataError(
                f"x and y need the same number of rows, and at least 2; they have {len(frame)} "
                f"and {len(values)}."
            )
        columns = tuple(
            Column.learn(str(name), frame[find_column(str(name), frame.columns)]) for name in frame
        )
        if not any(column.num_features for column in columns):
            reasons = "; ".join(f"{c.name!r} is {c.describe()}" for c in columns)
            raise DataError(f"No column is left to predict from: {reasons or 'there is none'}.")
        target = "y" if values.name is None else str(values.name)
        _refuse_gaps(values, target, "Drop the rows that lack a target.")
        if values.nunique() < 2:
            raise DataError(
                f"The target {target!r} is {label(values.iloc[0])} in every training row, so "
                f"there is nothing to learn."
            )
        learned = cls(columns=columns, target=target, fill_gaps=fill_gaps)
        learned._select(frame)
        learned = learned.having_seen(frame)
        if task == "classification":
            distinct = values.unique()
            ordered = (
                sorted(distinct) if values.dtype.kind in "fiu" else sorted(distinct, key=label)
            )
            return dataclasses.replace(learned, classes=tuple(dict.fromkeys(map(label, ordered))))
        numbers = as_numbers(values, target)
        return dataclasses.replace(
            learned, target_shift=float(numbers.mean()), target_scale=float(numbers.std())
        )

    @property
    def num_features(self) -> int:
        """The width of `inputs`."""
        return sum(column.num_features for column in self.columns)

    def having_seen(self, x: DataFrame) -> Preprocessing:
        """Return this encoding with the record that it was learned from the rows of `x`."""
        if len(x) > _MOST_FINGERPRINTS:
            return dataclasses.replace(self, seen="")
        hashes = fingerprints([self.inputs(x)]).numpy().astype("<i8")
        return dataclasses.replace(self, seen=base64.b64encode(hashes.data).decode())

    def fingerprints(self) -> Tensor | None:
        """Return the hashes of the encoded training rows, if they were kept."""
        hashes = np.frombuffer(base64.b64decode(self.seen), "<i8")
        return torch.from_numpy(hashes.astype(np.int64)) if self.seen else None

    def match(self, names: Iterable[Any]) -> dict[Any, Column]:
        """Find, among a table's column `names`, each column that is not ignored."""
        names, exact = list(names), {column.name for column in self.columns}
        found: dict[Any, Column] = {}
        for column in self.columns:
            if column.num_features:
                free = [n for n in names if str(n) == column.name or str(n) not in exact]
                free = [n for n in free if n not in found]
                if not any(loose(name) == loose(column.name) for name in free):
                    near = difflib.get_close_matches(column.name, [str(n) for n in free], n=1)
                    raise DataError(
                        f"The table has no column {column.name!r}, which training used. It has "
                        f"{listing((repr(str(name)) for name in names), 12)}."
                        + "".join(f" Did you mean {name!r}?" for name in near)
                    )
                found[find_column(column.name, free)] = column
        return found

    def inputs(self, x: Any) -> Tensor:
        """Encode raw rows as float64, (N, num_features).

        A DataFrame's columns are matched by name, whatever their case and order, and extra ones
        are ignored. An array has the training table's columns, in order.
        """
        frame = _as_frame(x, [column.name for column in self.columns])
        parts = [column.features(values) for column, values in self._select(frame)]
        return torch.from_numpy(np.ascontiguousarray(np.concatenate(parts, axis=1)))

    def observed(self, y: Any) -> Tensor:
        """Return targets, (N,): float64 in their own units, or int64 indices into `classes`."""
        values = _as_series(y)
        _refuse_gaps(values, self.target, "Drop the rows that lack a target.")
        if self.classes is None:
            return torch.tensor(as_numbers(values, self.target))
        codes = category_codes(values, self.classes)
        if (codes < 0).any():
            raise DataError(
                f"The target {self.target!r} is {label(values[codes < 0].iloc[0])!r} in "
                f"{place(values, codes < 0)}, but the training rows had only the classes "
                f"{listing(self.classes, 12)}."
            )
        return torch.from_numpy(codes)

    def declaration(self) -> dict[str, Any]:
        """Return plain JSON values, which `from_declaration` reads."""
        columns = [_with_sequences(vars(column), list) for column in self.columns]
        return _with_sequences({**vars(self), "columns": columns}, list)

    @classmethod
    def from_declaration(cls, declared: Mapping[str, Any]) -> Preprocessing:
        """Rebuild the preprocessing that gave `declared`."""
        try:
            columns = [Column(**_with_sequences(column, tuple)) for column in declared["columns"]]
            return cls(**_with_sequences({**declared, "columns": columns}, tuple))
        except (AttributeError, KeyError, TypeError) as error:
            raise FormatError(f"The saved preprocessing is damaged or too new: {error}.") from None

    def _select(self, frame: DataFrame) -> list[tuple[Column, Series]]:
        """Pair each used column with its values in `frame`."""
        pairs = [(column, frame[name]) for name, column in self.match(frame.columns).items()]
        if not self.fill_gaps:
            for column, values in pairs:
                _refuse_gaps(values, column.name, "Drop such rows, or learn with fill_gaps=True.")
        return pairs


def _with_sequences(fields: Mapping[str, Any], kind: type) -> dict[str, Any]:
    return {key: kind(v) if isinstance(v, list | tuple) else v for key, v in fields.items()}


def _refuse_gaps(values: Series, name: str, remedy: str) -> None:
    gaps = values.isna().to_numpy()
    if gaps.any():
        raise DataError(f"Column {name!r} has no value in {place(values, gaps)}. {remedy}")


def _as_frame(x: Any, names: list[str] | None = None) -> DataFrame:
    import pandas as pd

    if isinstance(x, pd.DataFrame):
        return x
    array = _as_array(x)
    if array.ndim != 2 or (names is not None and array.shape[1] != len(names)):
        columns = "columns" if names is None else f"the {len(names)} columns {listing(names)}"
        raise DataError(f"x must be a table of rows by {columns}; its shape is {array.shape}.")
    return pd.DataFrame(array, columns=names).infer_objects()


def _as_series(y: Any) -> Series:
    import pandas as pd

    if isinstance(y, pd.DataFrame) and y.shape[1] == 1:
        y = y.iloc[:, 0]
    if isinstance(y, pd.Series):
        return y
    array = _as_array(y)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise DataError(f"y must be one column of targets; its shape is {array.shape}.")
    return pd.Series(array.reshape(-1)).infer_objects()


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return value.numpy(force=True)
    return value if isinstance(value, np.ndarray) else np.array(value, dtype=object)
