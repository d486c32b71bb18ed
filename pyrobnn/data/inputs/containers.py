"""Tensors from the containers that people keep numbers in."""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.errors import DataError

_MOST_DENSE = 2**28  # entries that a sparse matrix may be expanded to
_LIBRARIES = ("xarray", "pyarrow", "polars")


def as_tensor(value: Any, name: str) -> Tensor:
    """Convert an array, a table or nested lists to a dense tensor. `name` is for error messages.

    What is masked or marked as missing becomes NaN. Names and indices are for `Labels` to read.
    """
    if not isinstance(value, Tensor):
        value = torch.from_numpy(_as_array(value, name))
    elif value.is_nested:
        raise DataError(f"{name} is a nested tensor; pad it, or collate it in a DataLoader.")
    elif isinstance(value, torch.masked.MaskedTensor):
        value = value.get_data().where(value.get_mask(), math.nan)
    if value.layout != torch.strided:
        _check_dense_size(value.shape, name)
        value = value.to_dense()
    if value.ndim == 0 or value.is_complex():
        raise DataError(f"{name} must be real, with rows along its first axis; got {value!r}.")
    # torch has few operations for the wider unsigned types.
    return value.long() if value.dtype in (torch.uint16, torch.uint32, torch.uint64) else value


def as_pandas(value: Any) -> Any:
    """Return a container that has names or an index as a `DataFrame` or `Series`; else `None`."""
    library = type(value).__module__.partition(".")[0]
    structured = isinstance(value, np.ndarray) and value.dtype.names is not None
    named_rows = isinstance(value, list) and bool(value) and all(map(_is_named_row, value))
    if not (structured or named_rows or library in _LIBRARIES or hasattr(value, "iloc")):
        return None
    import pandas as pd

    if named_rows:
        return pd.DataFrame(value)
    if structured:
        if value.ndim != 1 or any(value.dtype[name].shape for name in value.dtype.names):
            raise DataError("A structured array needs one axis, and one number in each field.")
        return pd.DataFrame({name: value[name] for name in value.dtype.names})
    if isinstance(value, pd.DataFrame | pd.Series):
        return value
    if library == "xarray" and getattr(value, "ndim", 0) in (1, 2):
        return value.to_pandas()
    if library == "pyarrow" and hasattr(value, "column_names"):
        return value.to_pandas()
    if library == "polars" and hasattr(value, "get_columns"):
        return pd.DataFrame({column.name: column.to_numpy() for column in value.get_columns()})
    return None


def as_named_frame(value: Any) -> Any:
    """Return any library's table with column names as a `DataFrame`, and anything else as it is."""
    table = as_pandas(value)
    named = table is not None and table.ndim == 2 and list(table) != list(range(table.shape[1]))
    return table if named else value


def is_masked(value: Any) -> bool:
    """Tell whether any entry of an array, or of a list of them, is masked."""
    if isinstance(value, list | tuple):
        return any(isinstance(row, np.ma.MaskedArray) and is_masked(row) for row in value)
    plain = isinstance(value, np.ma.MaskedArray) and value.dtype.names is None
    return plain and bool(value.mask.any())


def _is_named_row(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 1 and value.index.inferred_type == "string"


def _as_array(value: Any, name: str) -> np.ndarray:
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(value):
        _check_dense_size(value.shape, name)
        value = value.toarray()
    elif (table := as_pandas(value)) is not None:
        value = _from_pandas(table, name)
    try:
        array = np.asarray(value)
        if is_masked(value):
            array = np.ma.filled(np.ma.asarray(value, np.float64), np.nan)
        elif array.dtype in (object, np.longdouble):
            array = array.astype(np.float64)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"it holds {array.dtype}")
    except (TypeError, ValueError, RuntimeError, KeyError) as error:
        raise DataError(
            f"{name} must hold numbers in a regular array ({error}). Encode text, dates and "
            f"categories as numbers; give rows of unequal size in a DataLoader with a collate_fn."
        ) from None
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _from_pandas(table: Any, name: str) -> np.ndarray:
    """Return the numbers of a frame or a series. A category counts as the number that it is."""
    dtypes = set(table.dtypes) if table.ndim == 2 else {table.dtype}
    if all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in dtypes):
        return table.to_numpy()
    if table.ndim == 2:
        columns = (
            _from_pandas(column, f"Column {key!r} of {name}") for key, column in table.items()
        )
        return np.column_stack(list(columns))
    try:
        missing = table.isna().to_numpy()
        known = np.asarray(table[~missing])
        if known.dtype == object:
            known = np.array(known.tolist())
        if known.dtype.kind in "mM":
            raise TypeError
        if known.dtype.kind in "biuf" and not missing.any():
            return known
        numbers = np.full((len(table), *known.shape[1:]), np.nan)
        numbers[~missing] = known.astype(np.float64)
    except (TypeError, ValueError):
        raise DataError(
            f"{name} must hold numbers, not {table.dtype}. Encode it, or let "
            f"fit(..., preprocessing=Preprocessing.learn(x, y, task)) do so."
        ) from None
    return numbers


def _check_dense_size(shape: tuple[int, ...], name: str) -> None:
    if math.prod(shape) > _MOST_DENSE:
        raise DataError(
            f"{name} is sparse, and at {tuple(shape)} too large to make dense. Give a Dataset that "
            f"returns one dense row at a time."
        )
