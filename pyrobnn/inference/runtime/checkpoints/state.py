"""The state of a loop as JSON and tensors, and back.

State is made of numbers, strings, tensors, generators, lists, tuples and dicts, and of objects
whose `resumable` names the attributes that change as the loop runs. Those names are part of
the checkpoint format: a change to them needs a new version and a migration.
"""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


def capture(value: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Return `value` as JSON. Its tensors are added to `tensors`, each under its path."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor | torch.Generator):
        tensors[path] = value if isinstance(value, Tensor) else value.get_state()
        return {"tensor": path, "cpu": value.device.type == "cpu"}
    if isinstance(value, list | tuple):
        return [capture(item, tensors, f"{path}/{at}") for at, item in enumerate(value)]
    if not isinstance(value, Mapping):
        value = {name.lstrip("_"): getattr(value, name) for name in value.resumable}
    return {"fields": {k: capture(item, tensors, f"{path}/{k}") for k, item in value.items()}}


def restore(old: Any, saved: Any, tensors: Mapping[str, Tensor], device: torch.device) -> Any:
    """Return what `capture` saw. It is written into `old` where it fits, so views stay valid."""
    if isinstance(saved, list):
        olds = old if isinstance(old, list | tuple) and len(old) == len(saved) else None
        pairs = zip(olds or [None] * len(saved), saved, strict=True)
        items = [restore(before, item, tensors, device) for before, item in pairs]
        return old._make(items) if hasattr(old, "_make") else items
    if not isinstance(saved, dict):
        return saved
    if "tensor" in saved:
        tensor = tensors[saved["tensor"]]
        if isinstance(old, torch.Generator):
            return old.set_state(tensor)
        dense = isinstance(old, Tensor) and old.layout == tensor.layout == torch.strided
        if dense and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
            old.detach().copy_(tensor)
            return old
        return tensor if saved["cpu"] else tensor.to(device)
    fields = saved["fields"]
    if old is None or isinstance(old, Mapping):
        items_by_key = old if isinstance(old, dict) else dict(old or {})
        for key, item in fields.items():
            items_by_key[key] = restore(items_by_key.get(key), item, tensors, device)
        return items_by_key
    for name in old.resumable:
        setattr(old, name, restore(getattr(old, name), fields[name.lstrip("_")], tensors, device))
    return old


class GlobalRandomness:
    """The global streams of torch, NumPy and Python, which dropout and Pyro draw from."""

    resumable = ("streams",)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @property
    def streams(self) -> dict[str, Any]:
        """The state of each."""
        version, words, gauss = random.getstate()
        legacy: Any = np.random.get_state()
        _, keys, *rest = legacy
        streams = {
            "torch": torch.get_rng_state(),
            "python": [version, torch.tensor(words), gauss],
            "numpy": [torch.tensor(np.asarray(keys, dtype=np.int64)), *rest],
        }
        if self._device.type == "cuda":
            streams["cuda"] = torch.cuda.get_rng_state(self._device)
        return streams

    @streams.setter
    def streams(self, streams: dict[str, Any]) -> None:
        (version, words, gauss), (keys, *rest) = streams["python"], streams["numpy"]
        torch.set_rng_state(streams["torch"])
        random.setstate((version, tuple(words.tolist()), gauss))
        at, has_gauss, cached = rest
        np.random.set_state(("MT19937", keys.numpy().astype(np.uint32), at, has_gauss, cached))
        if "cuda" in streams:
            torch.cuda.set_rng_state(streams["cuda"], self._device)
