"""A likelihood whose rows carry a weight, and bounds if they are censored, for the length of a fit.

The annotations travel in the targets, so that they follow every batch, fold and worker. A row of
those holds the plain targets, flattened, then any lower and upper bound, and last the weight.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import OutputHessian
from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.likelihoods.censored import censored_log_prob
from pyrobnn.models.likelihoods.weighting import Reweighted
from pyrobnn.models.sites import Site

_STEP = 1e-3  # of finite differences, in units of the noise


@dataclass(frozen=True)
class Annotated(Likelihood):
    """Σ weight · log p(y), where p is `likelihood`'s density, or its mass between the bounds.

    Attributes:
        likelihood: The plain one, which predictions use.
        shape: That of a row's aligned targets.
        entry_axes: How many axes a row's `log_prob` has.
        output_axes: How many a row's output has.
        is_label: Whether aligned targets are integers.
        has_bounds: Whether any row is censored.
        mean_weight: Over the training rows.
    """

    likelihood: Likelihood
    shape: tuple[int, ...]
    entry_axes: int
    output_axes: int
    is_label: bool
    has_bounds: bool
    mean_weight: float = 1.0

    def __post_init__(self) -> None:
        for name in ("task", "standardizes", "steep", "ignore_index", "ignore_nan"):
            object.__setattr__(self, name, getattr(self.likelihood, name))

    @property
    def plain(self) -> Likelihood:
        return self.likelihood

    def plain_targets(self, y: Tensor) -> Tensor:
        targets = y[..., : math.prod(self.shape)].reshape(*y.shape[:-1], *self.shape)
        return targets.long() if self.is_label else targets

    def bounds(self, y: Tensor) -> Tensor:
        """Return the bounds, shaped like the plain targets with a last axis of two."""
        return y[..., -3:-1].reshape(*y.shape[:-1], *self.shape, 2)

    def weights(self, y: Tensor, axes: int) -> Tensor:
        """Return the weights, with so many axes of length one after the rows."""
        return y[..., -1].reshape(*y.shape[:-1], *[1] * axes)

    def sites(self, output: Tensor) -> list[Site]:
        return self.likelihood.sites(output)

    def holding(self, values: Mapping[str, Tensor]) -> Self:
        return replace(self, likelihood=self.likelihood.holding(values))

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return self.likelihood.target_shape(output)

    def align(self, output: Tensor, y: Tensor) -> Tensor:
        return y.to(output.dtype)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return self.likelihood.distribution(output, values)

    def hessian(self, values: Mapping[str, Tensor]) -> OutputHessian:
        return self.likelihood.hessian(values)

    def logits(self, output: Tensor) -> Tensor:
        return self.likelihood.logits(output)

    def counted(self, y: Tensor) -> Tensor:
        """Return how many times each target's density counts."""
        counts = self.likelihood.counted(self.plain_targets(y)) * self.weights(y, len(self.shape))
        return counts * torch.eq(*self.bounds(y).unbind(-1)) if self.has_bounds else counts

    def label_weights(self, output: Tensor, y: Tensor) -> Tensor:
        own = self.likelihood.label_weights(output, self.plain_targets(y))
        ones = output.new_ones(self.target_shape(output))
        return (ones if own is None else own) * self.weights(y, self.entry_axes)

    def observing(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]
    ) -> tuple[dist.Distribution, Tensor]:
        family, observed = self.likelihood.observing(output, self.plain_targets(y), values)
        scores = self.log_prob(output, y, values)
        return Reweighted(family, lambda _: scores), observed

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        return self._unweighted(output, y, values) * self.weights(y, self.entry_axes)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if self.has_bounds:
            return super().gradient(output, y, values, weight)
        # With a copy of the sites for each row, their slopes come row by row too.
        weights = self.weights(y, self.output_axes)
        copies = {name: torch.broadcast_tensors(v, weights)[0] for name, v in values.items()}
        slope, own = self.likelihood.gradient(output, self.plain_targets(y), copies, weight)
        return slope * weights, {n: (own[n] * weights).sum_to_size(values[n].shape) for n in own}

    def misfit(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor | None:
        plain = self.likelihood.misfit(output, self.plain_targets(y), values)
        if plain is None or not self.has_bounds:
            return plain if plain is None else plain * self.weights(y, self.entry_axes)
        wider, narrower = (
            self.log_prob(output, y, {n: v.double() * math.exp(step) for n, v in values.items()})
            for step in (_STEP, -_STEP)
        )
        return self.counted(y) + (wider - narrower) / (2 * _STEP)

    def hidden(self, output: Tensor, y: Tensor) -> Tensor:
        """Keep the output's value, and multiply its Jacobian by the root of the weight."""
        if self.ignore_nan or self.ignore_index is not None:
            output = self.likelihood.hidden(output, self.plain_targets(y))
        fixed = output.detach()
        return fixed + (output - fixed) * self.weights(y, self.output_axes).sqrt()

    def informative(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Cut each censored row's weight to its curvature's share of an exact row's.

        That is the curvature in the first output, which is the location.
        """
        output, precise = output.double(), {name: v.double() for name, v in values.items()}
        first = torch.zeros_like(output)
        first.view(len(y), -1)[:, 0] = 1
        fisher = (self.hessian(precise).multiply(output, first[None])[0] * first).sum_to_size(
            self.weights(y, self.output_axes).shape
        )
        step = first * 30 * _STEP * fisher.rsqrt()
        down, middle, up = (
            self._unweighted(output + k * step, y.double(), precise) for k in (-1, 0, 1)
        )
        share = ((2 * middle - down - up) / (30 * _STEP) ** 2).flatten().clamp(0, 1)
        weights = y[:, -1] * share.to(y).masked_fill(y[:, -3] == y[:, -2], 1)
        return torch.cat([y[:, :-1], weights[:, None]], 1)

    def _unweighted(self, output: Tensor, y: Tensor, values: Any) -> Tensor:
        targets = self.plain_targets(y)
        if self.has_bounds:
            return censored_log_prob(self.likelihood, output, targets, self.bounds(y), values)
        return self.likelihood.log_prob(output, targets, values)
