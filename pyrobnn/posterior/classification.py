"""The predictive distribution of a classification."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrobnn.models.likelihoods.base import check_labels, is_counted
from pyrobnn.posterior.display import PrintedPrediction
from pyrobnn.posterior.regression import aligned


def entropy(log_probs: Tensor) -> Tensor:
    """Return -Σ p log p over the last axis, in nats."""
    return -(log_probs.exp() * log_probs.clamp_min(-1e4)).sum(-1)


def pick(log_probs: Tensor, labels: Tensor, ignore_index: int | None) -> Tensor:
    """Return the entry of the last axis that each label names, and 0 where it is ignored."""
    counted = is_counted(labels, ignore_index)
    index = labels.long().where(counted, 0).expand(log_probs.shape[:-1]).unsqueeze(-1)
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
    """

    components: Tensor
    weights: Tensor
    expected_entropy: Tensor
    class_dim: int = -1
    mean_log_probs: Tensor | None = None
    ignore_index: int | None = None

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

    def labels(self, y: Any) -> Tensor:
        """Check `y` and return it as class indices of shape (rows, *positions)."""
        y = aligned(y, self.expected_entropy)
        check_labels(y, self.components.shape[-1], ignore_index=self.ignore_index)
        return y.long()

    def log_prob(self, y: Any) -> Tensor:
        """Return the log probability of each row's labels, jointly over positions: (rows,)."""
        picked = pick(self.components, self.labels(y), self.ignore_index)
        picked = picked.reshape(*self.components.shape[:2], -1)
        return (picked.sum(-1) + self.weights.log()[:, None]).logsumexp(0)

    @classmethod
    def join(cls, parts: Sequence["ClassificationPrediction"]) -> "ClassificationPrediction":
        """Put predictions for successive rows end to end."""
        means = [part.mean_log_probs for part in parts if part.mean_log_probs is not None]
        return replace(
            parts[0],
            components=torch.cat([part.components for part in parts], 1),
            expected_entropy=torch.cat([part.expected_entropy for part in parts]),
            mean_log_probs=torch.cat(means) if means else None,
        )

    @classmethod
    def mix(cls, parts: Sequence["ClassificationPrediction"]) -> "ClassificationPrediction":
        """Average predictions for the same rows, with equal weights."""
        means = [part.mean_log_probs for part in parts if part.mean_log_probs is not None]
        return replace(
            parts[0],
            components=torch.cat([part.components for part in parts]),
            weights=torch.cat([part.weights for part in parts]) / len(parts),
            expected_entropy=torch.stack([part.expected_entropy for part in parts]).mean(0),
            mean_log_probs=torch.stack(means).mean(0) if means else None,
        )
