"""A mixture of a likelihood's own distributions for each of some rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor

from pyrobnn.models.likelihoods import Likelihood
from pyrobnn.models.likelihoods.summaries import moments
from pyrobnn.posterior.predictions.cdf import CDF, weighted
from pyrobnn.posterior.predictions.quadrature import gathered_grid


@dataclass(frozen=True)
class Distributions:
    """y ~ Σ_s w_s likelihood(outputs_s), with the methods of `Normals`, computed in float64.

    Attributes:
        outputs: The network's outputs, (components, rows, ...).
        values: The likelihood's sites, (components, ...), lined up against `outputs`.
        grid: If the outputs are an even grid that is too coarse for the noise, its size; else 0.
    """

    likelihood: Likelihood
    outputs: Tensor
    values: dict[str, Tensor]
    weights: Tensor
    grid: int = 0

    def __len__(self) -> int:
        return self.outputs.shape[1]

    def __getitem__(self, rows: slice) -> "Distributions":
        return replace(self, outputs=self.outputs[:, rows].double())

    @property
    def row_size(self) -> int:
        return 4 * self.outputs[:, 0].numel()

    @property
    def is_discrete(self) -> bool:
        return self[:1]._distribution.support.is_discrete

    @classmethod
    def cat(cls, parts: Sequence["Distributions"], axis: int) -> "Distributions":
        outputs = torch.cat([part.outputs for part in parts], axis)
        whole = replace(parts[0], outputs=outputs, grid=max(part.grid for part in parts))
        if axis:
            return whole
        values = {name: torch.cat([part.values[name] for part in parts]) for name in whole.values}
        return replace(whole, values=values, weights=torch.cat([part.weights for part in parts]))

    def average(self, values: Tensor) -> Tensor:
        return weighted(self.weights, values)

    def moments(
        self, dtype: torch.dtype = torch.float64, split: bool = True
    ) -> tuple[Tensor, float, Tensor]:
        with pyro.validation_enabled(False):
            means, variances = map(self._flat, moments(self._distribution))
        return means, 0.0, variances

    def check(self, y: Tensor) -> None:
        self.likelihood.check(self.outputs[0, :1].double(), self._shaped(y))

    def log_probs(self, y: Tensor) -> Tensor:
        return self._log_density(y, *self._nodes(y)).sum(-1)

    def cumulative(self, y: Tensor) -> Tensor:
        return self._cumulative(y, *self._nodes(y))

    def density(self, y: Tensor) -> Tensor:
        return self._density(y, *self._nodes(y))

    def quantile(self, q: float) -> Tensor:
        return self._cdf().quantile(q)

    def crps(self, y: Tensor) -> Tensor:
        return self._cdf().crps(y)

    def sample(self) -> Tensor:
        with pyro.validation_enabled(False):
            return self._flat(self._distribution.sample())

    @cached_property
    def _distribution(self) -> Any:
        with pyro.validation_enabled(False):
            return self.likelihood.distribution(self.outputs, self.values)

    def _cdf(self) -> CDF:
        means, _, variances = self.moments()
        means, spreads = means.detach(), variances.detach().sqrt().nan_to_num(1.0, 1.0)
        center = means[:: 1 + len(means) // 128].median(0).values
        width = self.average(spreads.hypot(means - center).clamp_min(1e-12).log()).exp()
        if self._distribution.support.is_discrete:
            return CDF(self.cumulative, None, center, width.clamp_min(1))
        finest = spreads.amin(0).minimum(width) / 100  # a heavy tail hides a narrow peak
        moves = any(part.requires_grad for part in (self.outputs, *self.values.values()))
        return CDF(self.cumulative, self._with_density, center, width, finest, moves)

    def _with_density(self, y: Tensor) -> tuple[Tensor, Tensor]:
        nodes = self._nodes(y)
        return self._cumulative(y, *nodes), self._density(y, *nodes)

    def _nodes(self, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the outputs at which to score `y`, and the logs of any factors on `weights`."""
        if not self.grid:
            return self.outputs, None
        values = {name: value[:: self.grid] for name, value in self.values.items()}
        targets = self._shaped(y.nan_to_num(0))
        with pyro.validation_enabled(False):
            outputs, log_weights = gathered_grid(
                self.outputs.unflatten(0, (-1, self.grid)),
                lambda some: self.likelihood.cdf(some, targets, values).view(some.shape),
            )
        even = self.weights.double().view(-1, self.grid)
        log_even = (even / even.sum(1, keepdim=True)).log().view(-1, 1, 1)
        return outputs.flatten(0, 1), self._flat(log_weights) - log_even

    def _cumulative(self, y: Tensor, outputs: Tensor, log_factors: Tensor | None) -> Tensor:
        with pyro.validation_enabled(False):
            below = self._flat(self.likelihood.cdf(outputs, self._shaped(y), self.values))
        return self.average(below if log_factors is None else below * log_factors.exp())

    def _density(self, y: Tensor, outputs: Tensor, log_factors: Tensor | None) -> Tensor:
        densities = self._log_density(y, outputs, log_factors).exp()
        return self.average(densities).nan_to_num(0)  # NaN outside the support

    def _log_density(self, y: Tensor, outputs: Tensor, log_factors: Tensor | None) -> Tensor:
        with pyro.validation_enabled(False):
            entries = self._flat(self.likelihood.log_prob(outputs, self._shaped(y), self.values))
        return entries if log_factors is None else entries + log_factors

    def _shaped(self, y: Tensor) -> Tensor:
        return y.reshape(len(y), *self.likelihood.target_shape(self.outputs[0]))

    def _flat(self, entries: Tensor) -> Tensor:
        return entries.double().reshape(*self.outputs.shape[:2], -1)
