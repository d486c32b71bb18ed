"""Labelled data of a known total size, read in batches."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from pyrobnn import seeds
from pyrobnn.data.inputs import (
    Inputs,
    as_inputs,
    as_tensor,
    concatenate,
    map_inputs,
    named_parts,
    num_rows,
    place,
    take,
)
from pyrobnn.data.streams import SeededBatches, Stream, unchanged
from pyrobnn.errors import DataError

Batch: TypeAlias = tuple[Inputs, Tensor]

_LABEL_KEYS = ("labels", "label", "y")


class Rows:
    """`(x, y)`, a `Dataset` or a `DataLoader`, as batches in the network's dtype and device.

    Minibatch methods scale the likelihood by (all rows) / (rows in the batch), so they must
    know the total and see every row equally often. A loader therefore gives its dataset, collate
    function, workers and batch size, and the order of rows is drawn here.

    Attributes:
        batch_size: The loader's batch size, if the data came as one.
    """

    def __init__(
        self,
        data: Any,
        *,
        dtype: torch.dtype,
        device: torch.device,
        convert: Callable[[Inputs], Inputs] | None = None,
    ) -> None:
        self._dtype, self._device, self._convert = dtype, device, convert
        self._tensors: Batch | None = None
        self._loader_options: dict[str, Any] = {}
        self.batch_size: int | None = None
        indices = None
        if isinstance(data, torch_data.DataLoader):
            indices = _loader_rows(data)
            self.batch_size = data.batch_size
            if data.collate_fn is not torch_data.default_collate or data.num_workers:
                names = ("collate_fn", "num_workers", "worker_init_fn")
                self._loader_options = {name: getattr(data, name) for name in names}
            data = data.dataset
        elif not isinstance(data, torch_data.Dataset):
            if not isinstance(data, tuple | list) or len(data) != 2:
                raise DataError(
                    f"Data must be a pair (x, y), a Dataset or a DataLoader, not a "
                    f"{type(data).__name__}. Several inputs go in a tuple: ((x1, x2), y)."
                )
            self._tensors = self._place(*data)
        if self._tensors is None:
            self._dataset = data if indices is None else torch_data.Subset(data, indices)
            if type(data) is torch_data.TensorDataset and "collate_fn" not in self._loader_options:
                self._tensors = self._unpack(data[slice(None) if indices is None else indices])
            elif isinstance(data, torch_data.IterableDataset) or not hasattr(data, "__len__"):
                raise DataError(
                    "The dataset must have a length and rows that can be read by index, so that "
                    "batches can be weighed against the whole. Collect it into tensors first."
                )
        if len(self) == 0:
            raise DataError("The data have no rows.")

    def __len__(self) -> int:
        return len(self._dataset if self._tensors is None else self._tensors[1])

    @property
    def in_memory(self) -> bool:
        """Whether the rows are fixed tensors, rather than read (and perhaps augmented) on use."""
        return self._tensors is not None

    def pass_size(self, in_memory: int | None = None) -> int:
        """Return the batch size for one pass: the loader's, or `in_memory` (all) for tensors."""
        return (in_memory or len(self)) if self.in_memory else self.batch_size or 128

    def batches(self, size: int) -> Iterator[Batch]:
        """Yield every row once, in order."""
        starts = range(0, len(self), size)
        if self._tensors is None:
            return self._read(list(range(at, min(at + size, len(self)))) for at in starts)
        x, y = self._tensors
        return ((take(x, slice(at, at + size)), y[at : at + size]) for at in starts)

    def shuffled(self, size: int, generator: torch.Generator) -> Stream[Batch]:
        """Yield full batches for ever, from successive random permutations of the rows."""
        if self._tensors is None:
            seed, order = generator.initial_seed(), enumerate(self.indices(size, generator))
            return Stream(order, partial(self._read_seeded, seed))
        if size >= len(self):
            return Stream(itertools.repeat(self._tensors), iter)
        return Stream(self.indices(size, generator), partial(map, self.select))

    def shuffled_together(self, size: int, generators: Sequence[torch.Generator]) -> Stream[Batch]:
        """Yield the batches of `shuffled` for each generator, stacked along a first axis."""
        shape = (len(generators), size)

        def stacked(rows: tuple[Tensor, ...]) -> Batch:
            x, y = self.select(torch.cat(rows))
            return map_inputs(lambda part: part.unflatten(0, shape), x), y.unflatten(0, shape)

        orders = (self.indices(size, generator) for generator in generators)
        return Stream(zip(*orders, strict=True), partial(map, stacked))

    def indices(self, size: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Yield the row numbers of `shuffled`'s batches."""
        size = min(size, len(self))
        left = torch.empty(0, dtype=torch.long)
        while True:
            order = torch.cat([left, torch.randperm(len(self), generator=generator)])
            whole = len(order) // size * size
            left = order[whole:]
            yield from order[:whole].to(self._device if self.in_memory else "cpu").split(size)

    def select(self, rows: Tensor) -> Batch:
        """Return the rows with these numbers."""
        if self._tensors is None:
            return next(self._read([rows.tolist()]))
        x, y = self._tensors
        return map_inputs(lambda part: part.index_select(0, rows), x), y.index_select(0, rows)

    def subset(self, rows: Tensor) -> "Rows":
        """Return the rows with these numbers as data of their own."""
        part = copy.copy(self)
        if self._tensors is None:
            part._dataset = torch_data.Subset(self._dataset, rows.tolist())
        else:
            part._tensors = self.select(rows.to(self._device))
        return part

    def shard(self, index: int, count: int) -> "Rows":
        """Return run number `index` of `count` even runs of rows."""
        start, stop = (len(self) * at // count for at in (index, index + 1))
        part = copy.copy(self)
        if self._tensors is None:
            part._dataset = torch_data.Subset(self._dataset, range(start, stop))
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

    def _read(self, batches: Iterable[list[int]]) -> Iterator[Batch]:
        # The loader seeds its workers from a generator; its default would be the global one.
        source = torch.Generator()
        source.set_state(torch.get_rng_state())
        loader = torch_data.DataLoader(
            self._dataset, batch_sampler=batches, generator=source, **self._loader_options
        )
        return map(self._unpack, loader)

    def _read_seeded(self, seed: int, batches: Iterable[tuple[int, Tensor]]) -> Iterator[Batch]:
        options = dict(self._loader_options)
        collate = options.pop("collate_fn", torch_data.default_collate)
        loader = torch_data.DataLoader(
            SeededBatches(self._dataset, collate),
            batch_size=None,
            sampler=((seeds.derive(seed, at), rows.tolist()) for at, rows in batches),
            collate_fn=unchanged,
            generator=torch.Generator(),
            **options,
        )
        return map(self._unpack, loader)

    def _unpack(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping):
            for key in _LABEL_KEYS:
                if key in batch:
                    return self._place({k: v for k, v in batch.items() if k != key}, batch[key])
        elif isinstance(batch, tuple | list) and len(batch) >= 2:
            x = batch[0] if len(batch) == 2 else batch[:-1]
            return self._place(tuple(x) if isinstance(x, list) else x, batch[-1])
        raise DataError(
            f"Each row of a dataset must be (x, y), or a dict with the target under one of "
            f"{_LABEL_KEYS}."
        )

    def _place(self, x: Any, y: Any) -> Batch:
        inputs, targets = as_inputs(x), as_tensor(y, "y")
        if num_rows(inputs) != len(targets):
            raise DataError(f"x has {num_rows(inputs)} rows but y has {len(targets)}.")
        inputs = map_inputs(lambda part: place(part.detach(), self._dtype, self._device), inputs)
        if self._convert is not None and len(targets):
            inputs = self._convert(inputs)
        return inputs, place(targets.detach(), self._dtype, self._device)


def digest(batch: Batch) -> int:
    """Hash rows into 64 bits that add up over batches, whatever the order or the float type.

    Only 32 evenly spaced entries of each input are read, which is enough to recognise a data set.
    """
    x, y = batch
    parts = [part for _, part in sorted(named_parts(x).items())]
    hashes = np.zeros(len(y), dtype=np.uint64)
    for part in (*parts, y):
        flat = part.reshape(len(part), -1)
        kept = flat[:, :: max(1, flat.shape[1] // 32) | 1].float().cpu().contiguous()
        for column in kept.numpy().view(np.uint32).T:
            hashes = (hashes ^ column) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(1)
            hashes ^= hashes >> np.uint64(29)
    return int(hashes.sum(dtype=np.uint64))


def _loader_rows(loader: torch_data.DataLoader[Any]) -> list[int] | None:
    """Return the rows that a loader visits, or `None` for all of them."""
    if isinstance(loader.dataset, torch_data.IterableDataset):
        return None
    sampler = loader.sampler
    if loader.batch_size is not None:
        if isinstance(sampler, torch_data.SubsetRandomSampler):
            return [int(row) for row in sampler.indices]
        if isinstance(sampler, list | range | np.ndarray):
            return [int(row) for row in sampler]
        plain = isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler)
        if plain and len(sampler) == len(loader.dataset):  # type: ignore[arg-type]
            return None
    raise DataError(
        "The DataLoader's own sampler decides which rows count and how often, which would change "
        "the posterior. Pass its dataset (or a Subset of it), or a loader with a plain batch_size."
    )
