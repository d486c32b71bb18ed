"""Labelled data of a known total size, read in batches."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import data as torch_data

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import (
    Inputs,
    as_inputs,
    cast_floats,
    concatenate,
    hashable,
    map_inputs,
    named_parts,
    num_rows,
    take,
)
from pyrobnn.data.inputs.collated import Collated
from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.data.inputs.labels import Labels
from pyrobnn.data.rows.batches import BatchForm
from pyrobnn.data.rows.loading import Reader, Request
from pyrobnn.data.rows.provenance import seal
from pyrobnn.data.rows.sources import collected, loader_rows
from pyrobnn.data.rows.streams import Stream
from pyrobnn.errors import DataError

Batch: TypeAlias = tuple[Inputs, Tensor]

_TRIAL_ROWS = 32


class Rows:
    """`(x, y)`, a `Dataset` or a `DataLoader`, as batches in the network's dtype and device.

    Minibatch methods scale the likelihood by (all rows) / (rows in the batch), so they must
    know the total and see every row equally often. A loader therefore gives its dataset, collate
    function, workers and batch size, and the order of rows is drawn here. Rows that its own sampler
    puts in one batch stay together.

    `convert` sees each batch's inputs once they are in that dtype. `convert_targets` sees its
    targets before they are, so that float64 targets far from zero lose nothing to a shift.
    Tables are put in the order of `labels`. Without `needs_targets`, rows may lack them.

    Attributes:
        batch_size: The loader's batch size, if the data came as one.
        labels: Those given, and whatever names these data add.
    """

    def __init__(
        self,
        data: Any,
        *,
        dtype: torch.dtype,
        device: torch.device,
        convert: Callable[[Inputs], Inputs] | None = None,
        convert_targets: Callable[[Tensor], Tensor] | None = None,
        labels: Labels | None = None,
        needs_targets: bool = True,
    ) -> None:
        self._dtype, self._device, self._convert = dtype, device, convert
        self._convert_targets = convert_targets
        self._tensors: Batch | None = None
        self.batch_size: int | None = None
        self._buckets: Tensor | None = None  # for each row of the dataset, its loader's own batch
        self.labels = labels or Labels()
        if isinstance(data := collected(data), torch_data.DataLoader | torch_data.Dataset):
            self._open(data, needs_targets)
        elif isinstance(data, tuple | list) and len(data) == 2:
            x, y = data
            self.labels = self.labels.learn(x, y)
            self._tensors = self._as_batch(self.labels.inputs(x), self.labels.at(x).targets(y))
        else:
            raise DataError(
                f"Data must be a pair (x, y), a Dataset or a DataLoader, not a "
                f"{type(data).__name__}. Several inputs go in a tuple: ((x1, x2), y)."
            )
        if len(self) == 0:
            raise DataError("The data have no rows.")

    def __len__(self) -> int:
        return len(self._numbers if self._tensors is None else self._tensors[1])

    @property
    def in_memory(self) -> bool:
        """Whether the rows are fixed tensors, rather than read (and perhaps augmented) on use."""
        return self._tensors is not None

    def pass_size(self, in_memory: int | None = None) -> int:
        """Return the batch size for one pass: the loader's, or `in_memory` (all) for tensors."""
        return (in_memory or len(self)) if self.in_memory else self.batch_size or 128

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield every row once, in order."""
        starts = range(0, rows := len(self), size)
        if self._tensors is None:
            return self._read(torch.arange(at, min(at + size, rows)) for at in starts)
        x, y = self._tensors
        return ((take(x, slice(at, at + size)), y[at : at + size]) for at in starts)

    def shuffled(
        self, size: int, generator: torch.Generator, part: slice | None = None
    ) -> Stream[Batch]:
        """Yield full batches for ever, or `part` of each, from random permutations of the rows."""
        if self._tensors is not None and size >= len(self):
            return Stream(itertools.repeat(self._tensors), iter)
        order = self.indices(size, generator)
        order = order if part is None else (rows[part] for rows in order)
        if self._tensors is None:
            return Stream(enumerate(order), partial(self._read_seeded, generator.initial_seed()))
        return Stream(order, partial(map, self.select))

    def shuffled_together(self, size: int, generators: Sequence[torch.Generator]) -> Stream[Batch]:
        """Yield the batches of `shuffled` for each generator, stacked along a first axis."""
        shape, seed = (len(generators), size), generators[0].initial_seed()

        def unflattened(batch: Batch) -> Batch:
            x, y = batch
            if isinstance(x, Collated):
                x = Collated.stack([x[at : at + size] for at in range(0, len(x), size)])
                return x, y.unflatten(0, shape)
            return map_inputs(lambda part: part.unflatten(0, shape), x), y.unflatten(0, shape)

        def read(keys: Iterable[tuple[int, tuple[Tensor, ...]]]) -> Iterator[Batch]:
            if self.in_memory:
                return (unflattened(self.select(torch.cat(rows))) for _, rows in keys)
            joined = ((at, torch.cat(rows)) for at, rows in keys)
            return map(unflattened, self._read_seeded(seed, joined))

        orders = (self.indices(size, generator) for generator in generators)
        return Stream(enumerate(zip(*orders, strict=True)), read)

    def indices(self, size: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Yield the row numbers of `shuffled`'s batches."""
        device = self._device if self.in_memory else torch.device("cpu")
        buckets = None if self._buckets is None or self.in_memory else self._buckets[self._numbers]
        return _permuted(len(self), min(size, len(self)), generator, device, buckets)

    def select(self, rows: Tensor) -> Batch:
        """Return the rows with these numbers."""
        if self._tensors is None:
            return next(self._read([rows]))
        x, y = self._tensors
        if isinstance(x, Collated):
            return x[rows], y[rows]
        return map_inputs(lambda part: part.index_select(0, rows), x), y.index_select(0, rows)

    def some_batches(self, limit: int, size: int) -> list[Batch]:
        """Return the batches of a fixed random sample of at most `limit` rows."""
        return list(self.sample(limit).batches(size))

    def sample(self, limit: int, seed: int = 0) -> "Rows":
        """Return a fixed random sample of at most `limit` rows."""
        if len(self) <= limit:
            return self
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return self.subset(order[:limit])

    def subset(self, rows: Tensor) -> "Rows":
        """Return the rows with these numbers as data of their own."""
        part = copy.copy(self)
        if self._tensors is None:
            part._numbers = self._numbers[rows.cpu()]
        else:
            part._tensors = self.select(rows.to(self._device))
        return part

    def shard(self, index: int, count: int) -> "Rows":
        """Return run number `index` of `count` even runs of rows."""
        start, stop = (len(self) * at // count for at in (index, index + 1))
        part = copy.copy(self)
        if self._tensors is None:
            part._numbers = self._numbers[start:stop]
        else:
            part._tensors = take(self._tensors[0], slice(start, stop)), self._tensors[1][start:stop]
        return part

    def tensors(self) -> Batch:
        """Return all rows at once."""
        if self._tensors is not None:
            return self._tensors
        inputs, targets = zip(*self.batches(self.pass_size()), strict=True)
        try:
            return concatenate(inputs), torch.cat(targets)
        except RuntimeError as error:
            raise DataError(
                f"The batches differ in shape, so they cannot be joined; pad all rows to one "
                f"length ({error})."
            ) from None

    def observed(self, padding: int | None = None) -> tuple["Inputs | Rows", Tensor]:
        """Return an x to predict at and all targets. Batches that cannot be joined stay batches.

        With `padding`, sequences of labels are filled up with it to the longest.
        """
        if self._tensors is not None:
            return self._tensors
        inputs, targets = [], []
        for x, y in self.batches(self.pass_size()):
            inputs += [] if self._form.ragged else [x]
            targets.append(y)
        if padding is not None and all(y.ndim == 2 for y in targets):
            width = max(y.shape[1] for y in targets)
            targets = [functional.pad(y, (0, width - y.shape[1]), value=padding) for y in targets]
        if len({y.shape[1:] for y in targets}) > 1:
            raise DataError("The batches' targets differ in shape; pad all rows to one length.")
        shapes = {tuple(part.shape[1:] for part in named_parts(x).values()) for x in inputs}
        return concatenate(inputs) if len(shapes) == 1 else self, torch.cat(targets)

    def _open(self, source: Any, needs_targets: bool) -> None:
        loader = source if isinstance(source, torch_data.DataLoader) else None
        dataset = source if loader is None else loader.dataset
        if not hasattr(dataset, "__len__"):
            raise DataError(
                "The dataset must have a length and rows that can be read by index, so that "
                "batches can be weighed against the whole. Collect it into tensors first."
            )
        chosen, self._buckets = (None, None) if loader is None else loader_rows(loader)
        self.batch_size = None if loader is None else loader.batch_size
        if self._buckets is not None:
            self.batch_size = round(len(dataset) / (int(self._buckets.max()) + 1))
        self._numbers = torch.arange(len(dataset)) if chosen is None else torch.tensor(chosen)
        self._reader = Reader.of(source)
        self._form = BatchForm(self._reader.collate, needs_targets, self.labels.arguments)
        if not self._reader.has_own_collate:
            if type(dataset) is torch_data.TensorDataset:
                whole = tuple(as_tensor(part, "A dataset's tensor") for part in dataset.tensors)
                self._tensors = self._unpack([p if chosen is None else p[chosen] for p in whole])
        elif len(self):
            order = torch.randperm(len(self), generator=torch.Generator().manual_seed(0))
            numbers, size = self._numbers[order], min(max(self.pass_size(), 4), _TRIAL_ROWS)
            runs = (numbers[at : at + size] for at in range(0, len(numbers), size))
            samples = self._reader.read(Request(rows.tolist(), 0, True) for rows in runs)
            with seeds.seeded(0, "collate"):
                self._form = self._form.tried(list(items or ()) for _, items in samples)
            if self._form.ragged and needs_targets:
                first: Any = self.select(torch.zeros(1, dtype=torch.long))[0]
                self.labels = replace(self.labels, arguments=len(first.arguments))

    def _read(self, batches: Iterable[Tensor]) -> Iterator[Batch]:
        if not self._reader.has_workers:
            return self._request((None, rows) for rows in batches)
        # Workers cannot share the global streams, so they are seeded from where those stand.
        source = torch.Generator().set_state(torch.get_rng_state())
        return self._read_seeded(
            int(torch.randint(2**62, (), generator=source)), enumerate(batches)
        )

    def _read_seeded(self, seed: int, batches: Iterable[tuple[int, Tensor]]) -> Iterator[Batch]:
        return self._request((seeds.derive(seed, at), rows) for at, rows in batches)

    def _request(self, batches: Iterable[tuple[int | None, Tensor]]) -> Iterator[Batch]:
        # The pool holds on to its last requests, which must not keep these rows, and so it, alive.
        numbers, ragged = self._numbers, self._form.ragged
        requests = (Request(numbers[rows.cpu()].tolist(), seed, ragged) for seed, rows in batches)
        return itertools.starmap(self._unpack, self._reader.read(requests))

    def _unpack(self, batch: Any, items: list[Any] | None = None) -> Batch:
        x, y = self._form.read(batch, items)
        return self._as_batch(x, torch.empty(num_rows(as_inputs(x)), 0) if y is None else y)

    def _as_batch(self, x: Any, y: Any) -> Batch:
        inputs, targets = as_inputs(x), as_tensor(y, "y")
        if num_rows(inputs) != len(targets):
            raise DataError(f"x has {num_rows(inputs)} rows but y has {len(targets)}.")
        inputs = map_inputs(partial(_detached, self._dtype, self._device), inputs)
        if self._convert is not None and len(targets):
            inputs = self._convert(inputs)
        if self._convert_targets is not None and targets.numel():
            targets = self._convert_targets(targets.detach())
        return inputs, _detached(self._dtype, self._device, targets)


def _permuted(
    rows: int, size: int, generator: torch.Generator, device: torch.device, buckets: Tensor | None
) -> Iterator[Tensor]:
    left = torch.empty(0, dtype=torch.long)
    while True:
        order = torch.randperm(rows, generator=generator)
        if buckets is not None:  # rows of like length stay together
            places = torch.randperm(int(buckets.max()) + 1, generator=generator)
            order = order[places[buckets[order]].argsort(stable=True)]
        order = torch.cat([left, order])
        whole = len(order) // size * size
        left = order[whole:]
        yield from order[:whole].to(device).split(size)


def _detached(dtype: torch.dtype, device: torch.device, part: Tensor) -> Tensor:
    return cast_floats(part.detach(), dtype, device)


def digest(batch: Batch) -> int:
    """Hash rows into 64 bits that add up over batches, whatever the order or the float type.

    Only 32 evenly spaced entries of each input are read, which is enough to recognise a data set.
    """
    x, y = batch
    parts = [part for _, part in sorted(named_parts(hashable(x)).items())]
    hashes = np.zeros(len(y), dtype=np.uint64)
    for part in (*parts, y):
        flat = part.reshape(len(part), -1)
        kept = flat[:, :: max(1, flat.shape[1] // 32) | 1].float().cpu().contiguous()
        for column in kept.numpy().view(np.uint32).T:
            hashes = (hashes ^ column) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
            hashes ^= hashes >> np.uint64(29)
    return int(hashes.sum(dtype=np.uint64))


def digest_of(rows: Rows) -> int:
    """Hash labelled rows as a whole, as a record does."""
    return seal(sum(map(digest, rows.batches(rows.pass_size()))) % 2**64)
