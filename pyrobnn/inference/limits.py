"""Refusing, before any work, what cannot fit in memory."""

import contextlib
import os
from pathlib import Path

import torch

from pyrobnn.errors import IncompatibleError

_USABLE = 0.8
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def total_memory(device: torch.device) -> int:
    """Return the bytes of a device, or of the container that this process is held to."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    try:
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows does not say
        return 2**34
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text(encoding="ascii")))
    return total


def fits(needed: float, device: torch.device) -> bool:
    """Tell whether `needed` bytes leave room for everything else."""
    return needed <= _USABLE * total_memory(device)


def check_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise `IncompatibleError` unless `what`, which takes about `needed` bytes, fits."""
    if not fits(needed, device):
        raise IncompatibleError(
            f"{what} needs about {needed / 2**30:,.0f} GB, and "
            f"{total_memory(device) / 2**30:,.0f} GB are here. {remedy}"
        )
