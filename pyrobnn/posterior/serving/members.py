"""The parts of a served posterior. Each turns inputs into the moments of its own prediction.

Nothing here branches on a tensor's values, or swaps weights while it runs.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import pyro
import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.models import Gaussian, StudentT
from pyrobnn.models.likelihoods.mixture import MixtureDensity
from pyrobnn.models.sites import Values
from pyrobnn.models.units import result_dtype
from pyrobnn.network import Network
from pyrobnn.network.functional import run_module
from pyrobnn.posterior.directions import Nudged, Widened
from pyrobnn.posterior.predictions.classification import entropy
from pyrobnn.posterior.predictions.links import pooled

SERVED, SERVED_HEADS = 32, 256  # draws of whole networks, and of a last layer alone
_NODES = 128


class Member(nn.Module):
    """Copies of a network at some sets of weights, which share all that they do not set.

    `forward` gives the probabilities and the expected entropy, or the mean and the epistemic and
    aleatoric variances in the target's units.

    Attributes:
        error: The relative standard error that its few draws leave in the epistemic spread.
    """

    nodes: Tensor

    def __init__(self, post: Any, sets: Sequence[Values], values: Values, error: float) -> None:
        super().__init__()
        self.networks = nn.ModuleList(_copy(post.model.network, weights) for weights in sets)
        self.likelihood, self.shape = post.model.likelihood, tuple(post.target_shape)
        self.logit_scale, self.error, self._sites = post.logit_scale, error, list(values)
        network = post.model.network
        for at, value in enumerate(values.values()):
            self.register_buffer(f"site_{at}", value.clone())
        self.in_units_of(post)
        nodes = torch.arange(_NODES, dtype=network.dtype, device=network.device)
        nodes = torch.special.ndtri((nodes + 0.5) / _NODES)
        self.register_buffer("nodes", nodes / nodes.square().mean().sqrt())

    def in_units_of(self, post: Any) -> None:
        """Take the target's units from a posterior, which may be the ensemble around this one."""
        table, own = post.preprocessing, post.model.target_units
        self._units: Any = [[0.0], [1.0]] if own is None else [p.flatten().tolist() for p in own]
        self._warp, self._dtype = table and table.warp, post.model.network.dtype
        if table is not None:
            self._units, self._dtype = [[number] for number in table.units], torch.float64
        elif own is not None:
            self._dtype = result_dtype(own, self._dtype)

    def outputs(self, x: Inputs) -> list[Tensor]:
        """Return each copy's output."""
        return [run_module(network, x) for network in self.networks]

    def moments(self, outputs: Tensor) -> list[Tensor]:
        """Average over draws of the outputs, (draws, rows, ...)."""
        if self.likelihood.task == "classification":
            log_probs = self.arranged(
                self.likelihood.logits(outputs * self.logit_scale)
            ).log_softmax(-1)
            return [log_probs.exp().mean(0), entropy(log_probs).mean(0)]
        values = {}
        for at, name in enumerate(self._sites):
            value = self.get_buffer(f"site_{at}")
            values[name] = value.reshape(-1, *[1] * (outputs.ndim - value.ndim), *value.shape[1:])
        shift, scale = (outputs.new_tensor(part, dtype=self._dtype) for part in self._units)
        if self._warp:
            means, variances = self._warped(outputs, values, shift, scale)
        else:
            means, variances = (self.arranged(part) for part in self._entries(outputs, values))
            means, variances = means * scale + shift, variances * scale**2
        mean = means.mean(0)
        return [mean, (means - mean).square().mean(0), variances.mean(0)]

    def arranged(self, entries: Tensor) -> Tensor:
        """Give (draws, rows, ...) the shape of the fit's targets, before any classes."""
        classes = entries.shape[-1:] if self.likelihood.task == "classification" else ()
        if math.prod(entries.shape[2:]) != math.prod((*self.shape, *classes)):
            return entries  # sequences of another length
        return entries.reshape(*entries.shape[:2], *self.shape, *classes)

    def _entries(self, outputs: Tensor, values: Values) -> tuple[Tensor, Tensor]:
        """Return each draw's mean and variance of every target."""
        likelihood = self.likelihood
        if type(likelihood) in (Gaussian, StudentT):
            df = getattr(likelihood, "df", math.inf)
            factor = 1 / (1 - 2 / df) if df > 2 else math.inf
            return outputs, (likelihood.noise(outputs, values).square() * factor).expand_as(outputs)
        if hasattr(likelihood, "mean_and_noise"):
            mean, noise = likelihood.mean_and_noise(outputs, values)
            return mean, noise.square().expand_as(mean)
        # A distribution's checks of its arguments cannot be traced.
        with pyro.validation_enabled(False) if torch.compiler.is_compiling() else nullcontext():
            family = likelihood.distribution(outputs, values)
            return family.mean, family.variance

    def _warped(self, outputs: Tensor, values: Values, shift: Tensor, scale: Tensor) -> Any:
        """Do as `_entries` through a table's warp, by quadrature over normal noise."""
        if isinstance(self.likelihood, MixtureDensity):
            log_shares, loc, noise = self.likelihood.parts(outputs, values)
        else:
            loc, variance = (
                self.arranged(part)[..., None] for part in self._entries(outputs, values)
            )
            log_shares, noise = torch.zeros_like(loc), variance.sqrt()
        y = self._warp.inverse(shift + scale * (loc[..., None] + noise[..., None] * self.nodes))
        mean = (log_shares.exp() * y.mean(-1)).sum(-1)
        return mean, (log_shares.exp() * (y - mean[..., None, None]).square().mean(-1)).sum(-1)


class Sampled(Member):
    """Real networks, or one network under several last layers."""

    def __init__(self, post: Any, draws: Values, is_all: bool) -> None:
        model, count = post.model, len(next(iter(draws.values()), [0]))
        weights, of_priors = model.weights(draws), {site.name for site in model.sites()}
        self._wide = None
        if post.record.head and count > 1:
            offsets = {name: some - model.network.weights[name] for name, some in weights.items()}
            self._wide = Widened.along(model.network, post.record.head, offsets)
        sets = [{name: some[at] for name, some in weights.items()} for at in range(count)]
        own = {n: value for n, value in draws.items() if n not in of_priors and n not in weights}
        error = 0.0 if is_all else (2 * count) ** -0.5
        super().__init__(post, self._wide.sets if self._wide else sets, own, error)

    def forward(self, x: Inputs) -> list[Tensor]:
        outputs = self.outputs(x)
        return self.moments(self._wide.split(outputs)[1] if self._wide else torch.stack(outputs))


class Linearized(Member):
    """A linearised network along some directions, each taken both ways."""

    def __init__(
        self, post: Any, passes: Nudged | Widened, shift: Nudged | None, is_exact: bool
    ) -> None:
        count = len(passes.sets) - 1
        if isinstance(passes, Widened):
            count = len(next(iter(passes.sets[0].values()))) // passes.outputs - 1
        values = {name: value[None] for name, value in getattr(post, "values", {}).items()}
        sets = [*passes.sets, *(shift.sets[1:] if shift else ())]
        super().__init__(post, sets, values, 0.0 if is_exact else (2 * count) ** -0.5)
        self._passes, self._count, self._step = passes, len(passes.sets), shift and shift.step

    def forward(self, x: Inputs) -> list[Tensor]:
        outputs = self.outputs(x)
        mean, changes = self._passes.split(outputs[: self._count])
        if type(self.likelihood) is Gaussian:  # only each output's own spread counts
            nodes = self.nodes if self._warp else self.nodes.new_ones(1)
            changes = nodes.view(-1, *[1] * mean.ndim) * changes.square().mean(0).sqrt()
        return self.moments(self.shifted(mean, outputs) + torch.cat([changes, -changes]))

    def shifted(self, mean: Tensor, outputs: list[Tensor]) -> Tensor:
        """Add the change along an updated posterior's shift."""
        return mean + (outputs[-1] - mean) / self._step if self._step else mean


class Pooled(Linearized):
    """The link "pooled_probit", by the very passes that `predict` makes."""

    def __init__(
        self, post: Any, passes: Nudged | Widened, shift: Nudged | None, given: Any
    ) -> None:
        super().__init__(post, passes, shift, True)
        self._mean, self._spread = (
            self.logit_scale * f for f in (given.link_mean, given.link_spread)
        )

    def forward(self, x: Inputs) -> list[Tensor]:
        outputs = self.outputs(x)
        mean, variance = self._passes.pooled(self.likelihood, outputs[: self._count])
        logits = self.likelihood.logits(self.shifted(mean, outputs) * self._mean)
        logits = self.arranged(logits[None])[0]
        log_probs, temperature = pooled(
            logits, variance.reshape(logits.shape[:-1]) * self._spread**2
        )
        return [log_probs.exp(), entropy(log_probs) / temperature]


def _copy(network: Network, weights: Values) -> nn.Module:
    """Return layers of its own over the network's tensors, with `weights` in any shape."""
    own = network.weights
    module = network.holding({n: w for n, w in weights.items() if w.shape == own[n].shape}).template
    for name, weight in weights.items():
        if weight.shape != own[name].shape:
            owner, _, key = name.rpartition(".")
            setattr(module.get_submodule(owner), key, nn.Parameter(weight, requires_grad=False))
    return module
