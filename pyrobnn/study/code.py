"""The user's own classes and functions, from the one file that they name with `--code`."""

import hashlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import nn

from pyrobnn.errors import SettingError
from pyrobnn.inference.mcmc.any_kernel import KERNELS
from pyrobnn.inference.method import METHODS
from pyrobnn.models import Likelihood
from pyrobnn.models.priors.base import Prior

_MODULE = "pyrobnn_own_code"
_KINDS = (nn.Module, Prior, Likelihood, MCMCKernel)
HINT = "For one of your own, pass --code FILE.py."


@dataclass
class _Loaded:
    path: Path | None = None
    digest: str = ""
    names: dict[str, Any] = field(default_factory=dict)


LOADED = _Loaded()
"""What `own_code` has run, within its block."""


@contextmanager
def own_code(file: str | os.PathLike[str] | None) -> Iterator[None]:
    """Run a Python file, and let TOML name what it defines, within a block.

    That is its public classes and functions, and any networks, priors, likelihoods and kernels that
    it imports. With `None`, nothing is run.
    """
    if file is None or (path := Path(file).resolve()) == LOADED.path:
        yield
        return
    spec = importlib.util.spec_from_file_location(_MODULE, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise SettingError(f"--code must name a Python file, and {path} is none.")
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    before, kernels, methods = dict(vars(LOADED)), dict(KERNELS), dict(METHODS)
    sys.path.append(str(path.parent))  # for its own imports
    try:
        try:
            exec(compile(source := path.read_bytes(), path, "exec"), vars(module))
        except Exception as error:
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
            ]
            where = f", line {frames[-1].lineno}" if frames else ""
            raise SettingError(f"{path}{where} fails: {type(error).__name__}: {error}") from error
        cloudpickle.register_pickle_by_value(module)  # workers cannot import it
        LOADED.names = {name: value for name, value in vars(module).items() if _is_own(name, value)}
        LOADED.path, LOADED.digest = path, hashlib.sha256(source).hexdigest()
        KERNELS.update(own(MCMCKernel))
        yield
    finally:
        sys.path.remove(str(path.parent))
        vars(LOADED).update(before)
        for registry, kept in ((KERNELS, kernels), (METHODS, methods)):
            registry.clear()
            registry.update(kept)  # type: ignore[arg-type]


def own(kind: type = object) -> dict[str, Any]:
    """Return the loaded classes of this kind by name, with the functions, which may build one."""
    return {
        name: value
        for name, value in LOADED.names.items()
        if not isinstance(value, type) or issubclass(value, kind)
    }


def _is_own(name: str, value: Any) -> bool:
    home = getattr(value, "__module__", None) or ""
    is_kind = (
        isinstance(value, type) and issubclass(value, _KINDS) and not home.startswith("pyrobnn.")
    )
    return not name.startswith("_") and callable(value) and (home == _MODULE or is_kind)
