"""Regression with heavy-tailed noise."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro.distributions as dist
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian
from pyrobnn.errors import SettingError
from pyrobnn.models.likelihoods.noise import NOISE, Scale, ScaledNoise
from pyrobnn.settings import Positive, check

_EM_STEPS = 30


@dataclass(frozen=True, repr=False)
class StudentT(ScaledNoise):
    """y = output + scale · t, with t from Student's distribution, so that outliers pull little.

    The Fisher information, (df + 1) / ((df + 3) · scale²), is the curvature. The Hessian itself is
    negative at an outlier.

    Attributes:
        df: The degrees of freedom, above 1. The noise's standard deviation is
            scale · √(df / (df - 2)), and infinite up to 2.
        scale: As for `Gaussian`: one number, one per column, or left out to be learned.
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    df: float = 4.0
    scale: Scale = None
    steep = False

    def __post_init__(self) -> None:
        check("StudentT(df=...)", self.df, Positive)
        if self.df <= 1:
            raise SettingError(f"StudentT(df=...) must be above 1 to have a mean, not {self.df!r}.")
        super().__post_init__()

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return the scale of greatest likelihood, by EM from the median residual."""
        if self.scale is not None:
            return {}
        squares = (y - output).square().reshape(-1, *self.sites(output)[0].shape)
        variance = squares.nanmedian(0).values.clamp_min(1e-12)
        for _ in range(_EM_STEPS):
            variance = (variance * self._discounted(squares / variance).nanmean(0)).clamp_min(1e-12)
        return {NOISE: variance.sqrt().nan_to_num(1.0, math.inf)}

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.StudentT(self.df, output, self.noise(output, values))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        df, scale = self.df, self.noise(output, values)
        constant = math.lgamma((df + 1) / 2) - math.lgamma(df / 2) - math.log(df * math.pi) / 2
        spread = (((self._filled(y) - output) / scale).square() / df).log1p()
        return self._masked((constant - scale.log()) - (df + 1) / 2 * spread, y)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        scale = self.noise(output, values)
        z, factor = self._masked(output - y, y).div_(scale), weight / scale
        pull = z / z.square().add_(self.df) * (self.df + 1)
        if self.scale is not None:
            return pull.mul_(factor), {}
        by_scale = self._masked(1 - pull * z, y).sum_to_size(scale.shape).mul_(factor)
        return pull.mul_(factor), {NOISE: by_scale}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        information = (self.df + 1) / (self.df + 3)
        return DiagonalHessian(lambda output: information / self.noise(output, values) ** 2)

    def misfit(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor | None:
        if not values:
            return None
        return self._discounted((self._masked(y - output, y) / values[NOISE]).square())

    def _discounted(self, squares: Tensor) -> Tensor:
        return squares * (self.df + 1) / (self.df + squares)
