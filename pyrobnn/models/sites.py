"""Sites: the named random variables that priors and likelihoods declare."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to

Values: TypeAlias = dict[str, Tensor]
Role = Literal["weight", "factor", "white", "expansion", "scale", "likelihood"]


@dataclass(frozen=True)
class Site:
    """A tensor whose entries are independent draws from one distribution.

    Sites never depend on each other: a hierarchy is written in its non-centred form. So the log
    prior is a plain sum, which samplers evaluate without tracing.

    Attributes:
        name: The name in Pyro traces and in `Posterior.sample`.
        shape: The tensor's shape.
        entry: The distribution of one entry.
        role: What the site is for; a sampler may treat roles differently.
        point: Whether VI keeps one value of it, as MAP would, in place of a distribution.
    """

    name: str
    shape: tuple[int, ...]
    entry: torch.distributions.Distribution
    role: Role = "weight"
    point: bool = False

    @property
    def distribution(self) -> dist.Distribution:
        """The distribution of the whole tensor, as one event."""
        return dist.Independent(self.entry.expand(torch.Size(self.shape)), len(self.shape))

    def leading(self, value: Tensor) -> tuple[int, ...]:
        """Return a value's axes of parallel draws, without the place kept for the data plate."""
        lead = tuple(value.shape[: value.ndim - len(self.shape)])
        return lead[:-1] if lead[-1:] == (1,) else lead

    @property
    def transform(self) -> Transform:
        """The map from the real numbers onto the support."""
        if isinstance(self.entry, torch.distributions.LogNormal):
            return torch.distributions.ExpTransform()
        return biject_to(self.entry.support)

    @property
    def normal(self) -> torch.distributions.Normal | None:
        """An entry's distribution before `transform`, where that is a normal."""
        log_normal = isinstance(self.entry, torch.distributions.LogNormal)
        base = self.entry.base_dist if log_normal else self.entry  # type: ignore[attr-defined]
        return base if isinstance(base, torch.distributions.Normal) else None


def normal_site(
    name: str, shape: tuple[int, ...], scale: float, like: Tensor, role: Role = "weight"
) -> Site:
    """Return a site with N(0, scale²) entries, in the dtype and on the device of `like`."""
    return Site(name, shape, dist.Normal(like.new_zeros(()), like.new_full((), scale)), role)
