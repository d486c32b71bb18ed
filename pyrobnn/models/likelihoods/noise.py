"""What likelihoods share whose noise has a scale, which is given or else a site."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self, TypeAlias

import numpy as np
import pyro.distributions as dist
from torch import Tensor

from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.missing import MayIgnoreNaN
from pyrobnn.models.sites import Site
from pyrobnn.settings import Positive, check

NOISE = "noise_scale"
LOG_NOISE_MEAN, LOG_NOISE_SCALE = -1.0, 2.0

Scale: TypeAlias = float | tuple[float, ...] | None


class ScaledNoise(MayIgnoreNaN):
    """Noise around a mean. The field `scale` is one number, one for each column, or left out."""

    scale: Scale
    standardizes = True

    def __post_init__(self) -> None:
        super().__post_init__()
        given: Any = self.scale
        given = given.tolist() if hasattr(given, "tolist") else given
        object.__setattr__(self, "scale", tuple(given) if isinstance(given, list) else given)
        for number in self._scales:
            check(f"{type(self).__name__}(scale=...)", number, Positive)

    def resolve(self, output: Tensor, y: Tensor | None) -> Self:
        means = self._means(output)
        if self.scale is not None and len(self._scales) not in (1, _num_scales(means)):
            raise DataError(
                f"{type(self).__name__} got {len(self._scales)} noise scales for an output of "
                f"shape {tuple(means.shape)}; give one, or one per column."
            )
        return self

    def sites(self, output: Tensor) -> list[Site]:
        if self.scale is not None:
            return []
        return [noise_site(_num_scales(self._means(output)), output)]

    def holding(self, values: Mapping[str, Tensor]) -> Self:
        return self._with(tuple(values[NOISE].tolist())) if NOISE in values else self

    def in_units_of(self, scale: float | tuple[float, ...]) -> Self:
        if self.scale is None:
            return self
        units = scale if isinstance(scale, tuple) else (scale,)
        if len({len(self._scales), len(units)} - {1}) > 1:
            raise DataError(
                f"{type(self).__name__} got {len(self._scales)} noise scales for {len(units)} "
                f"columns of targets; give one, or one per column."
            )
        return self._with(tuple(np.divide(self._scales, units).tolist()))

    def noise(self, output: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Return the scale, given or from `values`, which broadcasts to the means."""
        return values[NOISE] if self.scale is None else output.new_tensor(self.scale)

    def _means(self, output: Tensor) -> Tensor:
        return output

    @property
    def _scales(self) -> tuple[float, ...]:
        if self.scale is None:
            return ()
        return self.scale if isinstance(self.scale, tuple) else (self.scale,)

    def _with(self, scale: Scale) -> Self:
        return replace(self, scale=scale)  # type: ignore[call-arg]


def noise_site(count: int, like: Tensor) -> Site:
    """Declare `count` noise scales, in the dtype and on the device of `like`."""
    prior = dist.LogNormal(*like.new_tensor([LOG_NOISE_MEAN, LOG_NOISE_SCALE]))
    return Site(NOISE, (count,), prior, "likelihood")


def fitted_noise(residuals: Tensor) -> dict[str, Tensor]:
    """Return the noise scales under which normal residuals are most likely. NaN is skipped."""
    squares = residuals.square().reshape(-1, _num_scales(residuals))
    return {NOISE: squares.nanmean(0).sqrt().nan_to_num(1.0, math.inf).clamp_min(1e-6)}


def _num_scales(output: Tensor) -> int:
    return output.shape[1] if output.ndim == 2 else 1
