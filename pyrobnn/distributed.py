"""The processes that `torchrun` starts, which all run the same script and share its work.

They talk over a gloo group of their own, so a script's default process group is left alone.
Without `torchrun`, or outside `sharing`, there is one rank and nothing here communicates.
"""

import atexit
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


def world_size() -> int:
    """Return how many ranks share the present work."""
    if not _sharing.get() or "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
        return 1
    return int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    """Return this process's rank among them."""
    return int(os.environ["RANK"]) if world_size() > 1 else 0


def local_device(device: T) -> T | str:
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


def all_reduce(tensor: Tensor) -> Tensor:
    """Return the sum of `tensor` over the ranks."""
    if world_size() == 1:
        return tensor
    total = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    with _connected():
        _group().allreduce([total]).wait()
    return total.to(tensor.device)


def all_gather(value: T, device: torch.device | None = None) -> list[T]:
    """Return every rank's `value`, in order. Tensors that were on a GPU arrive on `device`."""
    if world_size() == 1:
        return [value]
    return [broadcast(value, device, source) for source in range(world_size())]


def broadcast(value: T, device: torch.device | None = None, source: int = 0) -> T:
    """Return the `value` of rank `source`."""
    if world_size() == 1:
        return value
    import cloudpickle

    sends, buffer = source == rank(), io.BytesIO()
    if sends:
        torch.save(value, buffer, pickle_module=cloudpickle)
    size = torch.tensor([buffer.tell()])
    with _connected():
        _group().broadcast(size, source).wait()
        content = buffer.getbuffer() if sends else bytearray(int(size))
        _group().broadcast(torch.frombuffer(content, dtype=torch.uint8), source).wait()
    if sends:
        return value

    def to_device(storage: Any, location: str) -> Any:
        return storage if location == "cpu" or device is None else storage.to(device=device)

    return torch.load(io.BytesIO(content), map_location=to_device, weights_only=False)


@contextmanager
def _connected() -> Iterator[None]:
    _group()
    try:
        yield
    except RuntimeError as error:
        raise WorkerError(
            f"Rank {rank()} lost touch with another rank, which has probably failed; see its "
            f"output. ({str(error).splitlines()[0]})"
        ) from None


@functools.cache
def _group() -> Any:
    """Return the gloo group. Keep it in no variable, where a traceback could hold on to it.

    Dropping it joins its threads, which must happen before the interpreter shuts down: a thread
    that frees a tensor after that is cancelled, and aborts the process.
    """
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_ARRIVAL))
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        store = dist.PrefixStore(f"pyrobnn/{attempt}", store)
        store.set(f"arrived/{rank}", "yes")
        store.wait([f"arrived/{other}" for other in range(size)], _ARRIVAL)
    except RuntimeError:
        raise WorkerError(
            f"Rank {rank()} waited in vain for the other ranks. Under torchrun all of them must "
            f"make the same calls; for a fit on one rank alone, pass distributed=False."
        ) from None
    atexit.register(_group.cache_clear)
    return dist.ProcessGroupGloo(store, rank, size, _PATIENCE)
