"""From a table's columns to a network's inputs and targets, learned from the training rows."""

from __future__ import annotations

import base64
import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor

from pyrobnn.data.inputs.containers import as_named_frame
from pyrobnn.data.inputs.labels import paired
from pyrobnn.data.rows.provenance import fingerprints
from pyrobnn.data.tables import outliers
from pyrobnn.data.tables.autocorrelation import Autocorrelation
from pyrobnn.data.tables.columns import Column, as_numbers, as_truths, category_codes, require
from pyrobnn.data.tables.copula import Copula, spans
from pyrobnn.data.tables.drift import Drift
from pyrobnn.data.tables.names import find_column, first_row, label, listing, loose
from pyrobnn.data.tables.partition import (
    distinct_rows,
    group_column,
    is_numbered_label,
    time_column,
)
from pyrobnn.data.tables.warp import Warp, choose_warp
from pyrobnn.errors import DataError, FormatError, SettingError
from pyrobnn.settings import check

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_MOST_FINGERPRINTS = 2_000_000  # a saved header has room for a few times as many
Task = Literal["regression", "classification"]


@dataclass(frozen=True)
class Encoded:
    """Rows that are features already. A posterior predicts them in the network's units."""

    features: Tensor


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The encoding of a table. A posterior keeps it, so that it predicts from raw rows.

    Numbers and dates are standardised, and each category gets a centred indicator, so a row of
    zeros is the average training row. Constant columns and identifiers are ignored. docs/tables.md
    says how gaps, new categories, time, groups, copies and skewed targets are treated.

    Attributes:
        columns: The training table's input columns, in order.
        target: The name of the target column.
        target_shift: With `target_scale`, the net sees (y - shift) / scale; 0 and 1 for classes.
        classes: The labels in the order of the logits, or None for regression.
        fill_gaps: Whether a missing input is averaged over, or is an error.
        seen: The training rows' fingerprints in base64, so that `certify` can refuse those rows.
        time: The column that orders the rows in time, or None.
        group: The column that says which rows belong together, or None.
        weight: The column of the rows' relative weights, or None.
        exposure: The column that a count's mean is proportional to, or None.
        event: The column that is true for an exact target and false for a lower bound, or None.
        censored: Likewise, a column that is true for a lower bound.
        reading: JSON values on how the training file was read, so that others are read alike.
        warp: For a target that is never negative, what the net sees in place of the above.
        copula: What known cells say about unknown ones. `fit` sets it, and `drifts` too.
        drifts: What happens after the training times, and before them.
        autocorrelation: What earlier errors say about later ones, if anything.
    """

    columns: tuple[Column, ...]
    target: str
    target_shift: float = 0.0
    target_scale: float = 1.0
    classes: tuple[str, ...] | None = None
    fill_gaps: bool = False
    seen: str = dataclasses.field(default="", repr=False, compare=False)
    time: str | None = None
    group: str | None = None
    weight: str | None = None
    exposure: str | None = None
    event: str | None = None
    censored: str | None = None
    reading: dict[str, Any] | None = dataclasses.field(default=None, repr=False, compare=False)
    warp: Warp | None = None
    copula: Copula | None = dataclasses.field(default=None, repr=False, compare=False)
    drifts: tuple[Drift, ...] = dataclasses.field(default=(), repr=False, compare=False)
    autocorrelation: Autocorrelation | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    @classmethod
    def learn(
        cls,
        x: Any,
        y: Any,
        task: str,
        *,
        time: str | bool | None = None,
        group: str | bool | None = None,
        weight: str | None = None,
        exposure: str | None = None,
        event: str | None = None,
        censored: str | None = None,
        fill_gaps: bool = True,
    ) -> Preprocessing:
        """Learn the encoding of the training inputs `x` (N, columns) and targets `y` (N,).

        `time` and `group` name columns. Left out, they are looked for; `False` says there is none.
        `weight`, `exposure`, `event` and `censored` name columns too, and are never looked for.
        """
        check("task", task, Task)
        frame, values = _as_frame(x), as_series(paired(x, y)[1])
        if len(frame) != len(values) or len(frame) < 2:
            raise DataError(
                f"x and y need the same number of rows, and at least 2; they have {len(frame)} "
                f"and {len(values)}."
            )
        names = {str(name): find_column(str(name), frame.columns) for name in frame}
        given = {"weight": weight, "exposure": exposure, "event": event, "censored": censored}
        special: dict[str, Any] = {r: str(find_column(n, names)) for r, n in given.items() if n}
        if len(set(special.values())) < len(special) or (event and censored):
            raise SettingError("Give each column one role, and only one of event and censored.")
        if task != "regression" and special.keys() - {"weight"}:
            raise SettingError("An exposure or censoring needs the task 'regression'.")
        distinct = distinct_rows(frame, values)
        once, plain = frame.iloc[distinct], frame.drop(columns=[names[n] for n in special.values()])
        labels = [n for n, key in names.items() if is_numbered_label(n, once[key])]
        roles: dict[Any, str] = {} if group is False else dict.fromkeys(labels, "group")
        time = time_column(once, time)
        others = plain.drop(columns=[names[time]] if time and not group else [])
        group = group_column(others, group, values)
        roles |= {group: "group", time: "time"} | {name: role for role, name in special.items()}
        columns = tuple(Column.learn(n, once[key], roles.get(n, "")) for n, key in names.items())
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
        learned = cls(columns=columns, target=target, fill_gaps=fill_gaps, time=time, group=group)
        learned = dataclasses.replace(learned, **special)
        learned._select(frame)
        learned = learned.having_seen(frame)
        if task == "classification":
            labels = values.unique()
            ordered = sorted(labels) if values.dtype.kind in "fiu" else sorted(labels, key=label)
            return dataclasses.replace(learned, classes=tuple(dict.fromkeys(map(label, ordered))))
        numbers, features = as_numbers(values, target)[distinct], learned.features(once)[0]
        tame, complete = ~outliers.wild(numbers), ~np.isnan(features).any(1)
        shift, scale = float(numbers[tame].mean()), float(numbers[tame].std())
        telling = tame & complete if complete.mean() > 0.5 and numbers[tame].min() >= 0 else tame
        warp = choose_warp(np.nan_to_num(features[telling]), numbers[telling])
        return dataclasses.replace(learned, target_shift=shift, target_scale=scale, warp=warp)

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
        names, exact = list(names), {self.target, *(column.name for column in self.columns)}
        matched: dict[Any, Column] = {}
        for column in self.columns:
            if column.num_features:
                free = [n for n in names if str(n) == column.name or str(n) not in exact]
                free = [n for n in free if n not in matched]
                if not any(loose(name) == loose(column.name) for name in free):
                    near = difflib.get_close_matches(column.name, [str(n) for n in free], n=1)
                    raise DataError(
                        f"The table has no column {column.name!r}, which training used. It has "
                        f"{listing((repr(str(name)) for name in names), 12)}."
                        + "".join(f" Did you mean {name!r}?" for name in near)
                    )
                matched[find_column(column.name, free)] = column
        return matched

    def frame(self, x: Any) -> DataFrame:
        """Return raw rows as a DataFrame. An array has the training table's columns, in order."""
        return _as_frame(x, [column.name for column in self.columns])

    def find(self, x: Any, name: str | None) -> Series | None:
        """Return the raw column that had this name in training, or `None` if `x` lacks it."""
        frame = self.frame(x)
        alike = [key for key in frame.columns if name is not None and loose(key) == loose(name)]
        return frame[find_column(str(name), alike)] if alike else None

    def inputs(self, x: Any) -> Tensor:
        """Encode raw rows as float64, (N, num_features), with zero for what is unknown.

        A DataFrame's columns are matched by name, whatever their case and order, and extra ones
        are ignored. An array has the training table's columns, in order.
        """
        if isinstance(x, Encoded):
            return x.features
        return torch.from_numpy(np.nan_to_num(self.features(x)[0], copy=False))

    def features(self, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return `inputs` with NaN for what is unknown, and which of those had a value.

        They are the new categories and the wild cells.
        """
        pairs = self._select(self.frame(x))
        parts = [column.features(values) for column, values in pairs]
        strange = [
            np.isnan(part) & values.notna().to_numpy()[:, None]
            for part, (_, values) in zip(parts, pairs, strict=True)
        ]
        return np.ascontiguousarray(np.concatenate(parts, 1)), np.concatenate(strange, 1)

    def wild_cells(self, x: Any, strange: np.ndarray) -> list[str]:
        """Point out, column by column, the wild cells among those that `features` marked."""
        frame = self.frame(x)
        return [
            f"Column {column.name!r} has {outliers.point_out(frame.index, cells)}. "
            f"Such cells count as gaps; check them."
            for column, span in spans(self.columns)
            if column.fence and (cells := strange[:, span[0]]).any()
        ]

    def observed(self, y: Any) -> Tensor:
        """Return targets, (N,): float64 in their own units, or int64 indices into `classes`."""
        values = as_series(y)
        _refuse_gaps(values, self.target, "Drop the rows that lack a target.")
        if self.classes is None:
            return torch.tensor(as_numbers(values, self.target))
        codes = category_codes(values, self.classes)
        if (codes < 0).any():
            raise DataError(
                f"The target {self.target!r} is {label(values[codes < 0].iloc[0])!r} in "
                f"{first_row(values, codes < 0)}, but the training rows had only the classes "
                f"{listing(self.classes, 12)}."
            )
        return torch.from_numpy(codes)

    def weights(self, x: Any) -> Tensor:
        """Return the `weight` column, divided by its mean: (N,) in float64."""
        values = self._column(x, self.weight)
        weights = as_numbers(values, str(self.weight))
        require(values, weights >= 0, f"A weight in {self.weight!r} must be zero or more")
        if not weights.any():
            raise DataError(f"Every weight in {self.weight!r} is zero.")
        return torch.from_numpy(weights / weights.mean())

    def bounds(self, x: Any, y: Any) -> Tensor:
        """Return the targets' lower and upper bounds, by the `event` or `censored` column."""
        name, lower = self.event or self.censored, self.observed(paired(x, y)[1])
        is_exact = as_truths(self._column(x, name), str(name)) == bool(self.event)
        return torch.stack([lower, lower.where(torch.from_numpy(is_exact), torch.inf)], 1)

    def targets(self, y: Any) -> Tensor:
        """Return targets as the network sees them, (N,)."""
        targets = self.observed(y)
        if self.classes:
            return targets
        shift, scale = self.units
        return ((self.warp.forward(targets) if self.warp else targets) - shift) / scale

    @property
    def units(self) -> tuple[float, float]:
        """The shift and scale from the network's targets to the real ones, or to the warp's."""
        warp = self.warp
        return (warp.shift, warp.scale) if warp else (self.target_shift, self.target_scale)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"seen": ""}  # a pickle is a saved file too

    def __deepcopy__(self, memo: dict[int, Any]) -> Preprocessing:
        return self

    def declaration(self) -> dict[str, Any]:
        """Return plain JSON values, which `from_declaration` reads."""
        return _with_sequences(dataclasses.asdict(self), list)

    @classmethod
    def from_declaration(cls, declared: Mapping[str, Any]) -> Preprocessing:
        """Rebuild the preprocessing that gave `declared`."""
        try:
            given = _with_sequences(declared, tuple) | {"reading": declared.get("reading")}
            for key, kind in (("columns", Column), ("drifts", Drift)):
                given[key] = tuple(kind(**fields) for fields in given.get(key, ()))
            for key, part in (
                ("warp", Warp),
                ("copula", Copula),
                ("autocorrelation", Autocorrelation),
            ):
                given[key] = part(**given[key]) if given.get(key) else None
            return cls(**given)
        except (AttributeError, KeyError, TypeError) as error:
            raise FormatError(f"The saved preprocessing is damaged or too new: {error}.") from None

    def _column(self, x: Any, name: str | None) -> Series:
        frame = self.frame(x)
        return frame[find_column(str(name), frame.columns)]

    def _select(self, frame: DataFrame) -> list[tuple[Column, Series]]:
        """Pair each used column with its values in `frame`."""
        pairs = [(column, frame[name]) for name, column in self.match(frame.columns).items()]
        if not self.fill_gaps:
            for column, values in pairs:
                _refuse_gaps(values, column.name, "Drop such rows, or learn with fill_gaps=True.")
        return pairs


def refuse_unknown(table: Preprocessing, x: Any, remedy: str) -> None:
    """Raise `DataError` if predictions would average over a cell of these rows."""
    unknown = np.isnan(table.features(frame := table.frame(x))[0])
    for column, span in spans(table.columns) if table.copula else ():
        if (rows := unknown[:, span[0]]).any():
            raise DataError(
                f"Column {column.name!r} has a gap, a wild value or a new category in "
                f"{first_row(frame, rows)}. {remedy}"
            )


def _with_sequences(value: Any, kind: type) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_sequences(part, kind) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return kind(_with_sequences(part, kind) for part in value)
    return value


def _refuse_gaps(values: Series, name: str, remedy: str) -> None:
    gaps = values.isna().to_numpy()
    if gaps.any():
        raise DataError(f"Column {name!r} has no value in {first_row(values, gaps)}. {remedy}")


def _as_frame(x: Any, names: list[str] | None = None) -> DataFrame:
    import pandas as pd

    if isinstance(x := as_named_frame(x), pd.DataFrame):
        return x
    array = _as_array(x)
    if array.ndim != 2 or (names is not None and array.shape[1] != len(names)):
        columns = "columns" if names is None else f"the {len(names)} columns {listing(names)}"
        raise DataError(f"x must be a table of rows by {columns}; its shape is {array.shape}.")
    return pd.DataFrame(array, columns=names).infer_objects()


def as_series(y: Any) -> Series:
    """Return one column of targets."""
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


def raw_pair(data: Any) -> tuple[Any, Any]:
    """Unpack data that go with a `Preprocessing`."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise DataError(
            "With preprocessing, data must be a pair: the input columns and the target."
        )
    return paired(*data)


def preprocess(data: Any, preprocessing: Preprocessing | None) -> Any:
    """Turn raw columns into the inputs and standardised targets that the network sees."""
    if preprocessing is None:
        return data
    x, y = raw_pair(data)
    return preprocessing.inputs(x), preprocessing.targets(y)
