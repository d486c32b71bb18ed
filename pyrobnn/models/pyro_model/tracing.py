"""One run of a Pyro model at given values, unseen by other handlers and by the parameter store."""

import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Self, TypeAlias

import pyro
import torch
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to

from pyrobnn.data.inputs.arguments import Inputs, call_with
from pyrobnn.errors import IncompatibleError
from pyrobnn.models.likelihoods.observed import innermost
from pyrobnn.models.random_network import RandomNetwork
from pyrobnn.models.sites import Values

_LOCK = threading.RLock()  # all threads share Pyro's stack of handlers

Choose: TypeAlias = Callable[[Any, Transform], Tensor]
"""Returns the unconstrained value of a site, given its message and the map onto its support."""


class Trace(Messenger):
    """A handler that gives each latent site and parameter a value, and keeps their messages.

    Args:
        choose: Supplies the values.
        networks: The networks to use in place of those with their names. New ones are added.
        observed: The site that holds the targets. Without them, it gets zeros.
        device: Where to move the networks that are new.

    Attributes:
        sites: The message of each `pyro.sample`, by name.
        params: The value of each `pyro.param`.
        free: The unconstrained value of each latent site and parameter, with its map.
    """

    def __init__(
        self,
        choose: Choose,
        networks: dict[str, RandomNetwork],
        observed: str,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self._choose, self._networks, self._observed = choose, networks, observed
        self._device = device
        self.sites: dict[str, Any] = {}
        self.params: Values = {}
        self.free: dict[str, tuple[Tensor, Transform]] = {}

    def run(self, model: Callable[..., Any], x: Inputs, y: Tensor | None) -> Self:
        """Call `model(*x, y=y)`."""
        with _LOCK, pyro.validation_enabled(False), self:
            before = set((store := pyro.get_param_store()).keys())
            try:
                call_with(partial(model, y=y), x)
            finally:  # a PyroModule writes to the store, whatever a handler does
                for name in store.keys() - before:
                    del store[name]
        return self

    def log_prior(self) -> Tensor:
        """Return the log density of the unconstrained latents, with any factors."""
        terms = [self._log_prob(name) for name in self.sites if name != self._observed]
        for name, (free, transform) in self.free.items():
            if name in self.sites:
                terms.append(transform.log_abs_det_jacobian(free, self.sites[name]["value"]).sum())
        return sum(terms[1:], terms[0])

    def log_likelihood(self) -> Tensor:
        """Return the log density of the targets."""
        return self._log_prob(self._observed)

    def _log_prob(self, name: str) -> Tensor:
        site = self.sites[name]
        if site["infer"].get("_deterministic"):
            return site["value"].new_zeros(())
        with _LOCK, pyro.validation_enabled(False):
            entries = site["fn"].log_prob(site["value"])
        return scale_and_mask(entries, site["scale"], site["mask"]).sum()

    def _process_message(self, msg: Any) -> None:
        name, msg["stop"] = msg["name"], True
        if msg["type"] == "network":
            if name not in self._networks:
                self._networks[name] = msg["args"][0].on_device(self._device)
            msg["value"] = self._networks[name]
        elif msg["type"] == "param":
            if name not in self.params:
                stored = pyro.get_param_store()._constraints
                bounds = stored.get(name, msg["kwargs"]["constraint"])
                self.params[name] = self._value(msg, transform_to(bounds))
            msg["value"] = self.params[name]
        elif msg["type"] == "sample" and not site_is_subsample(msg):
            if name in self.sites:
                raise IncompatibleError(
                    f"The model samples {name!r} twice. Give each RandomNetwork its own name=. To "
                    f"use one network twice, write f = network.sample(), and call f."
                )
            self.sites[name] = msg
            if msg["value"] is None and name == self._observed:
                is_label = isinstance(innermost(msg["fn"]), torch.distributions.Categorical)
                msg["value"] = torch.zeros(
                    msg["fn"].shape(), dtype=torch.long if is_label else None
                )
            elif msg["value"] is None:
                msg["value"] = self._value(msg, _onto_support(msg))

    def _value(self, msg: Any, transform: Transform) -> Tensor:
        self.free[msg["name"]] = (free := self._choose(msg, transform)), transform
        return transform(free)


class Holding(Messenger):
    """A handler that fixes a model's networks and parameters, and leaves its sites to others."""

    def __init__(self, networks: Mapping[str, RandomNetwork], params: Values) -> None:
        super().__init__()
        self._held = {"network": networks, "param": params}

    def _process_message(self, msg: Any) -> None:
        if msg["type"] in self._held:
            msg["value"], msg["stop"] = self._held[msg["type"]][msg["name"]], True


def _onto_support(site: Any) -> Transform:
    if site["fn"].support.is_discrete:
        raise IncompatibleError(
            f"The site {site['name']!r} is discrete and not observed, so it has no gradient. Sum "
            f"it out of the model; if it holds the targets, give it obs=y."
        )
    try:
        return biject_to(site["fn"].support)
    except NotImplementedError:
        raise IncompatibleError(
            f"No smooth map leads from real numbers onto the support of {site['name']!r}."
        ) from None
