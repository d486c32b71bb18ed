"""Where a sampler's draws go."""

import math
import tempfile
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor


class DrawStore:
    """Tensors of shape (chain, draw, ...) on the CPU, or on disk if they pass a memory budget.

    On disk they are memory maps of nameless temporary files, in the folder that `TMPDIR` sets,
    which vanish with the tensors.

    Attributes:
        shape: The numbers of chains and of draws.
        draws: The tensors by name, which exist from the first `put`.
        on_disk: Whether they are memory maps.
    """

    def __init__(self, chains: int, draws: int, memory_budget_gb: float = math.inf) -> None:
        self.shape, self._budget = (chains, draws), memory_budget_gb * 2**30
        self.draws: dict[str, Tensor] = {}
        self.on_disk = False

    def put(self, chains: slice, draws: slice, values: Mapping[str, Tensor]) -> None:
        """Copy in values of shape (chains, draws, ...)."""
        if not self.draws:
            shapes = {name: self.shape + value.shape[2:] for name, value in values.items()}
            size = sum(math.prod(shapes[name]) * v.element_size() for name, v in values.items())
            self.on_disk = size > self._budget
            self.draws = {name: self._empty(shapes[name], v.dtype) for name, v in values.items()}
        for name, value in values.items():
            self.draws[name][chains, draws] = value.detach()

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if not self.on_disk or not size:
            return torch.empty(shape, dtype=dtype)
        with tempfile.TemporaryFile() as file:
            # Writing the file out now turns a full disk into an error, where a map would crash.
            for start in range(0, size, 2**24):
                file.write(bytes(min(2**24, size - start)))
            file.flush()
            mapped = np.memmap(file, dtype=np.uint8, mode="r+", shape=(size,))
        return torch.from_numpy(mapped).view(dtype).view(shape)
