"""A second dimension for a target that has one, where a chain at unit speed could never turn."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn.inference.targets import Target
from pyrobnn.inference.targets.base import Gradients


class Padded(Target):
    """U(z₀) + z₁² / 2. Its layout and its sites are those of `inner`."""

    def __init__(self, inner: Target) -> None:
        self._inner, self.layout, self.transforms = inner, inner.layout, inner.transforms
        self.roles, self.num_data = inner.roles, inner.num_data

    def constrain(self, position: Tensor) -> dict[str, Tensor]:
        return self._inner.constrain(position[..., :1])

    def batches(self, size: int | None, generator: torch.Generator) -> Iterator[Any]:
        return self._inner.batches(size, generator)

    def potential(self, position: Tensor, batch: Any) -> Tensor:
        return self._inner.potential(position[:1], batch) + position[1].square() / 2

    def gradients(
        self, position: Tensor, batch_size: int | None, generators: Sequence[torch.Generator]
    ) -> Gradients:
        inner = self._inner.gradients(position[:, :1], batch_size, generators)
        return _PaddedGradients(inner, position[:, 1:])


class _PaddedGradients:
    resumable = ()

    def __init__(self, inner: Gradients, extra: Tensor) -> None:
        self._inner, self._extra = inner, extra

    def __call__(self) -> Tensor:
        self._last = self._extra.clone()
        return torch.cat([self._inner(), self._last], 1)

    def potential(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._inner.potential(dtype) + self._last[:, 0].square() / 2
