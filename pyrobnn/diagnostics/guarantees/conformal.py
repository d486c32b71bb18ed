"""Split-conformal intervals and prediction sets on top of any posterior.

If the n calibration rows and a new one are exchangeable, the new row's score is at most the
⌈(n + 1) · level⌉-th smallest of theirs with probability at least `level`, and without ties at
most `level` + 1 / (n + 1). That holds however wrong the posterior is; a good one makes the
intervals short where they can be.
"""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from pyrobnn.diagnostics.held_out import held_out, read_once
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.errors import DataError, IncompatibleError, warn
from pyrobnn.models.likelihoods.base import is_counted
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.predictions.classification import pick
from pyrobnn.settings import Share, check

_ROUNDING = 1e-12  # keeps a count that ties with the threshold inside the interval


@dataclass(frozen=True, eq=False)
class Conformal:
    """A posterior whose intervals or sets have been calibrated by `conformalize`.

    Attributes:
        post: The posterior.
        level: The probability of covering a new target.
        num_rows: The number of calibration rows.
        threshold: For each target of a row: the factor by which the posterior's own intervals
            are stretched, or the probability that a class needs to enter the set.
        seed: Chooses the draws, which must be those that were calibrated.
        floor: The lowest end of an interval: zero for a table's target that was never negative.
    """

    post: Posterior = field(repr=False)
    level: float
    num_rows: int
    threshold: Tensor
    seed: int = field(repr=False)
    floor: float = field(default=-math.inf, repr=False)

    def interval(self, x: Any) -> tuple[Tensor, Tensor]:
        """Return the lower and upper ends for a regression, in float64; whole, for counts."""
        if self.post.task != "regression":
            raise IncompatibleError("A classifier has no intervals; call sets(x).")
        prediction = self.post.predict(x, seed=self.seed)
        middle, half = _middle_and_half(prediction, self.level)
        reach = half * self._for(middle) * (1 + _ROUNDING)
        if prediction.is_discrete:
            signed = prediction.cdf(torch.full_like(middle, -1)) > 0
            low = (middle - reach).ceil() + 0.0  # never -0
            return low.where(signed, low.clamp_min(0)), (middle + reach).floor()
        return (middle - reach).clamp_min(self.floor), middle + reach

    def sets(self, x: Any) -> Tensor:
        """Return whether each class is in the set: booleans shaped like `probs`.

        A set is empty where no class is as probable as the threshold.
        """
        if self.post.task != "classification":
            raise IncompatibleError("A regression has no prediction sets; call interval(x).")
        prediction = self.post.predict(x, seed=self.seed)
        probs = prediction.log_probs.double().exp()
        return (probs >= self._for(probs[..., 0])[..., None]).movedim(-1, prediction.class_dim)

    def _for(self, targets: Tensor) -> Tensor:
        if targets.shape[1:] != self.threshold.shape:
            raise DataError(
                f"The calibration rows had targets of shape {tuple(self.threshold.shape)}, but "
                f"these inputs give {tuple(targets.shape[1:])}. Calibrate on rows like these."
            )
        return self.threshold


def conformalize(
    post: Posterior, data: Any, level: float = 0.9, *, train: Any = None, seed: int = 0
) -> Conformal:
    """Calibrate intervals or prediction sets so that they cover new targets with `level`.

    A regression's score is the distance from the middle of its own central interval, in half
    widths, so rows keep their relative widths. A classifier's is the probability of the label.
    Each output or pixel is calibrated by itself. The coverage is an average over inputs and over
    calibration sets, not a promise for each input.

    Args:
        post: A fitted posterior.
        data: Rows that played no part in fitting, tuning, stacking or choosing it. Any that it
            is known to have seen are left out, with a warning.
        level: Between 0 and 1. It needs at least level / (1 − level) rows: 9 for 0.9.
        train: The training rows, to check `data` against if it was saved without `row_hashes`.
        seed: Passed to `post.predict`.

    Raises:
        DataError: If the rows are too few for the level, or none is new.
    """
    check_posterior(post)
    check("level", level, Share)
    data = read_once(post, data)
    x, y = post.observed(data)
    x, y = held_out({"": post}, data, "new rows would be covered too seldom", train).select(x, y)
    # The level as written, since in floats 100 · 0.55 exceeds 55.
    exact, level = Fraction(str(float(level) if isinstance(level, Tensor) else level)), float(level)
    needed = math.ceil(exact / (1 - exact))
    if len(y) < needed:
        raise DataError(
            f"A level of {level} needs at least {needed:,} calibration rows; with {len(y):,}, only "
            f"an infinite interval or the set of all classes is sure to reach it. Give more rows, "
            f"or a level of at most {len(y)}/{len(y) + 1}."
        )
    prediction = post.predict(x, seed=seed)
    if post.task == "regression":
        prediction.log_prob(y)  # refuses targets that are misshapen or impossible
        middle, half = _middle_and_half(prediction, level)
        scores = (y.reshape(middle.shape) - middle).abs() / half
        scores = scores.detach().nan_to_num(math.inf, math.inf)  # a missing target does not count
        if (known := int(scores.isfinite().sum(0).min())) < needed:
            raise DataError(
                f"A level of {level} needs at least {needed:,} values of each target, but one has "
                f"only {known:,} that are not missing. Give more rows."
            )
        floor = 0.0 if getattr(post.preprocessing, "warp", None) and y.min() >= 0 else -math.inf
        return Conformal(post, level, len(y), _quantile(scores, exact), seed, floor)
    y = post.model.likelihood.outcomes(y, post.target_shape)  # a soft label is drawn from
    labels, ignored = prediction.labels(y), prediction.ignore_index
    scores = -pick(prediction.log_probs, labels, ignored).detach().double().exp()
    bound = _quantile(scores.where(is_counted(labels, ignored), math.inf), exact)
    if bound.isinf().any():
        warn(
            f"Of {bound.numel():,} positions, {int(bound.isinf().sum()):,} have under {needed} "
            f"labels that are not ignored, so their sets hold every class. Give more rows."
        )
    return Conformal(post, level, len(y), (-bound).clamp_min(0), seed)


def _quantile(scores: Tensor, level: Fraction) -> Tensor:
    """Return the ⌈(n + 1) · level⌉-th smallest of each column's n finite scores, or infinity."""
    ordered = torch.cat([scores.sort(0).values, torch.full_like(scores[:1], math.inf)])
    counts, which = scores.isfinite().sum(0).unique(return_inverse=True)
    ranks = counts.new_tensor([math.ceil((count + 1) * level) for count in counts.tolist()])
    return ordered.gather(0, ranks[which][None] - 1)[0]


def _middle_and_half(prediction: Any, level: float) -> tuple[Tensor, Tensor]:
    low, high = (end.double() for end in prediction.interval(level))
    # An interval for a count can be one number, which no factor would widen.
    return (low + high) / 2, ((high - low) / 2).clamp_min(0.5 if prediction.is_discrete else 1e-30)
