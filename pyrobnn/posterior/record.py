"""How a posterior came to be."""

import platform
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

import pyro
import torch


def _versions() -> dict[str, str]:
    try:
        own = metadata.version("pyrobnn")
    except metadata.PackageNotFoundError:
        own = "not installed"
    return {
        "pyrobnn": own,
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
        data_digest: A hash of them, for `Posterior.was_fitted_on`.
        num_parameters: How many fitted numbers the posterior needs to predict.
        fitting_temperature: For Laplace, the largest factor up to 1 on the covariance at which
            sampled networks still fit the training rows. It is the default of `as_prior`.
        seconds: The wall-clock time.
        gradient_steps: Gradient evaluations, summed over chains and members.
        notes: Choices that the fit made, in sentences.
        warnings: Reasons to doubt the result, in sentences.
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
    versions: dict[str, str] = field(default_factory=_versions)
