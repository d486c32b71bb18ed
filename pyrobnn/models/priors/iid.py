"""Independent weights from any distribution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, biject_to

from pyrobnn.errors import SettingError
from pyrobnn.models.distributions import build_distribution, cast, declare_distribution
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.sites import Site
from pyrobnn.network import Block

_MARGIN = 1e-3  # how far inside a bound a weight of 0 starts


@dataclass(frozen=True)
class IID(Prior):
    """Every weight and bias is an independent draw from `distribution`, whatever the layer's width.

    Weights of the network that lie outside the support start just inside it.

    Attributes:
        distribution: A continuous Pyro or torch distribution of one number, such as
            `StudentT(3, 0, 0.1)`; it follows the network's dtype and device. Or its table, as in
            TOML: `{"family": "StudentT", "df": 3, "scale": 0.1}`.
    """

    distribution: Any

    def __post_init__(self) -> None:
        if isinstance(self.distribution, Mapping):
            object.__setattr__(self, "distribution", build_distribution(self.distribution))
        given = self.distribution
        if not isinstance(given, Distribution):
            raise SettingError(
                f"IID takes a distribution such as pyro.distributions.Laplace(0.0, 0.1), not "
                f"{given!r}."
            )
        if given.batch_shape or given.event_shape:
            raise SettingError(
                f"IID takes the distribution of one number, but {given} has the shape "
                f"{tuple(given.batch_shape + given.event_shape)}."
            )
        try:
            converted = cast(given, torch.zeros(()))
            converted.log_prob(biject_to(converted.support)(torch.zeros(())))
        except NotImplementedError:
            raise SettingError(
                f"IID needs a continuous distribution with a log_prob, and {given} is not one."
            ) from None

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        entry = cast(self.distribution, like)
        return [Site(name, shape, entry) for name, shape in block.shapes.items()]

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        support = cast(self.distribution, weights[block.weight]).support
        low, high = (getattr(support, f"{side}_bound", None) for side in ("lower", "upper"))
        return {name: _inside(weights[name], low, high) for name in block.shapes}

    def describe(self, block: Block) -> str:
        return f"IID({' '.join(str(self.distribution).split())})"

    def declaration(self) -> dict[str, Any]:
        """Return the table that rebuilds this prior."""
        return {
            "type": type(self).__name__,
            "distribution": declare_distribution(self.distribution),
        }


def _inside(weight: Tensor, low: Any, high: Any) -> Tensor:
    """Move the entries that are not strictly between the bounds, keeping them distinct."""
    if low is not None and high is not None:
        middle, half = (low + high) / 2, (high - low) / 2
        moved = middle + 0.9 * half * weight / weight.abs().max().clamp_min(half)
        return weight.where((weight > low) & (weight < high), moved)
    if low is not None:
        return weight.where(weight > low, low + weight.abs() + _MARGIN * max(1, abs(low)))
    if high is not None:
        return weight.where(weight < high, high - weight.abs() - _MARGIN * max(1, abs(high)))
    return weight
