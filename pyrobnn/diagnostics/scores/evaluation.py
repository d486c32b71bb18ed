"""Score a posterior's predictions on labelled rows, and its doubt on unfamiliar ones."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.scores import metrics
from pyrobnn.diagnostics.scores.metrics import Reliability, as_array
from pyrobnn.diagnostics.scores.selective import Errors
from pyrobnn.errors import DataError, SettingError
from pyrobnn.models import NextToken
from pyrobnn.posterior import ClassificationPrediction, Posterior
from pyrobnn.posterior.predictions.readout import Prediction
from pyrobnn.seeds import derive

LEVEL = 0.9


@dataclass(frozen=True)
class Scores:
    """What is kept of a prediction once it has been scored.

    Attributes:
        summary: The scores that `evaluate` returns.
        log_score: The log predictive probability or density of each row.
        doubt: Per-row measures of uncertainty, by name.
        errors: Each point prediction's actual and expected loss; measured along with `doubt`.
        reliability: For classification, accuracy against confidence.
        ranks: For regression, the predictive CDF at each target that is not missing; uniform if
            calibrated.
        blank: How many rows have no target that counts. Their `log_score` is 0.
    """

    summary: dict[str, float]
    log_score: Array
    doubt: dict[str, Array]
    errors: Errors | None = None
    reliability: Reliability | None = None
    ranks: Array | None = None
    blank: int = 0

    @property
    def rows(self) -> int:
        """How many rows were scored."""
        return len(self.log_score) - self.blank

    def coverage(self, levels: Any) -> Array:
        """Return the share of regression targets inside the central interval of each level."""
        assert self.ranks is not None
        reach = np.sort(np.abs(2 * self.ranks - 1))  # the smallest interval that holds each
        return np.searchsorted(reach, levels, "right") / len(reach)


class Tally:
    """Pools the scores of successive runs of rows, in memory that does not grow with them."""

    def __init__(self) -> None:
        self._sizes: dict[str, float] = {}
        self._sums: dict[str, float] = {}
        self._bins: Reliability | None = None

    def add(self, scores: Scores) -> None:
        """Count one more run."""
        rows, bins = scores.rows, scores.reliability
        labels = as_array(scores.ranks).size if bins is None else float(bins.count.sum())
        for key, value in scores.summary.items():
            size = rows if key == "nll" else labels
            self._sums[key] = self._sums.get(key, 0) + size * (value**2 if key == "rmse" else value)
            self._sizes[key] = self._sizes.get(key, 0) + size
        if scores.reliability is not None:
            self._bins = self._bins + scores.reliability if self._bins else scores.reliability

    def summary(self) -> dict[str, float]:
        """Return the scores of all runs together."""
        means = {key: total / self._sizes[key] for key, total in self._sums.items()}
        return means | ({"ece": self._bins.ece} if self._bins else {"rmse": means["rmse"] ** 0.5})


def evaluate(
    post: Posterior,
    data: Any,
    *,
    level: float = LEVEL,
    num_samples: int | None = None,
    seed: int = 0,
) -> dict[str, float]:
    """Score the posterior predictive on labelled rows.

    Args:
        post: A fitted posterior.
        data: (x, y), a `Dataset` or a `DataLoader`.
        level: The probability of the central intervals.
        num_samples: Passed to `post.predict`, as is `seed`.

    Returns:
        "nll", the mean over rows of −log p(y | x), in which a row's outputs or pixels count
        jointly. Then, as means over every output or pixel: "rmse", "crps", and the "coverage"
        and "width" of the intervals; or "accuracy", "brier", "ece", for two classes that both
        occur "auroc" and, where the prediction averages draws, their "ambiguity". Ignored and
        missing targets count nowhere, and class weights play no part. A soft label stands for its
        likeliest class in "accuracy" and "auroc". An interval of counts has whole ends, so it
        covers more than `level`. If any target is censored, there is only "nll". Under `NextToken`
        there is also "token_nll", the mean over tokens.
    """
    check_posterior(post)
    if post.record.censoring is not None:
        x, bounds = post.bounds(data)
        if (bounds[:, 0] != bounds[:, 1]).any():
            prediction = post.predict(x, num_samples=num_samples, seed=seed)
            return {"nll": -float(prediction.censored_log_prob(bounds).mean())}
    if isinstance(post.model.likelihood, NextToken):
        return _of_tokens(post, data, num_samples, seed)
    x, y = post.observed(data)
    prediction = post.predict(x, num_samples=num_samples, seed=seed)
    summary = score(prediction, y, level=level, with_doubt=False).summary
    if post.task != "classification":
        return summary
    labels = as_array(prediction.labels(y))
    counted = labels != prediction.ignore_index
    if prediction.components.shape[-1] == 2:
        odds, positive = (
            np.diff(as_array(prediction.log_probs))[counted][:, 0],
            labels[counted] == 1,
        )
        if positive.any() and not positive.all():
            summary["auroc"] = metrics.auroc(odds[~positive], odds[positive])
    if (ambiguity := prediction.ambiguity) is not None:
        summary["ambiguity"] = float(as_array(ambiguity)[counted].mean())
    return summary


def _of_tokens(post: Posterior, data: Any, num_samples: int | None, seed: int) -> dict[str, float]:
    """Score a few rows at a time, since all rows' probabilities would fill any memory."""
    model, tally, total, count = post.model, Tally(), 0.0, 0
    for x, y in model.rows(data).batches(4):
        if counted := int(model.likelihood.counted(y).sum()):
            prediction = post.predict(x, num_samples=num_samples, seed=seed)
            tally.add(scores := score(prediction, model.raw_targets(y), with_doubt=False))
            total, count = total - float(scores.log_score.sum()), count + counted
    if not count:
        raise DataError("Every label is -100, so none can be scored.")
    return tally.summary() | {"token_nll": total / count}


def evaluate_ood(
    post: Posterior, data: Any, x_out: Any, *, num_samples: int | None = None, seed: int = 0
) -> dict[str, float]:
    """Measure how well the posterior's doubt tells unfamiliar inputs from familiar ones.

    Args:
        post: A fitted posterior.
        data: Rows like the training rows, in any form that `evaluate` takes.
        x_out: Out-of-distribution inputs, without labels.
        num_samples: Passed to `post.predict`, as is `seed`.

    Returns:
        "auroc", "aupr", "fpr95", "mean_in" and "mean_out", each suffixed with a measure of
        doubt: "_entropy" and "_mutual_information", or for regression "_epistemic_std".
    """
    check_posterior(post)
    x_in = post.observed(data)[0]
    inside, outside = (
        doubt(post.predict(x, num_samples=num_samples, seed=seed)) for x in (x_in, x_out)
    )
    return detection(inside, outside)


def score(
    prediction: Prediction, y: Any, *, level: float = LEVEL, with_doubt: bool = True
) -> Scores:
    """Score a prediction against numeric targets."""
    doubts = doubt(prediction) if with_doubt else {}
    log_score, target = as_array(prediction.log_prob(y)), as_array(prediction.targets(y))
    errors = Errors.of(prediction, y) if with_doubt else None
    if isinstance(prediction, ClassificationPrediction):
        counted = as_array(prediction.labels(y)) != prediction.ignore_index
        if not counted.any():
            raise DataError(f"Every label is {prediction.ignore_index}, so none can be scored.")
    elif not (counted := ~np.isnan(target)).any():
        raise DataError("Every target is missing, so none can be scored.")
    scored = counted.reshape(len(counted), -1).any(1)
    summary, blank = {"nll": float(-log_score[scored].mean())}, int((~scored).sum())
    if isinstance(prediction, ClassificationPrediction):
        probs, labels = np.exp(as_array(prediction.log_probs))[counted], target[counted]
        bins = metrics.reliability(probs, labels)
        summary["accuracy"] = metrics.accuracy(probs, labels)
        summary["brier"] = metrics.brier(probs, labels)
        summary["ece"] = bins.ece
        return Scores(summary, log_score, doubts, errors, reliability=bins, blank=blank)
    low, high = (as_array(end)[counted] for end in prediction.interval(level))
    summary["rmse"] = metrics.rmse(as_array(prediction.mean)[counted], target[counted])
    summary["crps"] = float(as_array(prediction.crps(y))[counted].mean())
    summary["coverage"] = metrics.coverage(low, high, target[counted])
    summary["width"] = float((high - low).mean())
    ranks = as_array(prediction.cdf(y))[counted]
    # The rank of a count, or of a zero at a floor, is uniform only once it is spread over its step.
    if prediction.is_discrete or (target == 0).any():
        below = target - 1.0 if prediction.is_discrete else np.where(target == 0, -1e-30, target)
        steps = ranks - as_array(prediction.cdf(below))[counted]
        ranks = ranks - steps * np.random.default_rng(derive(0, "ranks")).random(len(ranks))
    return Scores(summary, log_score, doubts, errors, ranks=ranks, blank=blank)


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
