"""Regression whose noise varies with the input, and may be skewed or have several peaks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyrobnn.data.tables.resolution import recording_step
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.noise import NOISE, Scale, ScaledNoise, fitted_noise
from pyrobnn.settings import Count, NonNegative, check

_ROOT_TAU = math.sqrt(math.tau)
_LEAST_VARIANCE = 1e-10
_MOST_TARGETS = 200_000  # to find the resolution in


@dataclass(frozen=True, repr=False)
class MixtureDensity(ScaledNoise):
    """y ~ Σ_k π_k N(μ_k, σ_k² + floor²), a mixture density network (Bishop, 1994) for one target.

    For K components the network returns 3K numbers: the mean m of y, the offsets δ_2 … δ_K, the
    noise terms s_1 … s_K, and the logits of π. With g(s) = exp(2 asinh(s / 2)) and δ_1 = 0,

        σ_1 = scale · g(s_1),   σ_k = σ_1 · g(s_k),   μ_k = m + σ_1 (δ_k - Σ_j π_j δ_j).

    So zeros give one normal with an even noise, which is what a prior on the weights favours.

    Attributes:
        components: K.
        scale: The noise where s = 0. Left out, it is learned, as for `Gaussian`.
        resolution: The step in which targets were recorded, such as 1 for whole numbers. Left out,
            it is found. The floor is resolution / √(2π), so that no density exceeds 1 / resolution:
            without it, narrow components on tied targets would score without limit.
        logarithm: Set by a fit whose targets z stand for exp(shift + scale · z): those two numbers.
            The step in z then depends on z.
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    components: int = 3
    _: KW_ONLY
    scale: Scale = None
    resolution: float | None = None
    logarithm: tuple[float, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        check("MixtureDensity(components=...)", self.components, Count)
        check("MixtureDensity(resolution=...)", self.resolution, NonNegative | None)
        object.__setattr__(self, "logarithm", tuple(self.logarithm))

    def num_outputs(self, size: int) -> int:
        return 3 * self.components * size

    def resolve(self, output: Tensor, y: Tensor | None) -> Self:
        if output.ndim != 2 or output.shape[-1] != 3 * self.components:
            raise DataError(
                f"MixtureDensity({self.components}) needs {3 * self.components} outputs for one "
                f"target, three a component, but the output has shape {tuple(output.shape)}."
            )
        return super().resolve(output, y)

    def settle(self, output: Tensor, targets: Iterable[Tensor]) -> Self:
        if self.resolution is not None:
            return self
        y = torch.cat([part.flatten().cpu() for part in targets])[:_MOST_TARGETS]
        return replace(self, resolution=recording_step(y[y.isfinite()].numpy()))

    def in_units_of(self, scale: float | tuple[float, ...]) -> Self:
        unit = scale[0] if isinstance(scale, tuple) else scale
        resolution = self.resolution and self.resolution / unit
        return replace(super().in_units_of(scale), resolution=resolution)

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return (1,)

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        return fitted_noise(y - self._means(output)) if self.scale is None else {}

    def parts(self, output: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the components' log shares, means and standard deviations, each (..., K)."""
        offsets, terms, logits = output.chunk(3, -1)
        log_shares, factors = logits.log_softmax(-1), (2 * (terms / 2).asinh()).exp()
        first = self.noise(output, values) * factors[..., :1]
        offsets = torch.cat([0 * first, offsets[..., 1:]], -1)
        centered = offsets - (log_shares.exp() * offsets).sum(-1, keepdim=True)
        means = self._means(output) + first * centered
        own = torch.cat([first, first * factors[..., 1:]], -1)
        return log_shares, means, (own.square() + self._floor(means)[0]).sqrt()

    def mean_and_noise(self, output: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation of the whole mixture."""
        (log_shares, means, scales), mean = self.parts(output, values), self._means(output)
        variances = log_shares.exp() * (scales.square() + (means - mean).square())
        return mean, variances.sum(-1, keepdim=True).sqrt()

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        log_shares, means, scales = (part.unsqueeze(-2) for part in self.parts(output, values))
        shares = dist.Categorical(logits=log_shares.expand_as(means))
        return dist.MixtureSameFamily(shares, dist.Normal(means, scales))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        log_shares, means, scales = self.parts(output, values)
        each = log_shares - ((self._filled(y) - means) / scales).square() / 2 - scales.log()
        return self._masked(each.logsumexp(-1, keepdim=True) - math.log(_ROOT_TAU), y)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        # The components lead, since sums along a short last axis are several times slower.
        offsets, terms, logits = output.movedim(-1, 0).contiguous().chunk(3)
        noise, mean, y = self.noise(output, values), offsets[0], y[..., 0]
        half = terms / 2
        root = half.square().add_(1).sqrt_()
        own = half.abs().add_(root).log_().copysign_(half).mul_(2).exp_()
        first = own[0].mul_(noise[..., 0])
        own[1:].mul_(first)
        own, shares = own.square(), logits.softmax(0)
        centered = offsets - (shares[1:] * offsets[1:]).sum(0)
        centered[0].sub_(mean)
        means = torch.addcmul(mean, centered, first)
        floor, floor_slope = self._floor(means)
        precision, error = (own + floor).reciprocal_(), self._filled(y) - means
        pull = error * precision
        squares = error.mul_(pull)
        blame = precision.log().sub_(squares).mul_(0.5).add_(logits).softmax(0)
        by_variance = squares.sub_(1).mul_(precision).mul_(blame)  # twice the slope
        by_means = pull.mul_(blame)
        if self.logarithm:
            by_means.addcmul_(by_variance, floor_slope)
        by_mean, by_terms = by_means.sum(0), by_variance.mul_(own)
        by_terms[0] = by_first = by_terms.sum(0).addcmul_((by_means * centered).sum(0), first)
        by_logits = blame.sub_(centered.mul_(first * by_mean).add_(1).mul_(shares))
        by_offsets = by_means.addcmul_(shares, by_mean, value=-1).mul_(first)
        by_offsets[0] = by_mean
        slope = self._masked(torch.cat([by_offsets, by_terms.div_(root), by_logits]), y)
        slope = slope.mul_(-weight).movedim(0, -1)
        if self.scale is not None:
            return slope, {}
        by_noise = self._masked(by_first, y)[..., None].sum_to_size(noise.shape)
        return slope, {NOISE: by_noise * -weight / noise}

    def _floor(self, means: Tensor) -> tuple[Tensor | float, Tensor]:
        """Return the least variance at these means, and half its slope in them."""
        if not self.logarithm or not self.resolution:
            return ((self.resolution or 0) / _ROOT_TAU) ** 2 + _LEAST_VARIANCE, means.new_zeros(())
        shift, scale = self.logarithm
        ratio = math.log(self.resolution) - shift - scale * means  # log of the step over the value
        floor = softplus(ratio) / (scale * _ROOT_TAU)
        return floor.square() + _LEAST_VARIANCE, floor * ratio.sigmoid() / -_ROOT_TAU

    def _means(self, output: Tensor) -> Tensor:
        return output[..., :1]
