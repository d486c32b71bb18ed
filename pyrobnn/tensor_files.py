"""Versioned safetensors files with a JSON header and a checksum. docs/saving.md has the formats."""

import json
import os
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pyrobnn.errors import FormatError
from pyrobnn.files import replacing

_COMPRESSED_ROWS, _COMPRESSED_COLUMNS = (
    ("crow_indices", "col_indices"),
    ("ccol_indices", "row_indices"),
)
_INDICES = {
    torch.sparse_coo: ("_indices",),  # as they are stored, so that products round alike
    torch.sparse_csr: _COMPRESSED_ROWS,
    torch.sparse_bsr: _COMPRESSED_ROWS,
    torch.sparse_csc: _COMPRESSED_COLUMNS,
    torch.sparse_bsc: _COMPRESSED_COLUMNS,
}


@dataclass(frozen=True)
class Format:
    """One kind of file.

    Attributes:
        kind: What messages call it, and the metadata key of its header.
        version_key: The metadata key of its version.
        version: The version that is written, and the newest that is read.
        migrations: By version, what turns its header and tensors into those of the next.
    """

    kind: str
    version_key: str
    version: int
    migrations: Mapping[int, Callable[[Any, dict[str, Tensor]], tuple[Any, dict[str, Tensor]]]]

    def write(self, path: str | os.PathLike[str], header: Any, parts: Mapping[str, Tensor]) -> None:
        """Write the file atomically."""
        # safetensors refuses tensors that share memory, as views of one flat buffer do.
        tensors = {
            name: part.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, part in _strided(parts).items()
        }
        text = json.dumps(header)
        metadata = {
            self.version_key: str(self.version),
            self.kind: text,
            "crc32": checksum(text, tensors),
        }
        with replacing(path) as scratch:
            scratch.touch()
            permissions = scratch.stat().st_mode  # safetensors would leave the file private
            try:
                save_file(tensors, scratch, metadata)
            except SafetensorError as error:
                raise OSError(f"Could not write {path}: {error}") from None
            scratch.chmod(permissions)

    def read(self, path: str | os.PathLike[str]) -> tuple[Any, dict[str, Tensor]]:
        """Return the header and the tensors. A damaged, foreign or newer file raises."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                version = metadata.get(self.version_key, "")
                if not version.isdecimal():
                    raise FormatError(
                        f"{path} is a safetensors file, but not a pyrobnn {self.kind}."
                    )
                if int(version) > self.version:
                    raise FormatError(
                        f"{path} has format {version}, and this pyrobnn reads up to "
                        f"{self.version}. Upgrade pyrobnn."
                    )
                # Copies, since the file may be replaced while they are in use.
                tensors = {n: file.get_tensor(n).clone() for n in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise FormatError(
                f"{path} is cut short or is not a saved {self.kind} ({error})."
            ) from None
        text = metadata.get(self.kind, "")
        if checksum(text, tensors) != metadata.get("crc32"):
            raise FormatError(f"{path} is damaged: its contents do not match its checksum.")
        try:
            content = json.loads(text), _assembled(tensors)
        except (KeyError, RuntimeError) as error:
            raise FormatError(f"{path} holds a damaged sparse tensor ({error}).") from None
        for older in range(max(int(version), 1), self.version):
            content = self.migrations[older](*content)
        return content


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of `text` and then each tensor's name and bytes, in name order."""
    value, tensors = zlib.crc32(text.encode()), _strided(tensors)
    for name in sorted(tensors):
        data = tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        value = zlib.crc32(data.data, zlib.crc32(name.encode(), value))
    return f"{value:08x}"


def _strided(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace each sparse tensor by its dense parts, each under "NAME:LAYOUT:PART"."""
    strided = {}
    for name, tensor in tensors.items():
        if tensor.layout not in _INDICES:
            strided[name] = tensor
            continue
        parts = {key.lstrip("_"): getattr(tensor, key)() for key in _INDICES[tensor.layout]}
        parts["values"] = tensor._values() if tensor.is_sparse else tensor.values()
        parts["shape"] = torch.tensor(tensor.shape, device="cpu")
        if tensor.is_sparse:
            parts["coalesced"] = torch.tensor(tensor.is_coalesced(), device="cpu")
        strided |= {f"{name}:{tensor.layout}:{key}": part for key, part in parts.items()}
    return strided


def _assembled(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Reverse `_strided`, checking that the indices lie within the shape."""
    assembled = dict(tensors)
    for layout, keys in _INDICES.items():
        for last in [name for name in assembled if name.endswith(f":{layout}:shape")]:
            prefix, shape = last.removesuffix("shape"), assembled.pop(last).tolist()
            parts: list[Any] = [
                assembled.pop(prefix + key.lstrip("_")) for key in (*keys, "values")
            ]
            options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": True}
            if layout == torch.sparse_coo:
                coalesced = bool(assembled.pop(f"{prefix}coalesced"))
                tensor = torch.sparse_coo_tensor(*parts, is_coalesced=coalesced, **options)
            else:
                tensor = torch.sparse_compressed_tensor(*parts, layout=layout, **options)
            assembled[prefix.removesuffix(f":{layout}:")] = tensor
    return assembled


def same_values(one: Tensor, other: Tensor) -> bool:
    """Do as `torch.equal`, for sparse tensors too, which must also be stored alike."""
    first, second = _strided({"": one}), _strided({"": other})
    return first.keys() == second.keys() and all(first[n].equal(second[n]) for n in first)
