"""A network in a saved posterior: its tensors, and enough about it to refuse another one."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.errors import FormatError
from pyrobnn.models.nets import NETS
from pyrobnn.network import Network
from pyrobnn.network.columns import Column
from pyrobnn.seeds import seeded
from pyrobnn.settings import build

# Options of torch's layers that change the function without changing any tensor's shape.
_OPTIONS = (
    *("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode", "ceil_mode"),
    *("negative_slope", "approximate", "nonlinearity", "eps", "num_groups", "num_heads"),
    *("batch_first", "norm_first", "padding_idx", "dim", "output_size"),
    *("beta", "alpha", "threshold", "min_val", "max_val", "activation", "mode", "scale_factor"),
)

_ADVICE = "Pass the architecture that it was fitted with: load(path, net)."


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Return all parameters and buffers, non-persistent ones too, each under its first name."""
    return dict(itertools.chain(module.named_parameters(), module.named_buffers()))


def attributes_of(module: nn.Module) -> dict[str, Tensor]:
    """Return tensors held as plain attributes, such as fixed random features."""
    return {
        f"{prefix}.{key}".removeprefix("."): value
        for prefix, layer in module.named_modules()
        for key, value in vars(layer).items()
        if isinstance(value, Tensor) and value.layout == torch.strided
    }


def describe(module: nn.Module) -> dict[str, Any]:
    """Return the network's class, its declaration if it is built in, and its torch layers."""
    if isinstance(module, Column):
        return describe(module.net) | {"layers": _layers(module), "laterals": module.layers}
    built_in = NETS.get(type(module).__name__) is type(module)
    return {
        "class": type(module).__name__,
        "declaration": module.declaration() if built_in else None,  # type: ignore[operator]
        "layers": _layers(module),
    }


def restore(
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    attributes: Mapping[str, Tensor],
    net: nn.Module | None,
) -> Network:
    """Return a copy of `net`, or of the built-in network described, that holds `tensors`."""
    network = Network(_built_in(description) if net is None else net)
    own = tensors_of(network.module)
    layers = _layers(network.module)
    comparisons: list[tuple[Mapping[str, Any], Mapping[str, Any]]] = [
        (
            {n: tuple(t.shape) for n, t in tensors.items()},
            {n: tuple(t.shape) for n, t in own.items()},
        ),
        (description["layers"], layers),
    ]
    for saved, given in comparisons:
        for name in [*saved, *given]:
            if _differs(saved.get(name), given.get(name)):
                raise FormatError(
                    f"The file is for another network: {name!r} is {saved.get(name, 'absent')} "
                    f"there and {given.get(name, 'absent')} here. {_ADVICE}"
                )
    for name, tensor in own.items():
        tensor.data = tensors[name].clone()
    for name in attributes.keys() & attributes_of(network.module).keys():
        owner, _, key = name.rpartition(".")
        setattr(network.module.get_submodule(owner), key, attributes[name])
    return Network(network.module)


def columns(descriptions: Sequence[Mapping[str, Any]], net: nn.Module | None) -> list[Column]:
    """Return a progressive network's columns. A `ModuleList` gives each task its own network."""
    given = list(net) if type(net) is nn.ModuleList else [net] * len(descriptions)
    if len(given) != len(descriptions):
        raise FormatError(
            f"The file has {len(descriptions)} tasks, but the ModuleList has {len(given)} networks."
        )
    nets = [_built_in(d) if n is None else n for d, n in zip(descriptions, given, strict=True)]
    layers = descriptions[0]["laterals"]
    for own, name in itertools.product(nets, layers):
        if name not in dict(own.named_modules()):
            raise FormatError(f"The file is for a network with a layer {name!r}. {_ADVICE}")
    nets = [Network(own).module for own in nets]
    return [Column(own, layers, nets[:index]) for index, own in enumerate(nets)]


def _built_in(description: Mapping[str, Any]) -> nn.Module:
    if description["declaration"] is None:
        raise FormatError(f"The file holds the weights of a {description['class']}. {_ADVICE}")
    with seeded(0):
        return build(description["declaration"], NETS, "the saved network")


def _layers(module: nn.Module) -> dict[str, dict[str, str]]:
    return {
        name: {"type": type(layer).__name__}
        | {key: _name(vars(layer)[key]) for key in _OPTIONS if key in vars(layer)}
        for name, layer in module.named_modules()
        if type(layer).__module__.startswith("torch.nn.modules")
        and not type(layer).__module__.endswith(("container", "dropout", "module"))
    }


def _name(option: Any) -> str:
    return getattr(option, "__name__", type(option).__name__) if callable(option) else str(option)


def _differs(saved: Any, given: Any) -> bool:
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        # Only options that both know count, so that a new torch may add or drop one.
        return any(saved[key] != given[key] for key in saved.keys() & given.keys())
    return bool(saved != given)
