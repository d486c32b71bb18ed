"""Weighted mixtures of predictions and draws that come from unlike posteriors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.posterior.cdf import CDF
from pyrobnn.posterior.classification import ClassificationPrediction
from pyrobnn.posterior.display import PrintedPrediction
from pyrobnn.posterior.predictive_draws import PredictiveDraws
from pyrobnn.posterior.regression import aligned
from pyrobnn.settings import check_share


@dataclass(frozen=True, repr=False)
class StackedPrediction(PrintedPrediction):
    """y ~ Σ_k shares_k · parts_k, with the results of `RegressionPrediction`, in float64.

    Attributes:
        parts: Regression predictions for the same rows, of any families, in float64.
        shares: Their weights, which sum to 1.
    """

    parts: tuple[Any, ...]
    shares: tuple[float, ...]

    @property
    def is_discrete(self) -> bool:
        """Whether targets, and so quantiles, are whole numbers."""
        return self.parts[0].is_discrete

    @property
    def mean(self) -> Tensor:
        """The predictive mean."""
        return _average(self.shares, (part.mean for part in self.parts))

    @property
    def epistemic_std(self) -> Tensor:
        """The spread of the mean, within the members and between them."""
        return self._spread("epistemic_std")

    @property
    def aleatoric_std(self) -> Tensor:
        """The noise around the mean."""
        return _average(self.shares, (part.aleatoric_std.square() for part in self.parts)).sqrt()

    @property
    def std(self) -> Tensor:
        """The spread of a new observation: the two parts added in squares."""
        return self._spread("std")

    def log_prob(self, y: Any) -> Tensor:
        """Return the log density of each row's targets, jointly over its outputs: (rows,)."""
        own = torch.stack([part.log_prob(y) for part in self.parts], 1)
        return (own + own.new_tensor(self.shares).log()).logsumexp(1)

    def cdf(self, y: Any) -> Tensor:
        """Return the probability of a value up to and including `y`, entry by entry."""
        return _average(self.shares, (part.cdf(y) for part in self.parts))

    def quantile(self, q: float) -> Tensor:
        """Return the least value at which `cdf` reaches `q`."""
        check_share("A quantile", q)
        return self._cdf.quantile(q)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the ends of the central interval that holds a new observation with `level`."""
        check_share("An interval's level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def crps(self, y: Any) -> Tensor:
        """Return the continuous ranked probability score, ∫ (F(t) - [y ≤ t])² dt, by entry."""
        return self._cdf.crps(aligned(y, self._cdf.center).double())

    @cached_property
    def _cdf(self) -> CDF:
        with torch.no_grad():  # quartiles exist where means and variances do not
            low, high = self.parts[self.shares.index(max(self.shares))].interval(0.5)
        center, width = (low + high) / 2, (high - low).clamp_min(1e-100)
        if self.is_discrete:
            return CDF(self.cdf, None, center, width.clamp_min(1))
        step = 1e-5 * width

        def density(y: Tensor) -> Tensor:
            return (self.cdf(y + step) - self.cdf(y - step)) / (2 * step)

        return CDF(self.cdf, density, center, width)

    def _spread(self, name: str) -> Tensor:
        mean = self.mean
        squares = (getattr(p, name).square() + (p.mean - mean).square() for p in self.parts)
        return _average(self.shares, squares).sqrt()


def blend_predictions(parts: Sequence[Any], shares: Sequence[float]) -> Any:
    """Mix predictions of one task for the same rows."""
    if not isinstance(parts[0], ClassificationPrediction):
        return StackedPrediction(tuple(part.rescaled(0.0, 1.0) for part in parts), tuple(shares))
    mixed, means = ClassificationPrediction.mix(parts), [part.mean_log_probs for part in parts]
    return replace(
        mixed,
        weights=torch.cat([s * part.weights for s, part in zip(shares, parts, strict=True)]),
        expected_entropy=_average(shares, (part.expected_entropy for part in parts)),
        mean_log_probs=None if any(own is None for own in means) else _average(shares, means),
    )


def blend_draws(parts: Sequence[PredictiveDraws], owners: Tensor) -> PredictiveDraws:
    """Deal draws into one chain, the i-th from `parts[owners[i]]`. Short parts go round again."""
    first = parts[0]

    def dealt(tensors: Iterable[Any]) -> Tensor:
        return deal([tensor.flatten(0, 1) for tensor in tensors], owners)[None]

    shared = [
        name
        for name, value in first.values.items()
        if all(name in p.values and p.values[name].shape[2:] == value.shape[2:] for p in parts)
    ]
    normal = all(part.components is None for part in parts)
    components: Any = None if normal else _Components(parts, owners)
    return replace(
        first,
        outputs=dealt(part.outputs for part in parts),
        values={name: dealt(part.values[name] for part in parts) for name in shared},
        noise=None if first.noise is None else dealt(part.noise for part in parts),
        components=components,
    )


def deal(parts: Sequence[Tensor], owners: Tensor) -> Tensor:
    """Stack the next entry of `parts[owner]` for each of `owners`."""
    index, start = torch.empty_like(owners), 0
    for owner, part in enumerate(parts):
        own = owners == owner
        index[own] = start + torch.arange(int(own.sum())) % len(part)
        start += len(part)
    return torch.cat(list(parts))[index]


@dataclass(frozen=True)
class _Components:
    """What `PredictiveDraws` needs of draws whose noise is not all normal."""

    parts: Sequence[PredictiveDraws]
    owners: Tensor

    @property
    def is_discrete(self) -> bool:
        return any(part.components and part.components.is_discrete for part in self.parts)

    def component_log_probs(self, y: Any) -> Tensor:
        return deal([part.log_prob(y).flatten(0, 1) for part in self.parts], self.owners)

    def replicates(self, seed: int) -> Tensor:
        drawn = []
        for owner, part in enumerate(self.parts):  # a draw that is used again gets fresh noise
            rounds = -(-int((self.owners == owner).sum()) // part.outputs.shape[:2].numel())
            own = [part.sample(seeds.derive(seed, owner, turn)) for turn in range(rounds)]
            drawn.append(torch.cat(own).flatten(0, 1))
        return deal(drawn, self.owners)


def _average(shares: Sequence[float], values: Iterable[Any]) -> Tensor:
    return torch.stack([s * value for s, value in zip(shares, values, strict=True)]).sum(0)
