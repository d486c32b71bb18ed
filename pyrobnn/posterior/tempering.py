"""A Laplace posterior at another temperature, without a refit."""

import copy
from dataclasses import replace

from pyrobnn.posterior.gaussian import GaussianPosterior


def sampled_at(posterior: GaussianPosterior, temperature: float) -> GaussianPosterior:
    """Return what the same fit gives under `predictive="sampled"` and this temperature."""
    old, record = posterior.predictive, posterior.record
    changed = copy.copy(posterior)
    vars(changed).pop("covariance", None)  # a cached property
    changed.predictive = replace(old, linearized=False, link="mc", temperature=temperature)
    fitting = record.fitting_temperature
    changed.record = replace(
        record,
        settings=record.settings
        | {"predictive": "sampled", "link": "mc", "temperature": temperature},
        fitting_temperature=fitting and min(1.0, fitting * old.temperature / temperature),
    )
    return changed
