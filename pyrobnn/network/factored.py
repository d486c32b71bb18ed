"""Weights given as two factors, W = A Bᵀ, and layers that compute without forming W."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.nn import functional


def factor_names(weight: str) -> tuple[str, str]:
    """Return the names under which A and B stand in for the parameter `weight`."""
    return f"{weight}:a", f"{weight}:b"


def takes_factors(module: nn.Module, key: str) -> bool:
    """Tell whether it is certain from the module's class what it does with this parameter."""
    plain = type(module) is nn.Linear or (type(module) is nn.Embedding and module.max_norm is None)
    altered = "forward" in vars(module) or module._forward_pre_hooks
    return plain and key == "weight" and not altered


class _Parameters(Mapping[str, Any]):
    """A layer's table of parameters that forms the weight only if other code asks for it."""

    def __init__(self, layer: nn.Module, a: Tensor, b: Tensor) -> None:
        self._layer, self._table, self._a, self._b = layer, layer._parameters, a, b

    def __getitem__(self, key: str) -> Any:
        return self._weight if key == "weight" else self._table[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._table)

    def __len__(self) -> int:
        return len(self._table)

    def linear(self, input: Tensor) -> Tensor:
        return functional.linear(input @ self._b, self._a, self._layer.bias)  # type: ignore[arg-type]

    def embed(self, input: Tensor) -> Tensor:
        return functional.linear(functional.embedding(input, self._a), self._b)

    @cached_property
    def _weight(self) -> Tensor:
        return self._a @ self._b.mT


@contextmanager
def through_factors(layers: Sequence[tuple[nn.Module, Tensor, Tensor]]) -> Iterator[None]:
    """Make each (layer, A, B) compute (x B) Aᵀ + bias, or A[x] Bᵀ, for a block."""
    tables = [layer._parameters for layer, _, _ in layers]
    try:
        for layer, a, b in layers:
            table = _Parameters(layer, a, b)
            forward = table.linear if isinstance(layer, nn.Linear) else table.embed
            vars(layer).update(_parameters=table, forward=forward)
        yield
    finally:
        for (layer, _, _), original in zip(layers, tables, strict=True):
            vars(layer)["_parameters"] = original
            vars(layer).pop("forward", None)
