"""Endless streams of batches that can be taken up again at any point."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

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
