"""Bringing data that are far from unit scale to it, where the priors leave the scale open.

Inputs are standardised where they enter a layer, and the last layers start at the targets' level.
So whatever the network does with raw values before or after keeps its meaning, and the change can
be folded into the weights. Data near unit scale are left exactly as they are.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs, named_parts, take
from pyrobnn.data.rows.rows import Batch, Rows
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.inference.preparation.column_statistics import Spread
from pyrobnn.inference.preparation.output_units import column_view, output_units
from pyrobnn.inference.prior_sources import sources
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN, Frozen, NextToken, Point, Prior
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.models.units import along_output
from pyrobnn.network import Network, scaling
from pyrobnn.network.columns import Column
from pyrobnn.network.derivatives import FAILURES, jittered
from pyrobnn.network.probe import Probe, last_layers
from pyrobnn.posterior import GaussianPosterior, MixturePosterior, Posterior
from pyrobnn.private_torch import unwrapped

_MOST_ROWS, _FEWEST_ROWS = 4096, 64
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LAYERS = (nn.Linear, nn.RNNBase, nn.RNNCellBase, *_CONVOLUTIONS)
_PRODUCTS = {"matmul", "__matmul__", "mm", "mv", "addmm", "linear", "einsum"}


def standardized(
    model: BNN,
    data: Any,
    rows: Rows,
    probe: Probe,
    *,
    pretrained: bool = False,
    init: Posterior | None = None,
    encoded: bool = False,
) -> BNN:
    """Return the model with the changes of units that it needs, or itself if it needs none.

    Weights that were fitted before keep the units that they were fitted in.

    Args:
        model: Bound to `rows`.
        data: What `rows` were read from.
        rows: In the user's units, unless the model has units of its own already.
        probe: The model's probe.
        pretrained: As in `fit`.
        init: As in `fit`.
        encoded: Whether a `Preprocessing` has scaled all that it can.
    """
    network = model.network
    if pretrained or scaling.among(dict(network.template.named_buffers())):
        return model
    if init is not None:
        return _with_units(model, _handed_on(model, init))
    with seeds.seeded(0, "units"):  # augmentation must not use up the fit's random numbers
        count = min(len(rows), _MOST_ROWS, max(probe.batch_size, _FEWEST_ROWS))
        x, y = _sample(rows, count)
        parts = [] if encoded else [p for p in named_parts(x).values() if not p.is_sparse]
        raw_x = any(spread.is_off for part in parts for spread in _spreads(part))
        raw_y = _has_raw_targets(model, y, encoded)
        if (raw_x or raw_y) and network.dtype != torch.float64 and _is_coarse([*parts, y]):
            exact, y = _sample(model.rows(data, torch.float64), count)
            _refuse_rounded(x, exact)
    earlier = {n: t for source in sources(model) for n, t in scaling.among(source.buffers).items()}
    buffers = {n: t for n, t in earlier.items() if "_input_" in n.rpartition(".")[2]}
    fresh = not sources(model) and not model.frozen_modules()
    if raw_x and fresh:
        buffers = _input_units(model, x)
    if raw_y or earlier:
        heads = last_layers(network, take(x, slice(2)), probe)
        if not all(_is_open(model, head) for head in heads):
            buffers = earlier
        elif raw_y:
            buffers |= output_units(network.scaled(buffers), model.likelihood, heads, x, y)
    if buffers and isinstance(network.template, Column):
        raise DataError(
            "The data are far from unit scale. Tasks share their layers' inputs, so a progressive "
            "network cannot standardise each by itself; standardise them all alike first."
        )
    if buffers and not _folds(model, buffers, take(x, slice(16))):
        buffers[scaling.UNFOLDABLE] = y.new_ones(())
    return _with_units(model, buffers)


def describe_units(model: BNN) -> list[str]:
    """Return a note on what was standardised, if anything was."""
    names = [name.rpartition(".")[2] for name in scaling.among(model.network.state_dict({}))]
    inputs = any("_input_" in name for name in names)
    targets = any(name.endswith("_shift") and "_input_" not in name for name in names)
    what = " and ".join(["inputs"] * inputs + ["targets"] * targets)
    note = f"The {what} are far from unit scale, so the priors apply to them as if standardised."
    return [note] if what else []


def for_methods(model: BNN) -> BNN:
    """Return the model as methods see it: its targets come standardised, and stay so."""
    if model.shifts_labels:
        return model.replace(likelihood=NextToken(shifted=True))
    if model.target_units is None:
        return model
    buffers = scaling.among(dict(model.network.template.named_buffers()))
    target = scaling.declare("", "target", *model.target_units)
    return model.replace(
        network=model.network.scaled({n: buffers[n] for n in buffers if n not in target})
    )


def in_raw_units(posterior: Posterior, given: BNN, problem: Problem) -> None:
    """Reverse `for_methods` in a posterior, and in the noise and the evidence that it records."""
    for part in (posterior, *posterior.parts) if given.shifts_labels else ():
        part.model = part.model.replace(likelihood=given.likelihood)
    if (units := given.target_units) is None:
        return
    scale, buffers = units[1].flatten().cpu(), dict(given.network.template.named_buffers())
    network = posterior.model.network.scaled(scaling.among(buffers))
    posterior.model = posterior.model.replace(network=network)
    for member in getattr(posterior, "members", ()):
        in_raw_units(member, given, problem)
    learned = dict(posterior.record.learned)
    if NOISE in learned:
        learned[NOISE] = (scale.new_tensor(learned[NOISE]) * scale).tolist()
    if isinstance(posterior, MixturePosterior):
        learned["members"] = [member.record.learned for member in posterior.members]
    posterior.record = replace(posterior.record, learned=learned)
    if isinstance(posterior, GaussianPosterior):
        counted, batches = (
            problem.model.likelihood.counted,
            problem.rows.batches(problem.pass_size()),
        )
        counts = (counted(y).reshape(-1, len(scale)).sum(0) for _, y in batches)
        posterior.log_evidence -= sum(float(count.cpu().double() @ scale.log()) for count in counts)


def _with_units(model: BNN, buffers: Mapping[str, Tensor]) -> BNN:
    if not buffers:
        return model
    scaled = model.replace(network=model.network.scaled(buffers))
    if (units := scaled.target_units) is not None:
        scales = tuple(units[1].flatten().tolist())
        scaled.likelihood = model.likelihood.in_units_of(scales if len(scales) > 1 else scales[0])
    return scaled


def _handed_on(model: BNN, init: Posterior) -> dict[str, Tensor]:
    """Return the units of `init`, in which its weights are."""
    buffers, layers = scaling.among(init.start(0)), dict(model.network.template.named_modules())
    buffers.pop(scaling.EXPOSURE, None)
    owners = {name.rpartition(".")[0] for name in buffers}
    alike = init.model.likelihood.standardizes == model.likelihood.standardizes
    usable = alike and all(owner in layers and _is_open(model, owner) for owner in owners)
    if buffers and not usable:
        raise IncompatibleError(
            "init was fitted to standardised data, but this model gives scales of its own, or is "
            "of another kind. Load init.weights(1)[0] into the network, and pass pretrained=True."
        )
    return buffers


def _is_open(model: BNN, layer: str) -> bool:
    """Tell whether a layer's weights are free, and no prior gives them a scale."""

    def leaves_scale_out(prior: Prior) -> bool:
        entries = getattr(prior, "entries", prior)
        return isinstance(prior, Point) or getattr(entries, "scale", 0) is None

    inside = f"{layer}.parametrizations.".removeprefix(".")
    priors = [p for b, p in model.plan.items() if b.module == layer or b.module.startswith(inside)]
    return all(leaves_scale_out(prior) and not isinstance(prior, Frozen) for prior in priors)


def _sample(rows: Rows, count: int) -> Batch:
    chosen = torch.randperm(len(rows), generator=seeds.generator(0, "units"))[:count]
    return next(rows.subset(chosen.sort().values).batches(count))


def _spreads(part: Tensor) -> list[Spread]:
    """Describe an input by its last axis and by its second, where features or channels lie."""
    if part.layout != torch.strided or not part.numel():
        return []
    part = part if part.ndim > 1 else part[:, None]
    return [Spread(part.movedim(axis, -1).flatten(0, -2)) for axis in {1, part.ndim - 1}]


def _has_raw_targets(model: BNN, y: Tensor, encoded: bool) -> bool:
    likelihood = model.likelihood
    if likelihood.task != "regression" or (encoded and likelihood.standardizes):
        return False
    return Spread(column_view(y)).is_off


def _is_coarse(parts: Sequence[Tensor]) -> bool:
    """Tell whether some column varies in few enough of its digits for float32 to matter."""
    columns = (s for part in parts if part.is_floating_point() for s in _spreads(part))
    return any((s.mean.abs() > 1e4 * s.std).any() for s in columns)


def _refuse_rounded(x: Inputs, exact: Inputs) -> None:
    for (name, part), true in zip(named_parts(x).items(), named_parts(exact).values(), strict=True):
        if part.is_floating_point() and part.ndim == 2 and part.shape == true.shape:
            error, spread = (part - true).std(0, correction=0), true.std(0, correction=0)
            for column in (error > 0.05 * spread + 1e-12 * true.abs().amax(0)).nonzero().flatten():
                raise DataError(
                    f"Column {int(column)} of {name} is near {float(true[0, column]):.9g} and "
                    f"varies by {float(spread[column]):.3g}, which the network's float32 rounds "
                    f"away. Subtract its mean, or call net.double()."
                )


def _input_units(model: BNN, x: Inputs) -> dict[str, Tensor]:
    """Standardise the features that reach a layer before any weight has touched them."""
    network = model.network.holding({})
    for layer in network.module.modules():  # as in training, where they normalise
        layer.training = isinstance(layer, nn.modules.batchnorm._NormBase)
    try:
        received, other = (
            _received(network, w, x) for w in ({}, jittered(network, network.weights))
        )
    except ValueError:  # one row has no batch statistics
        return {}
    buffers: dict[str, Tensor] = {}
    for name, features in received.items():
        layer = network.module.get_submodule(name)
        if features.shape != other.get(name, features[:0]).shape or not _is_open(model, name):
            continue
        raw, spread = (features == other[name]).all(0), Spread(features)
        if not (spread.off & raw).any():
            continue
        shifts = getattr(layer, "bias", None) is not None and layer.bias is not False
        if isinstance(layer, _CONVOLUTIONS) and _pads_with_zeros(layer):
            # A shift would not fold into the weights there, so it must be worth that.
            shifts &= bool((spread.mean.abs() > 3 * spread.std)[raw].any())
        shift, scale = spread.units(shifts)
        shape = (-1, *[1] * len(getattr(layer, "kernel_size", ())))
        shift, scale = shift.where(raw, 0).view(shape), scale.where(raw, 1).view(shape)
        buffers |= scaling.declare(name, "input", shift, scale)
    if not buffers and isinstance(x, Tensor) and x.is_floating_point() and x.ndim > 1:
        spread = Spread(x.flatten(0, -2))
        if spread.is_off and _is_open(model, "") and _Products.meet(network, x):
            return scaling.declare("", "input", *spread.units(True))
    return buffers


def _received(network: Network, weights: Mapping[str, Tensor], x: Inputs) -> dict[str, Tensor]:
    """Return what each dense, conv or recurrent layer first receives, as (entries, features)."""
    seen: dict[str, Tensor] = {}
    packed: set[str] = set()

    def watch(name: str, layer: nn.Module) -> Any:
        def keep(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            h = (*args, *kwargs.values())[0]
            if not isinstance(h, Tensor) or h.layout != torch.strided:
                packed.add(name)
            elif name not in seen:
                h = h.detach().movedim(-1 - len(getattr(layer, "kernel_size", ())), -1)
                h = h.reshape(-1, h.shape[-1])
                seen[name] = unwrapped(h[:: (len(h) // _MOST_ROWS) | 1].clone())

        return layer.register_forward_pre_hook(keep, with_kwargs=True)

    with ExitStack() as hooks:
        for name, layer in network.module.named_modules():
            if isinstance(layer, _LAYERS):
                hooks.enter_context(watch(name, layer))
        network(weights, x)
    return {name: h.detach().flatten(0, -2) for name, h in seen.items() if name not in packed}


def _pads_with_zeros(layer: Any) -> bool:
    return layer.padding_mode == "zeros" and any(layer._reversed_padding_repeated_twice)


class _Products(TorchFunctionMode):
    """Notes whether x itself is multiplied by a parameter, in a layer of the user's own."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self._x, self._met = x, False

    @classmethod
    def meet(cls, network: Network, x: Tensor) -> bool:
        """Run the network, and tell."""
        with cls(x) as mode:
            network({}, x)
        return mode._met

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _PRODUCTS:
            tensors = [value for value in args if isinstance(value, Tensor)]
            weighted = any(
                isinstance(t if t._base is None else t._base, nn.Parameter) for t in tensors
            )
            raw = (t.shape == self._x.shape and t.equal(self._x) for t in tensors)
            self._met |= weighted and any(raw)
        return func(*args, **(kwargs or {}))


def _folds(model: BNN, buffers: Mapping[str, Tensor], x: Inputs) -> bool:
    """Tell whether the user's network at folded weights gives the same function."""
    network = model.network
    scaled = network.scaled(buffers)
    state = scaled.state_dict(jittered(scaled, scaled.weights))
    moved = scaled.holding(state)
    try:
        expected = moved({}, x).double()
        output = network.holding(scaling.fold(moved.template, state))({}, x).double()
    except (*FAILURES, IncompatibleError):
        return False
    if units := scaling.units(moved.template, "target"):
        shift, scale = along_output(units, model.likelihood, output)
        output = (output - shift) / scale
    return bool((output - expected).abs().max() <= 0.02 * max(1, float(expected.abs().max())))
