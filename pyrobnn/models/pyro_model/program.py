"""A Pyro model as a function of one flat vector."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Transform, biject_to

from pyrobnn.data.inputs.arguments import Inputs, num_rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.models.likelihoods.observed import as_output
from pyrobnn.models.pyro_model.tracing import Trace
from pyrobnn.models.random_network import RandomNetwork
from pyrobnn.models.sites import Values
from pyrobnn.network import Layout
from pyrobnn.network.initialization import fresh_weights

LATENTS, POINTS = "(latents)", "(points)"
"""The names of the flat vectors, which no site of a user's is likely to have."""


@dataclass(frozen=True)
class Variable:
    """A site or a parameter of a Pyro model.

    Attributes:
        shape: That of its unconstrained value.
        role: "parameter" for the user's own; "scale" if it sets the spread of other sites, so that
            the joint mode says nothing of it; "point" for `pyro.param`; "derived" for
            `pyro.deterministic`; or the role that a network's prior gives it.
        dims: The names of its value's axes, if readers should see it; else `None`.
        prior: Its distribution's name.
    """

    shape: tuple[int, ...]
    role: str
    dims: tuple[str, ...] | None = None
    prior: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Program:
    """A Pyro model, and what trial runs have shown of it. Copies of a network share it.

    Attributes:
        function: The model, called as `function(*x, y=y)`.
        observed: The site that holds the targets.
        target_shape: The shape of one row's targets.
        variables: All else that it names, in order.
        networks: Its random networks by name, with their frozen weights.
        example: Made-up inputs, on which it runs where only its sites are wanted.
        prior_draws: Of the variables that readers see, (draws, ...).
        transient: What only a running fit holds: "jitter", by how much starts differ, and
            "inputs", all its rows' if the prior depends on them.
    """

    function: Callable[..., Any]
    observed: str
    target_shape: tuple[int, ...]
    variables: dict[str, Variable]
    networks: dict[str, RandomNetwork]
    example: Inputs
    prior_draws: Values = field(default_factory=dict)
    transient: dict[str, Any] = field(default_factory=dict)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        """Where the latent sites lie in their vector, and the parameters in theirs, if any."""
        shapes: dict[str, dict[str, Any]] = {LATENTS: {}, POINTS: {}}
        for name, variable in self.variables.items():
            if variable.role != "derived":
                shapes[POINTS if variable.role == "point" else LATENTS][name] = variable.shape
        return {name: Layout(part) for name, part in shapes.items() if part}

    def trace(self, free: Mapping[str, Tensor], x: Inputs, y: Tensor | None = None) -> Trace:
        """Run the model at unconstrained values."""

        def choose(site: Any, _: Transform) -> Tensor:
            if site["name"] not in free:
                raise IncompatibleError(
                    f"The model has the site {site['name']!r} now, but had none on its first run. "
                    f"Its sites must not depend on the rows or on chance."
                )
            return free[site["name"]]

        y = None if y is None else y.to(next(iter(free.values())).dtype)  # as Bernoulli needs
        return Trace(choose, dict(self.networks), self.observed).run(self.function, x, y)

    def output(self, free: Mapping[str, Tensor], x: Inputs) -> Tensor:
        """Return the arguments of the targets' distribution, (rows, ..., arguments)."""
        site = self.trace(free, x).sites[self.observed]
        output = as_output(site["fn"], (num_rows(x), *self.target_shape))
        return output.to(next(iter(free.values())))

    def log_densities(self, free: Values, x: Inputs, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log prior of the unconstrained values, and these rows' log likelihood."""
        trace, whole = self.trace(free, x, y), self.transient.get("inputs")
        prior = trace if whole is None or num_rows(whole) == len(y) else self.trace(free, whole)
        return prior.log_prior(), trace.log_likelihood()

    def values(self, free: Mapping[str, Tensor]) -> Values:
        """Return the value of every variable but the networks' `Point()` weights."""
        trace = self.trace(free, self.example)
        found = trace.params | {name: site["value"] for name, site in trace.sites.items()}
        shown = (n for n, v in self.variables.items() if v.role != "point" or v.dims is not None)
        return {name: found[name] for name in shown}

    def entries(self, *roles: str) -> Tensor:
        """Mark the entries of the latent vector whose site has one of these roles, on the CPU."""
        layout = self.layouts[LATENTS]
        marks = {
            name: torch.full(shape, self.variables[name].role in roles)
            for name, shape in layout.shapes.items()
        }
        return layout.flatten(marks)


class Conditioned(nn.Module):
    """A program as a network, whose weights are its latent sites and its parameters.

    The unconstrained latents are center + spread · weights, so that all weights are of one size.
    """

    center: Tensor
    spread: Tensor

    def __init__(self, program: Program, start: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.program = program
        for name, layout in program.layouts.items():
            self.register_parameter(name, nn.Parameter(layout.flatten(start).detach()))
        self.register_buffer("center", torch.zeros_like(self.get_parameter(LATENTS)))
        self.register_buffer("spread", torch.ones_like(self.center))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        return self.program.output(self.free({}), kwargs or args)

    def free(self, weights: Mapping[str, Tensor]) -> Values:
        """Return the unconstrained variables at these weights, or else at its own."""
        free: Values = {}
        for name, layout in self.program.layouts.items():
            flat = weights.get(name, getattr(self, name))
            free |= layout.unflatten(self.center + self.spread * flat if name == LATENTS else flat)
        return free

    def latents(self, free: Mapping[str, Tensor]) -> Tensor:
        """Reverse `free`, for the latent sites."""
        return (self.program.layouts[LATENTS].flatten(free) - self.center) / self.spread

    def reset_parameters(self) -> None:
        """Draw a start: fresh weights for the networks, and other sites near their centres."""
        program, latents = self.program, self.get_parameter(LATENTS)
        latents.normal_().mul_(program.transient.get("jitter", 0.5))
        if POINTS in program.layouts:
            self.get_parameter(POINTS).copy_(program.transient.get("points", 0))
        free = self.free({})
        for network in program.networks.values():
            weights = fresh_weights(network.network)
            fresh = {network.site_name(name): weights[name] for name in network.point_names()}
            sites = network.initialize(weights)
            for site in network.sites():
                fresh[network.site_name(site.name)] = biject_to(site.entry.support).inv(
                    sites[site.name]
                )
            free |= {name: value.to(latents) for name, value in fresh.items()}
        latents.copy_(self.latents(free))
        if POINTS in program.layouts:
            self.get_parameter(POINTS).copy_(program.layouts[POINTS].flatten(free))
