"""Regression with heavy-tailed noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyro.distributions as dist
from torch import Tensor

from pyrobnn.curvature.hessians import DiagonalHessian
from pyrobnn.errors import SettingError
from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.likelihoods.gaussian import (
    NOISE,
    Scale,
    as_scale,
    check_scales,
    divided,
    noise_sites,
)
from pyrobnn.models.sites import Site
from pyrobnn.settings import check_positive

_EM_STEPS = 30


@dataclass(frozen=True)
class StudentT(Likelihood):
    """y = output + scale · t, with t from Student's distribution, so that outliers pull little.

    The Fisher information, (df + 1) / ((df + 3) · scale²), is the curvature. The Hessian itself is
    negative at an outlier.

    Attributes:
        df: The degrees of freedom, above 1. The noise's standard deviation is
            scale · √(df / (df - 2)), and infinite up to 2.
        scale: As for `Gaussian`: one number, one per column, or left out to be learned.
    """

    df: float = 4.0
    scale: Scale = None
    standardizes = True
    steep = False

    def __post_init__(self) -> None:
        check_positive("StudentT(df=...)", self.df)
        if self.df <= 1:
            raise SettingError(f"StudentT(df=...) must be above 1 to have a mean, not {self.df!r}.")
        object.__setattr__(self, "scale", as_scale(self.scale, "StudentT"))

    def resolve(self, output: Tensor, y: Tensor | None) -> "StudentT":
        check_scales(self.scale, output, "StudentT")
        return self

    def sites(self, output: Tensor) -> list[Site]:
        return noise_sites(output) if self.scale is None else []

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return the scale of greatest likelihood, by EM from the median residual."""
        if self.scale is not None:
            return {}
        squares = (y - output).square().reshape(-1, *noise_sites(output)[0].shape)
        variance = squares.median(0).values.clamp_min(1e-12)
        for _ in range(_EM_STEPS):
            variance = (variance * self._discounted(squares / variance).mean(0)).clamp_min(1e-12)
        return {NOISE: variance.sqrt()}

    def holding(self, values: Mapping[str, Tensor]) -> "StudentT":
        return replace(self, scale=tuple(values[NOISE].tolist())) if NOISE in values else self

    def in_units_of(self, scale: float) -> "StudentT":
        return self if self.scale is None else replace(self, scale=divided(self.scale, scale))

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.StudentT(self.df, output, self._scale(output, values))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        df, scale = self.df, self._scale(output, values)
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        spread = (((y - output) / scale).square() / df).log1p()
        return (constant - scale.log()) - (df + 1) / 2 * spread

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        scale = self._scale(output, values)
        z, factor = (output - y).div_(scale), weight / scale
        pull = z / z.square().add_(self.df) * (self.df + 1)
        if self.scale is not None:
            return pull.mul_(factor), {}
        by_scale = (1 - pull * z).sum_to_size(scale.shape).mul_(factor)
        return pull.mul_(factor), {NOISE: by_scale}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        information = (self.df + 1) / (self.df + 3)
        return DiagonalHessian(lambda output: information / self._scale(output, values) ** 2)

    def misfit(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor | None:
        return self._discounted(((y - output) / values[NOISE]).square()) if values else None

    def _discounted(self, squares: Tensor) -> Tensor:
        return squares * (self.df + 1) / (self.df + squares)

    def _scale(self, output: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        return values[NOISE] if self.scale is None else output.new_tensor(self.scale)
