"""Regression with normal noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian
from pyrobnn.models.likelihoods.noise import NOISE, Scale, ScaledNoise, fitted_noise

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


@dataclass(frozen=True, repr=False)
class Gaussian(ScaledNoise):
    """y ~ N(output, scale²).

    Attributes:
        scale: The noise's standard deviation: one number, or one per column of an (N, K) output.
            Left out, it is the site "noise_scale" with the prior LogNormal(-1, 2), which puts
            95% between 0.007 and 19. An (N, K) output then has K scales, and any other has one.
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    scale: Scale = None
    steep = False

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return fitted_noise(y - output) if self.scale is None else {}

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.Normal(output, self.noise(output, values))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        scale = self.noise(output, values)
        z = (self._filled(y) - output) / scale
        return self._masked(-0.5 * z.square() - (torch.log(scale) + _HALF_LOG_TAU), y)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        scale = self.noise(output, values)
        z, factor = self._masked(output - y, y).div_(scale), scale.reciprocal().mul_(weight)
        if self.scale is not None:
            return z.mul_(factor), {}
        squares = z.square().sum_to_size(scale.shape)
        if self.ignore_nan:
            squares.sub_(self.counted(y).expand_as(z).sum_to_size(scale.shape))
        else:
            squares.sub_(z.numel() // scale.numel())
        return z.mul_(factor), {NOISE: squares.mul_(factor).neg_()}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        return DiagonalHessian(lambda output: self.noise(output, values) ** -2)

    def misfit(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor | None:
        return (self._masked(y - output, y) / values[NOISE]).square() if NOISE in values else None
