"""Changes of units around a network's first and last layers, and how they fold into its weights.

Each is a pair of buffers, a shift and a scale, so it travels with the network's state:

| Kind | On | Means |
|---|---|---|
| input | a layer | It receives (h - shift) / scale. |
| output | a layer | Its result z goes on as shift + scale · z. |
| result | the network | Its output f is read as (f - shift) / scale. |
| head | a layer | An output and a result that cancel, and so are not computed. |
| target | the network | The likelihood sees (y - shift) / scale. These two are float64. |

A layer's are shaped to broadcast against what it receives or gives.

The buffer `EXPOSURE` marks an input, a log exposure, that skips the layers and joins the output.
"""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from pyrobnn.errors import IncompatibleError

Kind = Literal["input", "output", "result", "head", "target"]
Units: TypeAlias = tuple[Tensor, Tensor]

_PREFIX = "pyrobnn_"
UNFOLDABLE = f"{_PREFIX}unfoldable"  # on the network, if `fold` would change the function
EXPOSURE = f"{_PREFIX}exposure"
_KEYS = {
    kind: (f"{_PREFIX}{kind}_shift", f"{_PREFIX}{kind}_scale")
    for kind in ("input", "output", "result", "head", "target")
}


def declare(layer: str, kind: Kind, shift: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """Return a change of units as buffers by name."""
    names = (f"{layer}.{key}".removeprefix(".") for key in _KEYS[kind])
    return dict(zip(names, (shift, scale), strict=True))


def among(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Pick the changes of units out of a network's state."""
    return {n: t for n, t in state.items() if n.rpartition(".")[2].startswith(_PREFIX)}


def units(layer: nn.Module, kind: Kind) -> Units | None:
    """Return a layer's shift and scale of one kind, if it has them."""
    (shift, scale), buffers = _KEYS[kind], layer._buffers
    return (buffers[shift], buffers[scale]) if shift in buffers else None  # type: ignore[return-value]


def install(net: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    """Give a network these changes of units in place of any that it has."""
    like = next(p for p in net.parameters() if p.is_floating_point())
    for layer in net.modules():
        for key in among(layer._buffers):
            del layer._buffers[key]
        for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
            for number in [number for number, hook in hooks.items() if is_scaling(hook)]:
                del hooks[number]
    for name, value in buffers.items():
        owner, _, key = name.rpartition(".")
        layer, exact = net.get_submodule(owner), key in _KEYS["target"]
        layer.register_buffer(key, value.to(like.device, None if exact else like.dtype, copy=True))
        if key == _KEYS["input"][0]:
            layer.register_forward_pre_hook(_scale_input, with_kwargs=True)
        elif key == _KEYS["output"][0]:
            layer.register_forward_hook(_scale_output, prepend=True)


def is_scaling(hook: Any) -> bool:
    """Tell whether a layer's hook is one of ours."""
    return hook is _scale_input or hook is _scale_output


def standard_output(net: nn.Module, output: Tensor) -> Tensor:
    """Apply the network's "result" units."""
    result = units(net, "result")
    return output if result is None else (output - result[0]) / result[1]


def without_exposure(net: nn.Module, x: Any) -> tuple[Any, Any]:
    """Return what the layers read, and what to add to their output: (..., rows, 1), or 0."""
    marks = net._buffers.get(EXPOSURE)
    return (x, 0) if marks is None else (x * (1 - marks), x @ marks[:, None])


def fold(net: nn.Module, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state under which the user's own network takes and gives raw units.

    Raises:
        IncompatibleError: If no weights of that network give this function.
    """
    if EXPOSURE in state:
        raise IncompatibleError(
            "The exposure is added to the network's output, which no weights can do. Use "
            "post.sample_functions(x, n)."
        )
    if UNFOLDABLE in state:
        raise IncompatibleError(
            "The data were far from unit scale, so they were standardised, and that cannot be "
            "folded into this network's weights (as with zero padding, tied or reparametrised "
            "weights, or a layer of your own). Use post.sample_functions(x, n), or standardise "
            "the data yourself before the fit."
        )
    ours = among(state)
    folded = {name: value for name, value in state.items() if name not in ours}
    for name, layer in net.named_modules(remove_duplicate=False) if ours else ():
        prefix = f"{name}.".removeprefix(".")
        if change := units(layer, "input"):
            for key in ("weight", "weight_ih", "weight_ih_l0", "weight_ih_l0_reverse"):
                names = prefix + key, prefix + key.replace("weight", "bias")
                _fold_input(folded, *names, getattr(layer, "groups", 1), *change)
        if change := units(layer, "output") or units(layer, "head"):
            scale_layer(folded, prefix, *change)
    return folded


def scale_layer(state: dict[str, Tensor], prefix: str, shift: Tensor, scale: Tensor) -> None:
    """Change a dense or conv layer's entries in `state` so that it gives shift + scale · z."""
    shift, scale = shift.flatten(), scale.flatten()
    if (weight := state.get(f"{prefix}weight")) is not None:
        state[f"{prefix}weight"] = (weight.movedim(0, -1) * scale).movedim(-1, 0).to(weight)
    if (bias := state.get(f"{prefix}bias")) is not None:
        state[f"{prefix}bias"] = (bias.double() * scale + shift).to(bias)


def _fold_input(
    state: dict[str, Tensor], weight: str, bias: str, groups: int, shift: Tensor, scale: Tensor
) -> None:
    if weight not in state or state[weight].shape[1:2] != (shift.numel() // groups,):
        return
    old = state[weight]
    by_group = old.double().reshape(groups, len(old) // groups, old.shape[1], -1)
    by_group = by_group / scale.reshape(groups, 1, -1, 1)
    state[weight] = by_group.reshape(old.shape).to(old)
    if bias in state:
        moved = (by_group * shift.reshape(groups, 1, -1, 1)).sum((2, 3)).flatten()
        state[bias] = (state[bias] - moved).to(old)


def _scale_input(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    shift, scale = (layer._buffers[key] for key in _KEYS["input"])
    if args:
        return (torch.sub(args[0], shift).div_(scale), *args[1:]), kwargs  # type: ignore[arg-type]
    key = next(iter(kwargs))
    return args, kwargs | {key: (kwargs[key] - shift) / scale}


def _scale_output(layer: nn.Module, args: Any, output: Tensor) -> Tensor:
    shift, scale = (layer._buffers[key] for key in _KEYS["output"])
    return torch.addcmul(shift, output, scale)  # type: ignore[arg-type]
