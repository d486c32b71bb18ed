"""The base of a large model: its half-precision weights, and all of a peft model but its adapters.

A base is too large to copy, so a `Network` shares it with the user's module and never writes to it.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.errors import IncompatibleError

HALF = (torch.float16, torch.bfloat16)
_WATCHED = 8  # entries of each weight


def adapter_names(net: nn.Module) -> set[str]:
    """Name a peft model's adapters and new heads, even if loading froze them. Others have none."""
    configs = (vars(m).get("peft_config") or vars(m).get("_peft_config") for m in net.modules())
    labels = {label for config in configs if isinstance(config, Mapping) for label in config}
    parameters = dict(net.named_parameters()) if labels else {}
    trained = {name for name, weight in parameters.items() if weight.requires_grad}
    return trained or {name for name in parameters if labels & {*name.split(".")}}


def base_of(net: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters of the base."""
    adapters = adapter_names(net)
    return {
        name: weight
        for name, weight in net.named_parameters()
        if (name not in adapters if adapters else weight.dtype in HALF)
    }


def cast_inputs(module: nn.Module) -> None:
    """Make each layer take floats in its own weights' dtype, so that half and float32 can mix."""
    for layer in module.modules():
        is_leaf = isinstance(layer, nn.MultiheadAttention) or not any(layer.children())
        if is_leaf and _own_dtype(layer) and _cast not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_cast)


def _own_dtype(layer: nn.Module) -> torch.dtype | None:
    weights = (p for p in layer._parameters.values() if p is not None and p.is_floating_point())
    return next((weight.dtype for weight in weights), None)


def _cast(layer: nn.Module, arguments: Any) -> Any:
    dtype = _own_dtype(layer)
    return tuple(
        x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in arguments
    )


class Watch:
    """A few entries of each shared weight, which show if its owner has since changed it."""

    def __init__(self, base: Mapping[str, Tensor]) -> None:
        self.names = frozenset(base)
        self._seen = {name: (w.data_ptr(), _sample(w).clone()) for name, w in base.items()}

    def check(self, module: nn.Module) -> None:
        """Raise if a weight that `module` still shares has changed."""
        for name, weight in module.named_parameters() if self.names else ():
            address, seen = self._seen.get(name, (None, weight))
            if weight.data_ptr() == address and not _sample(weight).equal(seen):
                raise IncompatibleError(
                    f"{name!r} has changed since the model was built, as merge_and_unload or more "
                    f"training would change it. A large base is shared with your network and not "
                    f"copied. Load the base again, or do such work on a copy."
                )


def _sample(weight: Tensor) -> Tensor:
    return weight.detach().flatten()[:: max(1, weight.numel() // _WATCHED)]
