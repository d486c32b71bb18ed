"""Rows of a table that are kept out of training, to serve as unfamiliar inputs."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pyrobnn.data.tables.columns import as_numbers, category_codes
from pyrobnn.data.tables.names import find_column, label, listing
from pyrobnn.errors import DataError, SettingError
from pyrobnn.settings import check_keys


def check_subgroup(subgroup: Mapping[str, Any]) -> None:
    """Raise unless `subgroup` has a `column`, and either `values` or `below` and `above`."""
    check_keys(subgroup, ("column", "values", "below", "above"), "'subgroup'")
    bounds = [subgroup[key] for key in ("below", "above") if key in subgroup]
    if "values" in subgroup:
        sound = isinstance(subgroup["values"], list | tuple) and subgroup["values"] and not bounds
    else:
        sound = bounds and all(isinstance(bound, numbers.Real) for bound in bounds)
    if not sound or not isinstance(subgroup.get("column"), str):
        raise SettingError(
            f'\'subgroup\' must be like {{ column = "site", values = ["north"] }} or '
            f'{{ column = "age", below = 18, above = 80 }}, not {dict(subgroup)}.'
        )


def members(subgroup: Mapping[str, Any] | None, frame: pd.DataFrame) -> np.ndarray:
    """Mark the rows that have one of the `values`, or lie below `below` or above `above`."""
    if subgroup is None:
        return np.zeros(len(frame), dtype=bool)
    name = find_column(subgroup["column"], frame.columns)
    if "values" in subgroup:
        wanted = list(dict.fromkeys(map(label, subgroup["values"])))
        codes = category_codes(frame[name], wanted)
        if absent := [value for code, value in enumerate(wanted) if code not in codes]:
            known = sorted(set(frame[name].dropna().map(label)))
            raise DataError(
                f"'subgroup' names {listing(absent)}, but column {name!r} has only "
                f"{listing(known, 20)}."
            )
        chosen = codes >= 0
    else:
        values = as_numbers(frame[name], name)
        low, high = subgroup.get("below", -np.inf), subgroup.get("above", np.inf)
        chosen = (values < low) | (values > high)
    if chosen.all() or not chosen.any():
        raise DataError(
            f"'subgroup' takes {chosen.sum()} of the {len(chosen)} rows by column {name!r}. It "
            f"must take some and leave some."
        )
    return chosen
