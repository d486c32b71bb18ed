"""Each prediction's error beside the error it expected, and what abstaining would gain."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.scores.metrics import as_array, share_right


@dataclass(frozen=True)
class Errors:
    """Point predictions and their losses. Every array is (rows, targets in a row).

    Attributes:
        guess: The predictive mean, or the most probable class.
        actual: Its squared error, or 1 where it is the wrong class.
        expected: The predictive variance, or the probability of the other classes.
        squared: Whether the losses are squared errors.
        counted: Which rows have a target that is neither missing nor ignored, (rows,).
        known: Which targets are such, or `None` for all. The rest have their row's mean losses.
    """

    guess: Array
    actual: Array
    expected: Array
    squared: bool
    counted: Array
    known: Array | None = None

    @classmethod
    def of(cls, prediction: Any, y: Any) -> "Errors":
        """Measure a prediction against targets that `log_prob` accepts."""
        y, squared = as_array(prediction.targets(y)), not hasattr(prediction, "probs")
        if squared:
            guess, expected = as_array(prediction.mean), as_array(prediction.std) ** 2
            actual, known = (guess - y) ** 2, ~np.isnan(y)
        else:
            probs = np.exp(as_array(prediction.log_probs))
            guess = probs.argmax(-1)
            actual = 1 - share_right(guess, y)
            known = y != prediction.ignore_index if y.ndim == guess.ndim else np.isfinite(actual)
            # In float32, 1 - p would round to a tie on all confident rows.
            np.put_along_axis(probs, guess[..., None], 0, -1)
            expected = probs.sum(-1)
        guess, actual, expected, known = (
            column.reshape(len(y), -1) for column in (guess, actual, expected, known)
        )
        actual, expected = filled(actual, known), filled(expected, known)
        return cls(guess, actual, expected, squared, np.asarray(known.any(1)), known)

    def risks(self) -> tuple[Array, Array]:
        """Return the actual and expected risk on the 1, 2, ... rows that expect the least error.

        Risk is the RMSE or the error rate. Rows that tie share their losses, so the curve does
        not depend on their order.
        """
        expected, tie, counts = np.unique(
            self.expected[self.counted].mean(1), return_inverse=True, return_counts=True
        )
        actual = np.bincount(tie, self.actual[self.counted].mean(1)) / counts
        kept, power = np.arange(1, len(tie) + 1), 0.5 if self.squared else 1
        first, second = (
            (column.repeat(counts).cumsum() / kept) ** power for column in (actual, expected)
        )
        return first, second


def filled(values: Array, known: Array) -> Array:
    """Give each entry that is not known the mean of its row, or of all rows if it has no other."""
    if known.all() or not known.any():
        return values
    means = np.ma.masked_array(values, ~known).mean(1, keepdims=True)
    return np.where(known, values, means.filled(values[known].mean()))
