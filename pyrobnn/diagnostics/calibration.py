"""Tell real miscalibration from the sampling noise of a finite test set.

The noise is that of as many independent predictions as there are rows. The outputs or pixels
of one row tend to err together, so counting each of them would raise false alarms.
"""

from dataclasses import dataclass

import numpy as np

from pyrobnn.diagnostics.metrics import Reliability
from pyrobnn.diagnostics.scores import LEVEL, Scores

FALSE_ALARMS = 0.01
NEGLIGIBLE = 0.01
_SIMULATIONS = 4000


@dataclass(frozen=True)
class Calibration:
    """A score of calibration, beside the range in which a calibrated model's falls 99% of the time.

    Attributes:
        value: The ECE, or the coverage of 90% intervals.
        low: The lower end of that range.
        high: Its upper end.
        excess: Stated confidence less the share of times it came true; positive if overconfident.
        failed: Whether the value is out of range, and more than 0.01 from ideal.
    """

    value: float
    low: float
    high: float
    excess: float
    failed: bool


def calibration(scores: Scores) -> Calibration:
    """Test the ECE of a classifier, or the coverage of a regression."""
    rows = len(scores.log_score)
    if (bins := scores.reliability) is not None:
        high = ece_limit(bins, rows)
        excess = float(np.average(bins.confidence - bins.accuracy, weights=bins.count))
        return Calibration(bins.ece, 0.0, high, excess, bins.ece > max(high, NEGLIGIBLE))
    value = scores.summary["coverage"]
    low, high = coverage_range(LEVEL, rows)
    failed = not low <= value <= high and abs(value - LEVEL) > NEGLIGIBLE
    return Calibration(value, low, high, LEVEL - value, failed)


def ece_limit(bins: Reliability, rows: int) -> float:
    """Return the 99th percentile of the ECE, were each bin right as often as it is confident."""
    count = np.ceil(bins.count * (rows / bins.count.sum())).astype(np.int64)
    confidence = bins.confidence.clip(0, 1)
    right = np.random.default_rng(0).binomial(count, confidence, (_SIMULATIONS, len(count)))
    errors = np.average(np.abs(right / count - confidence), axis=1, weights=bins.count)
    return float(np.quantile(errors, 1 - FALSE_ALARMS))


def coverage_range(level: float, rows: int) -> tuple[float, float]:
    """Return the central 99% of the coverage that true intervals of `level` show on `rows` rows."""
    hits = np.arange(rows + 1)
    steps = np.log((rows - hits[:-1]) / hits[1:] * level / (1 - level))
    log_mass = rows * np.log1p(-level) + np.concatenate([[0.0], steps.cumsum()])
    low, high = np.searchsorted(np.exp(log_mass).cumsum(), [FALSE_ALARMS / 2, 1 - FALSE_ALARMS / 2])
    return float(low / rows), float(high / rows)
