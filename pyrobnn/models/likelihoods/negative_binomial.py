"""Regression on counts that vary more than Poisson's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian
from pyrobnn.models.likelihoods.base import refuse_targets
from pyrobnn.models.likelihoods.missing import MayIgnoreNaN
from pyrobnn.models.sites import Site
from pyrobnn.settings import Positive, check

_SITE = "dispersion"


@dataclass(frozen=True, repr=False)
class NegativeBinomial(MayIgnoreNaN):
    """Counts with the mean μ = exp(output) and the variance μ + dispersion · μ².

    Attributes:
        dispersion: The squared relative spread of a row's true rate; towards 0 this is `Poisson`.
            Left out, it is the site "dispersion", with the prior LogNormal(-2, 2).
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    dispersion: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check("NegativeBinomial(dispersion=...)", self.dispersion, Positive | None)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        wrong = (y < 0) | (self._filled(y.double()) % 1 != 0)
        refuse_targets(y, wrong, first_row, "NegativeBinomial needs counts: 0, 1, 2 and so on")

    def sites(self, output: Tensor) -> list[Site]:
        prior = dist.LogNormal(*output.new_tensor([-2.0, 2.0]))
        return [] if self.dispersion else [Site(_SITE, (1,), prior, "likelihood")]

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        limit = math.log(torch.finfo(output.dtype).max) / 4  # keeps a variance finite
        dispersion = self._dispersion(output, values)
        logits = output.clamp_max(limit) + dispersion.log()
        return dist.NegativeBinomial(1 / dispersion, logits=logits, validate_args=False)

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        # The log-gamma terms of large counts cancel to more digits than float32 has.
        precise = self.distribution(output.double(), {n: v.double() for n, v in values.items()})
        return self._masked(precise.log_prob(self._filled(y).double()).to(output.dtype), y)

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        return DiagonalHessian(
            lambda output: 1 / ((-output).exp() + self._dispersion(output, values))
        )

    def _dispersion(self, output: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        return output.new_tensor([self.dispersion]) if self.dispersion else values[_SITE]
