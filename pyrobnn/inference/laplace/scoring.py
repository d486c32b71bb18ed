"""Scores of candidate Laplace posteriors on a sample of rows."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrobnn.data.inputs import take
from pyrobnn.data.rows import Batch, Rows, digest
from pyrobnn.network.probe import probe
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.gaussian import MAX_OUTPUTS
from pyrobnn.posterior.links import spread_cost
from pyrobnn.posterior.tempering import changed

_PROJECTION_BUDGET = 2**27


def sampled_networks_underfit(posterior: GaussianPosterior, rows: Rows, batch_size: int) -> bool:
    """Tell whether drawn networks lose over half a nat a row on the linearised prediction."""
    batches, sampled = some_batches(rows, 200, batch_size), posterior.predictive
    losses = []
    for predictive in (sampled, replace(sampled, linearized=True)):
        posterior.predictive = predictive
        scores = [posterior.predict(x, num_samples=16).log_prob(y) for x, y in batches]
        losses.append(-float(torch.cat(scores).mean()))
    posterior.predictive = sampled
    return losses[0] > losses[1] + 0.5


@dataclass(frozen=True)
class Unseen:
    """What a classifier made of rows that it had not trained on, a batch at a time.

    Attributes:
        moments: The mean of the outputs, before any `logit_scale`, and their covariance, after it.
        targets: The labels.
        digest: A hash of the rows, as they were read.
    """

    moments: list[tuple[Tensor, Tensor]]
    targets: list[Tensor]
    digest: int

    def log_prob(self, like: GaussianPosterior, logit_scale: float) -> Tensor:
        """Return each row's score under the link of `like`, with this factor on the mean alone."""
        scaled = changed(like, logit_scale=logit_scale)
        return torch.cat(
            [
                scaled.from_moments(mean, covariance / logit_scale**2).log_prob(y)
                for (mean, covariance), y in zip(self.moments, self.targets, strict=True)
            ]
        )


class ScoredRows:
    """Some rows on which to score posteriors that share one mode and curvature.

    The network's share of the work is done once, if its result fits in memory.
    """

    def __init__(self, first: GaussianPosterior, rows: Rows, limit: int, batch_size: int) -> None:
        self._batches, self._count = some_batches(rows, limit, batch_size), min(limit, len(rows))
        self._linearization = first.linearization
        found = probe(first.model.network, take(self._batches[0][0], slice(2)))
        outputs, width = (
            found.output[0].numel(),
            min(found.activations, first.curvature.layout.size),
        )
        self._by_moments = first.predictive.linearized and outputs <= MAX_OUTPUTS
        small = self._count * outputs * width <= _PROJECTION_BUDGET
        self._projected = None
        if self._by_moments and (small or first.model.only_head_is_random(found)):
            project = first.curvature.project
            self._projected = [project(self._linearization, x) for x, _ in self._batches]

    def nll(self, posterior: GaussianPosterior) -> float:
        """Return the mean negative log predictive density."""
        total = 0.0
        for index, (x, y) in enumerate(self._batches):
            if self._by_moments:
                prediction = posterior.from_moments(*self._moments(posterior, index))
            else:
                prediction = posterior.predict(x)
            total -= float(prediction.log_prob(y).sum())
        return total / self._count

    def unseen(self, posterior: GaussianPosterior) -> Unseen | None:
        """Return a classifier's logits on these rows, unless it predicts by drawing."""
        if not self._by_moments:
            return None
        moments = [self._moments(posterior, index) for index in range(len(self._batches))]
        factor = posterior.predictive.logit_scale**2
        targets, hashed = [y for _, y in self._batches], sum(map(digest, self._batches))
        return Unseen([(m, c * factor) for m, c in moments], targets, hashed)

    def spread_cost(self, posterior: GaussianPosterior) -> float:
        """Return the mean over rows of `links.spread_cost`."""
        total, likelihood = 0.0, posterior.model.likelihood
        logits = likelihood.logits
        for index, (x, y) in enumerate(self._batches):
            if self._by_moments:
                mean, covariance = self._moments(posterior, index)
                blocks = posterior.logit_covariance(mean, covariance)
                costs = spread_cost(logits(mean).flatten(0, -2), blocks)
            else:
                drawn = posterior.sample_functions(x, 8)
                mean = self._linearization.output(x)
                mode = logits(mean).reshape(drawn.shape[1:])
                gap = drawn.softmax(-1) - (2 * mode - drawn).softmax(-1)
                costs = (gap * (drawn - mode)).sum(-1).mean(0).flatten() / 4
            weights = likelihood.label_weights(mean, likelihood.align(mean, y))
            total += float((costs if weights is None else costs * weights.flatten()).sum())
        return total / self._count

    def _moments(self, posterior: GaussianPosterior, index: int) -> tuple[Tensor, Tensor]:
        if self._projected is not None:
            return posterior.covariance.moments(self._projected[index], dtype=torch.float64)
        x, _ = self._batches[index]
        return posterior.covariance.output_moments(self._linearization, x, dtype=torch.float64)


def some_batches(rows: Rows, limit: int, batch_size: int) -> list[Batch]:
    """Return the batches of a fixed random sample of at most `limit` rows."""
    if len(rows) > limit:
        rows = rows.subset(
            torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:limit]
        )
    return list(rows.batches(batch_size))
