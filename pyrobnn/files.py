"""Atomic writes: a failed or interrupted write leaves the earlier file whole."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path beside `path`, and move it over `path` if the block succeeds."""
    path = Path(path)
    scratch = _scratch(path)
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def check_writable(*paths: Path) -> None:
    """Raise `OSError` now if `replacing` could not write these files later."""
    for path in paths:
        try:
            scratch = _scratch(path)
            scratch.write_bytes(b"\0")
            scratch.unlink()
        except OSError as error:
            raise OSError(f"Cannot write {path}: {error.strerror or error}") from None


def _scratch(path: Path) -> Path:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; give the name of a file to write.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.stem}.{uuid.uuid4().hex[:12]}.partial{path.suffix}")
