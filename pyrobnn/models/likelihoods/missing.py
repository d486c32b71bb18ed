"""Regression targets of which some are missing."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import partial

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.errors import SettingError
from pyrobnn.models.likelihoods.base import Likelihood, check_known
from pyrobnn.models.likelihoods.weighting import Reweighted


@dataclass(frozen=True, repr=False)
class MayIgnoreNaN(Likelihood):
    """A likelihood that can leave NaN targets out, which is right if they are missing at random."""

    ignore_nan: bool = field(default=False, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.ignore_nan, bool):
            raise SettingError(f"ignore_nan must be True or False, not {self.ignore_nan!r}.")

    def __repr__(self) -> str:
        shown = [one.name for one in fields(self) if one.repr] + ["ignore_nan"] * self.ignore_nan
        return f"{type(self).__name__}({', '.join(f'{n}={getattr(self, n)!r}' for n in shown)})"

    def check_known(self, y: Tensor, first_row: int = 0) -> None:
        remedy = f"Drop such rows, or leave them out with {type(self).__name__}(ignore_nan=True)."
        check_known(y, first_row, remedy, self.ignore_nan)

    def counted(self, y: Tensor) -> Tensor:
        return ~y.isnan()

    def hidden(self, output: Tensor, y: Tensor) -> Tensor:
        copies = output[0].numel() // y[0].numel()  # such as the means and then the noise terms
        return output.where(torch.cat([self.counted(y)] * copies, -1), 0)

    def observing(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]
    ) -> tuple[dist.Distribution, Tensor]:
        plain = self.distribution(output, values)
        if not self.ignore_nan:
            return plain, y
        return Reweighted(plain, partial(self.log_prob, output, values=values)), y

    def _filled(self, y: Tensor) -> Tensor:
        """Put zeros in the gaps, since a NaN would reach autograd even through `_masked`."""
        return y.nan_to_num(0) if self.ignore_nan else y

    def _masked(self, entries: Tensor, y: Tensor) -> Tensor:
        return entries.masked_fill(y.isnan(), 0) if self.ignore_nan else entries
