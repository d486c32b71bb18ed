"""Scores as functions of arrays, computed in float64.

Class probabilities have the classes last, (rows, *positions, K), and labels have the shape
(rows, *positions). Every position, such as a pixel, counts as one prediction. Soft labels are
floats in the shape of the probabilities.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from pyrobnn.arviz_compat import Array
from pyrobnn.errors import DataError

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
        accuracy: The share of them that were right; under soft labels, the expected share.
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
    return _binned(np.ones(len(top)), probs[np.arange(len(top)), top], share_right(top, labels))


def share_right(guess: Array, labels: Array) -> Array:
    """Return the probability that each label gives the class that was guessed."""
    if labels.ndim == guess.ndim:
        return (guess == labels).astype(float)
    return np.take_along_axis(labels, guess[..., None], -1)[..., 0]


def accuracy(probs: Any, labels: Any) -> float:
    """Return the share of predictions whose most probable class is the label's."""
    probs, labels = _classified(probs, labels)
    best = 1 if labels.ndim == 1 else labels.max(axis=1)
    return float((share_right(probs.argmax(axis=1), labels) == best).mean())


def brier(probs: Any, labels: Any) -> float:
    """Return the mean of Σ_k (p_k − 1[k = y])², from 0 to 2, with two classes as with more."""
    probs, labels = _classified(probs, labels)
    errors = probs.copy()
    if labels.ndim == 1:
        errors[np.arange(len(labels)), labels] -= 1
    else:
        errors -= labels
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
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(*_pooled(inside, outside)))


def aupr(inside: Any, outside: Any) -> float:
    """Return the average precision of flagging high scores, with `outside` as the positives."""
    from sklearn.metrics import average_precision_score

    return float(average_precision_score(*_pooled(inside, outside)))


def fpr95(inside: Any, outside: Any) -> float:
    """Return the share of `outside` let through by the lowest threshold that keeps 95% inside."""
    is_outside, ranks = _pooled(inside, outside)
    threshold = np.quantile(ranks[~is_outside], 0.95, method="inverted_cdf")
    return float((ranks[is_outside] <= threshold).mean())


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
    soft = labels.shape == probs.shape and labels.dtype.kind == "f"
    if not (soft or probs.shape[:-1] == labels.shape) or not labels.size:
        raise DataError(
            f"Probabilities of shape {probs.shape} need labels of shape {probs.shape[:-1]}, "
            f"with at least one row; got {labels.shape}."
        )
    whole = labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < probs.shape[-1]
    if not (soft or whole):
        raise DataError(f"Labels must be whole numbers from 0 to {probs.shape[-1] - 1}.")
    if not np.isfinite(probs).all():
        raise DataError("The class probabilities hold NaN or infinity, so they have no score.")
    return probs.reshape(-1, probs.shape[-1]), labels.reshape(-1, *labels.shape[probs.ndim - 1 :])


def _alike(*values: Any) -> list[Array]:
    arrays = [as_array(value) for value in values]
    if len({array.shape for array in arrays}) > 1:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise DataError(f"Predictions and targets must have one shape; they have {shapes}.")
    return arrays


def _pooled(inside: Any, outside: Any) -> tuple[Array, Array]:
    """Mark the scores that are outside, and rank all, since some may be infinite."""
    sides = [as_array(side).reshape(-1) for side in (inside, outside)]
    if not all(side.size and not np.isnan(side).any() for side in sides):
        raise DataError("Detection needs at least one score on each side, and no NaN.")
    ranks = np.unique(np.concatenate(sides), return_inverse=True)[1]
    return np.arange(len(ranks)) >= len(sides[0]), ranks
