"""Weighted mixtures of predictions and draws that come from unlike posteriors."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.posterior.predictions.cdf import CDF, weighted
from pyrobnn.posterior.predictions.classification import ClassificationPrediction
from pyrobnn.posterior.predictions.predictive_draws import PredictiveDraws
from pyrobnn.posterior.predictions.regression import RegressionPrediction


@dataclass(frozen=True)
class Blend:
    """y ~ Σ_k weights_k · parts_k, with the methods of `Normals`, in float64.

    Attributes:
        parts: Regression predictions for the same rows, of any families, in float64.
    """

    parts: tuple[RegressionPrediction, ...]
    weights: Tensor
    row_size = 0  # each part works on a few rows at a time

    def __len__(self) -> int:
        return sum(map(len, self.parts[0].blocks))

    def __getitem__(self, rows: slice) -> "Blend":
        return self

    @property
    def is_discrete(self) -> bool:
        return self.parts[0].is_discrete

    def average(self, values: Tensor) -> Tensor:
        return weighted(self.weights, values)

    def moments(self, dtype: torch.dtype, split: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        epistemic, noise = (
            self._each(lambda p: p.epistemic_std),
            self._each(lambda p: p.aleatoric_std),
        )
        return self._each(lambda part: part.mean), epistemic.square(), noise.square()

    def check(self, y: Tensor) -> None:
        """Each part checks the targets as it scores them."""

    def log_probs(self, y: Tensor) -> Tensor:
        return torch.stack([part.log_prob(y.view(-1, *part.shape)) for part in self.parts])

    def cumulative(self, y: Tensor) -> Tensor:
        return self.average(self._each(lambda part: part.cdf(y.view(-1, *part.shape))))

    def density(self, y: Tensor) -> Tensor:
        return self.average(self._each(lambda part: part.density(y.view(-1, *part.shape))))

    def quantile(self, q: float) -> Tensor:
        least = self._each(lambda part: part.quantile(q)).amin(0)
        return self._cdf.quantile(q).maximum(least)  # the search may end just below a floor

    def crps(self, y: Tensor) -> Tensor:
        return self._cdf.crps(y)

    @cached_property
    def _cdf(self) -> CDF:
        with torch.no_grad():  # quartiles exist where means and variances do not
            quartiles = self.parts[int(self.weights.argmax())].interval(0.5)
        low, high = (end.reshape(len(end), -1) for end in quartiles)
        center, width = (low + high) / 2, (high - low).clamp_min(1e-100)
        if self.is_discrete:
            return CDF(self.cumulative, None, center, width.clamp_min(1))
        sizes = center, width, width / 1e3, self.parts[0].mean.requires_grad
        return CDF(self.cumulative, lambda y: (self.cumulative(y), self.density(y)), *sizes)

    def _each(self, result: Callable[[RegressionPrediction], Tensor]) -> Tensor:
        return torch.stack([result(part).reshape(len(self), -1) for part in self.parts])


def blend_predictions(parts: Sequence[Any], shares: Sequence[float]) -> Any:
    """Mix predictions of one task for the same rows."""
    if isinstance(parts[0], ClassificationPrediction):
        return ClassificationPrediction.mix(parts, shares)
    precise = tuple(part.rescaled(0.0, 1.0) for part in parts)
    like, first = precise[0].blocks[0].weights.double(), precise[0]
    blend = Blend(precise, like.new_tensor(shares))
    return RegressionPrediction.of(blend, like, first.shape, first.ignore_nan).labelled(
        first.labels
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
        is_owned = owners == owner
        index[is_owned] = start + torch.arange(int(is_owned.sum())) % len(part)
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
            replicates = [part.sample(seeds.derive(seed, owner, turn)) for turn in range(rounds)]
            drawn.append(torch.cat(replicates).flatten(0, 1))
        return deal(drawn, self.owners)
