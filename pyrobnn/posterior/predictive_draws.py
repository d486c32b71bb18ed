"""Predictions draw by draw, as convergence checks and ArviZ need them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.models.likelihoods.base import check_labels
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.posterior.classification import pick
from pyrobnn.posterior.components import Regression
from pyrobnn.posterior.distribution import DistributionPrediction
from pyrobnn.posterior.regression import aligned


@dataclass(frozen=True, repr=False)
class PredictiveDraws:
    """What each posterior draw predicts. Every tensor leads with (chain, draw).

    Attributes:
        outputs: Means, (chain, draw, rows, ...), or logits with the classes last.
        values: The likelihood's own sites, such as "noise_scale".
        noise: For regression, the noise's standard deviation at every entry of `outputs`.
        components: Where that noise is not normal, the draws' distributions, chain after chain.
        ignore_index: A label that adds nothing to `log_prob`.
    """

    outputs: Tensor
    values: dict[str, Tensor]
    noise: Tensor | None = None
    components: DistributionPrediction | None = None
    ignore_index: int | None = None

    @classmethod
    def from_mixture(
        cls,
        mixture: Regression,
        values: dict[str, Tensor],
        chains: int,
        preprocessing: Preprocessing | None,
    ) -> "PredictiveDraws":
        """Take a regression's components, chain after chain, as draws in the target's units."""
        if preprocessing is not None:
            scale = preprocessing.target_scale
            mixture = mixture.rescaled(preprocessing.target_shift, scale)
            values = {n: v.double() * (scale if n == NOISE else 1) for n, v in values.items()}
        return cls(
            mixture.loc.unflatten(0, (chains, -1)),
            {name: value.unflatten(0, (chains, -1)) for name, value in values.items()},
            mixture.noise.unflatten(0, (chains, -1)),
            mixture if isinstance(mixture, DistributionPrediction) else None,
        )

    def log_prob(self, y: Any) -> Tensor:
        """Return each row's log-likelihood under each draw, unscaled: (chain, draw, rows)."""
        if self.components is not None:
            entries = self.components.component_log_probs(y).to(self.outputs.dtype)
        elif self.noise is None:
            y = aligned(y, self.outputs[0, 0, ..., 0])
            check_labels(y, self.outputs.shape[-1], ignore_index=self.ignore_index)
            entries = pick(self.outputs.log_softmax(-1), y, self.ignore_index)
        else:
            z = (aligned(y, self.outputs[0, 0]).to(self.outputs.dtype) - self.outputs) / self.noise
            entries = -0.5 * z.square() - self.noise.log() - 0.5 * math.log(math.tau)
        return entries.reshape(*self.outputs.shape[:3], -1).sum(-1)

    def sample(self, seed: int = 0) -> Tensor:
        """Return one replicated set of targets for each draw: (chain, draw, rows, ...)."""
        if self.components is not None:
            return self.components.replicates(seed).reshape(self.outputs.shape)
        generator = seeds.generator(seed, "replicates", device=self.outputs.device)
        empty = torch.empty_like(self.outputs, memory_format=torch.contiguous_format)
        if self.noise is None:  # the Gumbel-max trick
            return (self.outputs - empty.exponential_(generator=generator).log()).argmax(-1)
        return self.outputs + self.noise * empty.normal_(generator=generator)
