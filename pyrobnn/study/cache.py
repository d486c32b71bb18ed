"""Results on disk, each under a hash of everything that defines it."""

import functools
import hashlib
import json
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from pyrobnn.errors import FormatError
from pyrobnn.files import replacing
from pyrobnn.settings import declare
from pyrobnn.study.code import LOADED

_LIBRARIES = ("pyrobnn", "torch", "pyro-ppl")
_SOURCES = ("[!.]*.py", "[!.]*.html", "[!.]*.css")


def key(*parts: Any) -> str:
    """Hash settings, with the code that runs them. Order counts, as it does for prior patterns."""
    text = json.dumps([_code(), LOADED.digest, declare(parts)])
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def _code() -> str:
    """Hash the package's sources, since its version stays the same from commit to commit."""
    package = Path(__file__).parent.parent
    hashed = hashlib.sha256(json.dumps([metadata.version(name) for name in _LIBRARIES]).encode())
    files = {f.relative_to(package).as_posix(): f for kind in _SOURCES for f in package.rglob(kind)}
    for name in sorted(files):
        hashed.update(json.dumps([name, files[name].read_text(encoding="utf-8")]).encode())
    return hashed.hexdigest()


def fingerprint(value: Any) -> str:
    """Hash the contents of tensors, frames and series, or of a tuple of them."""
    if isinstance(value, Tensor):
        content = hashlib.sha256(value.contiguous().numpy().data).hexdigest()
        return key(value.shape, str(value.dtype), content)
    if isinstance(value, pd.DataFrame | pd.Series):
        frame = pd.DataFrame(value)
        rows = pd.util.hash_pandas_object(frame, index=False).to_numpy()
        return key(list(frame.columns), hashlib.sha256(rows.tobytes()).hexdigest())
    return key(None if value is None else [fingerprint(part) for part in value])


def stored(path: Path, write: Callable[[Path], object]) -> Path:
    """Return `path`, after `write` has made it if it is not there. It appears whole or never."""
    if not path.exists():
        with replacing(path) as scratch:
            write(scratch)
    return path


def remembered(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return what `compute` returns, from the JSON file `path` if an earlier call left it."""
    stored(path, lambda scratch: scratch.write_text(json.dumps(compute()), encoding="utf-8"))
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise FormatError(f"{path} is damaged. Delete it to have it computed again.") from None
