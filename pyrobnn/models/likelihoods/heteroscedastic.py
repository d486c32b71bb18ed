"""Regression whose noise depends on the input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.noise import NOISE, Scale, ScaledNoise, fitted_noise

_UNIT = 10.0


@dataclass(frozen=True, repr=False)
class Heteroscedastic(ScaledNoise):
    """y ~ N(mean, (scale · g(s))²), where the network returns the mean and the noise term s.

    For K targets the output's last axis holds K means and then K noise terms. The factor
    g(s) = exp(asinh(s / 10)) is 1 at s = 0, so a prior on the weights favours an even noise, and it
    grows and shrinks only like a power of s. Under exp(s), a network can all but silence the noise
    at single rows, which overfits the mode and blows up chains. The curvature is the Fisher
    information: 1 / noise² for a mean, and 2 / (s² + 100) for s.

    Attributes:
        scale: The noise where s = 0. As for `Gaussian`: one number, one per target, or left out to
            be learned.
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    scale: Scale = None

    def num_outputs(self, size: int) -> int:
        return 2 * size

    def resolve(self, output: Tensor, y: Tensor | None) -> Self:
        if output.ndim < 2 or output.shape[-1] % 2:
            raise DataError(
                f"Heteroscedastic needs two outputs for each target, the means and then the noise "
                f"terms along the last axis, but the output has shape {tuple(output.shape)}."
            )
        return super().resolve(output, y)

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return (*output.shape[1:-1], output.shape[-1] // 2)

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        if self.scale is not None:
            return {}
        mean, term = output.chunk(2, -1)
        return fitted_noise((y - mean) / _factor(term))

    def mean_and_noise(self, output: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Split an output into the means and the noise's standard deviations."""
        mean, term = output.chunk(2, -1)
        return mean, self.noise(output, values) * _factor(term)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.Normal(*self.mean_and_noise(output, values))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        mean, noise = self.mean_and_noise(output, values)
        z = (self._filled(y) - mean) / noise
        return self._masked(-0.5 * z.square() - noise.log() - 0.5 * math.log(math.tau), y)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        mean, noise = self.mean_and_noise(output, values)
        z = self._masked(mean - y, y).div_(noise)
        by_log_noise = self._masked(1 - z.square(), y).mul_(weight)
        by_term = output.chunk(2, -1)[1].square().add_(_UNIT**2).rsqrt_().mul_(by_log_noise)
        slope = torch.cat([z.mul_(weight).div_(noise), by_term], -1)
        if self.scale is not None:
            return slope, {}
        return slope, {NOISE: by_log_noise.sum_to_size(values[NOISE].shape) / values[NOISE]}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        def information(output: Tensor) -> Tensor:
            noise, term = self.mean_and_noise(output, values)[1], output.chunk(2, -1)[1]
            return torch.cat([noise**-2, 2 / (term.square() + _UNIT**2)], -1)

        return DiagonalHessian(information)

    def misfit(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor | None:
        mean, noise = self.mean_and_noise(output, values)
        return (self._masked(y - mean, y) / noise).square() if NOISE in values else None

    def _means(self, output: Tensor) -> Tensor:
        return output.chunk(2, -1)[0]


def _factor(term: Tensor) -> Tensor:
    return (term / _UNIT).asinh().exp()
