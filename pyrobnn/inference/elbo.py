"""The mean-field ELBO and its gradient, without tracing."""

import math

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.inference.targets import DirectTarget


class MeanFieldELBO:
    """The loss E_q[-log p(y | z)] + kl_weight · KL(q ‖ p), for q = N(loc, scale²) over a target.

    This is the guide of Pyro's `AutoNormal`, at one draw a step. The KL is exact for normal sites,
    and estimated at the draw for others. `Point()` weights have a `loc` and no `scale`.

    Attributes:
        parameters: `loc` and then log `scale`, in the one vector that an optimiser updates.
        noise: The standard normal numbers behind the last draw.
    """

    def __init__(
        self, target: DirectTarget, loc: Tensor, scale: Tensor, batch_size: int, seed: int
    ) -> None:
        self._target, size, latent = target, len(loc), target.num_latent
        self.parameters = torch.cat([loc, scale.log()])
        self.loc, self.log_scale = self.parameters.split([size, latent])
        self._slope = torch.zeros_like(self.parameters)
        self._loc_slope, self._scale_slope = self._slope.split([size, latent])
        self._draw = loc.clone()
        self._random_draw = self._draw[:latent]
        self.noise, self._scale = torch.zeros_like(scale), scale.clone()
        self._precision = target.precision[:latent]
        self._offset = target.precision * target.center
        self._generator = seeds.generator(seed, "noise", device=loc.device)
        batches = [seeds.generator(seed, "batches")]
        self._gradients = target.gradients(self._draw[None], batch_size, batches, quadratic=False)

    def gradient(self, kl_weight: float) -> Tensor:
        """Draw, take the next batch, and return the gradient with respect to `parameters`."""
        scale = torch.exp(self.log_scale, out=self._scale)
        self._draw.copy_(self.loc)
        self._random_draw.addcmul_(scale, self.noise.normal_(generator=self._generator))
        self._gradients.prior_weight = kl_weight
        slope = self._gradients()[0]
        torch.addcmul(slope, self.loc, self._target.precision, value=kl_weight, out=self._loc_slope)
        self._loc_slope.sub_(self._offset, alpha=kl_weight)
        torch.mul(slope[: len(scale)], self.noise, out=self._scale_slope)
        self._scale_slope.addcmul_(scale, self._precision, value=kl_weight).mul_(scale).sub_(
            kl_weight
        )
        return self._slope

    def loss(self) -> float:
        """Return the loss at the draw and batch of the last `gradient`."""
        cross_entropy = (
            self._target.quadratic(self.loc) + self._scale.square() @ self._precision / 2
        )
        entropy = self.log_scale.sum() + len(self._scale) * (1 + math.log(math.tau)) / 2
        divergence = self._gradients.prior_weight * (cross_entropy - entropy)
        return float(self._gradients.potential() + divergence)
