"""One forward pass over a few rows, from which each row's Jacobian can be read."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyrobnn.curvature.calls import Recorder
from pyrobnn.curvature.function import BlockFunction, gradients, pull_back
from pyrobnn.curvature.jacobians import Dense, Factored, Jacobian
from pyrobnn.curvature.layers import Layer, RowAxis, join
from pyrobnn.curvature.memory import slices
from pyrobnn.curvature.survey import Survey, position_shape
from pyrobnn.data.inputs import Inputs, map_inputs, num_rows, take
from pyrobnn.network import Block


class Tape:
    """The recorded forward pass of `x`. With `graph`, all results are differentiable in `x`.

    Attributes:
        output: The network's output, (N, *O).
        usable: False if the pass went otherwise than the survey's, so that its rows cannot be
            told apart. A pass over one row is always usable.
        max_columns: How many cotangents fit in memory at once.
    """

    def __init__(
        self, function: BlockFunction, survey: Survey, x: Inputs, *, graph: bool, max_columns: int
    ) -> None:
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

    def identity(self, *, split: bool) -> Iterator[Tensor]:
        """Yield the K unit cotangents (C, 1, *O): with `split`, as many at a time as fit."""
        size = self.output[0].numel()
        for run in slices(size, 1, self.max_columns if split else size):
            units = self.output.new_zeros(run.stop - run.start, size)
            units.diagonal(run.start).fill_(1)
            yield units.view(len(units), 1, *self.output.shape[1:])

    def jacobians(self, cotangents: Tensor | None = None) -> list[Jacobian]:
        """Return each block's Jacobian of the inner products of cotangents with a row's output.

        `cotangents` is (C, N, *O), or (C, 1, *O) if all rows share them. The default is the
        identity, which gives the Jacobian of the K outputs.
        """
        blocks = self._function.layout.blocks
        if cotangents is None:
            (cotangents,) = self.identity(split=False)
        with self._function.running(grad=self._graph):
            if self._head and self.output.ndim == 2:
                return [self._layers[0].jacobian(blocks[0], cotangents.permute(2, 0, 1)[..., None])]
            cotangents = cotangents.expand(len(cotangents), *self.output.shape)
            if self._head:
                (layer,) = self._layers
                return [layer.jacobian(blocks[0], layer.arrange(cotangents.unbind()))]
            found = self._watched_jacobians(cotangents)
        if others := [block for block in blocks if block not in found]:
            grads = self._row_gradients(others, cotangents)
            found |= {block: Dense(block.to_matrix(grads)) for block in others}
        return [found[block] for block in blocks]

    def _record(self) -> Recorder:
        function = self._function
        with function.running(grad=self._graph or not self._head, transforms=self._graph):
            self._leaves = function.leaves(self._watched)
            with Recorder(self._watched, self._leaves, edges=not self._head) as recorder:
                self._output = function(self._leaves, self._x)
        return recorder

    def _watched_jacobians(self, cotangents: Tensor) -> dict[Block, Jacobian]:
        count = len(self._layers)
        inputs = [*(layer.call.edge for layer in self._layers), *self._leaves.values()]
        passes = [pull_back(self._output, inputs, one, graph=self._graph) for one in cotangents]
        columns = list(zip(*passes, strict=True))
        del passes
        stray = {n for n, g in zip(self._leaves, columns[count:], strict=True) if g[0] is not None}
        parts: dict[Block, list[Jacobian]] = {block: [] for block in self._watched}
        for layer in self._layers:
            grads = columns.pop(0)
            if grads[0] is not None:
                arranged = layer.arrange(grads)
                for block in layer.call.blocks:
                    parts[block].append(layer.jacobian(block, arranged))
        return {
            block: join(found) if found else self._zero(block, len(cotangents))
            for block, found in parts.items()
            if not stray & block.shapes.keys()
        }

    def _zero(self, block: Block, count: int) -> Factored:
        rows, columns = block.matrix_shape
        new = self.output.new_zeros
        return Factored(new(rows, count, self._rows, 0), new(columns, self._rows, 0))

    def _row_gradients(self, blocks: Sequence[Block], cotangents: Tensor) -> dict[str, Tensor]:
        """Differentiate each row on its own, which is right for any use of the parameters."""
        function = self._function
        if function.maps_rows and self._rows > 1:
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
