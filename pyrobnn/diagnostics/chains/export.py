"""A posterior as ArviZ data."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn import arviz_compat
from pyrobnn.arviz_compat import Array
from pyrobnn.data.rows.provenance import seal
from pyrobnn.diagnostics.chains.draws import collect
from pyrobnn.diagnostics.chains.exploration import running_nll, weight_stats
from pyrobnn.diagnostics.chains.loo import MIN_DRAWS, untie
from pyrobnn.diagnostics.chains.parameters import labelled_parameters
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.diagnostics.scores.metrics import as_array
from pyrobnn.posterior import Posterior
from pyrobnn.settings import Count, check

if TYPE_CHECKING:
    import xarray as xr


def to_arviz(
    post: Posterior,
    data: Any,
    *,
    max_rows: int | None = None,
    num_samples: int | None = None,
    seed: int = 0,
    coords: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
) -> Any:
    """Return a posterior's draws of functions on `data`, in ArviZ's container.

    Chains keep their order. Other methods give one chain of independent draws. A point estimate,
    or an ensemble of them, is repeated to 100 draws or just over, each with fresh replicates.
    `az.loo` runs on the result, but it is leave-one-out only if `data` is the training data.

    Args:
        post: A fitted posterior.
        data: (x, y), a `Dataset` or a `DataLoader`.
        max_rows: Keep a random subset of this many rows; the "row" coordinate says which.
        num_samples: Passed to `post.predictive_draws`, as is `seed`.
        coords: Labels for the parameters' axes, by axis, as in `{"county": names}`.
        dims: Names for a parameter's axes, in place of those of its plates.

    Returns:
        An `InferenceData` under ArviZ 0.23 and an `xarray.DataTree` under 1.x, with the groups:

        - posterior: the named parameters, which are the noise, the priors' scales and a Pyro
            model's own sites; "prediction" at up to 100 probes; and "total_log_likelihood". Its
            attribute "pyrobnn" is the fit's record.
        - prior: draws of those parameters from their priors, if there are any.
        - posterior_predictive, observed_data: "y".
        - log_likelihood: "y", (chain, draw, row), scaled by neither batch size nor temperature.
        - sample_stats: the sampler's statistics; "nll", that of each draw alone; "running_nll",
            that of the chain so far; and "ambiguity". Markov chains add "distance",
            "relative_distance" and the extreme singular values of each layer.
    """
    import xarray as xr

    check_posterior(post)
    check("max_rows", max_rows, Count | None)
    draws = collect(
        post,
        *post.observed(data),
        max_rows=max_rows,
        num_samples=num_samples,
        seed=seed,
        repeat_to=MIN_DRAWS if num_samples is None else 1,
    )
    shape = draws.log_likelihood.shape[:2]
    # A sampler's statistics belong to its own draws, and do not line up with a subset of them.
    stats = {name: as_array(value) for name, value in post.sample_stats.items()}
    stats |= weight_stats(post)
    if num_samples is None and not post.has_chains:  # few independent draws were repeated
        stats = {n: np.concatenate([v] * -(-shape[1] // v.shape[1]), 1) for n, v in stats.items()}
    stats = {name: value for name, value in stats.items() if value.shape[:2] == shape}
    stats["nll"] = -draws.log_likelihood.mean(axis=-1)
    stats |= {"running_nll": running_nll(draws.log_likelihood), "ambiguity": draws.ambiguity}
    positions = ("row", *(f"y_dim_{axis}" for axis in range(draws.observed.ndim - 1)))
    by_draw = {"chain": np.arange(shape[0]), "draw": np.arange(shape[1])}
    by_row = {"row": draws.rows}

    named, prior = labelled_parameters(post, draws, coords, dims)
    functions = {name: draws.quantities[name] for name in ("prediction", "total_log_likelihood")}
    posterior = named.assign(_group(functions, by_draw).rename(prediction_dim_0="probe"))
    posterior = posterior.assign_coords(probe=np.arange(len(draws.probe_rows)))
    # As a second coordinate of that axis, it would break the summary of ArviZ 1.
    posterior["prediction"].attrs["probe_row"] = draws.probe_rows
    posterior.attrs = {"inference_library": "pyrobnn", "pyrobnn": _record(post)}
    groups = {
        "posterior": posterior,
        "posterior_predictive": xr.Dataset(
            {"y": (("chain", "draw", *positions), draws.replicated)}, by_draw | by_row
        ),
        "log_likelihood": xr.Dataset(
            {"y": (("chain", "draw", "row"), untie(draws.log_likelihood))}, by_draw | by_row
        ),
        "observed_data": xr.Dataset({"y": (positions, draws.observed)}, by_row),
        "sample_stats": _group(stats, by_draw),
    }
    return arviz_compat.container(groups | ({"prior": prior} if prior else {}))


def _group(variables: Mapping[str, Array], coords: Mapping[str, Array]) -> xr.Dataset:
    import xarray as xr

    group = xr.Dataset(coords=coords)
    for name, value in variables.items():
        name = name.replace("/", ".")  # NetCDF reads a slash as a group
        group[name] = (*coords, *(f"{name}_dim_{axis}" for axis in range(value.ndim - 2))), value
    return group


def _record(post: Posterior) -> str:
    # NetCDF attributes cannot hold None, booleans or tables, so the record travels as JSON.
    record = dataclasses.asdict(post.record) | {"has_chains": post.has_chains}
    record["data_digest"] = seal(post.record.data_digest)
    if post.preprocessing is not None:
        record |= {"target": post.preprocessing.target, "classes": post.preprocessing.classes}
    return json.dumps(record, default=str)
