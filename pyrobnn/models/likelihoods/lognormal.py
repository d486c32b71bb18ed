"""Regression on positive targets whose errors are proportional to their size."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyro.distributions as dist
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian
from pyrobnn.models.likelihoods.base import refuse_targets
from pyrobnn.models.likelihoods.missing import MayIgnoreNaN
from pyrobnn.models.likelihoods.noise import NOISE, fitted_noise, noise_site
from pyrobnn.models.sites import Site
from pyrobnn.settings import Positive, check

_SITE = "log_noise_scale"
_REACH = 40.0  # of the log median, within which a variance stays finite in float32


@dataclass(frozen=True, repr=False)
class LogNormal(MayIgnoreNaN):
    """log y ~ N(output, scale²). The network returns the log of the median.

    Attributes:
        scale: The standard deviation of log y, so 0.1 is an error of about 10%. Left out, it is the
            site "log_noise_scale", with the prior of `Gaussian`'s noise.
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    scale: float | None = None
    steep = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check("LogNormal(scale=...)", self.scale, Positive | None)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        refuse_targets(y, y <= 0, first_row, "LogNormal needs targets above zero")

    def sites(self, output: Tensor) -> list[Site]:
        return [] if self.scale else [replace(noise_site(1, output), name=_SITE)]

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return {} if self.scale else {_SITE: fitted_noise((y.log() - output).flatten())[NOISE]}

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.LogNormal(output.clamp_max(_REACH), self._scale(output, values))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        logs = y.nan_to_num(1).log()
        normal = dist.Normal(output, self._scale(output, values), validate_args=False)
        return self._masked(normal.log_prob(logs) - logs, y)

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        return DiagonalHessian(lambda output: self._scale(output, values) ** -2)

    def _scale(self, output: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        return output.new_tensor([self.scale]) if self.scale else values[_SITE]
