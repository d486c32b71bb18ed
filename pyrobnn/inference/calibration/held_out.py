"""What a posterior made of rows that it had not trained on, to be scored under other scales."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.models import Likelihood
from pyrobnn.models.likelihoods.annotated import Annotated
from pyrobnn.models.sites import Values
from pyrobnn.posterior.base import Scales
from pyrobnn.posterior.predictions.readout import Readout


@dataclass(frozen=True)
class HeldOut:
    """The outputs of any posterior on some rows, as a mean and a spread around it.

    Attributes:
        readout: How outputs become predictions.
        batches: Each one's mean outputs, (rows, ...), their spread, and the targets. A spread is
            a covariance, (rows, K, K), if there is a `link`. Otherwise it is drawn offsets,
            (draws, rows, ...), each of which also counts mirrored, or `None` for one network.
        values: The likelihood's sites.
        link: From normal logits to probabilities.
        digest: A hash of the rows, as they were read.
        name: What a note calls the rows.
    """

    readout: Readout
    batches: Sequence[tuple[Tensor, Tensor | None, Tensor]]
    values: Values = field(default_factory=dict)
    link: str | None = None
    digest: int = 0
    name: str = ""

    def __len__(self) -> int:
        return sum(len(y) for _, _, y in self.batches)

    def under(self, scales: Scales) -> "HeldOut":
        """Return what the posterior gives once it is calibrated with `scales`."""
        factor = scales.spread**2 if self.link else scales.spread
        batches = [
            (mean * scales.mean, spread if spread is None or factor == 1 else spread * factor, y)
            for mean, spread, y in self.batches
        ]
        values = {name: value * scales.noise for name, value in self.values.items()}
        return replace(self, batches=batches, values=values)

    def predictions(self) -> Iterator[Any]:
        """Yield each batch's prediction."""
        for mean, spread, _ in self.batches:
            if spread is not None and self.link:
                yield self.readout.from_moments(mean, spread, self.values, self.link)
                continue
            outputs = mean[None] if spread is None else torch.cat([mean + spread, mean - spread])
            values = {n: v.expand(len(outputs), *v.shape) for n, v in self.values.items()}
            yield self.readout.from_draws(outputs, values)


def total_nll(members: Sequence[HeldOut]) -> float:
    """Return the summed negative log score of the members' average, under any class weights."""
    total, first = 0.0, members[0]
    for (mean, _, y), *parts in zip(
        first.batches, *(m.predictions() for m in members), strict=True
    ):
        mixed = parts[0] if len(parts) == 1 else type(parts[0]).mix(parts)
        total += weighted_nll(first.readout.likelihood, mixed, mean, y)
    return total


def weighted_nll(likelihood: Likelihood, prediction: Any, output: Tensor, y: Tensor) -> float:
    """Return one batch's sum. `output` gives the shape of the network's."""
    if likelihood.task == "regression":
        return -float(row_scores(likelihood, prediction, y).double().sum())
    counts = class_counts(likelihood, output, y)
    return -float((counts * prediction.log_probs.reshape(counts.shape))[counts > 0].sum())


def row_scores(likelihood: Likelihood, prediction: Any, y: Tensor) -> Tensor:
    """Return each row's log score, under any sample weights and censoring."""
    if not isinstance(likelihood, Annotated):
        return prediction.log_prob(y)
    if likelihood.has_bounds:
        return prediction.censored_log_prob(y[:, -3:-1]) * y[:, -1]
    return prediction.log_prob(likelihood.plain_targets(y)) * y[:, -1]


def class_counts(likelihood: Any, output: Tensor, y: Tensor) -> Tensor:
    """Return how often each label counts as each class, in float64: (rows, ..., classes)."""
    if isinstance(likelihood, Annotated):
        counts = class_counts(likelihood.plain, output, likelihood.plain_targets(y))
        return counts * likelihood.weights(y, counts.ndim - 1)
    y = likelihood.align(output, y)
    if y.is_floating_point():
        return likelihood.class_counts(y).double()
    labels, classes = y.where(likelihood.counted(y), 0), likelihood.logits(output).shape[-1]
    counts, weights = nn.functional.one_hot(labels, classes), likelihood.label_weights(output, y)
    return counts.double() if weights is None else counts * weights[..., None].double()
