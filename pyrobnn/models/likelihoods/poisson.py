"""Regression on counts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian
from pyrobnn.models.likelihoods.base import refuse_targets
from pyrobnn.models.likelihoods.missing import MayIgnoreNaN


@dataclass(frozen=True, repr=False)
class Poisson(MayIgnoreNaN):
    """y ~ Poisson(exp(output)), for counts. The network returns the log of the rate.

    Attributes:
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        wrong = (y < 0) | (self._filled(y.double()) % 1 != 0)
        refuse_targets(y, wrong, first_row, "Poisson needs counts: 0, 1, 2 and so on")

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        limit = math.log(torch.finfo(output.dtype).max) / 2 - 1  # keeps a variance finite
        return dist.Poisson(output.clamp_max(limit).exp())

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        # Around log y the large terms cancel in the constant, where they cost float32 nothing.
        known = self._filled(y)
        gap, counts = output - known.clamp_min(1).log(), known.double()
        constant = counts.xlogy(counts) - counts.clamp_min(1) - (counts + 1).lgamma()
        entries = known * gap - known.clamp_min(1) * gap.expm1() + constant.to(output.dtype)
        return self._masked(entries, y)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return self._masked(output.exp().sub_(y), y).mul_(weight), {}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        return DiagonalHessian(torch.exp)
