"""Regression with normal noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.hessians import DiagonalHessian
from pyrobnn.models.likelihoods.noise import NOISE, Scale, ScaledNoise, fitted_noise

_HALF_LOG_TAU = 0.5 * math.log(math.tau)


@dataclass(frozen=True)
class Gaussian(ScaledNoise):
    """y ~ N(output, scale²).

    Attributes:
        scale: The noise's standard deviation: one number, or one per column of an (N, K) output.
            Left out, it is the site "noise_scale" with the prior LogNormal(-1, 2), which puts
            95% between 0.007 and 19. An (N, K) output then has K scales, and any other has one.
    """

    scale: Scale = None
    steep = False

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return fitted_noise(y - output) if self.scale is None else {}

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.Normal(output, self.noise(output, values))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        scale = self.noise(output, values)
        return -0.5 * ((y - output) / scale).square() - (torch.log(scale) + _HALF_LOG_TAU)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        scale = self.noise(output, values)
        z, factor = (output - y).div_(scale), scale.reciprocal().mul_(weight)
        if self.scale is not None:
            return z.mul_(factor), {}
        squares = z.square().sum_to_size(scale.shape)
        return z.mul_(factor), {NOISE: squares.sub_(z.numel() // scale.numel()).mul_(factor).neg_()}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        return DiagonalHessian(lambda output: self.noise(output, values) ** -2)

    def misfit(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor | None:
        return ((y - output) / values[NOISE]).square() if NOISE in values else None
