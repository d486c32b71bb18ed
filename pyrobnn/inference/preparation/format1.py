"""Resuming a checkpoint of format 1, whose weights belong to the data as that release read them.

Such a fit standardised no tensors, gave batch statistics no stage of their own, and used a table's
rows as they came: with copies and wild cells, zeros for gaps, and no warp. It must end that way
too, so `fit` skips those steps where `is_format1` holds.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.inference.runtime.checkpoints.folder import FORMAT, MANIFEST


def is_format1(checkpoint: str | os.PathLike[str] | None) -> bool:
    """Tell whether a folder holds a fit that began before units were recorded."""
    manifest = None if checkpoint is None else Path(checkpoint) / MANIFEST
    return manifest is not None and manifest.is_file() and "units" not in FORMAT.read(manifest)[0]


def format1_preprocessing(table: Preprocessing, x: Any, y: Any) -> Preprocessing:
    """Return the encoding that such a fit began with.

    It has no warp. If it was learned from these rows, every cell of them sets the scales.
    """
    frame, old = table.frame(x), replace(table, warp=None)
    if table.copula is not None or table.seen != table.having_seen(frame).seen:
        return old
    plain = {
        column.name: replace(column, fence=(), squash=()).scaled_to(frame[name].dropna())
        for name, column in table.match(frame.columns).items()
        if column.kind != "words"
    }
    if table.classes is None and table.units != (0, 1):
        targets = table.observed(y).numpy()
        old = replace(old, target_shift=float(targets.mean()), target_scale=float(targets.std()))
    columns = tuple(plain.get(column.name, column) for column in table.columns)
    return replace(old, columns=columns).having_seen(frame)
