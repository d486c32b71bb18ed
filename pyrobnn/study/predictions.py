"""Predictions for the rows of a table file, from a saved posterior."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pyrobnn.data.columns import find_column
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.data.tables import TableOptions, read_inputs
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.network.functional import check_device
from pyrobnn.posterior import load
from pyrobnn.settings import check_share
from pyrobnn.study import console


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
        options: How to read it. A row that `missing="drop"` removes gets empty predictions, and
            a posterior that was fitted with gaps filled fills them here too.
        level: The probability inside the central interval from `lower` to `upper`.
        keep: Input columns to copy in front of the predictions; "*" stands for all.
        seed: Fixes the posterior draws.
        device: Where to compute.
    """
    check_share("--level", level)
    check_device(device)
    post = load(saved, device=device)
    if post.preprocessing is None:
        raise IncompatibleError(
            f"{saved} was fitted to arrays, so it knows no column names. Use it from Python, "
            f"through pyrobnn.load."
        )
    if post.preprocessing.fill_gaps and options.missing == "error":
        options = dataclasses.replace(options, missing="fill")
    post.preprocessing = dataclasses.replace(post.preprocessing, fill_gaps=True)
    x, cells, notes = read_inputs(path, post.preprocessing, options)
    names = list(cells) if "*" in keep else [find_column(name, cells) for name in keep]
    for note in notes:
        console.say(note)
    if x.empty:
        raise DataError(f"Every row of {path} has a gap, so none is left to predict.")
    table = _tabulate(post.predict(x, seed=seed), post.preprocessing, level).set_axis(x.index)
    kept = cells[list(dict.fromkeys(names))]
    return kept.rename(columns=lambda name: f"input_{name}" if name in table else name).join(table)


def _tabulate(prediction: Any, preprocessing: Preprocessing, level: float) -> pd.DataFrame:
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
