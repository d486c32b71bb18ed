"""Regression with normal noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.hessians import DiagonalHessian
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.sites import Site
from pyrobnn.settings import check_positive

NOISE = "noise_scale"
LOG_NOISE_MEAN, LOG_NOISE_SCALE = -1.0, 2.0
_HALF_LOG_TAU = 0.5 * math.log(math.tau)

Scale: TypeAlias = float | tuple[float, ...] | None


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """y ~ N(output, scale²).

    Attributes:
        scale: The noise's standard deviation: one number, or one per column of an (N, K) output.
            Left out, it is the site "noise_scale" with the prior LogNormal(-1, 2), which puts
            95% between 0.007 and 19. An (N, K) output then has K scales, and any other has one.
    """

    scale: Scale = None
    standardizes = True
    steep = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "scale", as_scale(self.scale, "Gaussian"))

    def resolve(self, output: Tensor, y: Tensor | None) -> "Gaussian":
        check_scales(self.scale, output, "Gaussian")
        return self

    def sites(self, output: Tensor) -> list[Site]:
        return noise_sites(output) if self.scale is None else []

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return fitted_noise(y - output) if self.scale is None else {}

    def holding(self, values: Mapping[str, Tensor]) -> "Gaussian":
        return replace(self, scale=tuple(values[NOISE].tolist())) if NOISE in values else self

    def in_units_of(self, scale: float) -> "Gaussian":
        return self if self.scale is None else replace(self, scale=divided(self.scale, scale))

    def noise(self, output: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Return the noise's standard deviation, which broadcasts to `output`."""
        return values[NOISE] if self.scale is None else output.new_tensor(self.scale)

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


def as_scale(given: Any, owner: str) -> Scale:
    """Check a noise scale, or several, and return it as a number or a tuple."""
    given = given.tolist() if hasattr(given, "tolist") else given
    scale = tuple(given) if isinstance(given, list) else given
    if scale is not None:
        for number in scale if isinstance(scale, tuple) else [scale]:
            check_positive(f"{owner}(scale=...)", number)
    return scale


def check_scales(scale: Scale, output: Tensor, owner: str) -> None:
    """Raise unless there is one scale, or one for each column of the output."""
    if isinstance(scale, tuple) and len(scale) not in (1, _num_scales(output)):
        raise DataError(
            f"{owner} got {len(scale)} noise scales for an output of shape "
            f"{tuple(output.shape)}; give one, or one per column."
        )


def divided(scale: float | tuple[float, ...], unit: float) -> tuple[float, ...]:
    """Return the scales in multiples of `unit`."""
    return tuple(number / unit for number in (scale if isinstance(scale, tuple) else (scale,)))


def noise_sites(output: Tensor) -> list[Site]:
    """Declare the noise scales of an output."""
    prior = dist.LogNormal(output.new_tensor(LOG_NOISE_MEAN), output.new_tensor(LOG_NOISE_SCALE))
    return [Site(NOISE, (_num_scales(output),), prior, "likelihood")]


def fitted_noise(residuals: Tensor) -> dict[str, Tensor]:
    """Return the noise scales under which normal residuals are most likely."""
    squares = residuals.square().reshape(-1, _num_scales(residuals))
    return {NOISE: squares.mean(0).sqrt().clamp_min(1e-6)}


def _num_scales(output: Tensor) -> int:
    return output.shape[1] if output.ndim == 2 else 1
