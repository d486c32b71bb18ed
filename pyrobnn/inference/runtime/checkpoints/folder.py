"""A checkpoint on disk: a folder with a file for each loop. docs/saving.md has the format."""

import os
import time
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrobnn import distributed
from pyrobnn.errors import FormatError
from pyrobnn.inference.runtime.checkpoints.migration import from_format_1
from pyrobnn.inference.runtime.checkpoints.state import GlobalRandomness, capture, restore
from pyrobnn.tensor_files import Format

FORMAT = Format("checkpoint", "pyrobnn_checkpoint", 2, {1: from_format_1})
MANIFEST = "fit.safetensors"

_SHORTEST_WAIT, _LONGEST_WAIT = 2.0, 60.0  # seconds between saves, which grow with the loop's age
_WRITING_SHARE = 0.03  # of the time, at most


class Checkpoint:
    """The files of one part of a fit. It numbers the parts below it as they are asked for.

    A fit is deterministic, so it asks in the same order each time that it runs. Work that may go
    to another process gets its checkpoint beforehand. Without a folder, nothing is kept.
    """

    def __init__(
        self, folder: Path | None = None, device: torch.device | None = None, name: str = ""
    ) -> None:
        self.folder, self.device, self.name = folder, device or torch.device("cpu"), name
        self._counts: dict[str, int] = {}

    @classmethod
    def open(
        cls, path: str | os.PathLike[str], identity: Mapping[str, str], device: torch.device
    ) -> "Checkpoint":
        """Start a checkpoint, or take up one that a fit of the same `identity` left."""
        folder = Path(path).resolve()
        if folder.is_file():
            raise FormatError(f"{path} is a file, but a checkpoint is a folder. Name another.")
        visible = [file.name for file in folder.glob("[!.]*")]
        if not visible:
            FORMAT.write(folder / MANIFEST, identity, {})
        elif MANIFEST not in visible:
            raise FormatError(
                f"{path} holds {min(visible)} and is no checkpoint. Name a new or empty folder."
            )
        saved = FORMAT.read(folder / MANIFEST)[0]
        if changed := [part for part in saved if saved[part] != identity.get(part)]:
            older = (
                " An earlier release began it. If this is that fit, a table's columns are now read "
                "otherwise: finish it with that release, and save the posterior, which opens here."
            )
            raise FormatError(
                f"{path} is the checkpoint of another fit; what differs: {', '.join(changed)}. "
                f"Repeat that fit exactly (seed torch before building the network), or name a new "
                f"folder.{older * ('units' not in saved and 'data' in changed)}"
            )
        return cls(folder, device)

    def next(self, kind: str) -> "Checkpoint":
        """Return the checkpoint of the next piece of work of this kind."""
        number = self._counts[kind] = self._counts.get(kind, -1) + 1
        return self.named(f"{kind}-{number}")

    def has_begun(self, kind: str) -> bool:
        """Tell whether the next piece of work of this kind has saved a state."""
        upcoming = self.named(f"{kind}-{self._counts.get(kind, -1) + 1}")
        return self.folder is not None and upcoming._path("state").exists()

    def named(self, name: str) -> "Checkpoint":
        """Return the checkpoint of this name below this one."""
        return Checkpoint(self.folder, self.device, f"{self.name}{name}.")

    def read(self, part: str, needed: bool = False) -> tuple[Any, dict[str, Tensor]] | None:
        """Return the header and tensors of one of its files, if it was written."""
        if self.folder is not None and self._path(part).exists():
            return FORMAT.read(self._path(part))
        if needed:
            raise FormatError(f"The checkpoint lacks {self._path(part)}. Name a new folder.")
        return None

    def write(self, part: str, header: Any, tensors: Mapping[str, Tensor]) -> None:
        """Write one of its files, atomically. Where all ranks do the same work, the first does."""
        if self.folder is not None and not distributed.rank():
            FORMAT.write(self._path(part), header, tensors)

    def _path(self, part: str) -> Path:
        assert self.folder is not None
        return self.folder / f"{self.name}{part}.safetensors"


class Loop:
    """A loop that saves its state now and then. Making one restores any state that it had saved.

    Args:
        checkpoint: Where it saves.
        state: All that changes from round to round, which is restored in place.

    Attributes:
        done: The rounds that were done when it was last saved.
        finished: Whether that was its end.
    """

    def __init__(self, checkpoint: Checkpoint | None, state: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint or Checkpoint()
        self._state = ChainMap({"randomness": GlobalRandomness(self._checkpoint.device)}, state)  # type: ignore[arg-type]
        self.done, self.finished = 0, False
        self._started = time.monotonic()
        self._next_save = self._started + _SHORTEST_WAIT
        if saved := self._checkpoint.read("state"):
            header, tensors = saved
            try:
                restore(self._state, header["state"], tensors, self._checkpoint.device)
            except KeyError as error:
                raise FormatError(
                    f"The checkpoint in {self._checkpoint.folder} lacks the state {error}. Upgrade "
                    f"pyrobnn, or name a new folder."
                ) from None
            self.done, self.finished = header["done"], header["finished"]

    def is_due(self, finished: bool = False) -> bool:
        """Tell whether it is time to save."""
        return self._checkpoint.folder is not None and (
            finished or time.monotonic() >= self._next_save
        )

    def reached(self, done: int, finished: bool = False) -> None:
        """Note the end of a round, and save if it is time to."""
        if self.is_due(finished):
            self.save(done, finished)

    def save(self, done: int, finished: bool) -> None:
        """Save the state after `done` rounds."""
        before, tensors = time.monotonic(), dict[str, Tensor]()
        state = capture(self._state, tensors)
        self._checkpoint.write(
            "state", {"done": done, "finished": finished, "state": state}, tensors
        )
        self.done, self.finished, now = done, finished, time.monotonic()
        by_age = min(max(_SHORTEST_WAIT, (now - self._started) / 20), _LONGEST_WAIT)
        self._next_save = now + max(by_age, (now - before) / _WRITING_SHARE)
