"""A network cut in two before its final linear layer, so that features are computed once."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs import Inputs
from pyrobnn.network.functional import Network


class _Head(nn.Module):
    """A layer alone, under the same dotted name that it has in its network."""

    def __init__(self, name: str, layer: nn.Module) -> None:
        super().__init__()
        self._name = name
        parent: nn.Module = self
        *path, last = name.split(".")
        for step in path:
            parent.add_module(step, nn.Module())
            parent = parent.get_submodule(step)
        parent.add_module(last, layer)

    def forward(self, features: Tensor) -> Tensor:
        return self.get_submodule(self._name)(features)


def head_network(network: Network, head: str) -> Network:
    """Return the layer named `head` as a network that takes features."""
    return Network(_Head(head, copy.deepcopy(network.module.get_submodule(head))))


def features(network: Network, head: str, x: Inputs) -> Tensor:
    """Return what the layer named `head` receives when the network runs on `x`."""
    seen: list[Tensor] = []

    def keep(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        seen.append((*arguments, *keywords.values())[0])

    layer = network.module.get_submodule(head)
    with layer.register_forward_pre_hook(keep, with_kwargs=True):
        network({}, x)
    # A slice such as the first token would keep the whole sequence alive.
    return seen[0] if torch.is_grad_enabled() else seen[0].clone()
