"""A time series, cut by time and then into windows."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from pyrobnn.data.tables.names import find_column
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.data.tables.reading.table import Table
from pyrobnn.errors import DataError
from pyrobnn.study.datasets import windows
from pyrobnn.study.datasets.sampling import subset
from pyrobnn.study.datasets.settings import HELD_OUT, Data
from pyrobnn.study.datasets.split import Pair, Split
from pyrobnn.study.datasets.tables import read_source


def split_series(table: Table, apart: np.ndarray, data: Data, split: int) -> Split:
    """Cut the rows by time and only then into windows, so that no row serves two parts."""
    assert data.window
    frame, order, breaks = _in_time_order(table, data)
    apart, target = apart[order], frame[table.y.name]
    test_start = len(frame) - round((data.test_fraction or 0.2) * len(frame))
    valid_start = test_start - round((data.valid_fraction or 0) * test_start)
    period = np.digitize(np.arange(len(frame)), [valid_start, test_start])
    kept = {"train": (period == 0) & ~apart, "test": (period == 2) & ~apart}
    if data.valid_fraction:
        kept["valid"] = (period == 1) & ~apart
    if HELD_OUT in data.ood:
        kept[HELD_OUT] = apart

    def cut(part: str, frame: pd.DataFrame, breaks: np.ndarray, rows: np.ndarray) -> Pair:
        assert data.window
        ends = windows.window_ends(breaks, rows, data.window)
        if len(ends) < 2:
            raise DataError(
                f"The {part!r} part of {data.name} has {rows.sum()} rows, which hold {len(ends)} "
                f"unbroken windows of {data.window} and a target. Shorten 'window', or give that "
                f"part more rows."
            )
        most = {"train": data.train_rows, "valid": None}.get(part, data.test_rows)
        ends = subset(ends, most, split, part)
        return windows.windows(frame, ends, data.window), frame.iloc[ends, -1]

    pairs = {part: cut(part, frame, breaks, rows) for part, rows in kept.items()}
    for name in set(data.ood) - {HELD_OUT}:
        other, _, its_breaks = _in_time_order(read_source(data, name, None)[0], data)
        pairs[name] = cut(name, other, its_breaks, np.ones(len(other), dtype=bool))
    training, fill = kept["train"], data.missing in (None, "fill")
    learned = Preprocessing.learn(
        frame[training], target[training], table.task, time=False, group=False, fill_gaps=fill
    )
    if table.reading:
        known_forms = table.reading["forms"].items()
        forms = {
            f"{name}[-{lag + 1}]": form for name, form in known_forms for lag in range(data.window)
        }
        reading = table.reading | {"forms": forms, "names": None, "header": True}
        learned = dataclasses.replace(learned, reading=reading)
    persistence = windows.persistence_rmse(*pairs["test"])
    step = learned.num_features
    return Split(
        train=pairs["train"],
        valid=pairs.get("valid"),
        test=pairs["test"],
        ood={Path(name).stem: pairs[name][0] for name in data.ood},
        task=table.task,
        sizes={"in_features": data.window * step, "step_features": step, "out_features": 1},
        preprocessing=windows.for_windows(learned, data.window),
        notes=(*table.notes, f"Repeating the last value has a test RMSE of {persistence:.4g}."),
        baselines={"persistence_rmse": persistence},
    )


def _in_time_order(table: Table, data: Data) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the sorted rows, with the target last and no time, and `time_order`'s results."""
    if table.task != "regression":
        raise DataError(
            f"'window' forecasts numbers, but {table.y.name!r} was read as classes. If it holds "
            f'amounts, set task = "regression".'
        )
    time = find_column(data.time or "time", table.x.columns)
    order, breaks = windows.time_order(table.x[time])
    return pd.concat([table.x.drop(columns=time), table.y], axis=1).iloc[order], order, breaks
