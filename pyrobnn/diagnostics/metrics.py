"""Scores as functions of arrays, computed in float64.

Class probabilities have the classes last, (rows, *positions, K), and labels have the shape
(rows, *positions). Every position, such as a pixel, counts as one prediction.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pyrobnn.errors import DataError

Array = NDArray[Any]

NUM_BINS = 15


def as_array(values: Any) -> Array:
    """Return a tensor or an array as a NumPy array, with floats in float64."""
    if isinstance(values, Tensor):
        values = values.detach().cpu()
        return (values.double() if values.is_floating_point() else values).numpy()
    array = np.asarray(values)
    return array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array


def standard_error(values: Array) -> float:
    """Return the standard error of the mean of independent values; NaN if it has none."""
    if len(values) < 2 or not np.isfinite(values).all():
        return float("nan")
    return float(values.std(ddof=1) / np.sqrt(len(values)))


@dataclass(frozen=True)
class Reliability:
    """Predictions grouped by confidence, the largest class probability.

    Bin b of `NUM_BINS` holds the confidences in (b, b + 1] / `NUM_BINS`. Empty bins are left out.

    Attributes:
        count: The predictions in each bin.
        confidence: Their mean confidence.
        accuracy: The share of them that were right.
    """

    count: Array
    confidence: Array
    accuracy: Array

    def __add__(self, other: "Reliability") -> "Reliability":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return _binned(*map(np.concatenate, pairs))  # a bin's mean confidence lies in that bin

    @property
    def ece(self) -> float:
        """The expected calibration error, Σ_b (n_b / n) |accuracy_b − confidence_b|."""
        return float(np.average(np.abs(self.accuracy - self.confidence), weights=self.count))


def reliability(probs: Any, labels: Any) -> Reliability:
    """Group predictions into equal-width bins of confidence."""
    probs, labels = _classified(probs, labels)
    top = probs.argmax(axis=1)
    return _binned(np.ones(len(top)), probs[np.arange(len(top)), top], top == labels)


def accuracy(probs: Any, labels: Any) -> float:
    """Return the share of predictions whose most probable class is the label."""
    probs, labels = _classified(probs, labels)
    return float((probs.argmax(axis=1) == labels).mean())


def brier(probs: Any, labels: Any) -> float:
    """Return the mean of Σ_k (p_k − 1[k = y])², from 0 to 2, with two classes as with more."""
    probs, labels = _classified(probs, labels)
    errors = probs.copy()
    errors[np.arange(len(labels)), labels] -= 1
    return float(np.square(errors).sum(axis=1).mean())


def rmse(mean: Any, y: Any) -> float:
    """Return the root of the mean squared error over all elements."""
    mean, y = _alike(mean, y)
    return float(np.sqrt(np.square(mean - y).mean()))


def coverage(low: Any, high: Any, y: Any) -> float:
    """Return the share of the elements of `y` within [low, high]."""
    low, high, y = _alike(low, high, y)
    return float(((low <= y) & (y <= high)).mean())


def auroc(inside: Any, outside: Any) -> float:
    """Return Pr(outside > inside) + Pr(tie) / 2, for scores that grow with doubt."""
    inside, outside = _sorted(inside), _sorted(outside)
    below = np.searchsorted(inside, outside, "left") + np.searchsorted(inside, outside, "right")
    return float(below.mean() / (2 * len(inside)))


def aupr(inside: Any, outside: Any) -> float:
    """Return the average precision of flagging high scores, with `outside` as the positives."""
    inside, outside = _sorted(inside), _sorted(outside)
    caught = len(outside) - np.searchsorted(outside, outside, "left")
    false_alarms = len(inside) - np.searchsorted(inside, outside, "left")
    return float((caught / (caught + false_alarms)).mean())


def fpr95(inside: Any, outside: Any) -> float:
    """Return the share of `outside` let through by the lowest threshold that keeps 95% inside."""
    inside, outside = _sorted(inside), _sorted(outside)
    kept = -(-95 * len(inside) // 100)
    return float((outside <= inside[kept - 1]).mean())


def _binned(count: Array, confidence: Array, accuracy: Array) -> Reliability:
    bins = np.searchsorted(np.arange(1, NUM_BINS) / NUM_BINS, confidence)
    total = np.bincount(bins, count)
    used = total > 0
    return Reliability(
        count=total[used],
        confidence=np.bincount(bins, count * confidence)[used] / total[used],
        accuracy=np.bincount(bins, count * accuracy)[used] / total[used],
    )


def _classified(probs: Any, labels: Any) -> tuple[Array, Array]:
    probs, labels = as_array(probs), as_array(labels)
    if probs.shape[:-1] != labels.shape or not labels.size:
        raise DataError(
            f"Probabilities of shape {probs.shape} need labels of shape {probs.shape[:-1]}, "
            f"with at least one row; got {labels.shape}."
        )
    if labels.dtype.kind not in "iu" or labels.min() < 0 or labels.max() >= probs.shape[-1]:
        raise DataError(f"Labels must be whole numbers from 0 to {probs.shape[-1] - 1}.")
    if not np.isfinite(probs).all():
        raise DataError("The class probabilities hold NaN or infinity, so they have no score.")
    return probs.reshape(-1, probs.shape[-1]), labels.reshape(-1)


def _alike(*values: Any) -> list[Array]:
    arrays = [as_array(value) for value in values]
    if len({array.shape for array in arrays}) > 1:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise DataError(f"Predictions and targets must have one shape; they have {shapes}.")
    return arrays


def _sorted(scores: Any) -> Array:
    scores = as_array(scores).reshape(-1)
    if not scores.size or np.isnan(scores).any():
        raise DataError("Detection needs at least one score on each side, and no NaN.")
    return np.sort(scores)
