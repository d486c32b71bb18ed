"""The predictive distribution of a classification."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from pyrobnn.data.inputs.labels import Labels
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods import soft
from pyrobnn.models.likelihoods.base import check_labels, is_counted, reshape_targets
from pyrobnn.models.likelihoods.next_token import shift
from pyrobnn.posterior.predictions.display import PrintedPrediction
from pyrobnn.posterior.predictions.regression import read_targets


def entropy(log_probs: Tensor) -> Tensor:
    """Return -Σ p log p over the last axis, in nats."""
    return -(log_probs.exp() * log_probs.clamp_min(-1e4)).sum(-1)


def class_targets(y: Tensor, like: Tensor, class_dim: int, ignore_index: int | None) -> Tensor:
    """Check targets against log probabilities `like`, (rows, *positions, classes).

    Returns:
        Integer labels, (rows, *positions), or else soft labels in the shape of `like`. For two
        classes, those may be given as the probability of 1.
    """
    if y[0].numel() == like[0].numel():
        shown = like.movedim(-1, class_dim)
        y = reshape_targets(y, tuple(shown.shape[1:]), shown).movedim(class_dim, -1)
        soft.check_probabilities(y, -1)
        return y.to(like.dtype)
    y = reshape_targets(y, tuple(like.shape[1:-1]), like[..., 0])
    if like.shape[-1] == 2 and (y != y.long()).any() and ((y >= 0) & (y <= 1)).all():
        return soft.as_pair(y.to(like.dtype))
    check_labels(y, like.shape[-1], ignore_index=ignore_index)
    return y.long()


def pick(log_probs: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    """Return the entry of the last axis that each label names, and 0 where it is ignored.

    A soft label, which is of floats, gives the expectation of that.
    """
    if labels.is_floating_point():
        return soft.expected(log_probs, labels)
    counted = is_counted(labels, ignore_index)
    index = labels.where(counted, 0).expand(log_probs.shape[:-1]).unsqueeze(-1)
    return log_probs.gather(-1, index).squeeze(-1).where(counted, 0)


@dataclass(frozen=True, repr=False)
class ClassificationPrediction(PrintedPrediction):
    """Class probabilities averaged over the posterior.

    With one label a row, the average is all that is kept. With several (pixels, tokens), each
    draw stays a component, because a row's labels are independent only given the draw.

    Attributes:
        components: Log probabilities, (components, rows, *positions, classes).
        weights: The components' weights, (components,).
        expected_entropy: The entropy of a draw's own prediction, averaged over draws: the
            aleatoric part of `entropy`, (rows, *positions).
        class_dim: Where `probs` has its classes, counted from the end.
        mean_log_probs: The draws' log probabilities, averaged, (rows, *positions, classes); `None`
            under a closed-form link, which has no draws.
        ignore_index: A label that marks positions which no score counts.
        shifts_labels: Whether position t predicts the label at t + 1, as under `NextToken`.
    """

    components: Tensor
    weights: Tensor
    expected_entropy: Tensor
    class_dim: int = -1
    mean_log_probs: Tensor | None = None
    ignore_index: int | None = None
    shifts_labels: bool = False
    _labels: Labels = field(default_factory=Labels)

    @classmethod
    def from_logits(
        cls, logits: Tensor, class_dim: int = -1, ignore_index: int | None = None
    ) -> "ClassificationPrediction":
        """Average equally weighted draws of logits, (draws, rows, *positions, classes)."""
        log_probs = logits.log_softmax(-1)
        expected_entropy, mean_log_probs = entropy(log_probs).mean(0), log_probs.mean(0)
        if math.prod(logits.shape[2:-1]) == 1:
            log_probs = log_probs.logsumexp(0, keepdim=True) - math.log(len(logits))
        weights = logits.new_full((len(log_probs),), 1 / len(log_probs))
        return cls(log_probs, weights, expected_entropy, class_dim, mean_log_probs, ignore_index)

    @property
    def log_probs(self) -> Tensor:
        """The log of `probs`, always with the classes last: (rows, *positions, classes)."""
        if len(self.components) == 1:
            return self.components[0].clamp_max(0)
        log_weights = self.weights.log().reshape(-1, *[1] * (self.components.ndim - 1))
        return (self.components + log_weights).logsumexp(0).clamp_max(0)

    @property
    def probs(self) -> Tensor:
        """The probability of each class, on the axis where the network has its logits."""
        return self.log_probs.exp().movedim(-1, self.class_dim)

    @property
    def entropy(self) -> Tensor:
        """The total uncertainty, in nats."""
        return entropy(self.log_probs)

    @property
    def mutual_information(self) -> Tensor:
        """The epistemic part of `entropy`: how much the draws disagree."""
        return (self.entropy - self.expected_entropy).clamp_min(0)

    @property
    def ambiguity(self) -> Tensor | None:
        """The draws' mean NLL less the NLL of their averaged logits, in which the label cancels."""
        if self.mean_log_probs is None:
            return None
        return (-self.mean_log_probs.logsumexp(-1)).clamp_min(0)

    def targets(self, y: Any) -> Tensor:
        """Check `y`; return class indices (rows, *positions), or soft labels like `log_probs`."""
        like = self.components[0]
        y = read_targets(y, like, self._labels)
        y = shift(y, 1) if self.shifts_labels else y
        return class_targets(y, like, self.class_dim, self.ignore_index)

    def labels(self, y: Any) -> Tensor:
        """Check `y`; return class indices, (rows, *positions): of a soft label, its likeliest."""
        y = self.targets(y)
        return y.argmax(-1) if y.is_floating_point() else y

    def log_prob(self, y: Any) -> Tensor:
        """Return the log probability of each row's labels, jointly over positions: (rows,).

        A soft label scores Σ_k y_k log p_k.
        """
        y = self.targets(y)
        if y.is_floating_point() and self.expected_entropy[0].numel() == 1:
            return pick(self.log_probs, y, None).flatten()
        picked = pick(self.components, y, self.ignore_index)
        picked = picked.reshape(*self.components.shape[:2], -1)
        return (picked.sum(-1) + self.weights.log()[:, None]).logsumexp(0)

    def labelled(self, labels: Labels) -> "ClassificationPrediction":
        """Return the same prediction, which matches targets by these names and this index."""
        return replace(self, _labels=labels)

    def _padded(self, length: int) -> Self:
        """Fill sequences up with positions at which all classes are equally likely."""
        if not (more := length - self.components.shape[2]):
            return self
        even, means = math.log(self.components.shape[-1]), self.mean_log_probs
        return replace(
            self,
            components=functional.pad(self.components, (0, 0, 0, more), value=-even),
            expected_entropy=functional.pad(self.expected_entropy, (0, more), value=even),
            mean_log_probs=None
            if means is None
            else functional.pad(means, (0, 0, 0, more), value=-even),
        )

    @classmethod
    def join(cls, parts: Sequence[Self], order: Tensor | None = None) -> Self:
        """Put predictions end to end. With one label a row, `order` may give each row's place."""
        if all(part.components.ndim == 4 for part in parts):
            longest = max(part.components.shape[2] for part in parts)
            parts = [part._padded(longest) for part in parts]
        if len({part.components.shape[2:] for part in parts}) > 1:
            raise DataError("The batches' outputs differ in shape; predict a batch at a time.")
        first, rows = parts[0], slice(None) if order is None else order.argsort()

        def joined(values: Iterable[Any]) -> Tensor:
            return torch.cat([tensor.to(first.components) for tensor in values])[rows]

        if order is None:
            components, weights = torch.cat([part.components for part in parts], 1), first.weights
        else:
            components, weights = (
                joined(p.log_probs for p in parts)[None],
                first.weights.new_ones(1),
            )
        means = [part.mean_log_probs for part in parts]
        return replace(
            first,
            components=components,
            weights=weights,
            expected_entropy=joined(part.expected_entropy for part in parts),
            mean_log_probs=None if any(tensor is None for tensor in means) else joined(means),
        )

    @classmethod
    def mix(cls, parts: Sequence[Self], shares: Sequence[float] | None = None) -> Self:
        """Average predictions for the same rows, with equal weights unless there are `shares`."""
        pairs = list(zip(shares or [1 / len(parts)] * len(parts), parts, strict=True))

        def average(name: str) -> Any:
            return sum(share * getattr(part, name) for share, part in pairs)

        drawn = all(part.mean_log_probs is not None for part in parts)
        return replace(
            parts[0],
            components=torch.cat([part.components for part in parts]),
            weights=torch.cat([share * part.weights for share, part in pairs]),
            expected_entropy=average("expected_entropy"),
            mean_log_probs=average("mean_log_probs") if drawn else None,
        )
