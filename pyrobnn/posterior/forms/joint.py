"""A Gaussian over all latent sites of a Pyro model, as Laplace leaves it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.curvature.autodiff.linearization import Linearization
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.models import BNN
from pyrobnn.models.pyro_model.program import LATENTS
from pyrobnn.models.sites import Values
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.directions import Nudged
from pyrobnn.posterior.predictions.readout import Prediction
from pyrobnn.posterior.serving.members import SERVED, Linearized, Member

_DRAWS = 1000


class JointGaussianPosterior(Posterior):
    """The flat latents are mode + ε · factor, with ε standard normal. `model` holds the mode.

    Attributes:
        factor: (P, P).
        linearized: Whether predictions take the observed site's arguments as linear in them.
    """

    form = "joint_gaussian"

    def __init__(
        self, model: BNN, target_shape: tuple[int, ...], factor: Tensor, linearized: bool
    ) -> None:
        super().__init__(model, target_shape)
        self.factor, self.linearized = factor, linearized

    def state(self) -> tuple[dict[str, Any], Values]:
        return {"linearized": self.linearized}, {"factor": self.factor}

    def count_parameters(self) -> int:
        size = len(self.factor)
        return super().count_parameters() - size**2 + size * (size + 3) // 2

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        for noise in self._noise(count, seed).split(self._chunk_size()):
            yield {LATENTS: self.model.network.weights[LATENTS] + noise @ self.factor}

    def _noise(self, count: int, seed: int) -> Tensor:
        """Return ε, (count, P), in opposite pairs, which makes the mean exact."""
        generator = seeds.generator(seed, "draws", device=self.factor.device)
        half = self.factor.new_empty(-(-count // 2), len(self.factor)).normal_(generator=generator)
        return torch.cat([half, -half])[:count]

    def _served(self, count: int | None, seed: int) -> list[tuple[float, Member]]:
        if not self.linearized:
            return super()._served(count, seed)
        offsets = self._noise(2 * (count or SERVED), seed)[: count or SERVED] @ self.factor
        passes = Nudged.along(self.model.network, {LATENTS: offsets})
        return [(1.0, Linearized(self, passes, None, False))]

    def _predict(self, x: Inputs, probe: Probe, num_samples: int | None, seed: int) -> Prediction:
        return super()._predict(x, probe, num_samples or _DRAWS, seed)

    def _unscaled_outputs(
        self, x: Inputs, probe: Probe, count: int, seed: int
    ) -> tuple[Tensor, Values]:
        if not self.linearized:
            return super()._unscaled_outputs(x, probe, count, seed)
        model, noise = self.model, self._noise(count, seed)
        weights, offsets = model.network.weights, noise @ self.factor
        linearization = Linearization(model.network, weights, model.random_blocks())
        if len(self.factor) < count:
            changes = torch.tensordot(noise, linearization.jvp(x, self.factor).to(noise), 1)
        else:
            changes = linearization.jvp(x, offsets).to(noise)
        values = model.parameters({LATENTS: weights[LATENTS] + offsets})
        return linearization.output(x) + changes, values
