"""Holding rows out as a model will meet them: later in time, from new groups, or at random."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn import seeds
from pyrobnn.data.tables.columns import Column, as_days, as_numbers, holds_dates
from pyrobnn.data.tables.names import find_column, labels_of, loose
from pyrobnn.data.tables.repeats import observations
from pyrobnn.errors import DataError, SettingError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

_FEWEST_TIMES, _FEWEST_GROUPS, _MANY_GROUPS = 5, 5, 20
_LARGEST_GROUP = 0.15
_BIRTH = re.compile(r".*\b(birth|born|dob\b).*")
_DEADLINE = re.compile(r".*\b(expir\w*|due|deadline|maturity|until|best before)\b.*")
_SORTED = 0.98  # a rank correlation with the rows' order
_CALENDAR = re.compile(r".*\b(year|yr|month|mnth|week|day|date|hour|hr|minute|time|age)s?\b.*")
_FEWEST_NUMBERED, _ROUGH = 10, 0.6
_GROUP = re.compile(
    r"(.* )?id|(subject|subj|patient|participant|person|individual|user|customer|client|student"
    r"|household|animal|school|hospital|clinic|site|store|shop|station|device|machine|batch|group"
    r"|cluster)( ?(id|no\.?|nr\.?|number|code|name))?"
)


@dataclass(frozen=True)
class Partition:
    """Two parts of a table.

    Attributes:
        train: Row positions, in order, as is `test`.
        is_new: For each test row, whether its group has no training row; `None` without groups.
        kind: "time", "group" or "random".
        reason: A sentence on which rows are held out, and why.
    """

    train: np.ndarray
    test: np.ndarray
    is_new: np.ndarray | None
    kind: str
    reason: str


def time_column(x: DataFrame, given: str | bool | None = None) -> str | None:
    """Return the name of the column that orders the rows in time, if there is one.

    It is the one `given`, or none for `False`. Left out, it is the column of dates by which the
    rows are sorted, or else the one that runs latest. Dates of birth, deadlines by which nothing is
    sorted, and columns that are often empty never are.
    """
    if isinstance(given, str):
        name = find_column(given, x.columns)
        if len(np.unique((times := times_of(x[name]))[~np.isnan(times)])) < 2:
            raise DataError(f"The time column {given!r} must hold at least two different times.")
        return str(name)
    _check_role("time", given)
    ranks = {}
    for name, values in x.items() if given is not False else ():
        dated = holds_dates(values)
        if dated and values.nunique() >= _FEWEST_TIMES and not _BIRTH.fullmatch(_words(name)):
            times = times_of(values)
            places = np.argsort(np.argsort(times[~np.isnan(times)], kind="stable"))
            backward = np.argsort(np.argsort(-times[~np.isnan(times)], kind="stable"))
            is_sorted = max(np.corrcoef([range(len(places)), places, backward])[0, 1:]) > _SORTED
            is_deadline = bool(_DEADLINE.fullmatch(_words(name)))
            if values.notna().mean() > 0.9 and (is_sorted or not is_deadline):
                ranks[str(name)] = not is_deadline, is_sorted, np.nanmedian(times)
    return max(ranks, key=ranks.__getitem__, default=None)


def group_column(x: DataFrame, given: str | bool | None = None, y: Any = None) -> str | None:
    """Return the name of the column that says which rows belong together, if there is one.

    It is the one `given`, or none for `False`. Left out, it is a column of labels or whole numbers
    that has a name such as "subject" or "store_id", or else one of 20 or more labels of which none
    is common. Its groups must have two rows on average. Of several, the finest is taken.
    With the targets `y`, the copies of a row count as one, and failing all else, whole numbers
    under any name will do if their order means nothing to the targets.
    """
    if isinstance(given, str):
        name = find_column(given, x.columns)
        if x[name].nunique() < 2:
            raise DataError(f"The group column {given!r} must name at least two groups.")
        return str(name)
    _check_role("group", given)
    if given is None and y is not None:
        distinct = distinct_rows(x, y)
        x, y = x.iloc[distinct], np.asarray(y).reshape(-1)[distinct]
    candidates, numbered = {}, []
    for name, values in x.items() if given is not False else ():
        present = values.dropna().infer_objects()
        is_named, kind = bool(_GROUP.fullmatch(_words(name))), present.dtype.kind
        if kind in "mMbc" or (kind in "fiu" and not (present % 1 == 0).all()):
            continue
        sizes = present.astype(str).value_counts() if kind == "O" else present.value_counts()
        if not _FEWEST_GROUPS <= len(sizes) <= len(present) / 2 or holds_dates(present):
            continue
        even = sizes.max() <= _LARGEST_GROUP * len(present)
        if is_named or (kind == "O" and even and len(sizes) >= _MANY_GROUPS):
            candidates[str(name)] = is_named, len(sizes)
        elif kind != "O" and even and len(sizes) >= _FEWEST_NUMBERED:
            numbered += [name] * (not _CALENDAR.fullmatch(_words(name)))
    if numbered and not candidates and y is not None:
        candidates = {str(name): (False, x[name].nunique()) for name in _unordered(x, y, numbered)}
    return max(candidates, key=candidates.__getitem__, default=None)


def is_numbered_label(name: Any, values: Series) -> bool:
    """Tell whether whole numbers that recur have the name of a group, such as "item_id"."""
    present = values.dropna().infer_objects()
    if present.dtype.kind not in "fiu" or not _GROUP.fullmatch(_words(name)):
        return False
    return _FEWEST_GROUPS <= present.nunique() < len(present) and bool((present % 1 == 0).all())


def _unordered(x: DataFrame, y: np.ndarray, names: list[Any]) -> list[Any]:
    """Return the columns whose values have effects, and whose neighbours' effects are unrelated.

    An effect is a value's mean target rank, less a linear fit to the other numbers. The steps
    between neighbours must be far beyond chance, and give most of the effects' variance, as in
    von Neumann's ratio.
    """
    import pandas as pd

    numbers = x.infer_objects().select_dtypes(["number", "bool"], "timedelta").astype(float)
    inputs = numbers.rank(pct=True).sub(0.5).fillna(0).to_numpy()
    ranks = pd.Series(y).infer_objects()
    ranks = (ranks if ranks.dtype.kind in "fiu" else ranks.astype(str)).rank(pct=True).to_numpy()
    slopes = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ np.nan_to_num(ranks - 0.5))[0]
    errors, unordered = ranks - inputs @ slopes, []
    for name in names:
        at = numbers.columns.get_loc(name)
        by = pd.Series(errors + slopes[at] * inputs[:, at]).groupby(numbers[name].to_numpy())
        means, sizes = by.mean().to_numpy(), by.size().to_numpy()
        chance = (by.var(ddof=0) * sizes).sum() / (sizes - 1).sum() * np.mean(1 / sizes)
        steps = np.square(np.diff(means)).mean() / 2
        is_clear = steps > chance * (2 + 10 / np.sqrt(len(means)))
        unordered += [name] * bool(is_clear and steps - chance > _ROUGH * (means.var() - chance))
    return unordered


def times_of(values: Series) -> np.ndarray:
    """Return numbers as they are and dates as days, with NaN for gaps."""
    is_number = values.dropna().infer_objects().dtype.kind in "fiu" and not holds_dates(values)
    read = as_numbers if is_number else as_days
    return read(values, str(values.name))


def groups_of(values: Series) -> np.ndarray:
    """Number the groups from zero. A row that names none is a group of its own."""
    codes = labels_of(values).factorize()[0]
    return np.where(codes < 0, codes.max() + np.cumsum(codes < 0), codes)


def observations_of(x: DataFrame, y: Any) -> np.ndarray:
    """Number a table's observations, so that copies share a number. Row numbers are no part."""
    import pandas as pd

    used = [values for name, values in x.items() if not Column.is_identifier(str(name), values)]
    y = pd.Series(y).infer_objects()
    if len(used) > 2 and y.dtype.kind == "f" and (y % 1 > 0).any():
        # Where a measured target recurs exactly, a whole number of each row's own is only a key.
        used = [values for values in used if not Column.is_identifier("id", values)]
    cells = [values.reset_index(drop=True) for values in (*used, y)]
    return observations(pd.concat(cells, axis=1, ignore_index=True))


def distinct_rows(x: DataFrame, y: Any) -> np.ndarray:
    """Return the positions of the rows that are not copies of earlier ones."""
    return np.unique(observations_of(x, y), return_index=True)[1]


def split_rows(
    x: DataFrame,
    y: Any,
    count: int,
    *,
    time: str | None = None,
    group: str | None = None,
    seed: int = 0,
    strata: np.ndarray | None = None,
) -> Partition:
    """Hold out about `count` rows of a table. Copies of a row stay on one side.

    Args:
        x: The input columns.
        y: The targets.
        count: How many rows to hold out.
        time: A column as `time_column` returns it. The latest rows are then held out.
        group: A column as `group_column` returns it. Without a time, half of the held-out rows
            are then whole groups, and the others are rows of groups that are trained on.
        seed: Fixes the draw.
        strata: Labels, such as the classes, whose shares a random draw keeps.
    """
    rng = np.random.default_rng(seeds.derive(seed, "partition"))
    groups = None if group is None else groups_of(x[find_column(group, x.columns)])
    units = observations_of(x, y)
    if time is not None:
        kind, held = "time", latest(times_of(x[find_column(time, x.columns)]), count)
        reason = f"The latest {held.sum():,} rows by {time!r} are held out, as a forecast is tested"
    elif groups is not None:
        kind, held = "group", at_random(groups, max(1, count // 2), rng)
        new, rest = len(np.unique(groups[held])), np.flatnonzero(~held)
        held[rest] = at_random(units[rest], max(1, count - held.sum()), rng, groups[rest])
        reason = (
            f"{group!r} names groups of rows, so {new:,} whole groups are held out, and "
            f"some rows of the others: {held.sum():,} rows in all"
        )
    else:
        kind, held = "random", at_random(units, count, rng, strata)
        reason = f"{held.sum():,} rows are held out at random, as no time or group orders them"
    if copies := len(units) - len(np.unique(units)):
        reason += f"; {copies:,} rows are copies of others, and stay with them"
    is_new = None if groups is None else ~np.isin(groups[held], groups[~held])
    return Partition(np.flatnonzero(~held), np.flatnonzero(held), is_new, kind, reason + ".")


def latest(times: np.ndarray, count: int) -> np.ndarray:
    """Mark about the `count` latest rows, but never all. Equal times stay together."""
    levels, sizes = np.unique(times[~np.isnan(times)], return_counts=True)
    if len(levels) < 2:
        return np.zeros(len(times), dtype=bool)
    later = sizes[::-1].cumsum()[::-1]
    return times >= levels[1 + np.abs(later[1:] - count).argmin()]


def at_random(
    units: np.ndarray, count: int, rng: np.random.Generator, strata: np.ndarray | None = None
) -> np.ndarray:
    """Mark whole units that have about `count` rows, but never all of them.

    With `strata`, each gives its share of the units, and keeps at least one.
    """
    import pandas as pd

    _, first, unit, sizes = np.unique(units, True, True, True)
    order = rng.permutation(len(sizes))
    if strata is not None:
        by = pd.Series(order).groupby(pd.factorize(np.asarray(strata)[first[order]])[0])
        turn, size = by.cumcount().to_numpy(), by.transform("size").to_numpy()
        place = (turn + rng.random(len(order))) / size + (turn == size - 1)
        order = order[np.argsort(place, kind="stable")]
    if len(order) < 2:
        return np.zeros(len(units), dtype=bool)
    taken = 1 + np.abs(sizes[order[:-1]].cumsum() - count).argmin()
    return np.isin(unit, order[:taken])


def _check_role(role: str, given: object) -> None:
    if given is not None and given is not False:
        raise SettingError(f"{role} must be a column's name as text, None or False, not {given!r}.")


def _words(name: Any) -> str:
    return loose(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)))
