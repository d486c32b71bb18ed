"""Predictions draw by draw, as convergence checks and ArviZ need them."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs.labels import Labels
from pyrobnn.models.likelihoods.next_token import shift
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.posterior.predictions.classification import class_targets, pick
from pyrobnn.posterior.predictions.regression import RegressionPrediction, aligned, read_targets


@dataclass(frozen=True, repr=False)
class PredictiveDraws:
    """What each posterior draw predicts. Every tensor leads with (chain, draw).

    Attributes:
        outputs: Means, (chain, draw, rows, ...), or logits with the classes last.
        values: The named parameters: the likelihood's sites, such as "noise_scale", the priors'
            scales, and a Pyro model's own sites.
        noise: For regression, the noise's standard deviation at every entry of `outputs`.
        components: Where that noise is not normal, the draws' distributions, chain after chain.
        ignore_index: A label that adds nothing to `log_prob`.
        ignore_nan: Whether a NaN target likewise adds nothing.
        class_dim: Where soft labels have their classes, counted from the end.
        shifts_labels: Whether position t predicts the label at t + 1, as under `NextToken`.
    """

    outputs: Tensor
    values: dict[str, Tensor]
    noise: Tensor | None = None
    components: RegressionPrediction | None = None
    ignore_index: int | None = None
    ignore_nan: bool = False
    class_dim: int = -1
    shifts_labels: bool = False
    _labels: Labels = field(default_factory=Labels)

    @classmethod
    def from_mixture(
        cls,
        mixture: RegressionPrediction,
        values: dict[str, Tensor],
        chains: int,
        units: tuple[Any, ...] | None,
    ) -> "PredictiveDraws":
        """Take a regression's components, chain after chain, as draws of shift + scale · y.

        `units` holds the arguments of `rescaled`, or is `None` to leave y as it is.
        """
        if units is not None:
            mixture = mixture.rescaled(*units)
            scale = torch.as_tensor(units[1], dtype=torch.float64).flatten()
            values = {
                n: (v * scale.to(v.device) if n == NOISE else v).to(mixture.loc)
                for n, v in values.items()
            }
        return cls(
            mixture.loc.unflatten(0, (chains, -1)),
            {name: value.unflatten(0, (chains, -1)) for name, value in values.items()},
            mixture.noise.unflatten(0, (chains, -1)),
            None if mixture.is_normal else mixture,
            ignore_nan=mixture.ignore_nan,
        )

    def labelled(self, labels: Labels) -> "PredictiveDraws":
        """Return the same draws, which match targets by these names and this index."""
        return replace(self, _labels=labels)

    def log_prob(self, y: Any) -> Tensor:
        """Return each row's log-likelihood under each draw, unscaled: (chain, draw, rows)."""
        like = self.outputs[0, 0]
        if self.noise is None:
            y = read_targets(y, like, self._labels)
            y = shift(y, 1) if self.shifts_labels else y
            y = class_targets(y, like, self.class_dim, self.ignore_index)
            entries = pick(self.outputs.log_softmax(-1), y, self.ignore_index)
        elif self.components is not None:
            entries = self.components.component_log_probs(self._labels.targets(y)).to(like.dtype)
        else:
            y = aligned(y, like, self._labels, self.ignore_nan).to(like.dtype)
            z = (y.nan_to_num(0) - self.outputs) / self.noise
            entries = -0.5 * z.square() - self.noise.log() - 0.5 * math.log(math.tau)
            entries = entries.masked_fill(y.isnan(), 0)
        return entries.reshape(*self.outputs.shape[:3], -1).sum(-1)

    def sample(self, seed: int = 0) -> Tensor:
        """Return one replicated set of targets for each draw: (chain, draw, rows, ...)."""
        if self.components is not None:
            return self.components.replicates(seed).reshape(self.outputs.shape)
        generator = seeds.generator(seed, "replicates", device=self.outputs.device)
        empty = torch.empty_like(self.outputs, memory_format=torch.contiguous_format)
        if self.noise is None:  # the Gumbel-max trick
            labels = (self.outputs - empty.exponential_(generator=generator).log()).argmax(-1)
            return shift(labels.flatten(0, 2), -1).view_as(labels) if self.shifts_labels else labels
        return self.outputs + self.noise * empty.normal_(generator=generator)
