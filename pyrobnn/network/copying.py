"""Copies of a module that compute with their own layers, and share the tensors that they may."""

import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.errors import IncompatibleError

COMPILED = "_orig_mod"  # the child under which `torch.compile` keeps a module
_UNWRAPPED = "_original_forward"
_BOOKKEEPING = ("_parameters", "_buffers", "_modules")


def private_copy(net: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """Return an uncompiled copy, with tensors of its own but for those `shared`."""
    # deepcopy refuses some sparse layouts, and the weight that a norm's hook has computed.
    tensors: dict[int, Any] = {
        id(value): value.detach().clone()
        for value in _held(net)
        if isinstance(value, Tensor)
        and not isinstance(value, nn.Parameter)
        and (not value.is_leaf or value.layout != torch.strided)
    }
    tensors |= {id(weight): nn.Parameter(weight.detach(), False) for weight in shared}
    # accelerate, behind transformers' Trainer, leaves forward wrapped in autocast.
    wrapped = (layer for layer in net.modules() if _UNWRAPPED in vars(layer))
    tensors |= {id(vars(layer).get("forward")): None for layer in wrapped}
    module = _uncompiled(_copy(net, tensors))
    for layer in module.modules():
        if _UNWRAPPED in vars(layer):
            vars(layer)["forward"] = vars(layer).pop(_UNWRAPPED)
        layer._modules.update({key: _uncompiled(child) for key, child in layer.named_children()})
        if original := getattr(type(layer).forward, "_torchdynamo_orig_callable", None):
            layer.forward = functools.partial(original, layer)
    return module


def replica(module: nn.Module, replaced: Mapping[int, Tensor] | None = None) -> nn.Module:
    """Return new layers that hold the same tensors, except for those `replaced`, by their id."""
    shared = {id(value): value for value in _held(module) if isinstance(value, Tensor)}
    return _copy(module, {**shared, **(replaced or {})})


def attributes_of(module: nn.Module) -> dict[str, Tensor]:
    """Return tensors held as plain attributes, such as fixed random features."""
    return {
        f"{prefix}.{key}".removeprefix("."): value
        for prefix, layer in module.named_modules()
        for key, value in vars(layer).items()
        if isinstance(value, Tensor)
    }


def find_attribute(module: nn.Module, parameter: Tensor) -> str | None:
    """Name the attribute through which a module holds a parameter that it did not register."""
    for prefix, layer in module.named_modules():
        for key, value in vars(layer).items():
            for item in () if key in _BOOKKEEPING else _contents(value, set()):
                inside = item.parameters() if isinstance(item, nn.Module) else [item]
                if any(one is parameter for one in inside):
                    return f"{prefix}.{key}".removeprefix(".")
    return None


def compiled_names(net: nn.Module) -> dict[str, str]:
    """Map keys of a private copy's state dict to those of `net`, where they differ."""
    keys = (key for key in net.state_dict(keep_vars=True) if f"{COMPILED}." in key)
    return {key.replace(f"{COMPILED}.", ""): key for key in keys}


def _uncompiled(module: nn.Module) -> nn.Module:
    inner = module._modules.get(COMPILED)
    return module if inner is None else _uncompiled(inner)


def _copy(net: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """Copy deeply. A closure over the network's own parts gets the copy's in their place."""
    memo: dict[int, Any] = dict(tensors)
    held = _held(net)
    parts = {id(part) for part in (*net.modules(), *net.parameters(), *net.buffers())}
    cells = []
    for function in held:
        if isinstance(function, FunctionType) and _reaches(function, parts):
            pairs = [(old, CellType()) for old in function.__closure__ or ()]
            closure = tuple(new for _, new in pairs)
            twin = FunctionType(function.__code__, function.__globals__, closure=closure)
            memo[id(function)] = twin
            cells.append((function, twin, pairs))

    def rebound(value: Any) -> Any:
        return copy.deepcopy(value, memo) if _reaches(value, parts) else value

    try:
        module = copy.deepcopy(net, memo)
    except (TypeError, RuntimeError, NotImplementedError) as error:
        raise IncompatibleError(
            f"The network cannot be copied ({error}). Keep files, locks and the like outside it."
        ) from error
    for function, twin, pairs in cells:
        twin.__defaults__ = rebound(function.__defaults__)
        twin.__kwdefaults__ = rebound(function.__kwdefaults__)
        for old, new in pairs:
            for value in _filled(old):
                new.cell_contents = rebound(value)
    return module


def _reaches(value: Any, parts: set[int]) -> bool:
    return any(id(item) in parts for item in _contents(value, set()))


def _held(net: nn.Module) -> list[Any]:
    seen: set[int] = set()
    values = (value for layer in net.modules() for value in vars(layer).values())
    wanted = (v for v in values if not isinstance(v, dict | set) or v)  # most tables are empty
    return [item for value in wanted for item in _contents(value, seen)]


def _contents(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield a value, and all that it holds as a container or a function."""
    if id(value) in seen or isinstance(value, str | int | float | None):
        return
    seen.add(id(value))
    yield value
    inside: Any = ()
    if isinstance(value, list | tuple | dict):
        inside = value.values() if isinstance(value, dict) else value
    elif isinstance(value, functools.partial):
        inside = value.func, value.args, value.keywords
    elif isinstance(value, MethodType):
        inside = (value.__self__,)
    elif isinstance(value, FunctionType):
        closed = [item for cell in value.__closure__ or () for item in _filled(cell)]
        inside = *closed, value.__defaults__, value.__kwdefaults__
    for item in inside:
        yield from _contents(item, seen)


def _filled(cell: CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # a variable that was never assigned
        return []
