"""A Laplace posterior under other scales, without a refit."""

import copy
from dataclasses import replace
from typing import Any

from pyrobnn.posterior.gaussian import GaussianPosterior


def changed(posterior: GaussianPosterior, **predictive: Any) -> GaussianPosterior:
    """Return a copy with these fields of its `Predictive` replaced, and the same record."""
    other = copy.copy(posterior)
    vars(other).pop("covariance", None)  # a cached property
    other.predictive = replace(posterior.predictive, **predictive)
    return other


def sampled_at(posterior: GaussianPosterior, temperature: float) -> GaussianPosterior:
    """Return what the same fit gives under `predictive="sampled"` and this temperature."""
    sampled = changed(posterior, linearized=False, link="mc", temperature=temperature)
    record, ratio = posterior.record, posterior.predictive.temperature / temperature
    fitting = record.fitting_temperature
    settings = {"predictive": "sampled", "link": "mc", "temperature": temperature}
    sampled.record = replace(
        record,
        settings=record.settings | settings,
        fitting_temperature=fitting and min(1.0, fitting * ratio),
    )
    return sampled
