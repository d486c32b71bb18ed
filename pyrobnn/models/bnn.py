"""The model: a network, priors on its weights and a likelihood."""

import copy
import itertools
from collections.abc import Mapping
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyrobnn.data.inputs import Inputs, as_inputs, as_tensor, map_inputs, num_rows, place, take
from pyrobnn.data.provenance import Provenance
from pyrobnn.data.rows import Rows
from pyrobnn.errors import DataError, IncompatibleError, SettingError
from pyrobnn.models.display import Printed, Summary, describe
from pyrobnn.models.likelihoods import Likelihood
from pyrobnn.models.plan import LastLayer, Plan, Priors, make_plan
from pyrobnn.models.priors import Frozen, Isotropic, Point
from pyrobnn.models.priors.learned import load_inherited
from pyrobnn.models.sites import Site
from pyrobnn.network import Block, Network, find_blocks
from pyrobnn.network.functional import check_device
from pyrobnn.network.probe import Probe, probe

_serial = itertools.count()


class BNN(Printed):
    """A Bayesian neural network, and a Pyro model called as `model(x, y=None, num_data=None)`.

    The trace has the priors' sites (named after the parameters, for `Isotropic`), the
    likelihood's ("noise_scale"), the network's "output" when `y` is left out, and "obs" in the
    plate "data". With `num_data`, the batch's likelihood is scaled up to that many rows.

    Args:
        net: Any module. The model works on a copy, in evaluation mode.
        prior: One prior, `LastLayer(prior)`, or a dict from glob patterns over module or
            parameter names to priors, where the first match wins. Parameters with
            `requires_grad=False` are `Frozen()` unless a pattern other than "*" picks them, or
            the whole network is so marked.
        likelihood: Such as `Gaussian()`, `Poisson()` or `Categorical()`, or one of your own.

    Attributes:
        plan: The prior of each block of weights; `print(model)` shows it.
    """

    def __init__(
        self,
        net: nn.Module,
        prior: Priors = Isotropic(),  # noqa: B008 (immutable)
        *,
        likelihood: Likelihood,
    ) -> None:
        if not isinstance(likelihood, Likelihood):
            raise SettingError(
                f"likelihood must be Gaussian(), Categorical() or the like, not {likelihood!r}."
            )
        self.network = Network(net)
        self.likelihood = likelihood
        fixed = {name for name, weight in net.named_parameters() if not weight.requires_grad}
        self._fixed = fixed if len(fixed) < len(self.network.weights) else set()
        self._last_layer = prior if isinstance(prior, LastLayer) else None
        blocks = find_blocks(self.network.module)
        self.plan: Plan = make_plan(blocks, prior, self.network.weights, self._fixed)
        self.provenance: Provenance | None = None  # in a posterior's model, the rows behind it
        load_inherited(self.network.module, self.plan)
        self._store_prefix = f"bnn{next(_serial)}"  # Pyro's parameter store is process-wide

    def __call__(self, x: Any, y: Any = None, num_data: int | None = None) -> Tensor:
        x = self.inputs(x)
        if self._last_layer is not None:
            self._find_last_layer(probe(self.network, take(x, slice(2))))
        values = {
            site.name: pyro.sample(site.name, site.distribution, infer={"role": site.role})  # type: ignore[typeddict-unknown-key]
            for site in self.sites()
        }
        own = self.network.weights
        points = {
            name: pyro.param(f"{self._store_prefix}.{name}", own[name].clone)
            for name in self.point_names()
        }
        # Handlers that draw in parallel add leading axes, which the network must be mapped over.
        lead = max(
            (_leading(values[site.name], site) for site in self.sites()), key=len, default=()
        )
        for site in self.sites():
            value = values[site.name]
            value = value.reshape(_leading(value, site) + site.shape)
            values[site.name] = (
                value.expand(lead + site.shape).reshape(-1, *site.shape) if lead else value
            )
        if lead:
            count = len(next(iter(values.values())))
            points = {name: point.expand(count, *point.shape) for name, point in points.items()}
            outputs = self.network.map(self.weights(values, factored=True) | points, x)
            one, output = outputs[0], outputs.reshape(*lead, *outputs.shape[1:])
        else:
            one = output = self.network(self.weights(values, factored=True) | points, x)

        if y is not None:
            y = place(as_tensor(y, "y"), one.dtype, one.device)
            if len(y) != len(one):
                raise DataError(f"x has {len(one)} rows but y has {len(y)}.")
        likelihood = self.likelihood.resolve(one, y)
        own_values = {}
        for site in likelihood.sites(one):
            value = pyro.sample(site.name, site.distribution)
            padding = (1,) * (one.ndim - len(site.shape))
            own_values[site.name] = value.reshape(_leading(value, site) + padding + site.shape)
        entries = likelihood.distribution(output, own_values)
        event_dim = len(likelihood.target_shape(one))
        total = len(one) if num_data is None else num_data
        if total < len(one):
            raise DataError(f"num_data is {total}, but the batch alone has {len(one)} rows.")
        with pyro.plate("data", len(one), dim=-1), pyro.poutine.scale(scale=total / len(one)):
            if y is None:
                pyro.deterministic("output", output, event_dim=one.ndim - 1)
            observed = None if y is None else likelihood.align(one, y)
            return pyro.sample("obs", entries.to_event(event_dim), obs=observed)

    def random_blocks(self) -> list[Block]:
        """List the blocks that are neither `Point()` nor `Frozen()`."""
        return [b for b, prior in self.plan.items() if not isinstance(prior, Point | Frozen)]

    @property
    def num_random(self) -> int:
        """How many weights are random."""
        return sum(block.size for block in self.random_blocks())

    def open_blocks(self) -> list[Block]:
        """List the random blocks whose prior scale is left out, and so may be tuned."""
        return [block for block, prior in self.plan.items() if prior == Isotropic()]

    def is_open_classifier(self) -> bool:
        """Tell whether this is a classifier with every prior scale left out."""
        classifies = self.likelihood.task == "classification"
        return classifies and self.open_blocks() == self.random_blocks()

    def frozen_modules(self) -> set[str]:
        """Name the layers that hold a `Frozen()` parameter."""
        return {block.module for block, prior in self.plan.items() if isinstance(prior, Frozen)}

    def only_head_is_random(self, found: Probe) -> bool:
        """Tell whether all random weights lie in a final linear layer, and nowhere else."""
        blocks = self.random_blocks()
        return bool(found.head and blocks) and all(
            b.module == found.head and not b.aliases for b in blocks
        )

    def point_names(self) -> list[str]:
        """List the parameters that are `Point()`."""
        blocks = (block for block, prior in self.plan.items() if isinstance(prior, Point))
        return [name for block in blocks for name in block.shapes]

    def sites(self) -> list[Site]:
        """List the priors' sites. The likelihood's depend on the output's shape."""
        like = next(self.network.module.parameters())
        sites = [site for block, prior in self.plan.items() for site in prior.sites(block, like)]
        for site in sites:
            if site.name in ("obs", "data", "output", "noise_scale"):
                raise IncompatibleError(f"The model needs the name {site.name!r} for itself.")
        return sites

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

    def inputs(self, x: Any) -> Inputs:
        """Convert `x` to tensors on the network's device, in its dtype."""
        dtype, device = self.network.dtype, self.network.device
        return self._promote(map_inputs(lambda part: place(part, dtype, device), as_inputs(x)))

    def rows(self, data: Any) -> Rows:
        """Wrap labelled data so that its batches suit the network."""
        if isinstance(data, Rows):
            return data
        network = self.network
        return Rows(data, dtype=network.dtype, device=network.device, convert=self._promote)

    def bind(self, x: Inputs, y: Tensor) -> tuple["BNN", Probe]:
        """Return a copy with all that depends on the data settled, given a few rows of it."""
        found = probe(self.network, x)
        model = self.replace(likelihood=self.likelihood.resolve(found.output, y))
        model._find_last_layer(found)
        return model, found

    def replace(
        self,
        *,
        network: Network | None = None,
        plan: Plan | None = None,
        likelihood: Likelihood | None = None,
    ) -> "BNN":
        """Return a model that shares with this one all that is not given."""
        model = copy.copy(self)
        model.network = network or self.network
        model.likelihood = likelihood or self.likelihood
        model._store_prefix = f"bnn{next(_serial)}"
        if plan is not None:
            model.plan, model._last_layer = plan, None
        return model

    def with_weights(self, weights: Mapping[str, Tensor]) -> "BNN":
        """Return a model whose own copy of the network holds these parameters and buffers."""
        network = Network(self.network.module)
        module = network.module
        for name, own in itertools.chain(module.named_parameters(), module.named_buffers()):
            if name in weights:
                own.detach().copy_(weights[name].detach())
        return self.replace(network=network)

    def for_trained(self) -> "BNN":
        """Return a model whose priors start a fit as near to the given weights as they can."""
        return self.replace(plan={block: prior.for_trained() for block, prior in self.plan.items()})

    def on_device(self, device: torch.device | str | None) -> "BNN":
        """Return a model whose own copy of the network is on `device`; this one for `None`."""
        if device is None:
            return self
        check_device(device)
        return self.replace(network=Network(Network(self.network.module).module.to(device)))

    def with_stored_points(self) -> "BNN":
        """Return a model that holds whatever `Point()` weights SVI left in Pyro's store."""
        store = pyro.get_param_store()
        keys = {name: f"{self._store_prefix}.{name}" for name in self.point_names()}
        stored = {name: store[key] for name, key in keys.items() if key in store}
        return self.with_weights(stored) if stored else self

    def _summary(self) -> Summary:
        return describe(self)

    def _find_last_layer(self, found: Probe) -> None:
        if self._last_layer is not None:
            blocks, weights = find_blocks(self.network.module), self.network.weights
            self.plan = make_plan(blocks, self._last_layer, weights, self._fixed, found.last_layer)
            self._last_layer = None

    def _promote(self, x: Inputs) -> Inputs:
        """Turn a table of whole numbers into floats, unless the network takes them as indices."""
        if isinstance(x, Tensor) and not x.is_floating_point() and num_rows(x):
            if any(
                isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in self.network.module.modules()
            ):
                return x
            try:
                with torch.no_grad():
                    self.network({}, x[:2])
            except RuntimeError:
                return x.to(self.network.dtype)
        return x


def _leading(value: Tensor, site: Site) -> tuple[int, ...]:
    """Return a value's axes of parallel draws, without the place kept for the data plate."""
    lead = tuple(value.shape[: value.ndim - len(site.shape)])
    return lead[:-1] if lead[-1:] == (1,) else lead
