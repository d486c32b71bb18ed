"""What a file's JSON header cannot hold: tensors, and texts that are too long for it."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobnn.tensor_files import checksum, same_values

_TENSOR, _JSON = "__tensor__", "__json__"
_LONGEST = 2**16  # characters; safetensors refuses a header of over 100 MB
_SMALLEST_SHARED = 1024  # entries


def detach(header: Any) -> tuple[Any, dict[str, Tensor]]:
    """Replace each tensor and each long part by a name; return the header and those, each once."""
    attached: dict[int | str, tuple[str, Tensor]] = {}

    def keep(key: int | str, tensor: Tensor) -> str:
        return attached.setdefault(key, (f"header/{len(attached)}", tensor))[0]

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {_TENSOR: keep(id(value), value)}
        if isinstance(value, Mapping):
            value = {key: visit(item) for key, item in value.items()}
        elif isinstance(value, list | tuple):
            value = [visit(item) for item in value]
        elif not isinstance(value, str):
            return value
        if len(text := json.dumps(value)) <= _LONGEST:
            return value
        return {_JSON: keep(text, torch.frombuffer(bytearray(text, "ascii"), dtype=torch.uint8))}

    return visit(header), dict(attached.values())


def attach(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Put back into a header all that `detach` took out."""
    if isinstance(value, Mapping):
        if _TENSOR in value:
            return tensors[value[_TENSOR]]
        if _JSON in value:
            return attach(json.loads(tensors[value[_JSON]].numpy().tobytes()), tensors)
        return {key: attach(item, tensors) for key, item in value.items()}
    return [attach(item, tensors) for item in value] if isinstance(value, list) else value


def find_copies(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each large tensor that repeats an earlier one to that one's name."""
    firsts: dict[str, str] = {}
    copies = {}
    for name, tensor in tensors.items():
        if tensor.numel() >= _SMALLEST_SHARED:
            first = firsts.setdefault(
                checksum(f"{tensor.shape} {tensor.dtype}", {"": tensor}), name
            )
            if first != name and same_values(tensor.cpu(), tensors[first].cpu()):
                copies[name] = first
    return copies
