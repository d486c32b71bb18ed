"""The model: a network, priors on its weights and a likelihood."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any, Self

import pyro
import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.arguments import (
    Inputs,
    as_inputs,
    cast_floats,
    map_inputs,
    num_rows,
    wants_graph,
)
from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.data.inputs.labels import Labels
from pyrobnn.data.rows.provenance import Provenance
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import DataError, IncompatibleError, SettingError
from pyrobnn.models.display import Summary, describe
from pyrobnn.models.likelihoods import Likelihood
from pyrobnn.models.likelihoods.next_token import NextToken, shift
from pyrobnn.models.plan import Plan, Priors
from pyrobnn.models.priors import Frozen, Isotropic, LogScale, Point
from pyrobnn.models.random_network import RandomNetwork
from pyrobnn.models.sites import Site, Values
from pyrobnn.models.units import to_raw, to_standard
from pyrobnn.network import Block, Network, scaling, spectral
from pyrobnn.network.derivatives import choose_path
from pyrobnn.network.probe import Probe, probe_network

_serial = itertools.count()


class BNN(RandomNetwork):
    """A `RandomNetwork` with a likelihood: a Pyro model called as `model(x, y, num_data)`.

    The trace has the priors' sites (named after the parameters, for `Isotropic`), the
    likelihood's ("noise_scale"), the network's "output" when `y` is left out, and "obs" in the
    plate "data". With `num_data`, the batch's likelihood is scaled up to that many rows.

    Args:
        net: Any module. The model works on a copy, in evaluation mode.
        prior: As for `RandomNetwork`: one prior, `LastLayer(prior)`, or a dict of patterns.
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
        super().__init__(net, prior, name="")
        self.likelihood = likelihood
        self.provenance: Provenance | None = None  # in a posterior's model, the rows behind it
        self.labels = Labels()  # in a posterior's model, the column names that the fit saw
        self._store_prefix = f"bnn{next(_serial)}"  # Pyro's parameter store is process-wide

    def __call__(self, x: Any, y: Any = None, num_data: int | None = None) -> Tensor:
        x, y = self.inputs(x), self.labels.at(x).targets(y)
        self._prepare(x)
        weights, lead = self._draw()
        output = self._run(weights, lead, x)
        one = output[(0,) * len(lead)]
        if y is not None:
            y = cast_floats(self.standard_targets(as_tensor(y, "y")), one.dtype, one.device)
            if len(y) != len(one):
                raise DataError(f"x has {len(one)} rows but y has {len(y)}.")
        likelihood = self.likelihood.resolve(one, y)
        own_values = {}
        for site in likelihood.sites(one):
            value = pyro.sample(site.name, site.distribution)
            padding = (1,) * (one.ndim - len(site.shape))
            own_values[site.name] = value.reshape(site.leading(value) + padding + site.shape)
        if y is None:
            entries, observed = likelihood.distribution(output, own_values), None
        else:
            entries, observed = likelihood.observing(output, likelihood.align(one, y), own_values)
        event_dim = len(likelihood.target_shape(one))
        total = len(one) if num_data is None else num_data
        if total < len(one):
            raise DataError(f"num_data is {total}, but the batch alone has {len(one)} rows.")
        with pyro.plate("data", len(one), dim=-1), pyro.poutine.scale(scale=total / len(one)):
            if y is None:
                pyro.deterministic("output", output, event_dim=one.ndim - 1)
            drawn = pyro.sample("obs", entries.to_event(event_dim), obs=observed)
        return self.raw_targets(drawn)

    def open_blocks(self) -> list[Block]:
        """List the random blocks whose prior scale is left out, and so may be tuned."""
        return [block for block, prior in self.plan.items() if prior == Isotropic()]

    def is_open_classifier(self) -> bool:
        """Tell whether this is a classifier with every prior scale left out."""
        classifies = self.likelihood.task == "classification"
        return classifies and self.open_blocks() == self.random_blocks()

    def only_head_is_random(self, probe: Probe) -> bool:
        """Tell whether all random weights lie in a final linear layer, and nowhere else."""
        blocks = self.random_blocks()
        return bool(probe.head and blocks) and all(
            b.module == probe.head and not b.aliases for b in blocks
        )

    @property
    def target_units(self) -> scaling.Units | None:
        """The shift and scale of each column, in float64, if a fit standardised the targets."""
        return scaling.units(self.network.template, "target")

    @property
    def shifts_labels(self) -> bool:
        """Whether the user's labels lag the outputs by one token."""
        return isinstance(self.likelihood, NextToken) and not self.likelihood.shifted

    def standard_targets(self, y: Tensor) -> Tensor:
        """Return the user's targets as the likelihood sees them."""
        if self.shifts_labels:
            return shift(y, 1)
        return y if self.target_units is None else to_standard(y, self.target_units)

    def raw_targets(self, y: Tensor) -> Tensor:
        """Reverse `standard_targets`."""
        if self.shifts_labels:
            return shift(y, -1)
        return y if self.target_units is None else to_raw(y, self.target_units)

    def state_dict(self, weights: Mapping[str, Tensor], logit_scale: float = 1.0) -> dict[str, Any]:
        """Return the state under which the user's own network computes this model's function.

        Standardised data and a factor on the logits are folded into the first and last layers.

        Raises:
            IncompatibleError: If no weights of that network give the function.
        """
        network, findings = self.network, self.network.findings
        state = scaling.fold(network.template, network.state_dict(weights))
        if logit_scale != 1:
            if not findings.heads:
                raise IncompatibleError(
                    f"Predictions multiply the logits by {logit_scale:.3g}, and no last layer is "
                    f"known that could hold that factor. Use post.sample_functions(x, n), or fit "
                    f"with logit_scale=1."
                )
            factor = torch.full((1,), logit_scale, device=network.device)
            for head in findings.heads:
                scaling.scale_layer(state, f"{head}.".removeprefix("."), 0 * factor, factor)
        state |= spectral.singular_vectors(network.template, state)
        return {findings.keys.get(key, key): value for key, value in state.items()}

    def probe(self, x: Inputs) -> Probe:
        """Run a few rows, and see that gradients for the free weights take a sound path."""
        probe = probe_network(self.network, x)
        if wants_graph(x) or torch.is_grad_enabled():
            choose_path(self.network, x, self.free_names())
        return probe

    def inputs(self, x: Any) -> Inputs:
        """Convert `x` to tensors on the network's device, in its dtype."""
        dtype, device = self.network.dtype, self.network.device
        x = as_inputs(self.labels.inputs(x))
        return self._promote(map_inputs(lambda part: cast_floats(part, dtype, device), x))

    def rows(
        self, data: Any, dtype: torch.dtype | None = None, *, needs_targets: bool = True
    ) -> Rows:
        """Wrap labelled data so that its batches suit the network."""
        if isinstance(data, Rows):
            return data
        network, converts = self.network, self.shifts_labels or self.target_units is not None
        return Rows(
            data,
            dtype=dtype or network.dtype,
            device=network.device,
            convert=self._promote,
            convert_targets=self.standard_targets if converts else None,
            labels=self.labels,
            needs_targets=needs_targets,
        )

    def bind(self, x: Inputs, y: Tensor) -> tuple["BNN", Probe]:
        """Return a copy with all that depends on the data settled, given a few rows of it."""
        probe = probe_network(self.network, x)
        model = self.replace(likelihood=self.likelihood.resolve(probe.output, y))
        model._find_last_layer(x, probe)
        return model, probe

    def sites(self) -> list[Site]:
        """List the priors' sites. The likelihood's depend on the output's shape."""
        for site in (sites := super().sites()):
            if site.name in ("obs", "data", "output", "noise_scale"):
                raise IncompatibleError(f"The model needs the name {site.name!r} for itself.")
        return sites

    def named(self, values: Values) -> Values:
        """Return stored draws under the names that a trace of the model has."""
        return values

    def parameters(self, values: Values) -> Values:
        """Pick, from stored draws, what a reader would look at: here the priors' scales."""
        scales = (site.name for site in self.sites() if site.role == "scale")
        return {name: values[name] for name in scales if name in values}

    def is_identified(self, name: str) -> bool:
        """Tell whether chains must agree on one of the `parameters`, unlike a layer's weights."""
        return not any(b.weight == name and isinstance(p, LogScale) for b, p in self.plan.items())

    def traceable(self) -> Callable[..., Any]:
        """Return the model for Pyro's kernels, called as `model(x, y)`, with its points held."""
        plan = {b: Frozen() if isinstance(p, Point) else p for b, p in self.plan.items()}
        return self.replace(plan=plan)

    def require_network(self, what: str) -> None:
        """Raise `IncompatibleError` unless the model is one network, as `what` needs."""

    def replace(
        self,
        *,
        network: Network | None = None,
        plan: Plan | None = None,
        likelihood: Likelihood | None = None,
    ) -> Self:
        model = super().replace(network=network, plan=plan)
        model.likelihood = likelihood or self.likelihood
        model._store_prefix = f"bnn{next(_serial)}"
        return model

    def _summary(self) -> Summary:
        net = type(self.network.module).__name__
        return describe(self, f"BNN({net}, likelihood={self.likelihood})")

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
