"""The proof, on a few rows, that the gradients in use are the network's real ones.

Every trial is at slightly moved weights, where no unit sits on a kink or behind a zero matrix.
Each takes one random mix c of the outputs f, so a gradient is that of the number c · f.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs, map_inputs
from pyrobnn.errors import IncompatibleError
from pyrobnn.network.copying import find_attribute
from pyrobnn.network.functional import Network
from pyrobnn.network.general import ordinary
from pyrobnn.network.replica import is_stock
from pyrobnn.network.scaling import is_scaling
from pyrobnn.network.switches import full_precision

FAILURES = (RuntimeError, TypeError, ValueError, IndexError, AssertionError, AttributeError)
_GROUPS = 4  # of parameters that are moved together, until a group fails
_STEPS = (1e-3, 1e-4, 1e-2, 1e-1, 1e-6)  # the output's relative change; one of them must agree
_TOLERANCE = 0.05

Slopes = dict[str, Tensor | None]


def choose_path(
    network: Network, x: Inputs, names: Collection[str], *, training: bool = False
) -> None:
    """Send the network down the general path unless the direct one gives the same gradients.

    Args:
        network: Its `findings` get the result, so this costs nothing a second time.
        x: A few rows.
        names: The parameters to differentiate for.
        training: Whether to try training mode, in which some networks start to recompute.
    """
    findings = network.findings
    tried = findings.passed.setdefault(("path", training), set())
    if findings.general or tried.issuperset(names):
        return
    if all(map(_runs_stock_code, network.template.modules())):
        tried.update(names)
        return
    trial = network.holding({})  # training mode changes buffers
    trial.module.train(training)
    by_path: list[Slopes | None] = []
    with torch.inference_mode(False), full_precision(network.device):
        weights, x = jittered(network, names), map_inputs(ordinary, x)
        for general in (False, True):
            trial.findings = replace(findings, general=general)
            try:
                with seeds.seeded(0) if training else torch.enable_grad():
                    slopes, watch = _slopes(trial, weights, x)[1:]
                by_path.append(None if watch.differentiates and not general else slopes)
            except torch.OutOfMemoryError:
                raise
            except FAILURES:
                by_path.append(None)
    direct, apart = by_path
    if apart is not None and (direct is None or not all(map(_agree, *map(dict.values, by_path)))):  # type: ignore[arg-type]
        findings.general = True
    tried.update(names)


def check_derivatives(
    network: Network, x: Inputs, free: Collection[str], random: Collection[str]
) -> list[str]:
    """Refuse a network that cannot be fitted soundly; return the `random` weights it ignores.

    Args:
        network: With its path chosen.
        x: A few rows.
        free: The parameters that will be differentiated for.
        random: Those of them whose gradient must match finite differences.

    Raises:
        IncompatibleError: If the network uses parameters that are not its own, or a gradient fails
            or is wrong.
    """
    key = ("derivatives", frozenset(free), frozenset(random))
    if key not in network.findings.passed:
        with torch.inference_mode(False), full_precision(network.device):
            network.findings.passed[key] = _check(network, map_inputs(ordinary, x), free, random)
    return network.findings.passed[key]


def jittered(
    network: Network, names: Collection[str], size: float = 0.05, seed: int = 0
) -> dict[str, Tensor]:
    """Return these weights, moved at random by `size` times their own size."""
    generator = seeds.generator(seed, "jitter", device=network.device)
    moved = {}
    for name, weight in network.weights.items():
        if name in names:
            noise = torch.empty_like(weight).normal_(generator=generator)
            moved[name] = noise.mul_(size * _size(weight)).add_(weight)
    return moved


def _runs_stock_code(layer: nn.Module) -> bool:
    """Tell whether a layer runs torch's code or ours alone, whose gradients need no proof."""
    if getattr(layer, "scale_grad_by_freq", False):
        return False
    hooks = (*layer._forward_hooks.values(), *layer._forward_pre_hooks.values())
    return is_stock(layer) and "forward" not in vars(layer) and all(map(is_scaling, hooks))


def _check(
    network: Network, x: Inputs, free: Collection[str], random: Collection[str]
) -> list[str]:
    is_plain = all(map(_runs_stock_code, network.template.modules()))
    stored = {name: weight for name, weight in network.weights.items() if name in free}
    weights = stored if is_plain else jittered(network, free)
    try:
        output, slopes, watch = _slopes(network, weights, x)
        if not _finite(output, *slopes.values()):  # the move may have left a layer's domain
            weights = stored
            output, slopes, watch = _slopes(network, weights, x)
    except torch.OutOfMemoryError:
        raise
    except FAILURES as error:
        raise IncompatibleError(
            f"The network runs, but cannot be differentiated in its weights: {error}"
        ) from error
    if watch.foreign is not None:
        name = find_attribute(network.module, watch.foreign)
        raise IncompatibleError(
            f"The network computes with a parameter of shape {tuple(watch.foreign.shape)} that it "
            f"has not registered{f', in {name!r}' if name else ', such as a global one'}, so that "
            f"would be neither fitted nor saved. Make its layer an attribute, and keep several in "
            f"an nn.ModuleList or nn.ModuleDict."
        )
    if not _finite(output):
        raise IncompatibleError("The network's output is NaN or infinite on the first rows.")
    for name, slope in slopes.items():
        if not _finite(slope):
            raise IncompatibleError(
                f"The gradient of {name!r} is NaN or infinite on the first rows. Look for a "
                f"square root, a logarithm, a norm or a division at zero."
            )
    if slopes and all(slope is None for slope in slopes.values()) and not random:
        raise IncompatibleError(
            f"No gradient reaches {next(iter(slopes))!r}, or any other weight that may change. "
            f"Look for detach or no_grad in forward."
        )
    names = [name for name in weights if name in random]
    unreached = [name for name in names if slopes[name] is None]
    if is_plain or network.is_coarse:  # differences in half precision prove nothing
        return unreached
    differences = _Differences(network, weights, x, output, slopes)
    groups = [[n for n in names[at::_GROUPS] if n not in unreached] for at in range(_GROUPS)]
    for group in (*groups, unreached):
        if group and not differences.agree(group):
            for name in (name for name in group if not differences.agree([name])):
                raise IncompatibleError(
                    f"The gradient of {name!r} is not how the output really changes with it, so "
                    f"its uncertainty would be wrong. Look for detach, no_grad, rounding or a "
                    f"backward pass of your own; or give it the prior Point() or Frozen()."
                )
    return unreached


class _Differences:
    """Compares gradients with central differences, along two random directions."""

    def __init__(
        self,
        network: Network,
        weights: dict[str, Tensor],
        x: Inputs,
        output: Tensor,
        slopes: Slopes,
    ) -> None:
        self._network, self._weights, self._x, self._slopes = network, weights, x, slopes
        self._mix, self._size = _mix(output).double(), float(output.double().norm())
        self._generator = seeds.generator(0, "differences", device=network.device)
        self._padding = {
            id(layer.weight): layer.padding_idx
            for layer in network.template.modules()
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None
        }

    def agree(self, names: Sequence[str]) -> bool:
        return any(self._agree_at(names, step) and self._agree_at(names, step) for step in _STEPS)

    @torch.no_grad()
    def _agree_at(self, names: Sequence[str], step: float) -> bool:
        rounding = 30 * torch.finfo(self._network.dtype).eps
        if step < 10 * rounding:
            return False
        moves, expected, variance = {}, 0.0, 0.0
        for name in names:
            weight, slope = self._weights[name], self._slopes[name]
            norm = 0.0 if slope is None else float(slope.double().norm())
            length = step * min(self._size / norm if norm else math.inf, 10 * _size(weight))
            move = torch.empty_like(weight).normal_(0, length, generator=self._generator)
            # Torch gives a padding row no gradient on purpose.
            if (
                row := self._padding.get(id(self._network.template.get_parameter(name)))
            ) is not None:
                move[row] = 0
            moves[name] = move = (weight + move) - weight  # as far as the dtype resolves it
            expected += 0.0 if slope is None else float((slope * move).sum(dtype=torch.float64))
            variance += (length * norm) ** 2
        try:
            ahead, behind = (self._moved(moves, sign) for sign in (1, -1))
        except FAILURES:
            return False
        measured = float(((ahead - behind) * self._mix).sum()) / 2
        return abs(measured - expected) <= _TOLERANCE * math.sqrt(variance) + rounding * self._size

    def _moved(self, moves: Mapping[str, Tensor], sign: int) -> Tensor:
        moved = {name: self._weights[name].add(move, alpha=sign) for name, move in moves.items()}
        return (
            self._network(self._weights | moved, self._x).nan_to_num(math.nan, math.inf, 0).double()
        )


class _Watch(TorchFunctionMode):
    """Notes gradients that a forward pass takes, and parameters that are not the network's."""

    def __init__(self, tensors: Collection[Tensor]) -> None:
        super().__init__()
        self._own = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        self.differentiates = False
        self.foreign: Tensor | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self.differentiates |= func is torch.autograd.grad
        for value in tree_leaves((args, kwargs)):
            if type(value) is nn.Parameter and value.untyped_storage().data_ptr() not in self._own:
                self.foreign = value
        return func(*args, **(kwargs or {}))


def _slopes(
    network: Network, weights: Mapping[str, Tensor], x: Inputs
) -> tuple[Tensor, Slopes, _Watch]:
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    watch = _Watch([*leaves.values(), *network.template.parameters()])
    slopes: Sequence[Tensor | None] = [None] * len(leaves)
    with torch.enable_grad():
        with watch:
            output = network(leaves, x)
        if leaves and output.requires_grad:
            wanted = list(leaves.values())
            slopes = torch.autograd.grad(output, wanted, _mix(output), allow_unused=True)
    dense = [None if slope is None else slope.to_dense() for slope in slopes]
    # A class that is masked out has the logit -inf.
    return (
        output.detach().nan_to_num(math.nan, math.inf, 0),
        dict(zip(leaves, dense, strict=True)),
        watch,
    )


def _mix(output: Tensor) -> Tensor:
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return noise.to(output)


def _agree(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return not (first - second).norm() > 1e-3 * second.norm() + 1e-7


def _finite(*tensors: Tensor | None) -> bool:
    return all(tensor is None or bool(tensor.isfinite().all()) for tensor in tensors)


def _size(weight: Tensor) -> float:
    return float(weight.norm()) / math.sqrt(max(1, weight.numel())) or 0.2
