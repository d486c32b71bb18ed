"""Regression with normal noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Gaussian(Likelihood):
    """y ~ N(output, scale²).

    Attributes:
        scale: The noise's standard deviation: one number, or one per column of an (N, K) output.
            Left out, it is the site "noise_scale" with the prior LogNormal(-1, 2), which puts
            95% between 0.007 and 19. An (N, K) output then has K scales, and any other has one.
    """

    scale: float | tuple[float, ...] | None = None
    task = "regression"

    def __post_init__(self) -> None:
        scale = self.scale.tolist() if hasattr(self.scale, "tolist") else self.scale  # type: ignore[union-attr]
        object.__setattr__(self, "scale", tuple(scale) if isinstance(scale, list) else scale)
        if self.scale is not None:
            for number in self.scale if isinstance(self.scale, tuple) else [self.scale]:
                check_positive("Gaussian(scale=...)", number)

    def resolve(self, output: Tensor, y: Tensor | None) -> "Gaussian":
        if isinstance(self.scale, tuple) and len(self.scale) not in (1, _num_scales(output)):
            raise DataError(
                f"Gaussian got {len(self.scale)} noise scales for an output of shape "
                f"{tuple(output.shape)}; give one, or one per column."
            )
        return self

    def sites(self, output: Tensor) -> list[Site]:
        if self.scale is not None:
            return []
        prior = dist.LogNormal(
            output.new_tensor(LOG_NOISE_MEAN), output.new_tensor(LOG_NOISE_SCALE)
        )
        return [Site(NOISE, (_num_scales(output),), prior, "likelihood")]

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        if self.scale is not None:
            return {}
        squares = (y - output).square().reshape(-1, _num_scales(output))
        return {NOISE: squares.mean(0).sqrt().clamp_min(1e-6)}

    def noise(self, output: Tensor, values: Mapping[str, Tensor]) -> Tensor:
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


def _num_scales(output: Tensor) -> int:
    return output.shape[1] if output.ndim == 2 else 1
