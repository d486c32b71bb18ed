"""The ELBO of Gaussian guides and its gradient, without tracing."""

import math

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.posterior.forms.correlated import log_volume


class MeanFieldELBO:
    """The loss E_q[-log p(y | z)] + kl_weight · KL(q ‖ p), for q = N(loc, scale²) over a target.

    This is the guide of Pyro's `AutoNormal`, at one draw a step. The KL is exact for normal sites.
    For others, the entropy is exact and log p is taken at the draw. `Point()` weights and sites
    marked `point` have a `loc` and no `scale`.

    Attributes:
        parameters: `loc`, log `scale` and `extra` zeros, in the one vector that Adam updates.
        noise: The standard normal numbers behind the last draw.
        temperature: A factor on the entropy within the KL.
        speedup: The factor on the optimiser's rate for `log_scale`.
        coldest: The share of the temperature at which a run starts.
    """

    resumable = ("_generator", "_gradients", "temperature", "speedup", "coldest")
    temperature = speedup = coldest = 1.0

    def __init__(
        self,
        target: DirectTarget,
        loc: Tensor,
        scale: Tensor,
        batch_size: int,
        seed: int,
        extra: int = 0,
    ) -> None:
        self._target, sizes = target, [len(loc), target.num_latent, extra]
        self.parameters = torch.cat([loc, scale.log(), loc.new_zeros(extra)])
        self.loc, self.log_scale, self._extra = self.parameters.split(sizes)
        self._slope = torch.zeros_like(self.parameters)
        self._loc_slope, self._scale_slope, self._extra_slope = self._slope.split(sizes)
        self._draw = loc.clone()
        self._random_draw, self._point_draw = self._draw.tensor_split([len(scale)])
        self._random_loc, self._point_loc = self.loc.tensor_split([len(scale)])
        self._random_slope = self._loc_slope[: len(scale)]
        self.noise, self._scale = torch.zeros_like(scale), scale.clone()
        self._precision = target.precision[: len(scale)]
        self._has_normal_sites = bool(target.precision.any())
        self._offset = target.precision * target.center if target.center.any() else None
        self._generator = seeds.generator(seed, "noise", device=loc.device)
        self._gradients = target.gradients(
            self._draw[None],
            batch_size,
            [seeds.generator(seed, "batches")],
            quadratic=False,
            out=self._loc_slope[None],
        )

    def gradient(self, kl_weight: float, warmth: float = 1.0) -> Tensor:
        """Draw, take the next batch, and return the gradient at `warmth` times the temperature."""
        self._through_draw(self.noise.normal_(generator=self._generator), kl_weight)
        return self._add_exact_terms(self._precision, kl_weight, warmth)

    def loss(self) -> float:
        """Return the loss at the draw and batch of the last `gradient`."""
        cross_entropy = self._target.quadratic(self.loc) + self._variance() @ self._precision / 2
        entropy = self.temperature * self._entropy()
        divergence = self._gradients.prior_weight * (cross_entropy - entropy)
        return float(self._gradients.potential() + divergence)

    def _through_draw(self, step: Tensor, kl_weight: float) -> None:
        """Differentiate the terms that are taken at loc + scale · step, by loc and by scale."""
        torch.exp(self.log_scale, out=self._scale)
        torch.addcmul(self._random_loc, self._scale, step, out=self._random_draw)
        if len(self._point_loc):
            self._point_draw.copy_(self._point_loc)
        self._gradients.prior_weight = kl_weight
        self._gradients()
        torch.mul(self._random_slope, step, out=self._scale_slope)

    def _add_exact_terms(self, stiffness: Tensor, kl_weight: float, warmth: float) -> Tensor:
        """Add the entropy and the normal priors, whose term in scale is stiffness · scale² / 2."""
        if self._has_normal_sites:
            self._loc_slope.addcmul_(self.loc, self._target.precision, value=kl_weight)
            self._scale_slope.addcmul_(self._scale, stiffness, value=kl_weight)
        if self._offset is not None:
            self._loc_slope.sub_(self._offset, alpha=kl_weight)
        self._scale_slope.mul_(self._scale).sub_(kl_weight * self.temperature * warmth)
        return self._slope

    def _variance(self) -> Tensor:
        return self._scale.square()

    def _entropy(self) -> Tensor:
        return self.log_scale.sum() + len(self._scale) * (1 + math.log(math.tau)) / 2


class CorrelatedELBO(MeanFieldELBO):
    """The same loss for the draw loc + scale · (ε + G η), with standard normal ε and η.

    With a `rank`, G has that many columns, as in Pyro's `AutoLowRankMultivariateNormal`. Without,
    G is strictly lower triangular and η is ε, as in `AutoMultivariateNormal`. G starts at 0.

    Attributes:
        shared_noise: The η of the last draw.
    """

    def __init__(
        self,
        target: DirectTarget,
        loc: Tensor,
        scale: Tensor,
        batch_size: int,
        seed: int,
        rank: int | None,
    ) -> None:
        shape = len(scale), rank or len(scale)
        super().__init__(target, loc, scale, batch_size, seed, math.prod(shape))
        self._triangular, self._shape = rank is None, shape
        # Adam moves every number at one rate, so a row of G moves as fast as one scale does.
        self._unit = shape[1] ** -0.5
        self.shared_noise = self.noise if rank is None else loc.new_zeros(rank)

    @property
    def coupling(self) -> Tensor:
        """G, in a new tensor."""
        return self._extra.view(self._shape) * self._unit

    def gradient(self, kl_weight: float, warmth: float = 1.0) -> Tensor:
        self.noise.normal_(generator=self._generator)
        if not self._triangular:
            self.shared_noise.normal_(generator=self._generator)
        coupling, slope = self.coupling, self._extra_slope.view(self._shape)
        self._through_draw(torch.addmv(self.noise, coupling, self.shared_noise), kl_weight)
        torch.mul(coupling, (kl_weight * self._precision * self._scale**2)[:, None], out=slope)
        slope.addr_(self._random_slope * self._scale, self.shared_noise)
        if self._triangular:
            slope.tril_(-1)
        else:
            inner = coupling.mT @ coupling
            inner.diagonal().add_(1)
            weight = kl_weight * self.temperature * warmth
            slope.addmm_(coupling, torch.linalg.inv_ex(inner).inverse, alpha=-weight)
        slope.mul_(self._unit)
        return self._add_exact_terms(
            self._precision * (1 + coupling.square().sum(1)), kl_weight, warmth
        )

    def _variance(self) -> Tensor:
        return super()._variance() * (1 + self.coupling.square().sum(1))

    def _entropy(self) -> Tensor:
        return super()._entropy() + log_volume(self.coupling, self._triangular)
