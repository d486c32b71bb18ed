"""The step in which numbers were recorded."""

import numpy as np

_MOST_ROWS = 0.9  # of them must lie on the grid


def recording_step(values: np.ndarray) -> float:
    """Return the spacing of the coarsest even grid that nearly all `values` lie on, or 0.

    The candidates are the commonest gaps between neighbouring values, so a stray value such as an
    imputed mean changes nothing. The most frequent value is no evidence: it may be a zero or a cap.
    """
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 2:
        return 0.0
    slack = 4 * np.finfo(np.result_type(levels, np.float32)).eps * np.abs(levels).max()
    levels, origin = levels.astype(np.float64), float(levels[counts.argmax()])
    gaps, weights = np.diff(levels), np.minimum(counts[1:], counts[:-1])
    shares = np.cumsum(weights[order := gaps.argsort()]) / weights.sum()
    counts[counts.argmax()] = 0
    for step in gaps[order][np.searchsorted(shares, [0.5, 0.25, 0.05, 0])]:
        # Rounding errors add up along a grid, so fine ones are judged by neighbours alone.
        turns = gaps / step
        in_line = np.abs(turns - turns.round()) * step <= slack * (1 + turns)
        turns = (levels - origin) / step
        on_grid = np.abs(turns - turns.round()) < 0.01
        share = max(np.average(on_grid, weights=counts), np.average(in_line, weights=weights))
        if share >= _MOST_ROWS and step > 4 * slack:
            return float(step)
    return 0.0
