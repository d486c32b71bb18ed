"""A model cut in two before its final linear layer, so that features are computed once."""

from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.arguments import Inputs, in_batches
from pyrobnn.data.rows.rows import Rows
from pyrobnn.models.bnn import BNN
from pyrobnn.network import Network
from pyrobnn.network.probe import Probe


class _Named(nn.Module):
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


class Head:
    """The final linear layer of a model whose probe found one.

    Attributes:
        model: That layer alone, with its priors. It takes `features` as its inputs.
    """

    def __init__(self, whole: BNN, probe: Probe) -> None:
        assert probe.head
        self._whole, self._batch_size, self._name = whole.network, probe.batch_size, probe.head
        layer = whole.network.template.get_submodule(probe.head)
        plan = {block: prior for block, prior in whole.plan.items() if block.module == probe.head}
        self.model = whole.replace(network=Network(_Named(probe.head, layer)), plan=plan)

    def features(self, x: Inputs, batch_size: int | None = None) -> Tensor:
        """Return what the layer receives when the whole network runs on `x`."""
        seen: list[Tensor] = []

        def keep(_: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            # A slice such as the first token would keep the whole sequence alive.
            seen.append((*arguments, *keywords.values())[0].clone())

        layer = self._whole.module.get_submodule(self._name)
        with layer.register_forward_pre_hook(keep, with_kwargs=True, prepend=True):
            for batch in in_batches(x, batch_size or self._batch_size):
                self._whole({}, batch)
        return torch.cat(seen)

    @torch.no_grad()
    def rows(self, rows: Rows) -> Rows:
        """Return rows that are in memory, with their features in place of their inputs."""
        x, y = rows.tensors()
        reduced = self.model.rows((self.features(x), y))
        reduced.batch_size = rows.batch_size
        return reduced
