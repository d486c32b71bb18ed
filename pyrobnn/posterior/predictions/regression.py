"""The predictive distribution of a regression: a mixture for each row."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.data.inputs.labels import Labels
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.models.likelihoods.base import check_known, reshape_targets
from pyrobnn.models.likelihoods.censored import within
from pyrobnn.posterior.predictions.display import PrintedPrediction
from pyrobnn.posterior.predictions.normals import Normals
from pyrobnn.settings import Share, check

_CHUNK = 2**18  # numbers worked on at once, which then stay in the cache


def read_targets(y: Any, like: Tensor, labels: Labels, ignore_nan: bool = False) -> Tensor:
    """Convert targets to a tensor with the rows and the device of `like`, or raise `DataError`."""
    targets = as_tensor(labels.targets(y), "y").to(like.device)
    if len(targets) != len(like):
        raise DataError(f"The prediction has {len(like)} rows but y has {len(targets)}.")
    remedy = "Drop such rows. A regression skips them if its likelihood has ignore_nan=True."
    check_known(targets, 0, remedy, ignore_nan)
    return targets


def aligned(y: Any, like: Tensor, labels: Labels, ignore_nan: bool = False) -> Tensor:
    """Return `read_targets` in the shape of `like`."""
    return reshape_targets(read_targets(y, like, labels, ignore_nan), tuple(like.shape[1:]), like)


class RegressionPrediction(PrintedPrediction):
    """A mixture for each row: y ~ Σ_s w_s N(loc_s, covariance_s + noise_s²), or of another family.

    Sampled networks give a component each, with no covariance of their own; a linearised
    posterior gives one with a covariance. Results are shaped like the training targets. They are
    computed a few rows at a time, so they need little memory beside the components themselves.

    Targets in a table are matched by column name and by row index.

    Args:
        loc: The components' means, (components, rows, ...).
        noise: Their noise scales, of the same shape.
        weights: Their weights, (components,).
        covariance: The covariance of each component's K outputs, (components, rows, K, K).
        ignore_nan: Whether a target may be NaN. It then adds nothing to `log_prob`, and is NaN in
            `cdf` and `crps`.
    """

    def __init__(
        self,
        loc: Tensor,
        noise: Tensor,
        weights: Tensor,
        covariance: Tensor | None = None,
        ignore_nan: bool = False,
    ) -> None:
        means, scales = (part.expand_as(loc).reshape(*loc.shape[:2], -1) for part in (loc, noise))
        self._hold(Normals(means, scales, weights, covariance), loc, loc.shape[2:], ignore_nan)

    @classmethod
    def of(cls, block: Any, like: Tensor, shape: Sequence[int], ignore_nan: bool) -> Self:
        """Wrap the mixtures of any family with the methods of `Normals`.

        Results have the dtype and device of `like`, and `shape` for each row.
        """
        prediction = cls.__new__(cls)
        prediction._hold(block, like, shape, ignore_nan)
        return prediction

    def _hold(self, block: Any, like: Tensor, shape: Sequence[int], ignore_nan: bool) -> None:
        self.blocks = [block]  # mixtures for successive rows, in the network's units
        self._order: Tensor | None = None  # the number of each of those rows, if they are shuffled
        self._like, self.shape, self.ignore_nan = like.new_empty(()), tuple(shape), ignore_nan
        self._shift, self._scale = like.new_tensor([[0], [1]]).double().expand(2, math.prod(shape))
        self.labels = Labels()

    @property
    def is_normal(self) -> bool:
        """Whether every component is a normal."""
        return isinstance(self.blocks[0], Normals)

    @property
    def is_discrete(self) -> bool:
        """Whether targets, and so quantiles, are whole numbers."""
        return self.blocks[0].is_discrete

    @property
    def weights(self) -> Tensor:
        """The components' weights, (components,)."""
        return self._alike_blocks()[0].weights.to(self._like)

    @property
    def loc(self) -> Tensor:
        """The components' means, (components, rows, ...)."""
        return self._entries(lambda b: self._moments(b)[0] * self._scale + self._shift, axis=1)

    @property
    def noise(self) -> Tensor:
        """The standard deviations of their noise, of the same shape."""
        return self._entries(lambda b: self._moments(b, True)[2].sqrt() * self._scale, axis=1)

    @property
    def covariance(self) -> Tensor | None:
        """The covariance of each component's K outputs, (components, rows, K, K), if any."""
        if getattr(self._alike_blocks()[0], "covariance", None) is None:
            return None
        whole = torch.cat([block.covariance for block in self.blocks], 1)
        return (whole * self._scale.outer(self._scale)).to(self._like)

    @property
    def mean(self) -> Tensor:
        """The predictive mean."""
        return self._entries(lambda b: b.average(self._moments(b)[0]) * self._scale + self._shift)

    @property
    def epistemic_std(self) -> Tensor:
        """The spread of the mean itself, which more data would shrink."""
        return self._spread(epistemic=True, aleatoric=False)

    @property
    def aleatoric_std(self) -> Tensor:
        """The noise around the mean."""
        return self._spread(epistemic=False, aleatoric=True)

    @property
    def std(self) -> Tensor:
        """The spread of a new observation: the two parts added in squares."""
        return self._spread(epistemic=True, aleatoric=True)

    def log_prob(self, y: Any) -> Tensor:
        """Return the log density of each row's targets, jointly over its outputs: (rows,)."""

        def mixed(block: Any, targets: Tensor) -> Tensor:
            weights = block.weights.double() / block.weights.double().sum()
            return (self._log_probs(block, targets) + weights.log()[:, None]).logsumexp(0)

        return self._by_rows(mixed, self._possible(y))

    def censored_log_prob(self, bounds: Tensor) -> Tensor:
        """Return `log_prob` where a row's two `bounds` are equal, else the log mass between."""
        inside = within(bounds)
        low, high = (
            self.cdf(end.where(end.isfinite(), inside)).flatten().double().where(end.isfinite(), p)
            for p, end in enumerate(bounds.unbind(-1))
        )
        mass = (high - low).clamp_min(torch.finfo(self._like.dtype).eps).log()
        return self.log_prob(inside).double().where(torch.eq(*bounds.T), mass)

    def component_log_probs(self, y: Any) -> Tensor:
        """Return `log_prob` under each component alone, in float64: (components, rows)."""
        return self.rescaled(0.0, 1.0)._by_rows(self._log_probs, self._possible(y), axis=1)

    def replicates(self, seed: int) -> Tensor:
        """Draw one set of targets from each component: (components, rows, ...)."""
        with seeds.seeded(seed, "replicates"):
            return self._entries(lambda block: block.sample() * self._scale + self._shift, axis=1)

    def density(self, y: Any) -> Tensor:
        """Return the derivative of `cdf`."""
        return self._where_known(lambda block, at: block.density(at) / self._scale, y)

    def cdf(self, y: Any) -> Tensor:
        """Return the probability of a value up to and including `y`, entry by entry."""
        return self._where_known(lambda block, at: block.cumulative(at), y)

    def quantile(self, q: float) -> Tensor:
        """Return the least value at which `cdf` reaches `q`."""
        check("A quantile", q, Share)
        return self._entries(lambda block: block.quantile(float(q)) * self._scale + self._shift)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the ends of the central interval that holds a new observation with `level`."""
        check("An interval's level", level, Share)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def crps(self, y: Any) -> Tensor:
        """Return the continuous ranked probability score, E|Y - y| - E|Y - Y'| / 2, by entry."""
        return self._where_known(lambda block, at: block.crps(at) * self._scale, y)

    def targets(self, y: Any) -> Tensor:
        """Check `y` and return it in the shape and the order of `mean`."""
        like = self._like.expand(sum(map(len, self.blocks)), *self.shape)
        return aligned(y, like, self.labels, self.ignore_nan)

    def rescaled(
        self, shift: float | Tensor, scale: float | Tensor, dtype: torch.dtype = torch.float64
    ) -> Self:
        """Return the prediction of shift + scale · y; in float64, a far shift is exact.

        Each is a number, or a tensor that broadcasts to one row's targets.
        """
        shift, scale = self._per_target(shift), self._per_target(scale)
        units = {"_shift": self._shift * scale + shift, "_scale": self._scale * scale}
        return self._with(_like=self._like.to(dtype), **units)

    def labelled(self, labels: Labels) -> Self:
        """Return the same prediction, which matches targets by these names and this index."""
        return self._with(labels=labels)

    @classmethod
    def join(cls, parts: Sequence[Self], order: Tensor | None = None) -> Self:
        """Put predictions in the same units end to end, or their rows at the places `order`."""
        if len({part.shape for part in parts}) > 1:
            raise DataError("The batches' outputs differ in shape; predict a batch at a time.")
        blocks = [block for part in parts for block in part.blocks]
        return parts[0]._with(blocks=blocks, _order=order)

    @classmethod
    def mix(cls, parts: Sequence[Self]) -> Self:
        """Average predictions of one kind and in one unit for the same rows, with equal weights."""
        cat = parts[0].blocks[0].cat
        whole = cat([cat(p.blocks, 1) if p.blocks[1:] else p.blocks[0] for p in parts], 0)
        return parts[0].with_blocks([replace(whole, weights=whole.weights / len(parts))])

    def with_blocks(self, blocks: Iterable[Any]) -> Self:
        """Return the prediction of other mixtures for the same rows, in the same units."""
        return self._with(blocks=list(blocks))

    def _alike_blocks(self) -> list[Any]:
        if self._order is not None:
            raise IncompatibleError(
                "Rows with gaps have other components than complete ones. Predict them apart, or "
                "use predictive_draws."
            )
        return self.blocks

    def _with(self, **changes: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _per_target(self, value: float | Tensor) -> Tensor:
        value = torch.as_tensor(value, dtype=torch.float64, device=self._like.device)
        return (value if value.numel() == len(self._scale) else value.expand(self.shape)).flatten()

    def _moments(self, block: Any, split: bool = False) -> tuple[Tensor, Tensor | float, Tensor]:
        return block.moments(self._like.dtype, split)

    def _spread(self, epistemic: bool, aleatoric: bool) -> Tensor:
        def std(block: Any) -> Tensor:
            means, of_mean, noise = self._moments(block, split=epistemic != aleatoric)
            total: Any = (means - block.average(means)).square() + of_mean if epistemic else 0
            return block.average(total + noise if aleatoric else total).sqrt() * self._scale

        return self._entries(std)

    def _standardized(self, y: Any) -> Tensor:
        """Return targets in the network's units and in float64, (rows, K)."""
        targets = self.targets(y)
        return (targets.reshape(len(targets), -1) - self._shift) / self._scale

    def _possible(self, y: Any) -> Tensor:
        self.blocks[0].check(targets := self._standardized(y))
        return targets

    def _log_probs(self, block: Any, y: Tensor) -> Tensor:
        return block.log_probs(y) - (self._scale.log() * ~y.isnan()).sum(-1)

    def _where_known(self, function: Callable[[Any, Tensor], Tensor], y: Any) -> Tensor:
        targets = self._standardized(y)
        results = self._by_rows(function, targets.nan_to_num(0)).where(~targets.isnan(), math.nan)
        return results.reshape(len(results), *self.shape)

    def _entries(self, function: Callable[[Any], Tensor], axis: int = 0) -> Tensor:
        results = self._by_rows(function, axis=axis)
        return results.reshape(*results.shape[:-1], *self.shape)

    def _by_rows(self, function: Callable[..., Tensor], *targets: Tensor, axis: int = 0) -> Tensor:
        """Join `function(mixture, *targets)` over short runs of rows, which lie along `axis`."""
        result, start, rows = None, 0, sum(map(len, self.blocks))
        if self._order is not None:
            targets = tuple(target[self._order] for target in targets)
        for block in self._alike_blocks() if axis else self.blocks:
            step = max(1, _CHUNK * (1 if self._like.is_cpu else 32) // max(block.row_size, 1))
            step = step if block.row_size else len(block)  # it cuts its rows itself
            for at in range(0, len(block), step):
                run = block[at : at + step]
                part = function(run, *(target[start : start + len(run)] for target in targets))
                if result is None:  # kept apart, small results would fragment the heap
                    result = self._like.new_empty(*part.shape[:axis], rows, *part.shape[axis + 1 :])
                result.narrow(axis, start, len(run)).copy_(part)
                start += len(run)
        assert result is not None
        return result if self._order is None else result[self._order.argsort()]
