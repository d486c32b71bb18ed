"""A network in a saved posterior: its tensors, and enough about it to refuse another one."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.errors import FormatError
from pyrobnn.models.nets import NETS
from pyrobnn.network import Network, scaling
from pyrobnn.network.columns import Column
from pyrobnn.network.copying import attributes_of, private_copy
from pyrobnn.seeds import seeded
from pyrobnn.settings import build
from pyrobnn.tensor_files import checksum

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


def describe_network(network: Network) -> dict[str, Any]:
    """Add what the network's own layers do not show."""
    return describe(network.template) | {
        "exact_norms": network.exact_norms,
        "heads": network.findings.heads,
    }


def restore(
    description: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    attributes: Mapping[str, Tensor],
    net: nn.Module | None,
    frozen: Mapping[str, Any] | None = None,
) -> Network:
    """Return a copy of `net`, or of the built-in network described, that holds `tensors`.

    `frozen` has the names and the digest of weights that `net` itself must supply.
    """
    net = _built_in(description) if net is None else net
    network = Network(net, exact_norms=description.get("exact_norms", False))
    module, owners = network.template, dict(network.template.named_modules())
    units = scaling.among(tensors)
    scaling.install(module, {n: t for n, t in units.items() if n.rpartition(".")[0] in owners})
    held, layers = tensors_of(module), _layers(module)
    if frozen is not None:
        own = {name: held.pop(name) for name in frozen["names"] if name in held}
        if digest_of_frozen(own) != frozen["crc32"]:
            raise FormatError(
                "The file holds no frozen weights, and was fitted on other ones than this network "
                "has. Pass the same base, in the same dtype: load(path, net)."
            )
    comparisons: list[tuple[Mapping[str, Any], Mapping[str, Any]]] = [
        (
            {n: tuple(t.shape) for n, t in tensors.items()},
            {n: tuple(t.shape) for n, t in held.items()},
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
    for name, tensor in held.items():
        if tensor.layout == tensors[name].layout == torch.strided:
            tensor.data = tensors[name].clone()
            continue
        for layer in module.modules():  # setting `data` of a CSR tensor does nothing
            for key in [k for k, buffer in layer._buffers.items() if buffer is tensor]:
                setattr(layer, key, tensors[name].clone())
    for name in attributes.keys() & attributes_of(module).keys():
        owner, _, key = name.rpartition(".")
        setattr(module.get_submodule(owner), key, attributes[name])
    network = network.holding({})  # for the file's dtype
    heads = description.get("heads")
    network.findings.heads = _plain_head(module) if heads is None else tuple(heads)
    return network


def columns(descriptions: Sequence[Mapping[str, Any]], net: nn.Module | None) -> list[Column]:
    """Return a progressive network's columns. A `ModuleList` gives each task its own network."""
    given = list(net) if type(net) is nn.ModuleList else [net] * len(descriptions)
    if len(given) != len(descriptions):
        raise FormatError(
            f"The file has {len(descriptions)} tasks, but the ModuleList has {len(given)} networks."
        )
    nets = [_built_in(d) if n is None else n for d, n in zip(descriptions, given, strict=True)]
    layers = descriptions[0]["laterals"]
    for member, name in itertools.product(nets, layers):
        if name not in dict(member.named_modules()):
            raise FormatError(f"The file is for a network with a layer {name!r}. {_ADVICE}")
    nets = [private_copy(member) for member in nets]
    return [Column(member, layers, nets[:index]) for index, member in enumerate(nets)]


def _plain_head(module: nn.Module) -> tuple[str, ...]:
    """Name the last layer where the classes alone show that it gives the output."""
    name, layer = "", module
    while type(layer) is nn.Sequential or type(layer) in NETS.values():
        children = layer.named_children()
        if type(layer) is not nn.Sequential:
            children = (pair for pair in children if isinstance(pair[1], nn.Linear))
        if not (listed := list(children)):
            break
        name, layer = f"{name}.{listed[-1][0]}".removeprefix("."), listed[-1][1]
    return (name,) if type(layer) is nn.Linear else ()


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


def digest_of_frozen(weights: Mapping[str, Tensor]) -> str:
    """Return a checksum of the frozen weights that bear on predictions.

    Beside each head that it trains, peft keeps the unused one, which is random at every load.
    """
    return checksum("", {n: w for n, w in weights.items() if ".original_module." not in n})
