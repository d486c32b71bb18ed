"""A time series as examples: the last few rows are the inputs, and the next target is to predict.

A window is one wide row, with the columns "name[-24]" to "name[-1]", so it is encoded, saved and
predicted from like a row of any table.
"""

import dataclasses

import numpy as np
import pandas as pd

from pyrobnn.data.tables.names import first_row
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.errors import DataError

_BREAK = 1.5  # usual steps; months are not all of one length


def time_order(times: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Return the row numbers from oldest to newest, and which of them follow a break in time."""
    if times.dtype.kind not in "Mfiu" or times.isna().any():
        raise DataError(f"The time column {times.name!r} must hold a date or a number in each row.")
    if (repeated := times.duplicated().to_numpy()).any():
        raise DataError(
            f"The time column {times.name!r} repeats {times[repeated].iloc[0]} in "
            f"{first_row(times, repeated)}. A series has one row for each time."
        )
    elapsed = times - times.min()
    clock = (elapsed.dt.total_seconds() if times.dtype.kind == "M" else elapsed).to_numpy(float)
    order = np.argsort(clock)
    steps = np.diff(clock[order])
    return order, np.append(True, steps > _BREAK * np.quantile(steps, 0.25, method="lower"))


def window_ends(breaks: np.ndarray, kept: np.ndarray, window: int) -> np.ndarray:
    """Return the rows that are `kept`, with the `window` rows before them, and with no break."""
    run = np.cumsum(breaks | ~kept | ~np.roll(kept, 1))
    return np.flatnonzero(run[window:] == run[:-window]) + window


def windows(frame: pd.DataFrame, ends: np.ndarray, window: int) -> pd.DataFrame:
    """Lay the `window` rows before each of `ends` side by side, oldest first."""
    steps = [
        frame.iloc[ends - lag].set_axis(frame.index[ends]).add_suffix(f"[-{lag}]")
        for lag in range(window, 0, -1)
    ]
    return pd.concat(steps, axis=1)


def for_windows(learned: Preprocessing, window: int) -> Preprocessing:
    """Turn the encoding of single rows into that of `windows`, the same at every step."""
    columns = tuple(
        dataclasses.replace(column, name=f"{column.name}[-{lag}]")
        for lag in range(window, 0, -1)
        for column in learned.columns
    )
    return dataclasses.replace(learned, columns=columns)


def persistence_rmse(x: pd.DataFrame, y: pd.Series) -> float:
    """Return the RMSE of forecasting that the target stays at its last value."""
    return float(np.sqrt(np.mean((y - x[f"{y.name}[-1]"]) ** 2)))
