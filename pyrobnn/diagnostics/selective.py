"""Each prediction's error beside the error it expected, and what abstaining would gain."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobnn.diagnostics.metrics import Array, as_array


@dataclass(frozen=True)
class Errors:
    """Point predictions and their losses. Every array is (rows, targets in a row).

    Attributes:
        guess: The predictive mean, or the most probable class.
        actual: Its squared error, or 1 where it is the wrong class.
        expected: The predictive variance, or the probability of the other classes.
        squared: Whether the losses are squared errors.
        counted: Which rows have a label that is not ignored, (rows,).
    """

    guess: Array
    actual: Array
    expected: Array
    squared: bool
    counted: Array

    @classmethod
    def of(cls, prediction: Any, y: Any) -> "Errors":
        """Measure a prediction against targets that `log_prob` accepts."""
        rows, squared = len(y), not hasattr(prediction, "probs")
        counted = np.ones(rows, bool)
        if squared:
            guess, expected = as_array(prediction.mean), as_array(prediction.std) ** 2
            actual = (guess - as_array(y).reshape(guess.shape)) ** 2
        else:
            probs = np.exp(as_array(prediction.log_probs))
            guess, labels = probs.argmax(-1), as_array(prediction.labels(y))
            actual = (guess != labels).astype(float)
            counted = (labels != prediction.ignore_index).reshape(rows, -1).any(1)
            # In float32, 1 - p would round to a tie on all confident rows.
            np.put_along_axis(probs, guess[..., None], 0, -1)
            expected = probs.sum(-1)
        guess, actual, expected = (own.reshape(rows, -1) for own in (guess, actual, expected))
        return cls(guess, actual, expected, squared, counted)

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
            (own.repeat(counts).cumsum() / kept) ** power for own in (actual, expected)
        )
        return first, second
