"""Versioned safetensors files with a JSON header and a checksum. docs/saving.md has the formats."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from pyrobnn.errors import FormatError
from pyrobnn.files import replacing


@dataclass(frozen=True)
class Format:
    """One kind of file.

    Attributes:
        kind: What messages call it, and the metadata key of its header.
        version_key: The metadata key of its version.
        version: The version that is written, and the newest that is read.
    """

    kind: str
    version_key: str
    version: int

    def write(self, path: str | os.PathLike[str], header: Any, parts: Mapping[str, Tensor]) -> None:
        """Write the file atomically."""
        # safetensors refuses tensors that share memory, as views of one flat buffer do.
        tensors = {
            name: part.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, part in parts.items()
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
        return json.loads(text), tensors


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    """Return the CRC-32 of `text` and then each tensor's name and bytes, in name order."""
    value = zlib.crc32(text.encode())
    for name in sorted(tensors):
        data = tensors[name].detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        value = zlib.crc32(data.data, zlib.crc32(name.encode(), value))
    return f"{value:08x}"
