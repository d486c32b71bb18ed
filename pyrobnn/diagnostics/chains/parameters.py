"""A posterior's named parameters as labelled arrays, beside draws from their priors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyrobnn import seeds
from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.chains.draws import Draws
from pyrobnn.diagnostics.scores.metrics import as_array
from pyrobnn.errors import SettingError
from pyrobnn.models.likelihoods.noise import NOISE, ScaledNoise, noise_site
from pyrobnn.models.pyro_model.grouped import Grouped
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.forms.stacked import StackedPosterior
from pyrobnn.settings import check_keys

if TYPE_CHECKING:
    import xarray as xr

_PRIOR_DRAWS = 500


def labelled_parameters(
    post: Posterior,
    draws: Draws,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> tuple[xr.Dataset, xr.Dataset]:
    """Return the parameters' draws from the posterior and from the prior, (chain, draw, ...).

    An axis is named after its plate, and labelled with a table's groups or targets where it runs
    over those. `dims` and `coords` override both, as they do in ArviZ.
    """
    import xarray as xr

    values, names, labels = dict(draws.values), _dims(post), dict[Any, Any]()
    if tuned := post.record.learned.get("prior_scale"):  # Laplace keeps one value of each
        values["prior_scale"] = np.tile(list(tuned.values()), (*draws.ambiguity.shape, 1))
        names["prior_scale"], labels["layer"] = ("layer",), list(tuned)
    check_keys(dims or {}, values, "dims")
    axes = {}
    for name, value in values.items():
        usual = [f"{name}_dim_{axis}" for axis in range(value.ndim - 2)]
        axes[name] = [
            dim.replace("/", ".") for dim in (dims or {}).get(name, names.get(name, usual))
        ]
        if len(axes[name]) != len(usual):
            raise SettingError(f"{name!r} has {len(usual)} axes, but dims names {len(axes[name])}.")
        for dim, size in zip(axes[name], value.shape[2:], strict=True):
            known = _labels(post, name, dim)
            labels.setdefault(dim, list(known) if len(known) == size else np.arange(size))
    check_keys(coords or {}, labels, "coords")
    for dim, given in (coords or {}).items():
        if len(given) != len(labels[dim]):
            raise SettingError(
                f"{dim!r} has {len(labels[dim])} entries, but coords has {len(given)}."
            )
        labels[dim] = list(given)

    def dataset(arrays: Mapping[str, Array]) -> xr.Dataset:
        # NetCDF reads a slash as a group.
        data = xr.Dataset(
            {n.replace("/", "."): (("chain", "draw", *axes[n]), a) for n, a in arrays.items()}
        )
        return data.assign_coords({d: labels.get(d, np.arange(n)) for d, n in data.sizes.items()})

    return dataset(values), dataset(
        {n: v[None] for n, v in _priors(post, values).items() if n in values}
    )


def _dims(post: Posterior) -> dict[str, Sequence[str]]:
    variables = post.model.program.variables if isinstance(post.model, PyroModel) else {}
    return {name: one.dims for name, one in variables.items() if one.dims is not None}


def _labels(post: Posterior, name: str, dim: str) -> Sequence[str]:
    """Return what an axis runs over, if it has as many entries."""
    model, table = post.model, post.preprocessing
    if not isinstance(model, PyroModel):
        return (model.labels.columns.get("y") or ()) if name == NOISE else ()
    if table is None or not isinstance(model.program.function, Grouped) or "_dim_" in dim:
        return ()
    return next(column.categories for column in table.columns if column.name == table.group)


def _priors(post: Posterior, values: Mapping[str, Array]) -> dict[str, Array]:
    model, table = post.model, post.preprocessing
    if isinstance(post, StackedPosterior):  # each member has its own
        return {}
    if isinstance(model, PyroModel):
        return {name: as_array(draws) for name, draws in model.program.prior_draws.items()}
    sites = [site for site in model.sites() if site.name in values]
    if NOISE in values and isinstance(model.likelihood, ScaledNoise):
        sites.append(noise_site(values[NOISE].shape[-1], torch.zeros(())))
    with seeds.seeded(0, "priors"):
        drawn = {site.name: as_array(site.distribution.sample((_PRIOR_DRAWS,))) for site in sites}
    if NOISE in drawn:
        units = model.target_units
        drawn[NOISE] = drawn[NOISE] * (
            table.units[1] if table else 1 if units is None else as_array(units[1])
        )
    return drawn
