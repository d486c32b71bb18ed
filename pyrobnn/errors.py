"""The errors and the warning of pyrobnn. A message names the cause, the place and the remedy."""

import inspect
import warnings
from pathlib import Path

__all__ = [
    "DataError",
    "DivergenceError",
    "FormatError",
    "IncompatibleError",
    "PyroBNNError",
    "PyroBNNWarning",
    "SettingError",
    "WorkerError",
]


class PyroBNNError(Exception):
    """The base of every error that pyrobnn raises on purpose."""


class DataError(PyroBNNError, ValueError):
    """The data cannot be used as given: a gap, a wrong shape, a label out of range."""


class SettingError(PyroBNNError, ValueError):
    """An argument or a TOML key is unknown or out of range."""


class IncompatibleError(PyroBNNError, ValueError):
    """The network, priors, likelihood and method do not fit together."""


class DivergenceError(PyroBNNError, ArithmeticError):
    """A chain or an optimiser left the finite numbers."""


class FormatError(PyroBNNError, ValueError):
    """A file is damaged, foreign, too new, or was saved for another network."""


class WorkerError(PyroBNNError, RuntimeError):
    """Another process that shared the work died, or never joined in."""


class PyroBNNWarning(UserWarning):
    """A result was computed, but there is a reason to doubt it."""


def warn(message: str) -> None:
    """Issue a `PyroBNNWarning` that points at the first caller outside this package."""
    package, level, frame = str(Path(__file__).parent), 1, inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, PyroBNNWarning, stacklevel=level)
