"""The columns of a progressive network (Rusu et al., 2016), built around any module."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from pyrobnn.errors import IncompatibleError


class Column(nn.Module):
    """One task's network, some of whose layers also hear the earlier columns.

    In column k, such a layer gives (W h + Σ_j U_j h_j) / k, where h is its own input, h_j is that
    of the same layer in column j < k, and U_j starts as a copy of that layer, bias included.

    Args:
        net: The task's own network, which is used as it is.
        layers: The names of the layers with lateral connections.
        earlier: The own networks of the earlier columns.
    """

    def __init__(self, net: nn.Module, layers: Sequence[str], earlier: Sequence[nn.Module]) -> None:
        super().__init__()
        self.net, self.layers = net, tuple(layers)
        self.laterals = nn.ModuleList(
            nn.ModuleDict({_key(name): copy.deepcopy(other.get_submodule(name)) for name in layers})
            for other in earlier
        )

    def forward(self, x: Tensor, *heard: Tensor) -> Tensor:
        """Return the output, given every h_j: column after column, in the order of `layers`."""
        return self.run(x, heard)[0]

    def run(self, x: Tensor, heard: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the inputs h of this column's layers for later ones to hear."""
        inputs: list[list[Tensor]] = [[] for _ in self.layers]

        def join(at: int, _: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
            name = self.layers[at]
            inputs[at].append(arguments[0].clone())  # the network may go on to overwrite it
            for index, h in enumerate(heard[at :: len(self.layers)]):
                term = self.get_submodule(self.lateral_name(index, name))(h)
                if term.shape != output.shape:
                    raise IncompatibleError(
                        f"The layer {name!r} gives {tuple(output.shape[1:])} in the new column but "
                        f"{tuple(term.shape[1:])} in tasks[{index}]. Lateral layers must agree."
                    )
                output = output + term
            return output / (len(self.laterals) + 1)

        with ExitStack() as hooks:
            for at, name in enumerate(self.layers):
                layer = self.net.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(join, at)))
            output = self.net(x)
        for name, seen in zip(self.layers, inputs, strict=True):
            if len(seen) != 1:
                raise IncompatibleError(
                    f"A lateral layer must run once in a pass, but {name!r} runs {len(seen)} "
                    f"times. Name other layers in laterals=."
                )
        return output, [h for (h,) in inputs]

    @staticmethod
    def lateral_name(index: int, layer: str) -> str:
        """Return the name of the module through which `layer` hears column `index`."""
        return f"laterals.{index}.{_key(layer)}"


class Columns(nn.Module):
    """Columns side by side, in the order of their tasks."""

    def __init__(self, columns: Sequence[Column]) -> None:
        super().__init__()
        self.columns = nn.ModuleList(columns)

    def forward(self, x: Tensor, listen: bool = False) -> Tensor | list[Tensor]:
        """Return the last column's output, or with `listen` what a further one would hear."""
        heard: list[Tensor] = []
        for column in self.columns:
            output, inputs = column.run(x.clone(), heard)  # type: ignore[operator]
            heard += inputs
        return heard if listen else output


def _key(layer: str) -> str:
    return layer.replace(".", "-")  # a module's own name cannot hold a dot
