"""A posterior from draws that were made outside `fit`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import DataError
from pyrobnn.inference import checks
from pyrobnn.inference.problem import target_shape_of
from pyrobnn.inference.provenance import of_given_draws
from pyrobnn.models import BNN
from pyrobnn.models.sites import Values
from pyrobnn.network import statistics
from pyrobnn.network.probe import Probe
from pyrobnn.posterior import DrawsPosterior, Posterior, Record

_MOST_ROWS, _TRIALS = 2048, 8  # for batch statistics, and the draws that decide on them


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
    model, probe, digest = checks.bind_rows(model.with_stored_points(), rows, pretrained=True)
    sites = model.sites() + model.likelihood.sites(probe.output)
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
        support: Any = site.entry.support
        if not (inside := support.check(value.to(probe.output.device))).all():
            raise DataError(
                f"The draws of {site.name!r} hold {value[~inside.to(value.device)][0]:g}, outside "
                f"its support, {support}. Give constrained values, as get_samples does."
            )
    kept = model.stored({site.name: draws[site.name].to(probe.output, copy=True) for site in sites})
    kept |= _matching_statistics(model, rows, probe, kept)
    posterior = DrawsPosterior(model, target_shape_of(model, probe, rows), kept)
    posterior.has_chains = True
    posterior.model.provenance = of_given_draws(rows)
    posterior.record = Record(method="mcmc", num_data=len(rows), data_digest=digest)
    return posterior


def _matching_statistics(model: BNN, rows: Rows, probe: Probe, draws: Values) -> Values:
    """Return each draw's own batch statistics, if the draws fit the rows better with those.

    Draws from this model were made under the network's statistics. Draws from a network in
    training mode, as a training loop's snapshots are, were made under their own.
    """
    network, frozen = model.network, model.frozen_modules()
    if not statistics.norms(network.template, frozen) or len(rows) < 2:
        return {}
    order = torch.randperm(len(rows), generator=seeds.generator(0, "statistics"))
    size = min(len(rows), max(probe.batch_size, 64), _MOST_ROWS)
    batches = list(rows.subset(order[: min(len(rows), _MOST_ROWS) // size * size]).batches(size))
    flat = {name: value.flatten(0, 1) for name, value in draws.items()}
    each = [dict(zip(flat, values, strict=True)) for values in zip(*flat.values(), strict=True)]

    def measured(values: Values) -> Values:
        return statistics.measure(network, model.weights(values), (x for x, _ in batches), frozen)

    def score(values: Values) -> float:
        outputs = ((network(model.weights(values), x), y) for x, y in batches)
        log_prob, align = model.likelihood.log_prob, model.likelihood.align
        return sum(float(log_prob(f, align(f, y), values).sum()) for f, y in outputs)

    trials = each[:: -(-len(each) // _TRIALS)]
    if sum(map(score, trials)) >= sum(score(values | measured(values)) for values in trials):
        return {}
    by_draw, lead = [measured(values) for values in each], next(iter(draws.values())).shape[:2]
    return {
        name: torch.stack([one[name] for one in by_draw]).unflatten(0, lead) for name in by_draw[0]
    }
