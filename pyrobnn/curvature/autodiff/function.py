"""A network as a function of some of its blocks, and the switches that its derivatives need."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.data.inputs.arguments import Inputs, num_rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.network import Block, Network
from pyrobnn.network.switches import full_precision, unfused


class BlockFunction:
    """The map from the parameters of `blocks` and inputs to outputs, all else held fixed.

    Attributes:
        weights: The values of the blocks' parameters and of the fixed overrides.
        maps_rows: Whether `vmap` over rows is still believed to work for this network.
    """

    def __init__(
        self, network: Network, weights: Mapping[str, Tensor], blocks: Sequence[Block]
    ) -> None:
        self.network = network
        self.layout = BlockLayout(blocks)
        if not blocks:
            raise IncompatibleError("Curvature needs at least one block of weights.")
        for name, shape in self.layout.shapes.items():
            if name not in weights or weights[name].shape != shape:
                raise IncompatibleError(f"The weights must hold {name!r}, of shape {shape}.")
        stored = network.weights
        with torch.inference_mode(False):  # the network's own never change, so they need no copy
            self.weights = {
                name: stored[name]
                if name in stored and weight.is_set_to(stored[name])
                else weight.detach().clone()
                for name, weight in weights.items()
            }
        self.maps_rows = not network.recurrent

    def __call__(self, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
        """Return the output with `weights` in place of the stored ones."""
        rows = num_rows(x)
        output = self.network({**self.weights, **weights}, x)
        if output.shape[:1] == (rows,):
            return output
        if rows == 1:  # a bare squeeze() took the row axis too
            return output.unsqueeze(0)
        raise IncompatibleError(
            f"The network turned {rows} rows into an output of shape {tuple(output.shape)}. "
            f"Its first axis must count the rows."
        )

    def leaves(self, blocks: Sequence[Block]) -> dict[str, Tensor]:
        """Return the parameters of `blocks` as new autograd leaves."""
        names = [name for block in blocks for name in block.shapes]
        return {name: self.weights[name].detach().requires_grad_() for name in names}

    @contextmanager
    def running(self, *, grad: bool, transforms: bool = False) -> Iterator[None]:
        """Set grad mode and full precision, and turn off the kernels that would fail or differ.

        With `transforms`, forward mode, double backward and `vmap` are made to work as well.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(unfused(self.network.recurrent, transforms))
            stack.enter_context(full_precision(self.network.device))
            if transforms:
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("error", "There is a performance drop")
                warnings.filterwarnings("ignore", ".*torch.jit.script")
            yield


def pull_back(
    output: Tensor, inputs: Sequence[Any], cotangent: Tensor, *, graph: bool = False
) -> Sequence[Tensor | None]:
    """Run one backward pass and keep the graph. An input that it does not reach gets `None`."""
    if not output.requires_grad or not inputs:
        return [None] * len(inputs)
    return torch.autograd.grad(
        output, inputs, cotangent, retain_graph=True, create_graph=graph, allow_unused=True
    )


def gradients(
    output: Tensor, leaves: Mapping[str, Tensor], cotangent: Tensor, *, graph: bool = False
) -> dict[str, Tensor]:
    """Return the gradient of each leaf, with zeros for those that the output does not use."""
    grads = pull_back(output, list(leaves.values()), cotangent, graph=graph)
    return {
        name: torch.zeros_like(leaf) if grad is None else grad.to_dense()
        for (name, leaf), grad in zip(leaves.items(), grads, strict=True)
    }
