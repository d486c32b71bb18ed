"""Which rows go to which part of a split."""

from collections.abc import Callable

import numpy as np

from pyrobnn.data.tables.names import label, listing
from pyrobnn.errors import DataError
from pyrobnn.seeds import derive
from pyrobnn.study.datasets.settings import HELD_OUT, Data


def choose_parts(
    data: Data,
    split: int,
    labels: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
    hold_out: Callable[[np.ndarray, int], np.ndarray] | None = None,
) -> dict[str, np.ndarray]:
    """Return the row numbers of each part. Every class that is kept has a training row.

    `hold_out(rows, count)` picks the validation rows, which are otherwise drawn at random.
    """
    parts = {}
    if data.half:
        first = sample(train, labels, len(train) // 2, 0, "half")
        train = first if data.half == 1 else np.setdiff1d(train, first)
    if data.classes:
        wanted, known = [label(name) for name in data.classes], sorted(set(labels.tolist()))
        kept = np.isin(labels, wanted)
        if set(wanted) - set(known) or len(set(wanted)) < 2:
            raise DataError(
                f"'classes' must name two or more of the classes of {data.name} "
                f"({listing(known, 20)}), not {listing(wanted, 20)}."
            )
        if HELD_OUT in data.ood:
            parts[HELD_OUT] = sample(test[~kept[test]], labels, data.test_rows, split, "ood")
            if not len(parts[HELD_OUT]):
                raise DataError(f"'classes' leaves no test row of {data.name} to be held out.")
        train, test = train[kept[train]], test[kept[test]]
    if data.valid_fraction:
        count = max(1, round(data.valid_fraction * len(train)))
        parts["valid"] = (
            hold_out(train, count)
            if hold_out
            else sample(train, labels, count, split, "valid", spare=True)
        )
        train = np.setdiff1d(train, parts["valid"])
    if data.train_rows:
        surplus = max(0, len(train) - data.train_rows)
        train = np.setdiff1d(train, sample(train, labels, surplus, split, "train", spare=True))
    if data.per_class:
        members = {str(name): train[labels[train] == name] for name in np.unique(labels[train])}
        name, rarest = min(members.items(), key=lambda item: len(item[1]))
        if len(rarest) < data.per_class:
            raise DataError(
                f"per_class is {data.per_class}, but class {name} of {data.name} has only "
                f"{len(rarest)} training rows."
            )
        random = np.random.default_rng(derive(split, "split", "per class"))
        kept = np.concatenate([random.permutation(m)[: data.per_class] for m in members.values()])
        train = np.sort(kept)
    return {"train": train, "test": sample(test, labels, data.test_rows, split, "rows"), **parts}


def subset(rows: np.ndarray, count: int | None, split: int, purpose: str) -> np.ndarray:
    """Draw `count` of `rows`, which have no labels."""
    return sample(rows, np.zeros(rows.max() + 1), count, split, purpose)


def sample(
    rows: np.ndarray,
    labels: np.ndarray,
    count: int | None,
    split: int,
    purpose: str,
    spare: bool = False,
) -> np.ndarray:
    """Draw `count` of `rows`, each label in proportion. `spare` leaves a row of every label."""
    if count is None:
        return rows
    random = np.random.default_rng(derive(split, "split", purpose))
    rank = np.empty(len(rows))  # each label's rows lie evenly over [0, 1), in a random order
    for value in np.unique(labels[rows]):
        members = random.permutation(np.flatnonzero(labels[rows] == value))
        rank[members] = (np.arange(len(members)) + random.random()) / len(members)
        if spare:
            rank[members[-1]] = np.inf
    chosen = np.argsort(rank)[: min(count, np.isfinite(rank).sum())]
    return np.sort(rows[chosen])
