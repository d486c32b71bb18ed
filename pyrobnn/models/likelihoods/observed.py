"""The likelihood of a Pyro model: the family of its observed site, with arguments for each row."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import transform_to

from pyrobnn.models.likelihoods.base import Likelihood, refuse_targets
from pyrobnn.models.likelihoods.classes import Bernoulli, Categorical

_LEVELS = ("loc", "logits", "rate")  # these come first, where a forecast adds its drift
_SAME = {"probs": "logits", "gate": "gate_logits"}


@dataclass(frozen=True, repr=False)
class Observed(Likelihood):
    """y ~ family(**arguments), with the arguments along the output's last axis.

    Each is mapped onto the real line, a scale by its logarithm, so that outputs can be linearised.
    """

    family: Any

    def __repr__(self) -> str:
        return self.family.__name__

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return (*output.shape[1:-1], 1)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        if "total_count" in _arguments(self.family):  # a bound that differs from row to row
            refuse_targets(y, (y < 0) | (y % 1 != 0), first_row, f"{self} allows only counts")
        else:
            super().check(output, y, first_row)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        parts = zip(_arguments(self.family).items(), output.split(1, -1), strict=True)
        return self.family(
            **{
                name: part.detach().round() if bounds.is_discrete else transform_to(bounds)(part)
                for (name, bounds), part in parts
            }
        )


class ObservedNormal(Observed):
    """The normal family, whose mixtures have closed forms."""

    def mean_and_noise(self, output: Tensor, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Split an output into the means and the standard deviations."""
        return output[..., :1], output[..., 1:].exp()


def likelihood_of(distribution: Any) -> Likelihood:
    """Return the likelihood that takes `as_output` of an observed site's distribution."""
    entries = innermost(distribution)
    if isinstance(entries, torch.distributions.Categorical):
        return Categorical(class_dim=-1)
    if isinstance(entries, torch.distributions.Bernoulli):
        return Bernoulli()
    is_normal = type(entries) in (dist.Normal, torch.distributions.Normal)
    return (ObservedNormal if is_normal else Observed)(type(entries))


def as_output(distribution: Any, shape: tuple[int, ...]) -> Tensor:
    """Return the arguments of a distribution over targets of `shape`: (*shape, arguments)."""
    entries = innermost(distribution)
    if isinstance(entries, torch.distributions.Categorical):
        return entries.logits.expand(*shape, -1)
    if isinstance(entries, torch.distributions.Bernoulli):
        return entries.logits.expand(shape).reshape(*shape, *[1] * (len(shape) == 1))
    parts = []
    for name, bounds in _arguments(type(entries)).items():
        value = getattr(entries, name)
        parts.append(
            (value if bounds.is_discrete else transform_to(bounds).inv(value)).expand(shape)
        )
    return torch.stack(parts, -1)


def innermost(distribution: Any) -> Any:
    """Return the distribution inside any `to_event` and `expand`."""
    while isinstance(distribution, torch.distributions.Independent | ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _arguments(family: type) -> dict[str, Any]:
    """Return the constraint of each argument that the family is rebuilt from."""
    known = getattr(family, "arg_constraints", {})
    names = [
        n for n in inspect.signature(family).parameters if isinstance(known, dict) and n in known
    ]
    names = [name for name in names if _SAME.get(name) not in names]
    return {name: known[name] for name in sorted(names, key=lambda name: name not in _LEVELS)}
