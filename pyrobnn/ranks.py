"""The processes that `torchrun` starts, which all run the same script and share its work.

They talk over a gloo group of their own, so a script's default process group is left alone.
Without `torchrun`, or outside `sharing`, there is one rank and nothing here communicates.
"""

import functools
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pyrobnn.errors import WorkerError

T = TypeVar("T")

_ARRIVAL = timedelta(minutes=5)
_PATIENCE = timedelta(days=20)  # a slow rank is waited for; a dead one closes its connection
_sharing: ContextVar[bool | None] = ContextVar("sharing", default=None)


def count() -> int:
    """Return how many ranks share the present work."""
    if not _sharing.get() or "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return 1
    return int(os.environ.get("WORLD_SIZE", 1))


def own() -> int:
    """Return this process's rank among them."""
    return int(os.environ["RANK"]) if count() > 1 else 0


def own_device(device: T) -> T | str:
    """Read a bare "cuda" as this rank's own GPU."""
    if str(device) != "cuda" or "LOCAL_RANK" not in os.environ or not torch.cuda.is_available():
        return device
    return f"cuda:{int(os.environ['LOCAL_RANK']) % torch.cuda.device_count()}"


@contextmanager
def sharing(on: bool) -> Iterator[None]:
    """Run a block with all ranks, or alone. Within a block that is run alone, all are."""
    token = _sharing.set(on and _sharing.get() is not False)
    try:
        yield
    finally:
        _sharing.reset(token)


def summed(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over the ranks."""
    if count() == 1:
        return tensor
    total = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    with _connected() as group:
        group.allreduce([total]).wait()
    return total.to(tensor.device)


def gathered(value: T, device: torch.device | None = None) -> list[T]:
    """Return every rank's `value`, in order. Tensors that were on a GPU arrive on `device`."""
    if count() == 1:
        return [value]
    return [from_rank(rank, value, device) for rank in range(count())]


def from_rank(source: int, value: T, device: torch.device | None = None) -> T:
    """Return the `value` of rank `source`."""
    if count() == 1:
        return value
    import cloudpickle

    sends, buffer = source == own(), io.BytesIO()
    if sends:
        torch.save(value, buffer, pickle_module=cloudpickle)
    size = torch.tensor([buffer.tell()])
    with _connected() as group:
        group.broadcast(size, source).wait()
        content = buffer.getbuffer() if sends else bytearray(int(size))
        group.broadcast(torch.frombuffer(content, dtype=torch.uint8), source).wait()
    if sends:
        return value

    def place(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device is None else storage.to(device=device)

    return torch.load(io.BytesIO(content), map_location=place, weights_only=False)


@contextmanager
def _connected() -> Iterator[Any]:
    group = _group()
    try:
        yield group
    except RuntimeError as error:
        raise WorkerError(
            f"Rank {own()} lost touch with another rank, which has probably failed; see its "
            f"output. ({str(error).splitlines()[0]})"
        ) from None


@functools.cache
def _group() -> Any:
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_ARRIVAL))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store = dist.PrefixStore(f"pyrobnn/{attempt}", store)
        store.set(f"arrived/{rank}", "yes")
        store.wait([f"arrived/{other}" for other in range(size)], _ARRIVAL)
    except RuntimeError:
        raise WorkerError(
            f"Rank {own()} waited in vain for the other ranks. Under torchrun all of them must "
            f"make the same calls; for a fit on one rank alone, pass distributed=False."
        ) from None
    return dist.ProcessGroupGloo(store, rank, size, _PATIENCE)
