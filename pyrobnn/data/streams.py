"""Endless streams of batches that can be taken up again at any point."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch.utils import data as torch_data

from pyrobnn import seeds

T = TypeVar("T")


class Stream(Generic[T]):
    """`read(key)` for each of some keys. Its whole state is how many were taken.

    Args:
        keys: Says what each item is to hold, at little cost.
        read: Turns the remaining keys into their items.
    """

    resumable = ("taken",)

    def __init__(self, keys: Iterable[Any], read: Callable[[Iterable[Any]], Iterator[T]]) -> None:
        self._keys, self._read = keys, read
        self._items: Iterator[T] | None = None
        self.taken = 0

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        if self._items is None:
            self._items = self._read(itertools.islice(self._keys, self.taken, None))
        self.taken += 1
        return next(self._items)


class SeededBatches(torch_data.Dataset[Any]):
    """Maps (seed, row numbers) to a collated batch, read under that seed.

    Random augmentation then depends on the batch alone, and not on which worker reads it or on
    what was read before.
    """

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self._dataset, self._collate = dataset, collate

    def __getitem__(self, key: tuple[int, list[int]]) -> Any:
        seed, rows = key
        several = getattr(self._dataset, "__getitems__", None)
        with seeds.seeded(seed):
            return self._collate(several(rows) if several else [self._dataset[at] for at in rows])


def unchanged(batch: T) -> T:
    """The collate function for batches that are whole already. Workers cannot pickle a lambda."""
    return batch
