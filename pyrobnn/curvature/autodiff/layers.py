"""From a watched call and the gradients at its output to each data row's Jacobian."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from pyrobnn.curvature.autodiff.calls import Call
from pyrobnn.curvature.autodiff.jacobians import Dense, Factored, Jacobian, Lookup
from pyrobnn.curvature.autodiff.patches import Patches
from pyrobnn.network import Block


@dataclass(frozen=True)
class RowAxis:
    """Where the data rows lie among the position axes of a call's output.

    They are the "whole" of an axis, or were flattened into it as its "outer" or "inner" part.
    """

    axis: int
    part: Literal["whole", "outer", "inner"]

    def fits(self, positions: Sequence[int], rows: int) -> bool:
        """Whether position axes of these lengths can hold `rows` rows in this way."""
        if self.axis >= len(positions):
            return False
        length = positions[self.axis]
        return length == rows if self.part == "whole" else length > rows and length % rows == 0

    def rows_first(self, tensor: Tensor, start: int, rows: int) -> Tensor:
        """View a tensor whose position axes begin at `start` with the rows at `start`."""
        axis = start + self.axis
        if self.part == "whole":
            return tensor.movedim(axis, start) if self.axis else tensor
        if self.part == "inner":
            return tensor.unflatten(axis, (-1, rows)).movedim(axis + 1, start)
        return tensor.unflatten(axis, (rows, -1)).movedim(axis, start)


class Layer:
    """A call on a batch of `rows` rows. A single row needs no `axis`: all positions are its own."""

    def __init__(self, call: Call, axis: RowAxis | None, rows: int) -> None:
        self.call, self._axis, self._rows = call, axis, rows

    def arrange(self, tensor: Tensor) -> Tensor:
        """View a tensor of the output's shape as (N, features, *positions)."""
        return self._rows_first(self.call.features_first(tensor), 1).transpose(0, 1)

    def input_gram(self, dtype: torch.dtype) -> Tensor:
        """Return Σ a aᵀ over all inputs or patches a of a linear or conv call."""
        call = self.call
        assert call.weight is not None
        if call.kind == "conv" and (patches := Patches(call.arguments)).favours_gram():
            return patches.gram(call.weight.bias is not None)
        inputs = self.inputs.flatten(0, 1).to(dtype)
        return inputs.T @ inputs

    def jacobian(self, block: Block, grads: Tensor) -> Jacobian:
        """Return the Jacobian of one of the call's blocks, given gradients (N, C, features, T)."""
        call = self.call
        if block is call.bias or call.kind == "norm":
            sums = (grads if block is call.bias else grads * self.inputs[:, None]).sum(-1)
            return Dense(sums.unflatten(2, block.matrix_shape))
        if call.kind == "embedding":
            ids, padding = self.inputs, call.arguments.get("padding_idx")
            counted = ids != (-1 if padding is None else padding % block.shape[0])
            masked = grads.mT.contiguous() * counted[:, None, :, None]
            return Lookup(masked, ids, counted, block.shape[0])
        groups = call.arguments.get("groups", 1)
        if groups == 1:
            return Factored(grads, self.inputs)
        patches = self.inputs[..., : self.inputs.shape[-1] - (block.bias is not None)]
        grouped = grads.unflatten(2, (groups, -1)), patches.unflatten(2, (groups, -1))
        values = torch.einsum("ncgot,ntgi->ncgoi", *grouped).flatten(2, 3)
        if block.bias is not None:
            values = torch.cat([values, grads.sum(-1, keepdim=True)], dim=-1)
        return Dense(values)

    @cached_property
    def inputs(self) -> Tensor:
        """Ids (N, T), a norm's unscaled output (N, features, T), or inputs (N, T, columns)."""
        call, x = self.call, self.call.arguments["input"]
        if call.kind == "embedding":
            return flatten_from(self._rows_first(x, 0), 1).long()
        if call.kind == "norm":
            plain = call.function(**call.arguments | {"weight": None, "bias": None})
            return flatten_from(self.arrange(plain), 2)
        assert call.weight is not None
        bias = call.weight.bias is not None
        if call.kind == "conv":
            x = Patches(call.arguments).write(bias)
        elif bias:
            x = F.pad(x, (0, 1), value=1)
        return flatten_from(self._rows_first(x.movedim(-1, 0), 1), 2).permute(1, 2, 0)

    def _rows_first(self, tensor: Tensor, start: int) -> Tensor:
        if self._axis is None:
            return tensor.unsqueeze(start)
        return self._axis.rows_first(tensor, start, self._rows)


def join(parts: Sequence[Any]) -> Jacobian:
    """Add up the Jacobians of a block's calls: further calls are further positions."""
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Factored) for part in parts):
        grads, inputs = [p.grads for p in parts], [p.inputs for p in parts]
        return Factored(torch.cat(grads, dim=-1), torch.cat(inputs, dim=1))
    if all(isinstance(part, Lookup) for part in parts):
        return Lookup(
            torch.cat([part.grads for part in parts], dim=2),
            torch.cat([part.ids for part in parts], dim=1),
            torch.cat([part.counted for part in parts], dim=1),
            parts[0].tokens,
        )
    return Dense(sum((part.dense() for part in parts[1:]), parts[0].dense()))


def flatten_from(tensor: Tensor, start: int) -> Tensor:
    """Merge the axes from `start` on into one, which has length one if there are none."""
    return tensor.reshape(*tensor.shape[:start], math.prod(tensor.shape[start:]))
