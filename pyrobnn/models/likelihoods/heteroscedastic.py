"""Regression whose noise depends on the input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.hessians import DiagonalHessian
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.likelihoods.gaussian import (
    NOISE,
    Scale,
    as_scale,
    check_scales,
    divided,
    fitted_noise,
    noise_sites,
)
from pyrobnn.models.sites import Site

_UNIT = 10.0


@dataclass(frozen=True)
class Heteroscedastic(Likelihood):
    """y ~ N(mean, (scale · g(s))²), where the network returns the mean and the noise term s.

    For K targets the output's last axis holds K means and then K noise terms. The factor
    g(s) = exp(asinh(s / 10)) is 1 at s = 0, so a prior on the weights favours an even noise, and it
    grows and shrinks only like a power of s. Under exp(s), a network can all but silence the noise
    at single rows, which overfits the mode and blows up chains. The curvature is the Fisher
    information: 1 / noise² for a mean, and 2 / (s² + 100) for s.

    Attributes:
        scale: The noise where s = 0. As for `Gaussian`: one number, one per target, or left out to
            be learned.
    """

    scale: Scale = None
    standardizes = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", as_scale(self.scale, "Heteroscedastic"))

    def resolve(self, output: Tensor, y: Tensor | None) -> "Heteroscedastic":
        if output.ndim < 2 or output.shape[-1] % 2:
            raise DataError(
                f"Heteroscedastic needs two outputs for each target, the means and then the noise "
                f"terms along the last axis, but the output has shape {tuple(output.shape)}."
            )
        check_scales(self.scale, output.chunk(2, -1)[0], "Heteroscedastic")
        return self

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return (*output.shape[1:-1], output.shape[-1] // 2)

    def sites(self, output: Tensor) -> list[Site]:
        return noise_sites(output.chunk(2, -1)[0]) if self.scale is None else []

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        if self.scale is not None:
            return {}
        mean, term = output.chunk(2, -1)
        return fitted_noise((y - mean) / _factor(term))

    def holding(self, values: Mapping[str, Tensor]) -> "Heteroscedastic":
        return replace(self, scale=tuple(values[NOISE].tolist())) if NOISE in values else self

    def in_units_of(self, scale: float) -> "Heteroscedastic":
        return self if self.scale is None else replace(self, scale=divided(self.scale, scale))

    def mean_and_noise(self, output: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Split an output into the means and the noise's standard deviations."""
        mean, term = output.chunk(2, -1)
        scale = values[NOISE] if self.scale is None else output.new_tensor(self.scale)
        return mean, scale * _factor(term)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.Normal(*self.mean_and_noise(output, values))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        mean, noise = self.mean_and_noise(output, values)
        return -0.5 * ((y - mean) / noise).square() - noise.log() - 0.5 * math.log(math.tau)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        mean, noise = self.mean_and_noise(output, values)
        z = (mean - y).div_(noise)
        by_log_noise = (1 - z.square()).mul_(weight)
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
        return ((y - mean) / noise).square() if NOISE in values else None


def _factor(term: Tensor) -> Tensor:
    return (term / _UNIT).asinh().exp()
