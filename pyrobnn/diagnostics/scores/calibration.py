"""Tell real miscalibration from the sampling noise of a finite test set.

The noise is that of as many independent predictions as there are rows. The outputs or pixels
of one row tend to err together, so counting each of them would raise false alarms.
"""

from dataclasses import dataclass

import numpy as np

from pyrobnn.diagnostics.scores.evaluation import LEVEL, Scores
from pyrobnn.diagnostics.scores.metrics import Reliability

FALSE_ALARMS = 0.01
NEGLIGIBLE = 0.01
_LEVELS = (LEVEL, 0.5)
_SIMULATIONS = 4000


@dataclass(frozen=True)
class Miscalibration:
    """A figure outside the range in which a calibrated model's falls 99% of the time.

    Attributes:
        measure: "coverage" of an interval, "accuracy" against the mean confidence, or "ece".
        ideal: The interval's level, the mean confidence, or 0.
        value: What was seen. It is more than `NEGLIGIBLE` from the ideal.
        low: The lower end of the range.
        high: Its upper end.
    """

    measure: str
    ideal: float
    value: float
    low: float
    high: float

    @property
    def label(self) -> str:
        """The direction of the fault, if it has one."""
        if self.measure == "ece":
            return "miscalibrated"
        return "overconfident" if self.value < self.ideal else "underconfident"


def miscalibration(scores: Scores) -> Miscalibration | None:
    """Test the 90% and 50% intervals, or the accuracy and the ECE; return the first to fail."""
    rows = scores.rows
    if scores.reliability is not None:
        candidates = _classifier(scores.reliability, rows)
    else:
        candidates = [
            Miscalibration("coverage", level, held, *coverage_range(level, rows))
            for level, held in zip(_LEVELS, scores.coverage(_LEVELS).tolist(), strict=True)
        ]
    for candidate in candidates:
        if (
            not candidate.low <= candidate.value <= candidate.high
            and abs(candidate.value - candidate.ideal) > NEGLIGIBLE
        ):
            return candidate
    return None


def coverage_range(level: float, rows: int) -> tuple[float, float]:
    """Return the central 99% of the coverage that true intervals of `level` show on `rows` rows."""
    hits = np.arange(rows + 1)
    steps = np.log((rows - hits[:-1]) / hits[1:] * level / (1 - level))
    log_mass = rows * np.log1p(-level) + np.concatenate([[0.0], steps.cumsum()])
    low, high = np.searchsorted(np.exp(log_mass).cumsum(), [FALSE_ALARMS / 2, 1 - FALSE_ALARMS / 2])
    return float(low / rows), float(high / rows)


def _classifier(bins: Reliability, rows: int) -> list[Miscalibration]:
    """Simulate test sets on which each bin is right as often as it is confident."""
    share, confidence = bins.count / bins.count.sum(), bins.confidence.clip(0, 1)
    count = np.ceil(share * rows - 1e-9).astype(np.int64)
    right = np.random.default_rng(0).binomial(count, confidence, (_SIMULATIONS, len(count))) / count
    low, high = np.quantile(right @ share, [FALSE_ALARMS / 2, 1 - FALSE_ALARMS / 2])
    limit = np.quantile(np.abs(right - confidence) @ share, 1 - FALSE_ALARMS)
    # Accuracies are multiples of 1 / rows, and rounding must not push one off the range's end.
    return [
        Miscalibration(
            "accuracy", confidence @ share, bins.accuracy @ share, low - 1e-9, high + 1e-9
        ),
        Miscalibration("ece", 0.0, bins.ece, 0.0, limit + 1e-9),
    ]
