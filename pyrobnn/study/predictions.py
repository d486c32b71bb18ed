"""Predictions for the rows of a table file, from a saved posterior."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pyrobnn.data.tables.columns import category_codes
from pyrobnn.data.tables.names import find_column, listing
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.data.tables.reading.table import TableOptions, read_inputs, read_past
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.network.switches import check_device
from pyrobnn.posterior import Posterior
from pyrobnn.settings import Share, check
from pyrobnn.study import console
from pyrobnn.study.model import load_declared


def predict_table(
    saved: Path,
    path: Path,
    options: TableOptions,
    *,
    level: float = 0.9,
    keep: Sequence[str] = (),
    seed: int = 0,
    device: str | None = None,
) -> pd.DataFrame:
    """Return a row of predictions for each row of the table `path`, in its order.

    Args:
        saved: A posterior that was fitted to a table.
        path: A table with the training columns, in any order.
        options: What to read otherwise than in training. A row that is empty, a note, or removed
            by `missing="drop"` gets empty predictions.
        level: The probability inside the central interval from `lower` to `upper`.
        keep: Input columns to copy in front of the predictions; "*" stands for all.
        seed: Fixes the posterior draws.
        device: Where to compute.
    """
    check("--level", level, Share)
    check_device(device)
    post = load_declared(saved, device)
    if post.preprocessing is None:
        raise IncompatibleError(
            f"{saved} was fitted to arrays, so it knows no column names. Use it from Python, "
            f"through pyrobnn.load."
        )
    x, cells, notes = read_inputs(path, post.preprocessing, options)
    post.preprocessing = dataclasses.replace(post.preprocessing, fill_gaps=True)
    names = list(cells) if "*" in keep else [find_column(name, cells) for name in keep]
    for note in [*notes, *_new_categories(post.preprocessing, x)]:
        console.say(note)
    if x.empty:
        raise DataError(f"Every row of {path} has a gap, so none is left to predict.")
    table, kept = post.preprocessing, cells[list(dict.fromkeys(names))]
    past = read_past(cells.loc[x.index], table, options) if table.autocorrelation else None
    if past is None or past.notna().all() or past.isna().all():
        if past is not None:
            console.say(f"To forecast from recent values, add rows that have {table.target!r}.")
        return beside(kept, post, x, level=level, seed=seed)
    console.say(f"Rows without {table.target!r} are forecast from the earlier rows that have it.")
    is_open = past.isna().to_numpy()
    parts = [
        tabulate(post.predict(x[~is_open], seed=seed), table, level).set_axis(x.index[~is_open]),
        tabulate(post.forecast(x, past, rows=is_open, seed=seed), table, level).set_axis(
            x.index[is_open]
        ),
    ]
    return _joined(kept, pd.concat(parts))


def _new_categories(table: Preprocessing, x: pd.DataFrame) -> Iterator[str]:
    for column in table.columns:
        if column.kind == "category":
            values = x[column.name].dropna()
            if len(new := values[category_codes(values, column.categories) < 0]):
                yield (
                    f"Column {column.name!r} has categories that training did not see, in "
                    f"{len(new):,} rows: {listing(new.unique())}. Their predictions are wider."
                )


def beside(
    cells: pd.DataFrame, post: Posterior, x: pd.DataFrame, *, level: float = 0.9, seed: int = 0
) -> pd.DataFrame:
    """Put the predictions for `x` beside the `cells` of the same index; other rows get none."""
    assert post.preprocessing is not None
    table = tabulate(post.predict(x, seed=seed), post.preprocessing, level).set_axis(x.index)
    return _joined(cells, table)


def _joined(cells: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    return cells.rename(columns=lambda name: f"input_{name}" if name in table else name).join(table)


def tabulate(prediction: Any, preprocessing: Preprocessing, level: float) -> pd.DataFrame:
    """Return the columns that `pyrobnn predict` prints."""
    classes = preprocessing.classes
    if classes is None:
        lower, upper = prediction.interval(level)
        columns = {"mean": prediction.mean, "std": prediction.std, "lower": lower, "upper": upper}
        columns |= {name: getattr(prediction, name) for name in ("epistemic_std", "aleatoric_std")}
    else:
        columns = {f"p_{name}": prediction.probs[:, at] for at, name in enumerate(classes)}
        columns |= {name: getattr(prediction, name) for name in ("entropy", "mutual_information")}
    table = pd.DataFrame({name: t.reshape(-1).numpy(force=True) for name, t in columns.items()})
    if classes is None and prediction.is_discrete and table["upper"].max() < 2**53:
        table = table.astype({"lower": "Int64", "upper": "Int64"})
    if classes is not None:
        table.insert(0, "class", [classes[at] for at in prediction.probs.argmax(1).tolist()])
    return table
