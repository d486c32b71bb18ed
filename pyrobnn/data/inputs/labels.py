"""Column names and row indices, which put labelled data in the order that a fit expects."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pyrobnn.data.inputs.containers import as_named_frame, as_pandas
from pyrobnn.errors import DataError, IncompatibleError

_SHOWN = 8


@dataclass(frozen=True)
class Labels:
    """The names under which a fit saw its data. What has no names is taken by position.

    Attributes:
        columns: The column names of each table: of "y", and of "x[0]", "x['key']" and so on for
            the parts of x.
        arguments: How many positional inputs a collated batch had besides its targets.
        index: In a prediction, the index of its rows. It is never saved.
    """

    columns: dict[str, tuple[str, ...]] = field(default_factory=dict)
    arguments: int | None = None
    index: Any = field(default=None, compare=False, repr=False)

    def learn(self, x: Any, y: Any) -> "Labels":
        """Return these labels with the names of any table that they have none for."""
        named = {key: _names(part) for key, part in (_parts(x) | {"y": y}).items()}
        self._check_places(x)
        return replace(self, columns={k: v for k, v in named.items() if v} | self.columns)

    def of_inputs(self) -> "Labels":
        """Return the labels of x alone, for another task on the same inputs."""
        return replace(self, columns={k: names for k, names in self.columns.items() if k != "y"})

    def recurring_in(self, data: Any) -> "Labels":
        """Return the labels of the tables whose names another task's `data` have too."""
        x, y = data if isinstance(data, tuple | list) and len(data) == 2 else (None, None)
        columns = Labels().learn(x, y).columns
        same = (
            key for key, names in columns.items() if set(names) == set(self.columns.get(key, ()))
        )
        return Labels({key: self.columns[key] for key in same})

    def at(self, x: Any) -> "Labels":
        """Return these labels with the row index of `x`, which is that of its first table."""
        indices = (_index(part) for part in _parts(x).values())
        index = next((one for one in indices if one is not None), None)
        return self if index is self.index else replace(self, index=index)

    def inputs(self, x: Any) -> Any:
        """Return `x` with each table's columns in the fit's order, and its rows in one order."""
        self._check_places(x)
        placed = self.at(x)
        parts = [placed._arrange(part, key) for key, part in _parts(x).items()]
        if isinstance(x, Mapping):
            return {key: part for (key, _), part in zip(x.items(), parts, strict=True)}
        return tuple(parts) if isinstance(x, tuple) else parts[0]

    def targets(self, y: Any, name: str = "y") -> Any:
        """Return `y` with its columns in the fit's order, and its rows in that of `index`."""
        return self._arrange(y, name)

    def declaration(self) -> dict[str, Any]:
        """Return JSON values, which `from_declaration` reads."""
        columns = {key: list(names) for key, names in self.columns.items()}
        return {"columns": columns, "arguments": self.arguments}

    @classmethod
    def from_declaration(cls, declared: Mapping[str, Any] | None) -> "Labels":
        """Reverse `declaration`; `None` gives no labels."""
        if declared is None:
            return cls()
        columns = {key: tuple(names) for key, names in declared["columns"].items()}
        return cls(columns, declared["arguments"])

    def __or__(self, other: "Labels") -> "Labels":
        """Return the labels of two fits that are to read the same arrays."""
        for key in self.columns.keys() & other.columns.keys():
            if self.columns[key] != other.columns[key]:
                raise IncompatibleError(
                    f"One posterior was fitted on the columns {_show(self.columns[key])} and "
                    f"another on {_show(other.columns[key])}. To combine them, fit them on the "
                    f"same columns in the same order, or with preprocessing=."
                )
        return replace(self, columns=other.columns | self.columns)

    def _arrange(self, value: Any, key: str) -> Any:
        name = "x" if key == "x[0]" and "x[1]" not in self.columns else key
        rows = _row_order(_index(value), self.index, name)
        wanted, given = self.columns.get(key), _names(value)
        if wanted and wanted[1:] and not given and hasattr(value, "iloc"):
            raise DataError(
                f"{name} is a Series, but the fit had the columns {_show(wanted)}. One row of a "
                f"table is table.iloc[[row]]."
            )
        columns = _column_order(given, wanted, name) if wanted and given else None
        if rows is None and columns is None:
            return value
        if (table := as_pandas(value)) is None:  # more axes than a table has
            if columns is not None:
                raise DataError(f"{name} must have the axes of the fit: {_show(wanted)}.")
            return value[rows]
        table = table if rows is None else table.iloc[rows]
        return table if columns is None else table.iloc[:, columns]

    def _check_places(self, x: Any) -> None:
        parts = _parts(x)
        left = self.columns.keys() - parts.keys() - {"y"}
        if left and any(_names(part) for key, part in parts.items() if key not in self.columns):
            raise DataError(
                f"The fit had a table as {min(left)}. Give x in the same form, as a tuple or as a "
                f"dict, so that columns can be matched by name."
            )


def paired(x: Any, y: Any) -> tuple[Any, Any]:
    """Return `x`, as a `DataFrame` if it has names, and `y` in the order of x's index."""
    return as_named_frame(x), Labels().at(x).targets(y)


def _parts(x: Any) -> dict[str, Any]:
    pairs = x.items() if isinstance(x, Mapping) else enumerate(x if isinstance(x, tuple) else [x])
    return {f"x[{key!r}]": part for key, part in pairs}


def _names(value: Any) -> tuple[str, ...] | None:
    """Return a table's column names, or else the names of an xarray's axes and along them."""
    if hasattr(value, "dims") and getattr(value, "ndim", 0) > 2:
        named = {
            dim: index for dim, index in value.indexes.items() if index.inferred_type == "string"
        }
        return tuple(
            f"{dim}: {list(named[dim])}" if dim in named else str(dim) for dim in value.dims[1:]
        )
    table = as_pandas(value)
    return None if table is None or table.ndim == 1 else tuple(map(str, table.columns))


def _index(value: Any) -> Any:
    if hasattr(value, "indexes") and getattr(value, "ndim", 0) > 0:
        return value.indexes.get(value.dims[0])
    return value.index if hasattr(value, "iloc") else None


def _column_order(given: tuple[str, ...], wanted: tuple[str, ...], name: str) -> list[int] | None:
    """Return where each wanted column is, or `None` to take them as they come."""
    if given == wanted or (name == "y" and len(given) == len(wanted) == 1):
        return None
    numbered = (names == tuple(map(str, range(len(names)))) for names in (given, wanted))
    if any(numbered) and set(given).isdisjoint(wanted):  # 0, 1, 2 is what pandas calls no names
        return None
    places = {column: at for at, column in enumerate(given)}
    if missing := [column for column in wanted if column not in places]:
        raise DataError(
            f"{name} has no column {missing[0]!r}, which the fit had. It has {_show(given)}. To go "
            f"by position, pass its values as an array."
        )
    needed = set(wanted)
    if len(needed) < len(wanted) or sum(column in needed for column in given) > len(wanted):
        twice = next(c for c in wanted if max(wanted.count(c), given.count(c)) > 1)
        raise DataError(f"{name} cannot be matched by name, since two columns are {twice!r}.")
    return [places[column] for column in wanted]


def _row_order(given: Any, wanted: Any, name: str) -> Any:
    """Return where each wanted row is, or `None` to take them as they come."""
    if given is None or wanted is None or len(given) != len(wanted) or given.equals(wanted):
        return None  # unequal lengths get a message of their own
    # The rows 0, 1, 2, ... may be numbers that were reset, which no longer say which row is which.
    reset = any(index.tolist() == list(range(len(index))) for index in (given, wanted))
    if not reset and given.is_unique and wanted.is_unique and given.nlevels == wanted.nlevels:
        rows = given.get_indexer(wanted)
        if (rows >= 0).all():
            return rows
    pairs = enumerate(zip(wanted.tolist(), given.tolist(), strict=True))
    if (first := next(((at, a, b) for at, (a, b) in pairs if a != b), None)) is None:
        return None
    at, expected, other = first
    raise DataError(
        f"The row indices differ: row {at} (counting from 0) is {expected!r} in the inputs but "
        f"{other!r} in {name}. To pair rows by index, select them with .loc[x.index]; to pair "
        f"them by position, use .to_numpy()."
    )


def _show(names: Any) -> str:
    return ", ".join(map(repr, names[:_SHOWN])) + ", ..." * (len(names) > _SHOWN)
