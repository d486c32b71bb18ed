"""Refusing, before any work, what cannot fit in memory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

from pyrobnn.errors import IncompatibleError

_USABLE = 0.8
_PROCESS = Path("/proc/self")
_LIMIT_FILES = {"cgroup2": "memory.max", "cgroup": "memory.limit_in_bytes"}


def total_memory(device: torch.device) -> int:
    """Return the bytes of a device, or the fewest that the machine or any cgroup above us has."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    total = psutil.virtual_memory().total
    for path in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # no such controller, or "max"
            total = min(total, int(path.read_text(encoding="ascii")))
    return total


def fits(needed: float, device: torch.device) -> bool:
    """Tell whether `needed` bytes leave room for everything else."""
    return needed <= _USABLE * total_memory(device)


def check_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    """Raise `IncompatibleError` unless `what`, which takes about `needed` bytes, fits."""
    if not fits(needed, device):
        raise IncompatibleError(
            f"{what} needs about {_gigabytes(needed)} GB, and "
            f"{_gigabytes(total_memory(device))} GB are here. {remedy}"
        )


def _gigabytes(size: float) -> str:
    return f"{size / 2**30:,.0f}" if size >= 10 * 2**30 else f"{size / 2**30:.2g}"


def _cgroup_limits() -> Iterator[Path]:
    """Yield the limit files of this process's cgroup and its ancestors, in version 1 or 2.

    A scheduler or systemd sets the limit on some ancestor. A container mounts only its own part of
    the hierarchy, whose root `mountinfo` names; see cgroups(7) and proc_pid_mountinfo(5).
    """
    try:
        groups, mounts = (
            (_PROCESS / name).read_text(errors="replace").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:  # not Linux
        return
    paths = {}
    for _, controllers, path in (line.split(":", 2) for line in groups):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in mounts:
        mount, _, system = line.partition(" - ")
        kind = system.partition(" ")[0]
        if kind in paths:
            root, folder = (field.replace("\\040", " ") for field in mount.split(" ")[3:5])
            visible = paths[kind].is_relative_to(root)
            group = paths[kind].relative_to(root) if visible else PurePosixPath()
            yield from (Path(folder, at, _LIMIT_FILES[kind]) for at in (group, *group.parents))
