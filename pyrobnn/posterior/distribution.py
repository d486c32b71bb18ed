"""The predictive distribution of a regression whose noise is not normal."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.models.likelihoods import Likelihood
from pyrobnn.models.likelihoods.summaries import moments
from pyrobnn.posterior.cdf import CDF
from pyrobnn.posterior.display import PrintedPrediction
from pyrobnn.posterior.regression import aligned
from pyrobnn.settings import check_share


@dataclass(frozen=True, repr=False)
class DistributionPrediction(PrintedPrediction):
    """y ~ shift + scale · Σ_s w_s likelihood(outputs_s), row by row.

    It has the results of `RegressionPrediction`, and computes them in float64.

    Attributes:
        likelihood: Gives each component's distribution.
        outputs: The network's outputs, (components, rows, ...).
        values: The likelihood's sites, (components, ...), lined up against `outputs`.
        weights: The components' weights, (components,).
        shape: The shape of one row of results.
    """

    likelihood: Likelihood
    outputs: Tensor
    values: dict[str, Tensor]
    weights: Tensor
    shape: tuple[int, ...]
    shift: float = 0.0
    scale: float = 1.0

    @property
    def is_discrete(self) -> bool:
        """Whether targets, and so quantiles, are whole numbers."""
        return self._distribution.support.is_discrete

    @property
    def loc(self) -> Tensor:
        """The components' means, (components, rows, ...)."""
        return self._shown(self._moments[0] * self.scale + self.shift, 2)

    @property
    def noise(self) -> Tensor:
        """The components' standard deviations, of the same shape."""
        return self._shown(self._moments[1].sqrt() * self.scale, 2)

    @property
    def mean(self) -> Tensor:
        """The predictive mean."""
        return self._shown(self._average(self._moments[0]) * self.scale + self.shift)

    @property
    def epistemic_std(self) -> Tensor:
        """The spread of the mean itself, which more data would shrink."""
        means = self._moments[0]
        return self._shown(
            self._average((means - self._average(means)).square()).sqrt() * self.scale
        )

    @property
    def aleatoric_std(self) -> Tensor:
        """The noise around the mean."""
        return self._shown(self._average(self._moments[1]).sqrt() * self.scale)

    @property
    def std(self) -> Tensor:
        """The spread of a new observation: the two parts added in squares."""
        means, variances = self._moments
        spread = (means - self._average(means)).square() + variances
        return self._shown(self._average(spread).sqrt() * self.scale)

    def log_prob(self, y: Any) -> Tensor:
        """Return the log density of each row's targets, jointly over its outputs: (rows,)."""
        joint = self.component_log_probs(y) + self._weights.log()[:, None]
        return joint.logsumexp(0).to(self.outputs.dtype)

    def component_log_probs(self, y: Any) -> Tensor:
        """Return the same under each component alone, in float64: (components, rows)."""
        targets = self._targets(y)
        self.likelihood.check(self._outputs[0, :1], targets)
        entries = self._log_density(targets) - targets.new_tensor(self.scale).log()
        return entries.reshape(*entries.shape[:2], -1).sum(-1)

    def cdf(self, y: Any) -> Tensor:
        """Return the probability of a value up to and including `y`, entry by entry."""
        return self._shown(self._cdf.at(self._targets(y)))

    def quantile(self, q: float) -> Tensor:
        """Return the least value at which `cdf` reaches `q`."""
        check_share("A quantile", q)
        return self._shown(self._cdf.quantile(q) * self.scale + self.shift)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the ends of the central interval. With both ends, it holds at least `level`."""
        check_share("An interval's level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def crps(self, y: Any) -> Tensor:
        """Return the continuous ranked probability score, ∫ (F(t) - [y ≤ t])² dt, by entry."""
        return self._shown(self._cdf.crps(self._targets(y)) * self.scale)

    def replicates(self, seed: int) -> Tensor:
        """Draw one set of targets from each component: (components, rows, ...)."""
        with seeds.seeded(seed, "replicates"), pyro.validation_enabled(False):
            drawn = self._distribution.sample().double()
        return self._shown(drawn * self.scale + self.shift, 2)

    def rescaled(self, shift: float, scale: float) -> "DistributionPrediction":
        """Return the prediction of shift + scale · y, in float64 so that a far shift is exact."""
        shift, scale = self.shift * scale + shift, self.scale * scale
        return replace(self, outputs=self._outputs, shift=shift, scale=scale)

    @classmethod
    def join(cls, parts: Sequence["DistributionPrediction"]) -> "DistributionPrediction":
        """Put predictions for successive rows end to end."""
        return replace(parts[0], outputs=torch.cat([part.outputs for part in parts], 1))

    @classmethod
    def mix(cls, parts: Sequence["DistributionPrediction"]) -> "DistributionPrediction":
        """Average predictions for the same rows, with equal weights."""
        return replace(
            parts[0],
            outputs=torch.cat([part.outputs for part in parts]),
            values={name: torch.cat([p.values[name] for p in parts]) for name in parts[0].values},
            weights=torch.cat([part.weights for part in parts]) / len(parts),
        )

    @cached_property
    def _outputs(self) -> Tensor:
        return self.outputs.double()

    @cached_property
    def _values(self) -> dict[str, Tensor]:
        return {name: value.double() for name, value in self.values.items()}

    @cached_property
    def _weights(self) -> Tensor:
        return self.weights.double() / self.weights.double().sum()

    @property
    def _distribution(self) -> Any:
        with pyro.validation_enabled(False):
            return self.likelihood.distribution(self._outputs, self._values)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        with pyro.validation_enabled(False):
            return moments(self._distribution)

    @property
    def _cdf(self) -> CDF:
        def at(y: Tensor) -> Tensor:
            with pyro.validation_enabled(False):
                return self._average(self.likelihood.cdf(self._outputs, y, self._values))

        means, variances = (part.detach() for part in self._moments)
        center = means.median(0).values
        widths = variances.sqrt().nan_to_num(posinf=1.0) + (means - center).abs()
        width = self._average(widths.clamp_min(1e-12).log()).exp()
        if self.is_discrete:
            return CDF(at, None, center, width.clamp_min(1))
        return CDF(at, lambda y: self._average(self._log_density(y).exp()), center, width)

    def _log_density(self, y: Tensor) -> Tensor:
        with pyro.validation_enabled(False):
            return self.likelihood.log_prob(self._outputs, y, self._values)

    def _targets(self, y: Any) -> Tensor:
        rows, inner = self.outputs.shape[1], self.likelihood.target_shape(self.outputs[0])
        y = aligned(y, self.outputs.new_empty(()).expand(rows, *self.shape)).double()
        return (y.reshape(rows, *inner) - self.shift) / self.scale

    def _average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self._weights, values, 1)

    def _shown(self, values: Tensor, leading: int = 1) -> Tensor:
        return values.reshape(*values.shape[:leading], *self.shape).to(self.outputs.dtype)
