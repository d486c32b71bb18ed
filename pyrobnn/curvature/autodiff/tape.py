"""One forward pass over a few rows, from which each row's Jacobian can be read."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import TypeAlias

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.calls import Recorder
from pyrobnn.curvature.autodiff.function import BlockFunction, gradients, pull_back
from pyrobnn.curvature.autodiff.jacobians import Dense, Factored, Jacobian
from pyrobnn.curvature.autodiff.layers import Layer, RowAxis, flatten_from, join
from pyrobnn.curvature.autodiff.pooling import QuickPooling
from pyrobnn.curvature.autodiff.survey import Survey, position_shape
from pyrobnn.curvature.autodiff.whitening import Whitening
from pyrobnn.curvature.memory import slices
from pyrobnn.data.inputs.arguments import Inputs, map_inputs, num_rows, take
from pyrobnn.data.inputs.collated import Collated
from pyrobnn.network import Block

Uses: TypeAlias = dict[Block, list[tuple[Layer, Tensor]]]


class Tape:
    """The recorded forward pass of `x`. With `graph`, all results are differentiable in `x`.

    With `whitening`, Jacobians are in its coordinates. What `backward` returns never is.

    Attributes:
        output: The network's output, (N, *O).
        usable: False if the pass went otherwise than the survey's, so that its rows cannot be
            told apart. A pass over one row is always usable.
        max_columns: How many cotangents fit in memory at once.
    """

    def __init__(
        self,
        function: BlockFunction,
        survey: Survey,
        x: Inputs,
        *,
        graph: bool,
        max_columns: int,
        whitening: Whitening | None = None,
    ) -> None:
        self._whitening = whitening
        self._function, self._watched, self._graph = function, survey.watched, graph
        self._x = x if graph else map_inputs(Tensor.detach, x)
        self._rows, self.max_columns = num_rows(x), max_columns
        self._head = survey.head
        recorder = self._record()
        if self._head and not recorder.ends_in_linear(self._output):
            self._head = False
            recorder = self._record()
        self.output = self._output if graph else self._output.detach()
        calls = recorder.calls
        axes: Sequence[RowAxis | None] = [None] * len(calls)
        self.usable = True
        if self._rows > 1:
            axes = [axis for _, axis in survey.axes]
            self.usable = len(calls) == len(axes) and all(
                call.blocks == blocks and axis.fits(position_shape(call), self._rows)
                for call, (blocks, axis) in zip(calls, survey.axes, strict=True)
            )
        self._layers = [Layer(*pair, self._rows) for pair in zip(calls, axes, strict=False)]

    def identity(self) -> Iterator[Tensor]:
        """Yield the K unit cotangents (C, 1, *O), as many at a time as fit."""
        size = self.output[0].numel()
        for run in slices(size, 1, self.max_columns):
            units = self.output.new_zeros(run.stop - run.start, size)
            units.diagonal(run.start).fill_(1)
            yield units.view(len(units), 1, *self.output.shape[1:])

    def jacobians(self, cotangents: Tensor | None = None) -> list[Jacobian]:
        """Return each block's Jacobian of the inner products of cotangents with a row's output.

        `cotangents` is (C, N, *O), or (C, 1, *O) if all rows share them. The default is the
        identity, which gives the Jacobian of the K outputs.
        """
        if cotangents is None:
            cotangents = torch.cat(list(self.identity()))
        return self.assemble(self._function.layout.blocks, self.backward(cotangents), cotangents)

    def backward(self, cotangents: Tensor) -> Uses:
        """Return each watched block's calls, with the gradients (N, C, features, T) at them.

        A block that turns out to have another use too is left out.
        """
        with self._function.running(grad=self._graph):
            if not self._head:
                return self._pull(cotangents.expand(len(cotangents), *self.output.shape))
            if self.output.ndim > 2:
                cotangents = cotangents.expand(len(cotangents), *self.output.shape)
            grads = flatten_from(cotangents.transpose(0, 1).movedim(-1, 2), 3)
            return {self._watched[0]: [(self._layers[0], grads)]}

    def assemble(self, blocks: Sequence[Block], uses: Uses, cotangents: Tensor) -> list[Jacobian]:
        """Return the Jacobians of `blocks`, given what `backward` made of `cotangents`."""
        by_block: dict[Block, Jacobian] = {}
        with self._function.running(grad=self._graph):
            for block in uses.keys() & blocks:
                parts = [layer.jacobian(block, grads) for layer, grads in uses[block]]
                by_block[block] = join(parts) if parts else self._zero(block, len(cotangents))
        if others := [block for block in blocks if block not in by_block]:
            cotangents = cotangents.expand(len(cotangents), *self.output.shape)
            grads = self._row_gradients(others, cotangents)
            by_block |= {block: Dense(block.to_matrix(grads)) for block in others}
        if self._whitening is not None:
            by_block = self._whitening.pull_jacobians(by_block)
        return [by_block[block] for block in blocks]

    def _record(self) -> Recorder:
        function = self._function
        with function.running(grad=self._graph or not self._head, transforms=self._graph):
            self._leaves = function.leaves(self._watched)
            recorder = Recorder(self._watched, self._leaves, edges=not self._head)
            with QuickPooling() if self._watched else nullcontext(), recorder:
                self._output = function(self._leaves, self._x)
        return recorder

    def _pull(self, cotangents: Tensor) -> Uses:
        inputs = [*(layer.call.edge for layer in self._layers), *self._leaves.values()]
        stacks: dict[Layer, Tensor] = {}
        for column, cotangent in enumerate(cotangents):
            grads = pull_back(self._output, inputs, cotangent, graph=self._graph)
            for layer, grad in zip(self._layers, grads, strict=False):
                if grad is None:
                    continue
                view = layer.arrange(grad)
                if len(cotangents) == 1:
                    stacks[layer] = view[:, None]
                else:  # stored at once, while it is still in the cache
                    if layer not in stacks:
                        stacks[layer] = view.new_empty(len(view), len(cotangents), *view.shape[1:])
                    stacks[layer][:, column] = view
        at_leaves = zip(self._leaves, grads[len(self._layers) :], strict=True)
        stray = {name for name, grad in at_leaves if grad is not None}
        uses: Uses = {block: [] for block in self._watched}
        for layer, stack in stacks.items():
            for block in layer.call.blocks:
                uses[block].append((layer, flatten_from(stack, 3)))
        return {
            block: block_uses
            for block, block_uses in uses.items()
            if not stray & block.shapes.keys()
        }

    def _zero(self, block: Block, count: int) -> Factored:
        rows, columns = block.matrix_shape
        new = self.output.new_zeros
        return Factored(new(self._rows, count, rows, 0), new(self._rows, 0, columns))

    def _row_gradients(self, blocks: Sequence[Block], cotangents: Tensor) -> dict[str, Tensor]:
        """Differentiate each row on its own, which is right for any use of the parameters."""
        function = self._function
        if function.maps_rows and self._rows > 1 and not isinstance(self._x, Collated):
            try:
                return self._mapped_gradients(blocks, cotangents)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, UserWarning):
                function.maps_rows = False
        with function.running(grad=True, transforms=self._graph):
            leaves, grads = function.leaves(blocks), []
            for row in range(self._rows):
                run = slice(row, row + 1)
                output = function(leaves, take(self._x, run))
                for one in cotangents[:, run]:
                    one = one.reshape(output.shape)
                    grads.append(gradients(output, leaves, one, graph=self._graph))
        shape = (self._rows, len(cotangents))
        return {name: torch.stack([g[name] for g in grads]).unflatten(0, shape) for name in leaves}

    def _mapped_gradients(self, blocks: Sequence[Block], cotangents: Tensor) -> dict[str, Tensor]:
        function = self._function
        weights = {name: function.weights[name] for block in blocks for name in block.shapes}

        def one_row(row: Inputs, columns: Tensor) -> dict[str, Tensor]:
            batch = map_inputs(lambda part: part[None], row)
            output, pull = torch.func.vjp(lambda w: function(w, batch), weights)[:2]
            return torch.vmap(pull)(columns.reshape(len(columns), *output.shape))[0]

        with function.running(grad=self._graph, transforms=True):
            return torch.vmap(one_row, in_dims=(0, 1))(self._x, cotangents)
