"""Scores of candidate Laplace posteriors on a sample of rows."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from pyrobnn.data.inputs.arguments import take
from pyrobnn.data.rows.rows import Rows, digest
from pyrobnn.inference.calibration.held_out import HeldOut, total_nll, weighted_nll
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.forms.gaussian import MAX_OUTPUTS
from pyrobnn.posterior.predictions.links import spread_cost

_PROJECTION_BUDGET = 2**27
_FEW_LOGITS, _PAIRS = 24, 32


def sampled_networks_underfit(posterior: GaussianPosterior, rows: Rows, batch_size: int) -> bool:
    """Tell whether drawn networks lose over half a nat a row on the linearised prediction."""
    batches, losses = rows.some_batches(200, batch_size), []
    for one in (posterior, posterior.with_predictive(linearized=True)):
        plain = one.model.likelihood.plain_targets
        scores = [one.predict(x, num_samples=16).log_prob(plain(y)) for x, y in batches]
        losses.append(-float(torch.cat(scores).mean()))
    return losses[0] > losses[1] + 0.5


class ScoredRows:
    """Some rows on which to score posteriors that share one mode and curvature.

    With few outputs, the network's share of the work is done once, if its result fits in memory.
    A row's covariance and each draw from it cost the square of the outputs, so with many classes
    the same few linearised functions are drawn for all rows. With `quick` they always are, and
    only `spread_cost` may be used.
    """

    def __init__(
        self,
        first: GaussianPosterior,
        rows: Rows,
        limit: int,
        batch_size: int,
        *,
        quick: bool = False,
    ) -> None:
        self._batches, self._count = rows.some_batches(limit, batch_size), min(limit, len(rows))
        self._linearization = first.linearization
        self._probe = probe = first.model.probe(take(self._batches[0][0], slice(2)))
        outputs, width = (
            probe.output[0].numel(),
            min(probe.activations, first.curvature.layout.size),
        )
        linearized = first.predictive.linearized
        by_draws = first.task == "classification" and first.predictive.link == "mc"
        self._by_moments = linearized and outputs <= (_FEW_LOGITS if by_draws else MAX_OUTPUTS)
        self._by_moments &= not quick
        self._quick = quick
        held = self._count * outputs * _PAIRS <= _PROJECTION_BUDGET // 8
        self._by_offsets = linearized and by_draws and held and not self._by_moments
        small = self._count * outputs * width <= _PROJECTION_BUDGET
        self._projected = None
        if self._by_moments and (small or first.model.only_head_is_random(probe)):
            project = first.curvature.project
            self._projected = [project(self._linearization, x) for x, _ in self._batches]

    def total_nll(self, posterior: GaussianPosterior) -> float:
        """Return the summed negative log score."""
        if not self._by_moments and not self._by_offsets:
            likelihood, output = posterior.model.likelihood, self._linearization.output
            return sum(
                weighted_nll(likelihood, posterior.predict(x), output(x), y)
                for x, y in self._batches
            )
        return sum(total_nll([self._outputs(posterior, [at])]) for at in range(len(self._batches)))

    def held_out(self, posterior: GaussianPosterior) -> HeldOut | None:
        """Return the linearised outputs on these rows, if they can be kept."""
        if not self._by_moments and not self._by_offsets:
            return None
        outputs = self._outputs(posterior, range(len(self._batches)))
        return replace(outputs, digest=sum(map(digest, self._batches)))

    def spread_cost(self, posterior: GaussianPosterior) -> float:
        """Return the mean over rows of `links.spread_cost`."""
        total, likelihood = 0.0, posterior.model.likelihood
        logits = likelihood.logits
        for index, (x, y) in enumerate(self._batches):
            if self._by_moments:
                mean, covariance = self._moments(posterior, index)
                blocks = posterior.readout.logit_covariance(mean, covariance, "mc")
                costs = spread_cost(logits(mean).flatten(0, -2), blocks)
            else:
                mean, offsets = (posterior.passes.offsets if self._quick else posterior.offsets)(
                    x, self._probe, 8
                )
                mode, offsets = logits(mean), logits(mean + offsets) - logits(mean)
                gap = (mode + offsets).softmax(-1) - (mode - offsets).softmax(-1)
                costs = (gap * offsets).sum(-1).mean(0).flatten() / 4
            weights = likelihood.label_weights(mean, likelihood.align(mean, y))
            total += float((costs if weights is None else costs * weights.flatten()).sum())
        return total / self._count

    def _outputs(self, posterior: GaussianPosterior, indices: Iterable[int]) -> HeldOut:
        batches = []
        for index in indices:
            x, y = self._batches[index]
            if self._by_moments:
                batches.append((*posterior.scaled_moments(*self._moments(posterior, index)), y))
            else:
                batches.append((*posterior.offsets(x, self._probe, _PAIRS), y))
        link = posterior.predictive.link if self._by_moments else None
        return HeldOut(posterior.readout, batches, posterior.values, link)

    def _moments(self, posterior: GaussianPosterior, index: int) -> tuple[Tensor, Tensor]:
        if self._projected is not None:
            return posterior.covariance.moments(self._projected[index], dtype=torch.float64)
        x, _ = self._batches[index]
        return posterior.covariance.output_moments(self._linearization, x, dtype=torch.float64)
