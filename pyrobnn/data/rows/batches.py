"""Which parts of a loader's batch are inputs, and whether they have the rows first."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pyrobnn.data.inputs.arguments import as_inputs, num_rows
from pyrobnn.data.inputs.collated import Arguments, Collated
from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.data.rows.provenance import input_hashes
from pyrobnn.errors import DataError

_LABEL_KEYS = ("labels", "label", "y")
_ORDER_TRIALS = 3


@dataclass(frozen=True)
class BatchForm:
    """How to read the batches that a collate function makes.

    Attributes:
        collate: The function.
        needs_targets: Whether a batch without targets is an error.
        arguments: How many parts a tuple has if it is without targets, where that is known.
        ragged: Whether some input lacks the rows first, so that batches are `Collated`.
        lists_rows: Whether a list in the place of x has an entry for each row, and not for each of
            the network's arguments.
    """

    collate: Callable[[list[Any]], Any]
    needs_targets: bool = True
    arguments: int | None = None
    ragged: bool = False
    lists_rows: bool = False

    def tried(self, samples: Iterable[list[Any]]) -> "BatchForm":
        """Return the form that trials show, given runs of items from all over the dataset."""
        samples = iter(samples)
        items = next(samples)
        # An axis of another meaning may be as long as a batch by chance, but not as all of these.
        sizes = sorted({2, 3, max(len(items), 3)})
        trials = [self.split(self.collate((items * 3)[:size])) for size in sizes]
        lists_rows = len({len(x) for x, _ in trials if isinstance(x, list)}) > 1
        pairs = zip(trials, sizes, strict=True)
        if not lists_rows and all(_has_rows_first(*trial, size) for trial, size in pairs):
            if not self.needs_targets:  # in a fit, the targets move with their rows
                for some in (items, *itertools.islice(samples, _ORDER_TRIALS)):
                    self._refuse_sorting(some)
            return self
        form = dataclasses.replace(self, ragged=True, lists_rows=lists_rows)
        if not Collated(items, form.collate_inputs).tensors():
            raise DataError("The collate_fn returns no tensors as inputs.")
        if trials[0][1] is not None and not form._shows_order(items):
            any(map(form._shows_order, samples))
        return form

    def split(self, batch: Any) -> tuple[Any, Any]:
        """Return the inputs, and the targets or `None`."""
        x, y = batch, None
        if isinstance(batch, Mapping):
            key = next((key for key in _LABEL_KEYS if key in batch), None)
            x, y = {k: v for k, v in batch.items() if k != key}, batch.get(key)
        elif _is_sequence(batch):
            nested = len(batch) == 2 and (_is_sequence(batch[0]) or isinstance(batch[0], Mapping))
            if not self.needs_targets and len(batch) == self.arguments and not nested:
                x = tuple(batch)
            elif len(batch) > 2:
                x, y = tuple(batch[:-1]), batch[-1]
            else:
                x, y = (*batch, None)[:2]
        elif key := next((k for k in _LABEL_KEYS if getattr(batch, k, None) is not None), None):
            x, y = copy.copy(batch), getattr(batch, key)
            # The network has no use for its targets, and a row is the same row without them.
            (object.__setattr__ if dataclasses.is_dataclass(x) else setattr)(x, key, None)
        if y is None and self.needs_targets:
            raise DataError(
                f"Each row of a dataset must be (x, y), or a dict or an object with the target "
                f"under one of {_LABEL_KEYS}."
            )
        return x, y

    def read(self, batch: Any, items: list[Any] | None) -> tuple[Any, Any]:
        """Return the inputs of a batch that was collated from `items`, and its targets."""
        x, y = self.split(batch)
        if not self.ragged:
            return tuple(x) if isinstance(x, list) else x, y
        assert items is not None
        y = None if y is None else _per_row(y, len(items))
        return Collated(items, self.collate_inputs, self._as_arguments(x)), y

    def collate_inputs(self, items: list[Any]) -> Arguments:
        """Return the network's arguments for these items."""
        return self._as_arguments(self.split(self.collate(list(items)))[0])

    def _as_arguments(self, x: Any) -> Arguments:
        if isinstance(x, Mapping):
            return dict(x)
        return tuple(x) if _is_sequence(x) and not self.lists_rows else (x,)

    def _refuse_sorting(self, items: list[Any]) -> None:
        """Raise if reversed items give the same rows, but not in the reverse order."""
        parts = (self.read(self.collate(list(some)), None)[0] for some in (items, items[::-1]))
        forwards, backwards = (input_hashes(as_inputs(x)).tolist() for x in parts)
        if sorted(forwards) == sorted(backwards) and forwards != backwards[::-1]:
            raise DataError(
                "The collate_fn changes the order of the rows, so predictions would not line up "
                "with them. Do not sort a batch: pack sequences with enforce_sorted=False."
            )

    def _shows_order(self, items: list[Any]) -> bool:
        """Tell whether targets show that collating keeps the order; raise if it does not."""
        forwards, backwards = (
            _per_row(self.split(self.collate(list(some)))[1], len(items)).double().nan_to_num()
            for some in (items, items[::-1])
        )
        if forwards.shape != backwards.shape or not forwards.allclose(backwards.flip(0)):
            raise DataError(
                "The collate_fn changes the order of the rows, or their targets at random, so "
                "rows cannot be told apart. Do not sort a batch: pack sequences with "
                "enforce_sorted=False."
            )
        return not forwards.equal(forwards.flip(0))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) and not isinstance(value, PackedSequence)


def _has_rows_first(x: Any, y: Any, size: int) -> bool:
    rows = size if y is None else len(as_tensor(y, "y"))
    parts = x.values() if isinstance(x, Mapping) else x if _is_sequence(x) else [x]
    for part in parts:
        shape = (len(part),) if isinstance(part, list) else getattr(part, "shape", ())
        if tuple(shape[:1]) != (rows,):
            return False
    try:
        return num_rows(as_inputs(tuple(x) if isinstance(x, list) else x)) == rows
    except DataError:
        return False


def _per_row(y: Any, rows: int) -> Tensor:
    targets = as_tensor(y[None] if rows == 1 and getattr(y, "ndim", 1) == 0 else y, "y")
    if len(targets) != rows:
        raise DataError(
            f"A batch of {rows} items has {len(targets)} targets. Each item, such as a graph, is "
            f"one row, so the targets need the items along their first axis."
        )
    return targets
