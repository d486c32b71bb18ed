"""Regression on grades: whole numbers whose order means something, and whose distances do not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid, pad

from pyrobnn.errors import DataError, SettingError
from pyrobnn.models.likelihoods.base import refuse_targets
from pyrobnn.models.likelihoods.missing import MayIgnoreNaN
from pyrobnn.models.sites import Site
from pyrobnn.settings import check

_SITE = "cutpoint_gaps"
_MOST_GRADES = 100


@dataclass(frozen=True, repr=False)
class Ordinal(MayIgnoreNaN):
    """P(y ≤ k) = sigmoid(c_k - output): the proportional odds model (McCullagh, 1980).

    The cutpoints c increase, and their mean is zero. Their gaps are the site "cutpoint_gaps", with
    the prior LogNormal(0, 1). A prediction's `log_prob` gives each grade's probability.

    Attributes:
        lowest: The lowest grade. Left out, it is the lowest that the fit sees.
        highest: Likewise, the highest. There may be up to 100 grades.
        ignore_nan: Whether a NaN target is left out of the fit and of every score.
    """

    lowest: int | None = None
    highest: int | None = None
    steep = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("lowest", "highest"):
            check(f"Ordinal({name}=...)", getattr(self, name), int | None)
        is_given = self.lowest is not None and self.highest is not None
        if is_given and not 2 <= self._count <= _MOST_GRADES:
            raise SettingError(f"{self} must span 2 to {_MOST_GRADES} grades.")

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        reason = "Ordinal needs grades as whole numbers"
        refuse_targets(y, self._filled(y.double()) % 1 != 0, first_row, reason)
        for limit, beyond in ((self.lowest, torch.lt), (self.highest, torch.gt)):
            if limit is not None:
                reason = f"that is outside {self}; give it every grade that can occur"
                refuse_targets(y, beyond(y, limit), first_row, reason)

    def settle(self, output: Tensor, targets: Iterable[Tensor]) -> Self:
        seen = torch.cat([y[self.counted(y)].unique() for y in targets])
        lowest = int(seen.min()) if self.lowest is None else self.lowest
        highest = int(seen.max()) if self.highest is None else self.highest
        if not 0 < highest - lowest < _MOST_GRADES:
            raise DataError(
                f"Ordinal takes 2 to {_MOST_GRADES} grades, but y runs from {lowest} to {highest}."
            )
        return replace(self, lowest=lowest, highest=highest)

    def sites(self, output: Tensor) -> list[Site]:
        prior = dist.LogNormal(*output.new_tensor([0.0, 1.0]))
        return [Site(_SITE, (self._count - 2,), prior, "likelihood")] if self._count > 2 else []

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        gaps = values.get(_SITE, output.new_zeros(0)).unsqueeze(-2)
        cutpoints = pad(gaps.cumsum(-1), (1, 0))
        above = output.unsqueeze(-1) - (cutpoints - cutpoints.mean(-1, keepdim=True))
        # A difference of sigmoids is their product with 1 - exp(-gap), which is exact in the tails.
        ends = pad(logsigmoid(above), (1, 0)) + pad(logsigmoid(-above), (0, 1))
        return _Grades(ends + pad((-(-gaps).expm1()).log(), (1, 1)), self.lowest or 0)

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        known = y.nan_to_num(self.lowest or 0)
        return self._masked(self.distribution(output, values).log_prob(known), y)

    @property
    def _count(self) -> int:
        if self.lowest is None or self.highest is None:
            return 2
        return self.highest - self.lowest + 1


class _Grades(dist.TorchDistribution):
    """A categorical distribution whose labels start at `lowest`."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    has_enumerate_support = True

    def __init__(self, logits: Tensor, lowest: int) -> None:
        self._base, self._lowest = dist.Categorical(logits=logits, validate_args=False), lowest
        super().__init__(self._base.batch_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.integer_interval(self._lowest, self._lowest + self._base._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return (self._base.probs * self._steps).sum(-1) + self._lowest

    @property
    def variance(self) -> Tensor:
        gaps = self._steps + self._lowest - self.mean[..., None]
        return (self._base.probs * gaps.square()).sum(-1)

    @property
    def _steps(self) -> Tensor:
        return torch.arange(self._base._num_events, device=self._base.logits.device)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_Grades":
        return _Grades(self._base.logits.expand(*batch_shape, -1), self._lowest)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._grades(self._base.sample(torch.Size(sample_shape)))

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._grades(self._base.enumerate_support(expand))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._base.log_prob(value - self._lowest)

    def _grades(self, labels: Tensor) -> Tensor:
        return labels.to(self._base.logits) + self._lowest
