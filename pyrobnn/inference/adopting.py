"""A posterior from draws that were made outside `fit`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobnn.errors import DataError
from pyrobnn.inference import checks
from pyrobnn.inference.problem import target_shape_of
from pyrobnn.models import BNN
from pyrobnn.posterior import DrawsPosterior, Posterior, Record


@torch.no_grad()
def from_draws(model: BNN, data: Any, draws: Mapping[str, Tensor]) -> Posterior:
    """Wrap the chains of any Pyro kernel, so that they predict, save and go into a report.

    Args:
        model: The model that was sampled.
        data: The rows that it was given, in any form that `fit` takes.
        draws: Every latent site's values, (chain, draw, ...), as from
            `mcmc.get_samples(group_by_chain=True)`.
    """
    rows = model.rows(data)
    model, found, digest = checks.bind(model.with_stored_points(), rows)
    sites = model.sites() + model.likelihood.sites(found.output)
    lead = tuple(next(iter(draws.values()), torch.empty(0)).shape[:2])
    for site in sites:
        value = draws.get(site.name)
        if value is None or value.shape != (*lead, *site.shape) or not value.numel():
            given = "none" if value is None else tuple(value.shape)
            raise DataError(
                f"The draws of {site.name!r} must have the shape (chain, draw) + {site.shape}; got "
                f"{given}. Use mcmc.get_samples(group_by_chain=True)."
            )
        if not value.isfinite().all():
            raise DataError(f"The draws of {site.name!r} hold NaN or infinity.")
    kept = model.stored({site.name: draws[site.name].to(found.output, copy=True) for site in sites})
    posterior = DrawsPosterior(model, target_shape_of(model, found, rows), kept)
    posterior.has_chains = True
    posterior.record = Record(method="mcmc", num_data=len(rows), data_digest=digest)
    return posterior
