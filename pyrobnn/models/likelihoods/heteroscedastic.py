"""Regression whose noise depends on the input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from pyrobnn.curvature.hessians import DiagonalHessian
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.base import Likelihood

MIN_NOISE = 1e-3


@dataclass(frozen=True)
class Heteroscedastic(Likelihood):
    """y ~ N(mean, scale²), where the network returns both.

    For K targets the output's last axis holds K means and then K numbers s, and the scale is
    softplus(s) + 0.001. Softplus, unlike exp, does not turn doubt about s far from the data into an
    astronomical noise, and the floor bounds the likelihood. The curvature is the Fisher
    information: 1 / scale² for a mean, and 2 (sigmoid(s) / scale)² for s.
    """

    standardizes = True

    def resolve(self, output: Tensor, y: Tensor | None) -> "Heteroscedastic":
        if output.ndim < 2 or output.shape[-1] % 2:
            raise DataError(
                f"Heteroscedastic needs two outputs for each target, the means and then the noise "
                f"terms along the last axis, but the output has shape {tuple(output.shape)}."
            )
        return self

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return (*output.shape[1:-1], output.shape[-1] // 2)

    def mean_and_noise(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Split an output into the means and the noise's standard deviations."""
        mean, raw = output.chunk(2, -1)
        return mean, functional.softplus(raw) + MIN_NOISE

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.Normal(*self.mean_and_noise(output))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        mean, scale = self.mean_and_noise(output)
        return -0.5 * ((y - mean) / scale).square() - scale.log() - 0.5 * math.log(math.tau)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        mean, scale = self.mean_and_noise(output)
        z, factor = (mean - y).div_(scale), weight / scale
        by_raw = (1 - z.square()).mul_(output.chunk(2, -1)[1].sigmoid())
        return torch.cat([z.mul_(factor), by_raw.mul_(factor)], -1), {}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        def information(output: Tensor) -> Tensor:
            precision = self.mean_and_noise(output)[1] ** -2
            slope = output.chunk(2, -1)[1].sigmoid()
            return torch.cat([precision, 2 * precision * slope.square()], -1)

        return DiagonalHessian(information)
