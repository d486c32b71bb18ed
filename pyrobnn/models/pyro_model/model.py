"""A Pyro model with the face of a `BNN`, so that methods and posteriors need know no other."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrobnn.data.inputs.arguments import Inputs, call_with
from pyrobnn.errors import IncompatibleError
from pyrobnn.models.bnn import BNN
from pyrobnn.models.display import Summary
from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.deterministic import Point
from pyrobnn.models.pyro_model.program import LATENTS, POINTS, Conditioned, Program
from pyrobnn.models.pyro_model.tracing import Holding
from pyrobnn.models.sites import Site, Values
from pyrobnn.network import Block
from pyrobnn.network.derivatives import FAILURES
from pyrobnn.network.probe import Probe, probe_network


@dataclass(frozen=True)
class Joint(Prior):
    """Stands for a Pyro model's own prior over its flat vector, which only a trace can evaluate.

    Attributes:
        check: That prior's log density at the start, by which a checkpoint knows the model.
    """

    check: str = ""

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return [Site(block.weight, block.shape, dist.ImproperUniform(constraints.real, (), ()))]


class PyroModel(BNN):
    """What `fit` makes of a Pyro model.

    Its network is `Conditioned`, whose output holds the arguments of the observed site's
    distribution, and its likelihood rebuilds that distribution from them.
    """

    def __init__(
        self, program: Program, start: Values, likelihood: Likelihood, check: str = ""
    ) -> None:
        priors = {LATENTS: Joint(check), POINTS: Point()}
        priors = {name: priors[name] for name in program.layouts}
        super().__init__(Conditioned(program, start), priors, likelihood=likelihood)

    @property
    def conditioned(self) -> Conditioned:
        """The network's module."""
        return self.network.template  # type: ignore[return-value]

    @property
    def program(self) -> Program:
        """The user's model, and what is known of it."""
        return self.conditioned.program

    def __call__(self, x: Any, y: Any = None, num_data: int | None = None) -> Tensor:
        """Be a model of the flat vector alone, as `VI` gives it to one of Pyro's guides."""
        weights = self._draw()[0]
        prior, likelihood = self.program.log_densities(self.conditioned.free(weights), x, y)
        density = dist.Unit(prior)
        pyro.sample("prior", density, obs=prior.new_empty(0), infer={"role": "prior"})
        pyro.factor("obs", likelihood * ((num_data or len(y)) / len(y)))
        return y

    def named(self, values: Values) -> Values:
        if LATENTS not in values:  # a mixture's members have named their own
            return values

        def one(latents: Tensor) -> Values:
            return self.program.values(self.conditioned.free({LATENTS: latents}))

        latents = values[LATENTS].to(self.network.device)
        try:
            return torch.vmap(one)(latents)
        except FAILURES:  # the model branches on its values, or a layer cannot be mapped
            each = [one(row) for row in latents]
            return {name: torch.stack([draw[name] for draw in each]) for name in each[0]}

    def parameters(self, values: Values) -> Values:
        variables = self.program.variables
        return {n: v for n, v in self.named(values).items() if variables[n].dims is not None}

    def is_identified(self, name: str) -> bool:
        variable = self.program.variables.get(name)
        return variable is None or variable.role != "weight"

    def traceable(self) -> Callable[..., Any]:
        program = self.program
        params = program.trace(self.conditioned.free({}), program.example).params

        def model(x: Inputs, y: Tensor) -> Any:
            with Holding(program.networks, params):
                return call_with(partial(program.function, y=y.to(self.network.dtype)), x)

        return model

    def require_network(self, what: str) -> None:
        raise IncompatibleError(
            f"{what} needs a BNN, and this is a Pyro model. post.sample(n) gives draws of all its "
            f"sites, which pyro.infer.Predictive takes."
        )

    def bind(self, x: Inputs, y: Tensor) -> tuple[BNN, Probe]:
        model, probe = super().bind(x, y)
        return model, self._with_costs(probe)

    def probe(self, x: Inputs) -> Probe:
        return self._with_costs(probe_network(self.network, x))

    def _with_costs(self, probe: Probe) -> Probe:
        """Add the layers' costs, which hooks on the network's one module cannot see."""
        program = self.program
        shapes = [variable.shape for variable in program.variables.values()]
        shapes += [
            tuple(w.shape) for n in program.networks.values() for w in n.network.weights.values()
        ]
        matrices = {shape for shape in shapes if len(shape) > 1}
        return replace(
            probe,
            activations=probe.activations + 2 * sum(shape[0] for shape in matrices),
            multiplications=probe.multiplications + sum(map(math.prod, matrices)),
        )

    def _promote(self, x: Inputs) -> Inputs:
        return x

    def _summary(self) -> Summary:
        program = self.program
        prefixes = tuple(f"{name}." for name in program.networks)
        rows = [
            (name, "×".join(map(str, variable.shape)) or "scalar", variable.prior)
            for name, variable in program.variables.items()
            if not name.startswith(prefixes)
        ]
        name = getattr(program.function, "__name__", type(program.function).__name__)
        title = f"Pyro model {name}: {program.observed!r} is {self.likelihood}"
        parts = [network._summary() for network in program.networks.values()]
        return Summary(title, table=[("site", "shape", "prior"), *rows] * bool(rows), parts=parts)
