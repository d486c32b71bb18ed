"""Batches that cannot be sliced, such as graphs, bags of words and packed sequences."""

import copy
import hashlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pyrobnn.data.inputs.containers import as_tensor

Arguments: TypeAlias = tuple[Any, ...] | dict[str, Any]

_DEPTH = 2  # objects within objects, whose attributes are searched for tensors


class Collated:
    """A network's arguments, with the dataset's items that they were collated from.

    The arguments need not have the rows first, so rows are selected by collating again.

    Attributes:
        items: One for each row.
        arguments: Positional or keyword, of any structure.
        targets: A tensor with the rows first that the network does not see, or `None`.
    """

    def __init__(
        self,
        items: Sequence[Any],
        collate: Callable[[list[Any]], Arguments],
        arguments: Arguments | None = None,
        targets: Tensor | None = None,
    ) -> None:
        self.items, self._collate, self.targets = list(items), collate, targets
        self.arguments = collate(self.items) if arguments is None else arguments

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, rows: int | slice | Tensor) -> "Collated":
        if isinstance(rows, int):  # of a `stack`
            return self.items[rows]
        chosen = torch.arange(len(self))[rows.cpu() if isinstance(rows, Tensor) else rows].tolist()
        if chosen == list(range(len(self))):
            return self
        targets = None if self.targets is None else self.targets[rows]
        return Collated([self.items[at] for at in chosen], self._collate, targets=targets)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Collated":
        """Apply a function that acts entry by entry, such as a cast, to every tensor."""
        collate = partial(_mapped, function, self._collate)
        return Collated(self.items, collate, map_tensors(function, self.arguments), self.targets)

    def with_targets(self, targets: Tensor) -> "Collated":
        """Return the same rows with these `targets`."""
        return Collated(self.items, self._collate, self.arguments, targets)

    def tensors(self) -> list[Tensor]:
        """List the tensors of the arguments; of a sparse one, its indices and its values."""
        tensors: list[Tensor] = []

        def keep(part: Tensor) -> Tensor:
            if part.layout == torch.strided:
                tensors.append(part if part.ndim else part[None])
            else:
                entries = part.to_sparse_coo().coalesce()
                tensors.extend([entries.indices(), entries.values()])
            return part

        map_tensors(keep, self.arguments)
        return tensors

    def hashes(self) -> Tensor:
        """Return four numbers for each row that depend on it alone, whatever its float type."""
        digests = []
        for row in range(len(self)):
            parts = (p.detach().float().cpu().numpy() for p in self[row : row + 1].tensors())
            digests.append(hashlib.sha256(b"|".join(p.tobytes() for p in parts)).digest()[:8])
        numbers = np.frombuffer(b"".join(digests), "<u2").astype(np.float32)
        return torch.from_numpy(numbers).view(len(self), 4)

    @staticmethod
    def concatenate(batches: Sequence["Collated"]) -> "Collated":
        """Collate the rows of several batches into one."""
        items = list(itertools.chain.from_iterable(batch.items for batch in batches))
        return Collated(items, batches[0]._collate)

    @staticmethod
    def stack(batches: Sequence["Collated"]) -> "Collated":
        """Keep a batch for each chain, which a whole number then selects."""
        return Collated(batches, lambda _: ())


def map_tensors(function: Callable[[Tensor], Tensor], value: Any, depth: int = _DEPTH) -> Any:
    """Return a copy of `value` with `function` applied to every tensor and array of numbers."""
    inner = partial(map_tensors, function, depth=depth)
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biuf":
        return function(as_tensor(value, "x"))
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, PackedSequence):  # its batch sizes stay on the CPU
        data, sizes, *orders = value
        return PackedSequence(inner(data), sizes, *map(inner, orders))
    if isinstance(value, Mapping):
        return {key: inner(part) for key, part in value.items()}
    if isinstance(value, tuple | list):
        parts = map(inner, value)
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    if not depth or isinstance(value, torch.nn.Module | type):
        return value
    inner = partial(map_tensors, function, depth=depth - 1)
    if hasattr(value, "apply") and hasattr(value, "stores"):  # of PyTorch Geometric
        return copy.copy(value).apply(inner)
    names = [*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())]
    if not names or callable(value):
        return value
    value = copy.copy(value)
    for name in names:
        if not name.startswith("__") and hasattr(value, name):
            object.__setattr__(value, name, inner(getattr(value, name)))
    return value


def _mapped(
    function: Callable[[Tensor], Tensor], collate: Callable[[Any], Arguments], items: list[Any]
) -> Arguments:
    return map_tensors(function, collate(items))
