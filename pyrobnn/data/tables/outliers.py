"""Wild cells: values far beyond all the others of their column, and codes such as -999."""

import re
from typing import Any

import numpy as np

_JUMP = 20.0  # how much farther from the median a wild value lies than the farthest tame one
_MOST_WILD = 0.05
_FEWEST_TAME = 6
_REACH = 100.0
_MOST_STRAY, _PAUSE, _STEPS = 0.02, 0.03, 10
_NINES = re.compile(r"-?99+\.(0|9+)")
_CODE_JUMP = 3.0  # from the other values to such a code, in their ranges


def wild(values: np.ndarray, is_input: bool = False) -> np.ndarray:
    """Mark the `codes`, and the few other values that lie far from the rest."""
    marked = codes(values, is_input)
    marked[~marked] = _strays(values[~marked])
    return marked


def codes(values: np.ndarray, is_input: bool) -> np.ndarray:
    """Mark a lowest or highest value that stands for "unknown", however often it occurs.

    It is a row of nines that is the only negative value, or that recurs well apart from the rest.
    In an input it may be any value that recurs far from them. In a target that could be a limit.
    """
    tame, unknown_codes = np.unique(values[~_strays(values)]), []
    for end in {values.min(), values.max(), tame[0], tame[-1]}:
        rest, recurs = tame[tame != end], (values == end).sum() > 1
        if len(rest) < 2:
            continue
        jump = max(rest[0] - end, end - rest[-1]) / np.ptp(rest)
        if _NINES.fullmatch(str(end)):
            is_code = end < 0 <= rest[0] or (recurs and jump > _CODE_JUMP)
        else:
            is_code = is_input and recurs and len(rest) > _FEWEST_TAME and jump > _JUMP / 2
        unknown_codes += [end] * bool(is_code)
    return np.isin(values, unknown_codes)


def _strays(values: np.ndarray) -> np.ndarray:
    """Mark up to 5% of `values`, if they lie 20 times farther from the median than all the rest.

    In a long tail the jump must be as large as that from a typical distance to the farthest.
    """
    distances = np.abs(values - np.median(values))
    ranked = np.sort(distances[distances > 0])[::-1]
    if (most := min(max(1, int(_MOST_WILD * len(ranked))), len(ranked) - _FEWEST_TAME)) < 1:
        return np.zeros(len(values), dtype=bool)
    rest = ranked[1 : most + 1]
    jumps = np.flatnonzero(ranked[:most] > rest * np.maximum(_JUMP, rest / np.median(ranked)))
    return distances >= ranked[jumps[-1]] if len(jumps) else np.zeros(len(values), dtype=bool)


def stray_times(times: np.ndarray) -> np.ndarray:
    """Mark the few first or last times that a long pause cuts off, as a mistyped year would be.

    They are at most 2% of the rows. The pause is over 3% of the others' span, and 20 times the
    mean of the ten steps beside it. NaN is passed over.
    """
    marked = np.zeros(len(times), dtype=bool)
    for way in (times, -times):
        levels, sizes = np.unique(way[~np.isnan(way)], return_counts=True)
        few = np.flatnonzero(sizes[::-1].cumsum()[::-1] <= max(1, _MOST_STRAY * sizes.sum()))
        for at in few[few > _STEPS]:
            pause, step = levels[at] - levels[at - 1], np.ptp(levels[at - 1 - _STEPS : at]) / _STEPS
            if pause > max(_JUMP * step, _PAUSE * (levels[at - 1] - np.quantile(levels, 0.02))):
                marked |= way >= levels[at]
                break
    return marked


def fence(values: np.ndarray, is_wild: np.ndarray) -> tuple[float, float]:
    """Return the range outside which a value is wild, in training or later.

    It has 100 times the reach of the tame values, or 10 times if some were wild already. It
    always leaves those outside.
    """
    tame, others = values[~is_wild], values[is_wild]
    reach = rounded(np.abs(tame - np.median(tame)).max() * (_JUMP / 2 if len(others) else _REACH))
    below, above = others[others < tame.min()], others[others > tame.max()]
    low = np.nextafter(below, np.inf).max(initial=tame.mean() - reach)
    return float(low), float(np.nextafter(above, -np.inf).min(initial=tame.mean() + reach))


def point_out(index: Any, marked: np.ndarray) -> str:
    """Name the first of some wild cells. Saved files keep this, so it has no value and no name."""
    first, others = int(marked.argmax()), int(marked.sum()) - 1
    where = f"row {first} (counting from 0)"
    if index.dtype.kind in "iu" and index.name in (None, "line", "row"):
        where = f"{index.name or 'row'} {index[first]}"
    where += f" and {others:,} more" * bool(others)
    return f"a wild value in {where}, far outside the column's usual range"


def rounded(value: float) -> float:
    """Keep two digits, so that what is saved gives no cell away."""
    return float(f"{value:.2g}")
