"""A network with priors on its weights, as a part of any Pyro model."""

import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import pyro
import torch
from pyro.poutine.messenger import block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.runtime import effectful
from torch import Tensor, nn

from pyrobnn.data.inputs.arguments import Inputs, as_inputs, cast_floats, map_inputs, num_rows, take
from pyrobnn.errors import DataError
from pyrobnn.models.display import Printed, Summary, describe
from pyrobnn.models.plan import LastLayer, Plan, Priors, make_plan
from pyrobnn.models.priors.deterministic import Frozen, Point
from pyrobnn.models.priors.isotropic import Isotropic
from pyrobnn.models.priors.learned import load_inherited
from pyrobnn.models.sites import Site, Values
from pyrobnn.network import Block, Network, find_blocks
from pyrobnn.network.copying import COMPILED
from pyrobnn.network.derivatives import check_derivatives, choose_path
from pyrobnn.network.probe import Probe, last_layers, probe_network
from pyrobnn.network.switches import check_device
from pyrobnn.settings import check

_STATISTICS = (".running_mean", ".running_var")  # which draws from elsewhere may each have
_PARTICLES = ("num_particles_vectorized", "_num_predictive_samples")  # Pyro's plates of draws


class RandomNetwork(Printed):
    """A network that samples its weights when a Pyro model calls it, and returns its output.

        effect = RandomNetwork(MLP(3, 1), name="effect")

        def model(x, y=None):
            noise = pyro.sample("noise", HalfNormal(1.0))
            with pyro.plate("rows", len(x)):
                pyro.sample("y", Normal(effect(x).squeeze(-1), noise), obs=y)

    Its sites are those of its priors, under the prefix `name`, as in "effect.output.weight". They
    stay outside a plate over its input's rows. `Point()` weights are `pyro.param` sites.

    Args:
        net: Any module. This works on a copy, in evaluation mode.
        prior: One prior, `LastLayer(prior)`, or a dict from glob patterns over module or
            parameter names to priors, where the first match wins. Parameters with
            `requires_grad=False` are `Frozen()` unless a pattern other than "*" picks them, or
            the whole network is so marked. Of a peft model, that is all but the adapters.
        name: The prefix. Each network of a model needs its own.

    Attributes:
        plan: The prior of each block of weights; printing shows it.
    """

    def __init__(
        self,
        net: nn.Module,
        prior: Priors = Isotropic(),  # noqa: B008 (immutable)
        *,
        name: str = "net",
    ) -> None:
        check("name", name, str)
        self.network, self.name, self._store_prefix = Network(net), name, name
        fixed = {
            key.replace(f"{COMPILED}.", "")
            for key, weight in net.named_parameters()
            if not weight.requires_grad
        }
        self._fixed = fixed if len(fixed) < len(self.network.weights) else set()
        if self.network.has_adapters:
            self._fixed = set(self.network.base.names)
        self._last_layer = prior if isinstance(prior, LastLayer) else None
        blocks = find_blocks(self.network.template)
        self.plan: Plan = make_plan(blocks, prior, self.network.weights, self._fixed)
        load_inherited(self.network.template, self.plan)
        self._refine()

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        """Sample the weights, and return the output for the network's own arguments."""
        source = _in_use(self, name=self.name)
        x = source._arguments(args, kwargs)
        source._prepare(x)
        rows = num_rows(x)

        def is_over_rows(handler: object) -> bool:
            is_plate = isinstance(handler, PlateMessenger) and handler.name not in _PARTICLES
            return is_plate and handler.subsample_size == rows  # type: ignore[attr-defined]

        with block_messengers(is_over_rows):
            weights, lead = source._draw()
        return source._run(weights, lead, source._checked(x))

    def sample(self) -> Callable[..., Tensor]:
        """Sample the weights, and return the network as a function to call several times."""
        source = _in_use(self, name=self.name)
        weights, lead = source._draw()

        def function(*args: Any, **kwargs: Any) -> Tensor:
            return source._run(weights, lead, source._checked(source._arguments(args, kwargs)))

        return function

    def site_name(self, name: str) -> str:
        """Put the prefix before a site's name."""
        return f"{self.name}.{name}" if self.name else name

    def random_blocks(self) -> list[Block]:
        """List the blocks that are neither `Point()` nor `Frozen()`."""
        return [b for b, prior in self.plan.items() if not isinstance(prior, Point | Frozen)]

    @property
    def num_random(self) -> int:
        """How many weights are random."""
        return sum(block.size for block in self.random_blocks())

    def frozen_modules(self) -> set[str]:
        """Name the layers that hold a `Frozen()` parameter."""
        return {block.module for block, prior in self.plan.items() if isinstance(prior, Frozen)}

    def point_names(self) -> list[str]:
        """List the parameters that are `Point()`."""
        blocks = (block for block, prior in self.plan.items() if isinstance(prior, Point))
        return [name for block in blocks for name in block.shapes]

    def free_names(self) -> list[str]:
        """List the parameters that are not `Frozen()`."""
        blocks = (block for block, prior in self.plan.items() if not isinstance(prior, Frozen))
        return [name for block in blocks for name in block.shapes]

    def sites(self) -> list[Site]:
        """List the priors' sites, without the prefix."""
        like = self.network.like
        return [site for block, prior in self.plan.items() for site in prior.sites(block, like)]

    def weights(self, values: Mapping[str, Tensor], *, factored: bool = False) -> dict[str, Tensor]:
        """Assemble the parameters that `values`, sites or parameters by name, determine.

        With `factored`, the result is only for calling `network`: a weight may come as factors.
        """
        weights = {}
        for block, prior in self.plan.items():
            if block.weight in values and not isinstance(prior, Frozen):
                weights.update({name: values[name] for name in block.shapes})
            elif not isinstance(prior, Point | Frozen):
                weights.update((prior.factored if factored else prior.assemble)(block, values))
        weights.update({n: v for n, v in values.items() if n.endswith(_STATISTICS)})
        return weights

    def stored(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return what a stored draw keeps: the sites, or the weights where a prior merges."""
        kept, like = dict(values), next(iter(values.values()), None)
        for block, prior in self.plan.items():
            if prior.merges and like is not None:
                for site in prior.sites(block, like):
                    del kept[site.name]
                kept.update(prior.assemble(block, values))
        return kept

    def initialize(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return values of the priors' sites that assemble to `weights`."""
        starts = (self.plan[block].initialize(block, weights) for block in self.random_blocks())
        return {name: value for start in starts for name, value in start.items()}

    def for_trained(self) -> Self:
        """Return a model whose priors start a fit as near to the given weights as they can."""
        return self.replace(plan={block: prior.for_trained() for block, prior in self.plan.items()})

    def with_weights(self, weights: Mapping[str, Tensor]) -> Self:
        """Return a model whose own copy of the network holds these parameters and buffers."""
        return self.replace(network=self.network.holding(weights))

    def on_device(self, device: torch.device | str | None) -> Self:
        """Return a model whose own copy of the network is on `device`; this one for `None`."""
        if device is None:
            return self
        check_device(device)
        return self.replace(network=self.network.holding({}, torch.device(device)))

    def with_stored_points(self) -> Self:
        """Return a model that holds whatever `Point()` weights SVI left in Pyro's store."""
        store = pyro.get_param_store()
        keys = {name: f"{self._store_prefix}.{name}" for name in self.point_names()}
        stored = {name: store[key] for name, key in keys.items() if key in store}
        return self.with_weights(stored) if stored else self

    def _find_last_layer(self, x: Inputs, probe: Probe) -> None:
        if self._last_layer is not None:
            blocks, weights = find_blocks(self.network.template), self.network.weights
            last = last_layers(self.network, x, probe)
            self.plan = make_plan(blocks, self._last_layer, weights, self._fixed, last)
            self._last_layer = None
            self._refine()

    def _refine(self) -> None:
        """Put random weights, and all that a peft model trains, in full precision."""
        random = [name for block in self.random_blocks() for name in block.shapes]
        names = self.free_names() if self.network.has_adapters else random
        self.network = self.network.in_full_precision(set(names))

    def replace(self, *, network: Network | None = None, plan: Plan | None = None) -> Self:
        """Return a copy that shares with this one all that is not given."""
        other = copy.copy(self)
        other.network = network or self.network
        if plan is not None:
            other.plan, other._last_layer = plan, None
        return other

    def _summary(self) -> Summary:
        title = f"RandomNetwork({type(self.network.module).__name__}, name={self.name!r})"
        return describe(self, title)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Inputs:
        if bool(args) == bool(kwargs):
            raise DataError("Give a RandomNetwork its inputs either by position or by name.")
        x = as_inputs(kwargs or (args if len(args) > 1 else args[0]))
        return map_inputs(lambda p: cast_floats(p, self.network.dtype, self.network.device), x)

    def _prepare(self, x: Inputs) -> None:
        """Settle, on the first rows seen, how gradients are taken and what `LastLayer` means."""
        few = map_inputs(Tensor.detach, take(x, slice(2)))
        choose_path(self.network, few, self.free_names())
        if self._last_layer is not None:
            self._find_last_layer(few, probe_network(self.network, few))

    def _checked(self, x: Inputs) -> Inputs:
        """Return `x`, once the first rows seen have shown the network's gradients to be real."""
        if "checked" not in (passed := self.network.findings.passed):
            few = map_inputs(Tensor.detach, take(x, slice(2)))
            random = [name for block in self.random_blocks() for name in block.shapes]
            choose_path(self.network, few, self.free_names())
            passed["checked"] = check_derivatives(self.network, few, self.free_names(), random)
        return x

    def _draw(self) -> tuple[Values, tuple[int, ...]]:
        """Return the weights, and the axes that handlers which draw in parallel have added."""
        sites, stored, dtype = self.sites(), self.network.template.get_parameter, self.network.dtype
        values = {
            site.name: pyro.sample(
                self.site_name(site.name), site.distribution, infer={"role": site.role}
            ).to(dtype)
            for site in sites
        }
        points = {
            name: pyro.param(f"{self._store_prefix}.{name}", stored(name).detach().clone).to(dtype)
            for name in self.point_names()
        }
        lead = max((site.leading(values[site.name]) for site in sites), key=len, default=())
        for site in sites:
            value = values[site.name].reshape(site.leading(values[site.name]) + site.shape)
            values[site.name] = (
                value.expand(lead + site.shape).reshape(-1, *site.shape) if lead else value
            )
        if lead:
            points = {
                name: point.expand(math.prod(lead), *point.shape) for name, point in points.items()
            }
        return self.weights(values, factored=True) | points, lead

    def _run(self, weights: Values, lead: tuple[int, ...], x: Inputs) -> Tensor:
        return self.network.map(weights, x).unflatten(0, lead) if lead else self.network(weights, x)


@effectful(type="network")
def _in_use(network: RandomNetwork) -> RandomNetwork:
    """Let a posterior put its own copy, with the frozen weights that it saved, in its place."""
    return network
