"""Named tensors laid end to end in one vector."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class Layout:
    """The order and shapes of named tensors within a flat vector of length `size`.

    Both directions keep any leading axes, such as chains or draws.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.shapes = {name: tuple(shape) for name, shape in shapes.items()}
        self.slices: dict[str, slice] = {}
        self.size = 0
        for name, shape in self.shapes.items():
            self.slices[name] = slice(self.size, self.size + math.prod(shape))
            self.size += math.prod(shape)
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        """Join tensors of shape (*lead, *shape) into one of shape (*lead, size)."""
        parts = []
        for (name, shape), size in zip(self.shapes.items(), self._sizes, strict=True):
            value = values[name]
            parts.append(value.reshape(*value.shape[: value.ndim - len(shape)], size))
        return torch.cat(parts, dim=-1)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Split (*lead, size) into tensors of shape (*lead, *shape): views, where possible."""
        lead = tuple(flat.shape[:-1])
        parts = flat.split(self._sizes, dim=-1)
        return {
            name: part.reshape(lead + shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }
