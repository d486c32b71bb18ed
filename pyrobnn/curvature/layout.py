"""A flat vector of weights, seen as one matrix [W, b] for each block."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyrobnn.network import Block, Layout


class BlockLayout(Layout):
    """The flat order of `blocks`: one after another, each its weight and then its bias."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        super().__init__({name: shape for b in blocks for name, shape in b.shapes.items()})
        self.blocks = tuple(blocks)
        self.block_sizes = [block.size for block in blocks]

    def to_matrices(self, flat: Tensor) -> list[Tensor]:
        """Split (*lead, size) into one (*lead, rows, columns) for each block."""
        weights = self.unflatten(flat)
        return [block.to_matrix(weights) for block in self.blocks]

    def from_matrices(self, matrices: Sequence[Tensor]) -> Tensor:
        """Join one (*lead, rows, columns) for each block into (*lead, size)."""
        weights: dict[str, Tensor] = {}
        for block, matrix in zip(self.blocks, matrices, strict=True):
            weights |= block.from_matrix(matrix)
        return self.flatten(weights)

    def spread(self, values: Tensor) -> Tensor:
        """Repeat one value for each block into one for each weight."""
        return values.repeat_interleave(torch.tensor(self.block_sizes, device=values.device))

    def block_sums(self, flat: Tensor) -> Tensor:
        """Sum (size, ...) within each block, which gives (blocks, ...)."""
        return torch.stack([part.sum(0) for part in flat.split(self.block_sizes)])
