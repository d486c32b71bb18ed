"""Reading a dataset's rows by number, with a loader's settings and one pool of workers."""

import io
import os
import pickle
import signal
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from pyrobnn import seeds
from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.errors import DataError

_ALWAYS = ("num_workers", "pin_memory")
_WITH_WORKERS = ("timeout", "prefetch_factor", "multiprocessing_context")

_persistent: "weakref.WeakKeyDictionary[Any, Reader]" = weakref.WeakKeyDictionary()


class Request(NamedTuple):
    """One batch to read.

    Attributes:
        rows: The numbers of its rows in the dataset.
        seed: Random augmentation depends on this alone, and not on which worker reads the batch
            or on what was read before. `None` leaves it to the global streams.
        items: Whether to return the items as well as the batch that they are collated into.
    """

    rows: list[int]
    seed: int | None
    items: bool


class Reader:
    """Reads batches through one `DataLoader`, whose workers last as long as the reader does.

    Several passes may be under way at once, such as training and validation. They take turns: a
    pass that finds the loader serving another starts it again from its own next batch.

    Attributes:
        collate: The loader's collate function.
        has_own_collate: Whether that is not torch's default.
    """

    def __init__(self, source: Any) -> None:
        given = isinstance(source, torch_data.DataLoader)
        self._dataset = source.dataset if given else source
        self.has_own_collate = given and source.collate_fn is not torch_data.default_collate
        self.collate = source.collate_fn if self.has_own_collate else _default_collate
        self._options = {name: getattr(source, name) for name in _ALWAYS if given}
        if self.has_workers:
            self._options |= {name: getattr(source, name) for name in _WITH_WORKERS}
            start = partial(_start_worker, source.worker_init_fn)
            self._options |= {"persistent_workers": True, "worker_init_fn": start}
        self._pool: _Pool | None = None

    @classmethod
    def of(cls, source: Any) -> "Reader":
        """Return a reader of a dataset or a loader: the same again under `persistent_workers`."""
        if not isinstance(source, torch_data.DataLoader) or not source.persistent_workers:
            return cls(source)
        if source not in _persistent:
            _persistent[source] = cls(source)
        return _persistent[source]

    @property
    def has_workers(self) -> bool:
        """Whether rows are read in other processes."""
        return bool(self._options.get("num_workers"))

    def read(self, requests: Iterable[Request]) -> Iterator[tuple[Any, list[Any] | None]]:
        """Yield each request's batch, with its items if it asks for them."""
        if self._pool is None or self._pool.process != os.getpid() or self._pool.failed:
            self._pool = _Pool(_Batches(self._dataset, self.collate), self._options)
        pool, waiting = self._pool, _Pass(iter(requests))
        while (answer := pool.next(waiting)) is not None:
            batch, items = answer
            yield batch, pickle.loads(items) if isinstance(items, bytes) else items

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}


class _Pass:
    """Requests in order. Those that were sent out but not yet answered are sent again."""

    def __init__(self, requests: Iterator[Request]) -> None:
        self._requests = requests
        self.sent: deque[Request] = deque()

    def __iter__(self) -> Iterator[Request]:
        yield from list(self.sent)
        for request in self._requests:
            self.sent.append(request)
            yield request


class _Turn:
    """A sampler that gives the requests of whichever pass is being served."""

    def __init__(self) -> None:
        self.served: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.served)


class _Pool:
    def __init__(self, batches: "_Batches", options: dict[str, Any]) -> None:
        self.process, self._lock, self._turn = os.getpid(), threading.Lock(), _Turn()
        self._answers: Iterator[Any] = iter(())
        self.failed = False
        self._loader = torch_data.DataLoader(
            batches,
            batch_size=None,
            sampler=self._turn,
            collate_fn=_unchanged,
            generator=torch.Generator(),  # else it would draw from the global one
            **options,
        )

    def next(self, waiting: _Pass) -> Any:
        with self._lock:
            try:
                if self._turn.served is not waiting:
                    self._turn.served = waiting
                    self._answers = iter(self._loader)
                answer = next(self._answers, None)
            except BaseException:  # a worker may be dead, or an answer lost
                self._turn.served, self.failed = (), True
                raise
            if answer is not None:
                waiting.sent.popleft()
            return answer


class _Batches(torch_data.Dataset[Any]):
    """Maps a request to its answer."""

    def __init__(self, dataset: Any, collate: Callable[[Any], Any]) -> None:
        self.dataset, self._collate = dataset, collate

    def __getitem__(self, request: Request) -> tuple[Any, Any]:
        several = getattr(self.dataset, "__getitems__", None)
        with nullcontext() if request.seed is None else seeds.seeded(request.seed):
            items = several(request.rows) if several else [self.dataset[at] for at in request.rows]
            if not request.items:
                return self._collate(items), None
            batch = self._collate(list(items))  # which may sort its list in place
        if torch_data.get_worker_info() is None:
            return batch, items
        # Sent one by one, every small tensor would take a file descriptor.
        _ItemPickler(packed := io.BytesIO()).dump(items)
        return batch, packed.getvalue()


class _ItemPickler(pickle.Pickler):
    """Pickles a slice of a tensor without the rest of its storage."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.layout == torch.strided and value.itemsize != 2:
            return torch.from_numpy, (value.numpy(force=True).copy(),)
        return NotImplemented


def _start_worker(user_init: Callable[[int], None] | None, worker: int) -> None:
    """Run the loader's `worker_init_fn`, which expects `get_worker_info` to hold its dataset."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, a fit still reads its rows
    info: Any = torch_data.get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if user_init is not None:
        user_init(worker)


def _default_collate(items: list[Any]) -> Any:
    """torch's default, but masked entries become NaN rather than lose their mask."""

    def arrays(rows: list[Any], **_: Any) -> Tensor:
        return as_tensor(list(rows), "A dataset's row")

    kinds = default_collate_fn_map | dict.fromkeys((np.ndarray, np.ma.MaskedArray), arrays)
    try:
        return collate(items, collate_fn_map=kinds)
    except (TypeError, RuntimeError) as error:
        raise DataError(
            f"The dataset's rows cannot be stacked ({error}). Return tensors of one shape, or "
            f"give a DataLoader with a collate_fn."
        ) from None


def _unchanged(answer: Any) -> Any:
    return answer  # workers cannot pickle a lambda
