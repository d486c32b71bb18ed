"""Which rows a loader or a stream stands for."""

import itertools
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from pyrobnn import seeds
from pyrobnn.errors import DataError


class _Items(list[Any], torch_data.Dataset[Any]):  # type: ignore[misc]
    """Rows that were read once and kept."""


def collected(data: Any) -> Any:
    """Make a dataset of a list of dicts, or of an `IterableDataset`, alone or in a loader.

    A fit reads each row many times, and by its number. Anything else is returned as it is.
    """
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        return data if isinstance(data, _Items) else _Items(data)
    loader = data if isinstance(data, torch_data.DataLoader) else None
    stream: Any = data if loader is None else loader.dataset
    if not isinstance(stream, torch_data.IterableDataset):
        return data
    if not isinstance(stream, Sized) or (loader is not None and loader.batch_size is None):
        raise DataError(
            "An IterableDataset must yield single rows and state their number in __len__, so that "
            "batches can be weighed against the whole."
        )
    size = len(stream)
    with seeds.seeded(0, "stream"):
        items = _Items(itertools.islice(iter(stream), size))
    if len(items) < size:
        raise DataError(f"The dataset states {size:,} rows, but yields {len(items):,}.")
    if loader is None:
        return items
    return torch_data.DataLoader(items, loader.batch_size, collate_fn=loader.collate_fn)


def loader_rows(loader: torch_data.DataLoader[Any]) -> tuple[list[int] | None, Tensor | None]:
    """Return the rows that a loader visits, or `None` for all, and any batch that it gives each."""
    if type(loader).__iter__ is not torch_data.DataLoader.__iter__:
        raise DataError(
            f"{type(loader).__name__} has an __iter__ of its own, which would be bypassed, since "
            f"rows are read by number. Give a plain DataLoader, with that work in its collate_fn."
        )
    sampler: Any = loader.sampler
    size = len(loader.dataset)  # type: ignore[arg-type]
    if loader.batch_size is not None:
        if isinstance(sampler, torch_data.SubsetRandomSampler):
            return [int(row) for row in sampler.indices], None
        if isinstance(sampler, list | range | np.ndarray):
            return [int(row) for row in sampler], None
        plain = isinstance(sampler, torch_data.SequentialSampler | torch_data.RandomSampler)
        if isinstance(sampler, torch_data.DistributedSampler) or (plain and len(sampler) == size):
            return None, None
    if loader.batch_sampler is not None and not isinstance(
        sampler, torch_data.WeightedRandomSampler
    ):
        with seeds.seeded(0, "sampler"):
            batches = [list(map(int, b)) for b in itertools.islice(loader.batch_sampler, size + 1)]
        rows = [row for batch in batches for row in batch]
        dropped = size - len(rows)  # at most a last, short batch
        if rows and len(set(rows)) == len(rows) and 0 <= dropped < max(map(len, batches)):
            buckets = torch.full((size,), len(batches))
            lengths = torch.tensor([len(batch) for batch in batches])
            buckets[rows] = torch.arange(len(batches)).repeat_interleave(lengths)
            return None, buckets
    raise DataError(
        "The DataLoader's own sampler does not visit each row once, so it decides how much rows "
        "count, which would change the posterior. Pass its dataset (or a Subset of it), with "
        "class_weights or sample_weight for any weighting."
    )
