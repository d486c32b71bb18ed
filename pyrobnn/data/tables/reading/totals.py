"""Rows that sum others. They are known by their sums, whatever their label says.

Small numbers add up by chance. So each match is given its *chance*, the share of the values near
it that would match as well, and the matches of a table must be too unlikely together.
"""

import math

import numpy as np
import pandas as pd

_ROUNDING = 2e-3
_PATIENCE, _LARGEST = 200, 50  # after so many rows tried in vain, only the largest are tried
_MOST_COLUMNS, _MOST_GATHERED, _REACH = 4, 500, 200
_WORDS = r"(?i:(grand )?totals?|sum|summe|average|mean):?"


def totals(cells: pd.DataFrame, numbers: pd.DataFrame) -> np.ndarray:
    """Mark the totals and subtotals, and any row of means at the end."""
    marked = np.zeros(len(cells), dtype=bool)
    _mark_summaries(cells, numbers, marked)
    if numbers.empty or (end := len(cells) - marked.sum()) < 4:
        return marked
    texts = cells[[name for name in cells if name not in numbers or numbers[name].hasnans]][:end]
    labels = [_labels(texts[name], numbers.get(name)) for name in texts if _has_odd(texts[name])]
    # A sum exceeds its parts, so the columns with the longest tails show it best.
    tails = {name: v.abs().max() / (v[:1000].abs().mean() or np.inf) for name, v in numbers.items()}
    shown = pd.Series(tails).sort_values(na_position="first").index[-_MOST_COLUMNS:]
    values = np.array([numbers[name][:end] for name in shown], dtype=float).T
    values[np.isnan(values)] = 0
    millionths = np.round(values[:1000] * 1e6).clip(-(2**62), 2**62).astype(np.int64)
    units = np.gcd.reduce(millionths) / 1e6
    sums = _gathered(texts, values, units)
    rare = [codes for codes in labels if (codes >= 0).mean() < 0.5]
    ends = np.full(end, -1, np.int32)
    # The first and last rows need no label, if they stand out in more than one column.
    for code, at in enumerate((0, -1) if end > 5 else ()):
        ends[at] = code if (np.abs(values[at]) > np.abs(values[1:-1]).max(0)).sum() > 1 else -1
    for marks, doubt in ((rare, 0.02), ([*labels, ends], 5e-4)):  # a rare label is evidence too
        for step in (1, -1) if marks else ():  # below their rows, or above
            ordered = [codes[::step] for codes in marks]
            sums[::step] |= _runs(values[::step], units, ordered, sums[::step], doubt)
    if (~sums).sum() > 2 and sums.any():
        marked[:end] = sums
        _mark_summaries(cells, numbers, marked)
    return marked


def _mark_summaries(cells: pd.DataFrame, numbers: pd.DataFrame, marked: np.ndarray) -> None:
    """Mark the last rows that have a label of their own, and say "Total" or hold the means."""
    while (count := (~marked).sum()) > 3:
        at = len(marked) - 1 - marked[::-1].argmin()
        last, filled = cells.iloc[at], numbers.iloc[at].dropna()
        others = ((value, numbers[name].to_numpy()[~marked]) for name, value in filled.items())
        means = (abs(value - np.nanmean(v)) < 0.01 * np.nanstd(v) for value, v in others)
        last = last.drop(filled.index)
        if not (len(filled) > 1 and count > 6 and all(means)):
            last = last[last.str.fullmatch(_WORDS)]
        if not any((cells[name] == text).sum() == 1 for name, text in last.items()):
            return
        marked[at] = True


def _has_odd(cells: pd.Series) -> bool:
    """Tell quickly whether any text is not among those that are soon in two rows running."""
    head = cells.array[1:1000]
    return not cells.isin(head[:-1][head[:-1] == head[1:]][:-1].unique()).all()


def _labels(cells: pd.Series, values: pd.Series | None) -> np.ndarray:
    """Number the texts that are never in two rows running, but at an end; the others get -1."""
    if values is None and cells[:1000].nunique() > 900:
        return np.arange(len(cells), dtype=np.int32)
    codes = cells.factorize()[0].astype(np.int32)
    codes = codes if values is None else np.where(values[: len(codes)].isna(), codes, -1)
    inner = codes[1:-1]
    return np.where(np.isin(codes, inner[1:][inner[1:] == inner[:-1]], kind="table"), -1, codes)


def _chance(totals: np.ndarray, sums: np.ndarray, units: np.ndarray) -> float:
    """Return how likely so close a match is by chance. Proportional columns count once."""
    error, size = np.abs(totals - sums), np.abs(totals)
    match = (error <= _ROUNDING * size) & (size > 0)
    chances = ((2 * error + units)[match] / size[match]).clip(1e-9, 1)
    ways = math.comb(len(match), int(match.sum()))
    return ways * float(np.unique(chances).prod()) if 2 * match.sum() >= len(match) else 1.0


def _runs(
    values: np.ndarray, units: np.ndarray, labels: list[np.ndarray], known: np.ndarray, doubt: float
) -> np.ndarray:
    """Mark the labelled rows that sum the rows above, if their joint chance is below `doubt`.

    A run starts with the table or after a total; one that starts elsewhere counts for less.
    """
    marked, chances = known.copy(), np.ones(len(values))
    rows = np.flatnonzero(np.any([codes >= 0 for codes in labels], axis=0))
    rows = rows[~known[rows] & (rows > 0)]
    largest, count = rows[np.argsort(np.abs(values[rows, -1]))[-_LARGEST:]], len(rows)
    total = np.zeros(values.shape[1])
    starts, done, misses, telling = [total], 0, 0, min(0.1, 20 * doubt)
    while len(rows := rows[np.searchsorted(rows, done, "right") :]):
        largest = largest[largest > done]
        at = rows[0] if misses <= _PATIENCE else largest.min(initial=rows[-1])
        total, done, row = total + ~marked[done:at] @ values[done:at], at, values[at]
        above = values[max(0, at - _REACH) : at][~marked[max(0, at - _REACH) : at]][::-1]
        fixed = total - np.array([starts[-1], starts[0], *starts[-_REACH:-1]])
        sums = np.vstack([fixed, above.cumsum(0)[2:]])
        informative = (row != 0) & (row != above[:2]).all(0)  # a value that only repeats has no say
        close = np.abs(sums - row) <= _ROUNDING * np.abs(row)
        for best in np.flatnonzero((close & informative).any(1))[:3]:
            tried = 1 if not best else len(fixed) if best < len(fixed) else count * best
            if (
                best < len(fixed)
                and (np.abs(row) <= np.abs(above).max(0, initial=0))[close[best]].all()
            ):
                tried *= misses + 1  # any row could have met a sum that wanders
            chances[at] = min(
                chances[at],
                tried * _chance(row[informative], sums[best, informative], units[informative]),
            )
        is_single = row.any() and (close[0] | (row == 0)).all()  # as the total of a single row
        marked[at], misses = chances[at] < telling or is_single, misses + 1
        if marked[at]:
            starts.append(total)
            misses *= chances[at] >= telling
    kept = np.zeros_like(marked)
    for codes in labels if marked.any() else ():  # a total's label is one that mostly totals have
        mostly = np.bincount(codes + 1, marked) > np.bincount(codes + 1) / 2
        kept |= marked & (codes >= 0) & mostly[codes + 1]
    told = chances[kept & ~known]
    return kept & (told.prod() < doubt and 2 * (told < telling).sum() >= len(told))


def _gathered(texts: pd.DataFrame, values: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Mark a few rows that together hold as much as all the others, or two or three times that.

    So do the totals of every category and the grand total, in any order. The rows must have
    labels of their own, and be a block at one end or else the largest of all.
    """
    size, most = len(values), min(_MOST_GATHERED, len(values) // 2)
    for at, column in enumerate(values.T if size > 5 else ()):
        largest = np.argpartition(-np.abs(column), most)[:most]
        largest = largest[np.argsort(-np.abs(column[largest]))]
        for order in (size - 1 - np.arange(most), np.arange(most), largest):
            held = column[order].cumsum()[:, None]
            shares = np.isclose(held, (column.sum() - held) * [1, 2, 3], 1e-4, 0) & (held != 0)
            for count, times in np.argwhere(shares) + 1:
                chosen = np.isin(np.arange(size), order[:count])
                candidates, rest = values[chosen], values[~chosen]
                # Columns that are not summed, such as years or prices, stay in the others' range.
                tells = (candidates.max(0) > rest.max(0)) | (np.arange(len(units)) == at)
                chance = _chance(candidates.sum(0)[tells] / times, rest.sum(0)[tells], units[tells])
                apart = [
                    c[~chosen] for _, c in texts.items() if not c[chosen].isin(c[~chosen]).any()
                ]
                groups = [pd.Series(column[~chosen]).groupby(c.array).sum() for c in apart]
                by_group = any(len(g) > 1 and g.isin(column[chosen]).all() for g in groups)
                is_sure = chance < (5e-3 if count == 1 else 2e-4) or (by_group and chance < 0.05)
                if apart and count >= times and is_sure and len(set(column[chosen])) > count / 2:
                    return chosen
    return np.zeros(size, dtype=bool)
