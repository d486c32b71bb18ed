"""How a posterior came to be."""

import functools
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from typing import Any, Self

import pyro
import torch


@functools.cache
def _versions() -> dict[str, str]:
    try:
        version = metadata.version("pyrobnn")
    except metadata.PackageNotFoundError:
        version = "not installed"
    return {
        "pyrobnn": version,
        "torch": str(torch.__version__),
        "pyro": pyro.__version__,
        "python": platform.python_version(),
    }


@dataclass(frozen=True, kw_only=True)
class Record:
    """The settings, cost and caveats of a fit. Every field is plain JSON.

    Attributes:
        method: The method's command-line name.
        settings: The method's declaration, with what was left out filled in.
        learned: What the fit tuned, such as prior scales and the noise.
        seed: The seed of the fit.
        num_data: The number of training rows.
        data_digest: A hash of them as a whole, for `Posterior.was_fitted_on`.
        num_parameters: How many fitted numbers the posterior needs to predict.
        fitting_temperature: For Laplace, the largest factor up to 1 on the covariance at which
            sampled networks still fit the training rows. `weights` narrows its draws by it.
        seconds: The wall-clock time.
        gradient_steps: Gradient evaluations, summed over chains and members.
        notes: Choices that the fit made, in sentences.
        warnings: Reasons to doubt the result, in sentences.
        model: From a command or a study, the TOML table of the network or the Pyro model.
        head: The final linear layer, if no other weight is random.
        censoring: If targets could be censored, the limits of `Censored`.
        versions: The libraries that produced it.
    """

    method: str
    settings: dict[str, Any] = field(default_factory=dict)
    learned: dict[str, Any] = field(default_factory=dict)
    seed: int = 0
    num_data: int = 0
    data_digest: int = 0
    num_parameters: int = 0
    fitting_temperature: float | None = None
    seconds: float = 0.0
    gradient_steps: int = 0
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    model: dict[str, Any] = field(default_factory=dict)
    head: str | None = None
    censoring: dict[str, float | None] | None = None
    versions: dict[str, str] = field(default_factory=lambda: dict(_versions()))

    def with_settings(self, **settings: Any) -> Self:
        """Return the record with these settings changed."""
        return replace(self, settings=self.settings | settings)

    def noting(self, *notes: str, warnings: Sequence[str] = (), **learned: Any) -> Self:
        """Return the record with further notes, warnings and learned values."""
        return replace(
            self,
            notes=(*self.notes, *notes),
            warnings=(*self.warnings, *warnings),
            learned=self.learned | learned,
        )
