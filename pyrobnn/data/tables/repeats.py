"""Which equal rows are copies of one observation, and which are equal by chance."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pyrobnn.data.tables.columns import as_days

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_RARE = 0.1  # equal rows that chance is expected to give a row
_EXPLAINED = 0.25  # the share of the repeats that chance must explain for them all to stand
_FEWEST_DISTINCT = 20  # counts of so many rows do not share a factor by chance


def observations(table: DataFrame) -> np.ndarray:
    """Number the observations in a table of inputs and target: copies share a number, (rows,).

    Rows of a few discrete columns coincide by chance, and each is then evidence of its own. So
    equal rows count as copies only where chance would rarely have given them. Where it would,
    and yet every row's count is a multiple of k, the whole table was repeated k times.
    """
    import pandas as pd

    rows = np.arange(len(table))
    row = pd.factorize(pd.util.hash_pandas_object(table, index=False))[0]
    _, first, counts = np.unique(row, return_index=True, return_counts=True)
    if len(counts) == len(table):
        return rows
    expected = _expected_twins(table.iloc[first], counts)
    explained = np.minimum(expected, counts - 1).sum() / (counts - 1).sum()
    if explained < _EXPLAINED and np.median(expected) < _RARE:
        times = np.where(expected < _RARE, counts, int(np.median(counts)))[row]
    else:
        times = np.gcd.reduce(counts) if len(counts) >= _FEWEST_DISTINCT else 1
    turn = pd.Series(row).groupby(row).cumcount().to_numpy() // times
    return pd.factorize(turn * len(counts) + row)[0]


def _expected_twins(distinct: DataFrame, counts: np.ndarray) -> np.ndarray:
    """Estimate how many rows chance would make equal to each distinct row.

    It is the larger of two estimates. One takes the columns as independent. The other allows for
    their dependence, and goes by the rows that differ in one cell: by their number and the odds of
    that cell, and for numbers on a grid, by how few steps away the nearest lies.
    """
    columns = [_cells(distinct.iloc[:, at]) for at in range(distinct.shape[1])]
    shares = np.stack([share for _, share, _ in columns])
    if len(counts) ** 2 < counts.sum() and (~shares.any(1)).sum() < 2:
        return counts * 1.0  # a few labels, and a number that each of them decides
    rng = np.random.default_rng(0)
    keys = [rng.integers(2**63, size=c.max() + 1, dtype=np.uint64)[c] for c, _, _ in columns]
    whole, expected = np.sum(keys, 0), counts.sum() * shares.prod(0)
    for key, (_, share, steps) in zip(keys, columns, strict=True):
        rest = np.unique(whole - key, return_inverse=True)[1]
        near = np.bincount(rest, counts)[rest] - counts
        expected = np.maximum(expected, near * share / (1 - share).clip(1 / len(counts)))
        if steps is not None:
            order = np.lexsort((steps, rest))
            low, high = order[:-1], order[1:]
            nearness = (rest[low] == rest[high]) / (steps[high] - steps[low]).clip(1) / 2
            for end, other in ((low, high), (high, low)):
                expected[end] = np.fmax(expected[end], counts[other] * nearness)
    return expected


def _cells(values: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return each cell's code, the chance that another row has its value, and its grid position.

    Labels recur by their nature, and rounded numbers as often as they fall on one step of their
    grid. Any other number has that chance only as far as other rows show it.
    """
    codes = values.factorize(use_na_sentinel=False)[0]
    others = np.bincount(codes)[codes] - 1
    if values.dtype.kind not in "fiuM":
        return codes, (others + 1) / len(codes), None
    numbers = (
        as_days(values, "") if values.dtype.kind == "M" else values.to_numpy(float, na_value=np.nan)
    )
    levels = np.unique(numbers[np.isfinite(numbers)])
    if len(gaps := np.diff(levels)):
        for step in gaps.min() / np.arange(1, 4):
            if (np.abs(gaps / step - (gaps / step).round()) < 0.02).all():
                steps = np.where(np.isfinite(numbers), (numbers - levels[0]) / step, np.nan)
                return codes, (others + step / gaps.mean()) / len(codes), steps
    return codes, others / len(codes), None
