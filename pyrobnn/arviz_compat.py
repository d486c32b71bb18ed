"""The one file that knows how ArviZ 0.23 and 1.x differ. Plain arrays go in and come out."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pyrobnn.seeds import seeded

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Array = NDArray[Any]
Size = tuple[float, float]

_MOST_BINS = 1000


@functools.cache
def arviz() -> Any:
    """Import ArviZ, without 0.23's daily notice of its successor."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\s*ArviZ is undergoing", FutureWarning)
        import arviz

    return arviz


def container(groups: Mapping[str, xr.Dataset]) -> Any:
    """Return the groups as an `InferenceData` (0.23) or an `xarray.DataTree` (1.x)."""
    import xarray as xr

    return arviz().InferenceData(**groups) if _legacy() else xr.DataTree.from_dict(dict(groups))


def convergence(draws: Array) -> tuple[Array, Array, Array]:
    """Return R-hat, bulk ESS and 5%/95% tail ESS for each column of (chain, draw, column)."""
    az, data = arviz(), _dataset({"value": draws})
    with _quiet():
        results = (
            az.rhat(data, method="rank"),
            az.ess(data, method="bulk"),
            az.ess(data, method="tail", prob=(0.05, 0.95)),
        )
    rhat, bulk, tail = (result["value"].to_numpy() for result in results)
    return rhat, bulk, tail


def loo(log_likelihood: Array, efficiency: float) -> tuple[Array, Array]:
    """Return the PSIS-LOO log score and Pareto k of each row of (chain, draw, row).

    `efficiency` is the effective share of the draws: 1 if they are independent.
    """
    data = container({"log_likelihood": _dataset({"y": log_likelihood})})
    with _quiet():
        if _legacy():
            result = arviz().loo(data, pointwise=True, reff=efficiency, scale="log")
            return result.loo_i.to_numpy(), result.pareto_k.to_numpy()
        result = arviz().loo(data, pointwise=True, reff=efficiency)
        return result.elpd_i.to_numpy(), result.pareto_k.to_numpy()


def plot_compare(table: pd.DataFrame, size: Size) -> tuple[Axes, Array]:
    """Draw `az.plot_compare` of a table with its columns, as differences from the best.

    Returns the axes and the height at which each row of the table stands.
    """
    table = table.assign(
        rank=range(len(table)), elpd=-table.elpd_diff, elpd_diff=-table.elpd_diff, se=table.dse
    ).set_axis([str(index) for index in range(len(table))])
    with _drawing():
        if _legacy():
            ax = _figure(size).subplots()
            arviz().plot_compare(
                table.assign(elpd_loo=table.elpd, scale="log"),
                plot_ic_diff=False,
                legend=False,
                title=False,
                ax=ax,
                backend="matplotlib",
                show=False,
            )
            for line in ax.lines:
                line.set_linewidth(1)
        else:
            ax = _adopt(arviz().plot_compare(table, backend="matplotlib"), size).axes[0]
    return ax, np.sort(ax.get_yticks())[::-1]


def plot_predictive(observed: Array, replicated: Array, color: str, size: Size) -> Axes:
    """Draw ArviZ's posterior-predictive check of (value,) against (draw, value).

    Floats get densities. Integers get histograms in which class k spans [k, k + 1), unless they
    run into thousands.
    """
    import xarray as xr

    if observed.dtype.kind == "i":  # one wild count would ask for a bin for each number below it
        replicated = replicated.clip(None, max(_MOST_BINS, 2 * int(observed.max())))
        if replicated.max() > _MOST_BINS:
            observed, replicated = observed.astype(float), replicated.astype(float)
    data = container(
        {
            "posterior_predictive": _dataset({"y": replicated[None]}),
            "observed_data": xr.Dataset({"y": ("y_dim_0", observed)}),
        }
    )
    with _drawing():
        if _legacy():
            ax = _figure(size).subplots()
            arviz().plot_ppc(
                data,
                colors=[color, "black", color],
                alpha=0.3,
                mean=False,
                legend=False,
                ax=ax,
                backend="matplotlib",
                show=False,
            )
            return ax
        options: dict[str, Any] = {"kind": "kde"}
        if observed.dtype.kind == "i":
            classes = int(max(observed.max(), replicated.max())) + 1
            bins = {"bins": classes, "range": (0, classes)}
            options = {"kind": "hist", "stats": {"predictive_dist": bins, "observed_dist": bins}}
        plots = arviz().plot_ppc_dist(
            data,
            num_samples=len(replicated),
            visuals={"predictive_dist": {"color": color}, "observed_dist": {"color": "black"}},
            backend="matplotlib",
            **options,
        )
        return _adopt(plots, size).axes[0]


def plot_chains(
    kind: str, quantities: Sequence[Array], colors: Sequence[str], size: Size
) -> list[Axes]:
    """Draw ArviZ's "trace" or "rank" plots of (chain, draw) arrays in a row, a colour a chain."""
    az = arviz()
    data = container({"posterior": _dataset({f"q{i}": q for i, q in enumerate(quantities)})})
    with _drawing():
        if not _legacy() and kind == "trace":
            return _adopt(az.plot_trace(data, color=list(colors), backend="matplotlib"), size).axes
        if not _legacy():
            # Lines alone: a band or a p-value would be a second verdict beside R-hat's.
            plots = az.plot_rank(
                data,
                method="envelope",
                thin=False,
                stats={"ecdf_pit": {"n_simulations": 10}},
                visuals={"credible_interval": False, "remove_axis": False},
                color=list(colors),
                backend="matplotlib",
            )
            drawn = _adopt(plots, size).axes
            reach = max(0.3, *np.abs([ax.get_ylim() for ax in drawn]).flat)
            for ax in drawn:
                ax.set(ylim=(-reach, reach), ylabel="ECDF less uniform")
            return drawn
        axes = _figure(size).subplots(1, len(quantities), squeeze=False)[0]
        options = {"backend": "matplotlib", "show": False}
        if kind == "rank":
            line = {"color": "black", "linewidth": 0.6}
            az.plot_rank(
                data, colors=list(colors), bins=10, ref_line_kwargs=line, ax=axes, **options
            )
        else:  # 0.23 insists on a density beside each trace; those go to a figure that is dropped
            unused = _figure(size).subplots(1, len(quantities), squeeze=False)[0]
            az.plot_trace(
                data,
                compact=False,
                chain_prop={"color": list(colors)},
                trace_kwargs={"alpha": 0.9},
                axes=np.stack([unused, axes], axis=1),
                **options,
            )
        return list(axes)


def _legacy() -> bool:
    return arviz().__version__.startswith("0.")


def _dataset(variables: Mapping[str, Array]) -> xr.Dataset:
    import xarray as xr

    data = xr.Dataset(
        {
            name: (("chain", "draw", *(f"{name}_dim_{i}" for i in range(value.ndim - 2))), value)
            for name, value in variables.items()
        }
    )
    return data.assign_coords({dim: np.arange(size) for dim, size in data.sizes.items()})


def _figure(size: Size) -> Figure:
    from matplotlib.figure import Figure

    return Figure(figsize=size, layout="constrained")


def _adopt(plots: Any, size: Size) -> Figure:
    figure = plots.viz["figure"].item()
    figure.set_size_inches(size, forward=False)
    figure.set_layout_engine("constrained")
    return figure


@contextmanager
def _quiet() -> Iterator[None]:
    # Callers judge the numbers themselves, and say what ArviZ's warnings would.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


@contextmanager
def _drawing() -> Iterator[None]:
    # 0.23 draws from NumPy's global stream, and 1.x opens its figures through pyplot.
    from matplotlib import pyplot

    before = set(pyplot.get_fignums())
    with _quiet(), seeded(0, "plots"), pyplot.ioff():
        try:
            yield
        finally:
            for number in set(pyplot.get_fignums()) - before:
                pyplot.close(number)
