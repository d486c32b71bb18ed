"""A user's distribution as a plain table, and on another dtype or device."""

import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Distribution, Transform

from pyrobnn.errors import FormatError, SettingError
from pyrobnn.settings import check_choice, check_keys

# A file can name only these, so it never causes an import.
_FAMILIES: dict[str, Any] = {
    name: family
    for name, family in vars(dist).items()
    if isinstance(family, type) and issubclass(family, Distribution)
}


class _Mixture(dist.MixtureSameFamily):
    """A mixture with its components' support; `biject_to` does not know torch's own."""

    @property
    def support(self) -> Any:
        return self.component_distribution.support


def cast(value: Any, like: Tensor) -> Any:
    """Copy a distribution, with its tensors in the dtype and on the device of `like`."""
    if isinstance(value, Tensor):
        return value.detach().to(like if value.is_floating_point() else like.device)
    if type(value) in (list, tuple):
        return type(value)(cast(item, like) for item in value)
    if isinstance(value, Distribution | Transform):
        copy = object.__new__(
            _Mixture if type(value) in dist.MixtureSameFamily.__mro__ else type(value)
        )
        vars(copy).update({name: cast(item, like) for name, item in vars(value).items()})
        return copy
    return None if isinstance(value, weakref.ref) else value  # a transform's cached inverse


def declare_distribution(distribution: Distribution) -> dict[str, Any]:
    """Return `{"family": name, **arguments}`, which `build_distribution` reverses."""
    name = type(distribution).__name__
    family = _FAMILIES.get(name)
    refusal = FormatError(
        f"IID({name}) cannot be written to a file, which holds only Pyro's own families with "
        f"numbers or other such distributions as arguments. Keep posterior.weights(n) instead."
    )
    if family is None or type(distribution) not in family.__mro__:
        raise refusal
    table: dict[str, Any] = {"family": name}
    for argument in _arguments(family):
        if argument == "logits" and "probs" in table:
            continue
        value = getattr(distribution, argument, None)
        if isinstance(value, Distribution):
            table[argument] = declare_distribution(value)
        elif isinstance(value, Tensor | float | int):
            table[argument] = value.tolist() if isinstance(value, Tensor) else value
        else:
            raise refusal
    return table


def build_distribution(table: Mapping[str, Any]) -> Distribution:
    """Construct the distribution of `pyro.distributions` that a table declares, in float64."""
    if not isinstance(table.get("family"), str):
        raise SettingError("A distribution needs the key 'family', such as family = 'Laplace'.")
    check_choice("The distribution's 'family'", table["family"], _FAMILIES)
    family = _FAMILIES[table["family"]]
    given = {key: value for key, value in table.items() if key != "family"}
    check_keys(given, _arguments(family), f"the distribution {table['family']}")
    try:
        arguments = {
            key: build_distribution(value)
            if isinstance(value, Mapping)
            else torch.tensor(value, dtype=torch.float64)
            for key, value in given.items()
        }
        return family(**arguments, validate_args=True)
    except SettingError:
        raise
    except (TypeError, ValueError, RuntimeError, AssertionError, AttributeError) as error:
        raise SettingError(f"{table['family']} cannot take {given}: {error}") from None


def _arguments(family: Any) -> list[str]:
    names = list(inspect.signature(family.__init__).parameters)[1:]
    return [name for name in names if name != "validate_args"]
