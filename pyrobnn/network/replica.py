"""Layers for one thread or one graph, into which weights are swapped for a call."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.network.copying import replica
from pyrobnn.network.factored import factor_names, takes_factors

_BOOKKEEPING = frozenset(vars(nn.Module()))
_LONGEST = 64  # a longer container, such as a vocabulary, is searched only if it grows


class Replica:
    """A replica of a module, with the table entries in which each of its tensors lies.

    Each distinct entry is listed once, so tied weights and reused layers work.
    """

    def __init__(self, template: nn.Module) -> None:
        with torch.inference_mode(False):
            self.module = module = replica(template)
        names = {id(t): name for name, t in (*module.named_parameters(), *module.named_buffers())}
        self.slots: dict[str, list[tuple[nn.Module, str, str]]] = {}
        for layer in module.modules():
            for table in ("_parameters", "_buffers"):
                for key, tensor in vars(layer)[table].items():
                    if tensor is not None:
                        self.slots.setdefault(names[id(tensor)], []).append((layer, table, key))
        self._factor_names = {name: factor_names(name) for name in self.slots}
        self._recurrent = [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]
        custom = [layer for layer in module.modules() if not is_stock(layer)]
        self._attributes = [_Attributes(layer) for layer in custom]
        self._custom = {names[id(p)] for layer in custom for p in layer.parameters()}

    def put(self, weights: Mapping[str, Tensor]) -> list[tuple[Any, str, Tensor]]:
        """Swap tensors in; return what `put_back` takes."""
        replaced = []
        for name, weight in weights.items():
            if name in self._custom and weight.storage_offset() % 2:
                weight = weight.clone()  # a flat buffer's odd places cannot be viewed as complex
            for layer, kind, key in self.slots[name]:
                table = vars(layer)[kind]
                replaced.append((table, key, table[key]))
                table[key] = weight
        return replaced

    def put_back(self, replaced: list[tuple[Any, str, Tensor]]) -> None:
        """Reverse `put`, and drop what the call has cached, which may come from its weights."""
        for table, key, original in replaced:
            table[key] = original
        for attributes in self._attributes:
            attributes.restore()
        for layer in self._recurrent:  # they cache the weights of their last call
            layer._update_flat_weights()

    def take_factors(
        self, given: Mapping[str, Tensor], keep: bool
    ) -> tuple[dict[str, Tensor], list[tuple[nn.Module, Tensor, Tensor]]]:
        """Multiply factors out, except with `keep` for layers that can compute through them."""
        weights, layers = dict(given), []
        for name, (first, second) in self._factor_names.items():
            if first in weights:
                a, b, owners = weights.pop(first), weights.pop(second), self.slots[name]
                if keep and all(takes_factors(layer, key) for layer, _, key in owners):
                    layers += [(layer, a, b) for layer, _, _ in owners]
                else:
                    weights[name] = a @ b.mT
        return weights, layers


class _Attributes:
    """A layer's own attributes as they are now, with the contents of those that are containers."""

    def __init__(self, layer: nn.Module) -> None:
        self._layer = layer
        self._values = {key: value for key, value in vars(layer).items() if key not in _BOOKKEEPING}
        self._contents = [
            (v, copy.copy(v)) for v in self._values.values() if type(v) in (dict, list)
        ]
        self._buffers = {key: buffer is not None for key, buffer in layer._buffers.items()}
        self._known = self._tensors()

    def restore(self) -> None:
        """Put them all back if the layer has since kept a new tensor."""
        layer = self._layer
        is_bare = not self._values and not self._buffers and not layer._buffers
        if (
            is_bare and len(vars(layer)) == len(_BOOKKEEPING)
        ) or self._tensors().keys() <= self._known.keys():
            return
        for key in vars(layer).keys() - _BOOKKEEPING:
            del vars(layer)[key]
        vars(layer).update(self._values)
        for container, contents in self._contents:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)
        for key in [key for key in layer._buffers if not self._buffers.get(key)]:
            if key in self._buffers:
                layer._buffers[key] = None
            else:
                del layer._buffers[key]

    def _tensors(self) -> dict[int, Tensor]:
        held = [value for key, value in vars(self._layer).items() if key not in _BOOKKEEPING]
        held += [
            buffer for key, buffer in self._layer._buffers.items() if not self._buffers.get(key)
        ]
        for container, contents in self._contents:
            if len(container) != len(contents) or len(container) <= _LONGEST:
                held += container.values() if isinstance(container, dict) else container
        held += [item for value in held if type(value) is tuple for item in value[:_LONGEST]]
        return {id(value): value for value in held if isinstance(value, Tensor)}


def is_stock(layer: nn.Module) -> bool:
    """Tell whether a layer's class is torch's or ours."""
    return type(layer).__module__.startswith(("torch.nn.modules.", "pyrobnn."))
