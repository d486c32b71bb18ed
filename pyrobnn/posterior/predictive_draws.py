"""Predictions draw by draw, as convergence checks and ArviZ need them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.models.likelihoods.base import check_labels
from pyrobnn.posterior.regression import aligned


@dataclass(frozen=True, repr=False)
class PredictiveDraws:
    """What each posterior draw predicts. Every tensor leads with (chain, draw).

    Attributes:
        outputs: Means, (chain, draw, rows, ...), or logits with the classes last.
        values: The likelihood's own sites, such as "noise_scale".
        noise: For regression, the noise scale of every entry of `outputs`.
    """

    outputs: Tensor
    values: dict[str, Tensor]
    noise: Tensor | None = None

    def log_prob(self, y: Any) -> Tensor:
        """Return each row's log-likelihood under each draw, unscaled: (chain, draw, rows)."""
        if self.noise is None:
            y = aligned(y, self.outputs[0, 0, ..., 0])
            check_labels(y, self.outputs.shape[-1])
            index = y.long().expand(self.outputs.shape[:-1]).unsqueeze(-1)
            entries = self.outputs.log_softmax(-1).gather(-1, index)
        else:
            z = (aligned(y, self.outputs[0, 0]).to(self.outputs.dtype) - self.outputs) / self.noise
            entries = -0.5 * z.square() - self.noise.log() - 0.5 * math.log(math.tau)
        return entries.reshape(*self.outputs.shape[:3], -1).sum(-1)

    def sample(self, seed: int = 0) -> Tensor:
        """Return one replicated set of targets for each draw: (chain, draw, rows, ...)."""
        generator = seeds.generator(seed, "replicates", device=self.outputs.device)
        empty = torch.empty_like(self.outputs, memory_format=torch.contiguous_format)
        if self.noise is None:  # the Gumbel-max trick
            return (self.outputs - empty.exponential_(generator=generator).log()).argmax(-1)
        return self.outputs + self.noise * empty.normal_(generator=generator)
