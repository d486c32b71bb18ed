"""Targets of which some are known only to lie within bounds, such as lifetimes that go on."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor, distributions

from pyrobnn.errors import DataError, SettingError
from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.likelihoods.gaussian import Gaussian
from pyrobnn.models.likelihoods.heteroscedastic import Heteroscedastic
from pyrobnn.models.likelihoods.lognormal import LogNormal
from pyrobnn.models.likelihoods.mixture import MixtureDensity
from pyrobnn.models.likelihoods.student import StudentT
from pyrobnn.models.likelihoods.summaries import cumulative
from pyrobnn.models.likelihoods.weighting import Reweighted
from pyrobnn.models.sites import Site
from pyrobnn.settings import check

CENSORABLE = Gaussian, Heteroscedastic, StudentT, MixtureDensity, LogNormal


@dataclass(frozen=True)
class Censored(Likelihood):
    """A target that is known only to lie in an interval scores the probability of that interval.

    `y` is either (N, 2), with each row's lower and upper bound, or one column together with a limit
    given here. Equal bounds are an exact value, and an open end is ±infinity. The posterior
    predicts the true value, as if nothing were censored.

    Attributes:
        likelihood: That of the true value, for one target: `Gaussian`, `Heteroscedastic`,
            `StudentT`, `MixtureDensity` or `LogNormal`.
        lower: A target at or below this stands for any value up to it.
        upper: A target at or above this stands for any value from it on.
    """

    likelihood: Likelihood
    _: KW_ONLY
    lower: float | None = None
    upper: float | None = None

    def __post_init__(self) -> None:
        check_censorable(self.likelihood)
        for name in ("lower", "upper"):
            check(f"Censored({name}=...)", getattr(self, name), float | None)
        if self.lower is not None and self.upper is not None and not self.lower < self.upper:
            raise SettingError("Censored(lower=...) must be below upper.")

    @property
    def plain(self) -> Likelihood:
        return self.likelihood

    def resolve(self, output: Tensor, y: Tensor | None) -> Self:
        return replace(self, likelihood=self.likelihood.resolve(output, None))

    def sites(self, output: Tensor) -> list[Site]:
        return self.likelihood.sites(output)

    def num_outputs(self, size: int) -> int:
        return self.likelihood.num_outputs(size)

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return self.likelihood.target_shape(output)

    def align(self, output: Tensor, y: Tensor) -> Tensor:
        bounds = bounds_of(y, self.lower, self.upper).to(output.dtype)
        return torch.stack([self.likelihood.align(output, end) for end in bounds.unbind(-1)], -1)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return self.likelihood.distribution(output, values)

    def observing(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]
    ) -> tuple[dist.Distribution, Tensor]:
        scores = self.log_prob(output, y, values)
        return Reweighted(self.distribution(output, values), lambda _: scores), within(y)

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        return censored_log_prob(self.likelihood, output, within(y), y, values)


def check_censorable(likelihood: Any) -> None:
    """Raise unless `censored_log_prob` knows the likelihood."""
    if type(likelihood) not in CENSORABLE or likelihood.ignore_nan:
        names = ", ".join(f"{kind.__name__}()" for kind in CENSORABLE)
        raise SettingError(
            f"Censored targets need one of {names}, without ignore_nan; not {likelihood!r}."
        )


def bounds_of(y: Tensor, lower: float | None = None, upper: float | None = None) -> Tensor:
    """Return the targets of `Censored` as checked bounds, (N, 2) in float64."""
    flat, has_limit = y.reshape(len(y), -1), lower is not None or upper is not None
    if flat.shape[1] != (1 if has_limit else 2):
        raise DataError(
            f"Censored takes y of shape (N, 2), with each row's lower and upper bound, or one "
            f"column together with Censored(..., lower=, upper=). y has shape {tuple(y.shape)}."
        )
    bounds = flat.double().expand(-1, 2).clone()
    for limit, beyond, end in ((lower, torch.le, -math.inf), (upper, torch.ge, math.inf)):
        if limit is not None:  # compared in the precision that y was rounded to
            bounds[beyond(flat[:, 0], limit)] = bounds.new_tensor(sorted([limit, end]))
    low, high = bounds.unbind(-1)
    if len(bad := (~(low <= high) | bounds.isinf().all(-1)).nonzero()):
        row = int(bad[0])
        raise DataError(
            f"y has the bounds {low[row]:g} and {high[row]:g} in row {row} (counting from 0). The "
            f"lower comes first, and one must be finite. Give an exact value twice, and a time "
            f"with no event yet as (time, inf)."
        )
    return bounds


def within(bounds: Tensor) -> Tensor:
    """Return a value for each pair of bounds along the last axis: the middle, or the finite one."""
    low, high = bounds.unbind(-1)
    return torch.lerp(low.where(low.isfinite(), high), high.where(high.isfinite(), low), 0.5)


def censored_log_prob(
    likelihood: Likelihood, output: Tensor, y: Tensor, bounds: Tensor, values: Mapping[str, Tensor]
) -> Tensor:
    """Return the log density at `y` where the bounds are equal, else the log mass between them."""
    low, high = bounds.unbind(-1)
    exact = low == high
    mass = _log_mass(
        likelihood.distribution(output, values), low, high.masked_fill(exact, math.inf)
    )
    return likelihood.log_prob(output, y, values).where(exact, mass.to(output.dtype))


def _log_mass(family: Any, low: Tensor, high: Tensor) -> Tensor:
    """Return log P(low < Y < high) in float64, with finite gradients far into either tail."""
    if isinstance(family, distributions.MixtureSameFamily):
        each = _log_mass(family.component_distribution, low[..., None], high[..., None])
        return (family.mixture_distribution.logits + each).logsumexp(-1)
    if isinstance(family, distributions.LogNormal):
        return _log_mass(family.base_dist, low.clamp_min(0).log(), high.log())
    a, b = ((end.nan_to_num(0, 0, 0).double() - family.loc) / family.scale for end in (low, high))
    # The family is symmetric, and only its lower tail is exact.
    mirrored = high.isinf() | (low.isfinite() & (a + b > 0))
    a, b = (-b).where(mirrored, a), (-a).where(mirrored, b)
    if isinstance(family, distributions.StudentT):
        standard = distributions.StudentT(family.df.double(), validate_args=False)
        near, far = (cumulative(standard, z).clamp_min(1e-300).log() for z in (b, a))
    else:
        near, far = torch.special.log_ndtr(b), torch.special.log_ndtr(a)
    rest = (
        (-(far - near).clamp_max(-1e-15).expm1()).log().masked_fill(low.isinf() | high.isinf(), 0)
    )
    return (near + rest).masked_fill(low.isinf() & high.isinf(), 0)
