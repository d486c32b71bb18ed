"""Score a posterior's predictions on labelled rows, and its doubt on unfamiliar ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobnn.diagnostics import metrics
from pyrobnn.diagnostics.metrics import Array, Reliability, as_array
from pyrobnn.errors import SettingError
from pyrobnn.posterior import ClassificationPrediction, Posterior
from pyrobnn.posterior.base import Prediction

LEVEL = 0.9


@dataclass(frozen=True)
class Scores:
    """What is kept of a prediction once it has been scored.

    Attributes:
        summary: The scores that `evaluate` returns.
        log_score: The log predictive probability or density of each row.
        doubt: Per-row measures of uncertainty, by name.
        reliability: For classification, accuracy against confidence.
        ranks: For regression, the predictive CDF at each target; uniform if calibrated.
    """

    summary: dict[str, float]
    log_score: Array
    doubt: dict[str, Array]
    reliability: Reliability | None = None
    ranks: Array | None = None

    def coverage(self, levels: Any) -> Array:
        """Return the share of regression targets inside the central interval of each level."""
        assert self.ranks is not None
        reach = np.sort(np.abs(2 * self.ranks - 1))  # the smallest interval that holds each
        return np.searchsorted(reach, levels, "right") / len(reach)


class Tally:
    """Pools the scores of successive runs of rows, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._rows = 0
        self._sums: dict[str, float] = {}
        self._bins: Reliability | None = None

    def add(self, scores: Scores) -> None:
        """Count one more run."""
        rows = len(scores.log_score)
        self._rows += rows
        for key, value in scores.summary.items():
            self._sums[key] = self._sums.get(key, 0) + rows * (value**2 if key == "rmse" else value)
        if scores.reliability is not None:
            self._bins = self._bins + scores.reliability if self._bins else scores.reliability

    def summary(self) -> dict[str, float]:
        """Return the scores of all runs together."""
        means = {key: total / self._rows for key, total in self._sums.items()}
        return means | ({"ece": self._bins.ece} if self._bins else {"rmse": means["rmse"] ** 0.5})


def evaluate(
    post: Posterior, data: Any, *, num_samples: int | None = None, seed: int = 0
) -> dict[str, float]:
    """Score the posterior predictive on labelled rows.

    Args:
        post: A fitted posterior.
        data: (x, y), a `Dataset` or a `DataLoader`.
        num_samples: Passed to `post.predict`, as is `seed`.

    Returns:
        "nll", the mean over rows of −log p(y | x), in which a row's outputs or pixels count
        jointly. Then, as means over every output or pixel: "rmse", "crps", and the "coverage"
        and "width" of central 90% intervals; or "accuracy", "brier", "ece" and, where the
        prediction averages draws, their "ambiguity".
    """
    check_posterior(post)
    x, y = post.observed(data)
    prediction = post.predict(x, num_samples=num_samples, seed=seed)
    summary = score(prediction, y, with_doubt=False).summary
    if post.task == "classification" and (ambiguity := prediction.ambiguity) is not None:
        summary["ambiguity"] = float(as_array(ambiguity).mean())
    return summary


def evaluate_ood(
    post: Posterior, data: Any, x_out: Any, *, num_samples: int | None = None, seed: int = 0
) -> dict[str, float]:
    """Measure how well the posterior's doubt tells unfamiliar inputs from familiar ones.

    Args:
        post: A fitted posterior.
        data: Held-out rows like the training rows, in any form that `evaluate` takes.
        x_out: Out-of-distribution inputs, without labels.
        num_samples: Passed to `post.predict`, as is `seed`.

    Returns:
        "auroc", "aupr", "fpr95", "mean_in" and "mean_out", each suffixed with a measure of
        doubt: "_entropy" and "_mutual_information", or for regression "_epistemic_std".
    """
    check_posterior(post)
    inside, outside = (
        doubt(post.predict(x, num_samples=num_samples, seed=seed))
        for x in (post.observed(data)[0], x_out)
    )
    return detection(inside, outside)


def score(prediction: Prediction, y: Any, *, with_doubt: bool = True) -> Scores:
    """Score a prediction against numeric targets."""
    doubts = doubt(prediction) if with_doubt else {}
    log_score = as_array(prediction.log_prob(y))
    summary = {"nll": float(-log_score.mean())}
    if isinstance(prediction, ClassificationPrediction):
        probs, labels = np.exp(as_array(prediction.log_probs)), as_array(prediction.labels(y))
        bins = metrics.reliability(probs, labels)
        summary["accuracy"] = metrics.accuracy(probs, labels)
        summary["brier"] = metrics.brier(probs, labels)
        summary["ece"] = bins.ece
        return Scores(summary, log_score, doubts, reliability=bins)
    mean = as_array(prediction.mean)
    # `log_prob` has checked the shapes, so this can only reconcile (N,) with (N, 1).
    target = as_array(y).reshape(mean.shape)
    low, high = map(as_array, prediction.interval(LEVEL))
    summary["rmse"] = metrics.rmse(mean, target)
    summary["crps"] = float(as_array(prediction.crps(y)).mean())
    summary["coverage"] = metrics.coverage(low, high, target)
    summary["width"] = float((high - low).mean())
    ranks = as_array(prediction.cdf(y)).reshape(-1)
    return Scores(summary, log_score, doubts, ranks=ranks)


def doubt(prediction: Prediction) -> dict[str, Array]:
    """Return each measure of uncertainty per row, averaged over its outputs or pixels."""
    classifies = isinstance(prediction, ClassificationPrediction)
    names = ("entropy", "mutual_information") if classifies else ("epistemic_std",)
    values = {name: as_array(getattr(prediction, name)) for name in names}
    return {name: value.reshape(len(value), -1).mean(axis=1) for name, value in values.items()}


def detection(inside: dict[str, Array], outside: dict[str, Array]) -> dict[str, float]:
    """Return the scores of `evaluate_ood` from the doubt on each side."""
    result = {}
    for name in inside:
        for metric in (metrics.auroc, metrics.aupr, metrics.fpr95):
            result[f"{metric.__name__}_{name}"] = metric(inside[name], outside[name])
        result[f"mean_in_{name}"] = float(inside[name].mean())
        result[f"mean_out_{name}"] = float(outside[name].mean())
    return result


def check_posterior(post: object, label: str = "post") -> None:
    """Raise unless `post` is a posterior."""
    if not isinstance(post, Posterior):
        raise SettingError(
            f"{label} must be a posterior, as `fit` and `load` return, not a {type(post).__name__}."
        )
