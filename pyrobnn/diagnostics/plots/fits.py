"""Plots of how a fit went: a sampler's exploration, diffusion's walks, and low-rank complexity."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.chains.draws import Draws
from pyrobnn.diagnostics.chains.exploration import running_nll, weight_stats
from pyrobnn.diagnostics.guarantees.complexity import pac_bayes_complexity
from pyrobnn.diagnostics.guarantees.spectra import singular_values
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.plots.draws import measure
from pyrobnn.diagnostics.plots.scores import check_some
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.diagnostics.scores.metrics import as_array
from pyrobnn.errors import IncompatibleError
from pyrobnn.posterior import Posterior

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LARGEST, _SMALLEST = "largest_singular_value.", "smallest_singular_value."
_NAMED_LAYERS, _LAYERS_SHOWN, _WALKS_SHOWN = 6, 8, 30


def plot_running_nll(
    posts: Mapping[str, Posterior], data: Any, *, ax: Axes | None = None, seed: int = 0
) -> Axes:
    """Plot the NLL against the number of draws averaged; chains are pooled in step."""
    check_some(posts)
    draws = {name: measure(post, data, seed).draws for name, post in posts.items()}
    ax = style.axes(ax)
    style.legend(ax, draw_running_nll(ax, draws, style.colors(posts)), list(posts))
    return ax


def plot_temperature(posts: Mapping[str, Posterior], *, ax: Axes | None = None) -> Axes:
    """Plot each chain's kinetic temperature, which should stay near the temperature asked for."""
    check_some(posts)
    for name, post in posts.items():
        if "kinetic_temperature" not in post.sample_stats:
            raise IncompatibleError(
                f"posts[{name!r}] has no kinetic temperature; SGHMC() and PXSGHMC() keep one."
            )
    ax = style.axes(ax)
    style.legend(ax, draw_temperature(ax, posts, style.colors(posts)), list(posts))
    return ax


def plot_singular_range(posts: Mapping[str, Posterior], *, ax: Axes | None = None) -> Axes:
    """Plot each layer's smallest and largest singular value, averaged over a sampler's draws."""
    check_some(posts)
    stats = {name: weight_stats(post) for name, post in posts.items()}
    for name, statistics in stats.items():
        if not layers_of(statistics):
            raise IncompatibleError(
                f"posts[{name!r}] has no Markov chains over dense or convolutional layers."
            )
    ax = style.axes(ax)
    style.legend(ax, draw_singular_range(ax, stats, style.colors(posts)), list(posts))
    return ax


def plot_spectrum(post: Posterior, *, ax: Axes | None = None, color: str = style.ACCENT) -> Axes:
    """Plot the eigenvalues that Laplace diffusion found, in units of the prior's precision."""
    ax = _walk_axes(post, ax)
    values, rank = np.array(post.record.learned["spectrum"]), post.record.settings["rank"]
    order, marker = np.arange(1, len(values) + 1), "." if len(values) < 60 else ""
    ax.axhline(1, color=style.MUTED, linewidth=0.8, linestyle="--", label="Prior precision")
    ax.plot(order[:rank], values[:rank], color=color, marker=marker, label="Kept")
    if rank < len(values):
        ax.plot(order[rank:], values[rank:], color="#b9c0cc", marker=marker, label="Left out")
    ax.set(xlabel="Eigenvector", ylabel="Eigenvalue at the mode", yscale="log")
    ax.legend(frameon=False)
    return ax


def plot_drift(post: Posterior, *, ax: Axes | None = None, color: str = style.ACCENT) -> Axes:
    """Plot how far the walks of Laplace diffusion stray from the trained network's predictions."""
    ax = _walk_axes(post, ax)
    drifts = np.pad(as_array(post.sample_stats["drift_by_step"][0]), ((0, 0), (1, 0)))
    end = drifts.shape[1] - 1, post.record.learned["linear_drift"]
    ax.plot(drifts[:_WALKS_SHOWN].T, color=color, alpha=0.25, linewidth=0.7)
    ax.plot(drifts.mean(0), color=color, label="Mean of the walks")
    ax.plot(*zip((0, 0), end, strict=True), "--", color=style.INK, linewidth=1, label="If linear")
    ax.set(xlabel="Step", ylabel="Drift, nats per row")
    ax.legend(frameon=False, loc="upper left")
    return ax


def plot_singular_values(source: nn.Module | Posterior, *, ax: Axes | None = None) -> Axes:
    """Plot each layer's singular values as shares of its largest, for the eight with the most."""
    spectra = {name: values for name, values in singular_values(source).items() if values[0] > 0}
    longest = sorted(spectra, key=lambda name: -len(spectra[name]))[:_LAYERS_SHOWN]
    colors, ax = style.colors(name for name in spectra if name in longest), style.axes(ax)
    handles = []
    for name, color in colors.items():
        shares, marker = spectra[name] / spectra[name][0], "." * (len(spectra[name]) < 60)
        handles += ax.plot(range(1, len(shares) + 1), shares, color=color, marker=marker)
    ax.set(xlabel="Index", ylabel="Singular value / the largest", ylim=(0, 1.05))
    ax.locator_params(axis="x", integer=True)
    style.legend(ax, handles, list(colors))
    return ax


def plot_complexity(post: Posterior, *, ax: Axes | None = None, color: str = style.ACCENT) -> Axes:
    """Plot the PAC-Bayes complexity of low-rank VI against the rank, with a dot where fitted."""
    table = pac_bayes_complexity(post)
    ax, fitted = style.axes(ax), table[table["fitted"]]
    ax.axhline(1, color=style.MUTED, linewidth=0.8, linestyle="--", label="Vacuous above")
    ax.plot(table.index, table["complexity"], color=color)
    ax.plot(fitted.index, fitted["complexity"], "o", color=color, label="As fitted")
    ax.set(xlabel="Rank", ylabel="PAC-Bayes complexity", xscale="log")
    ax.set_ylim(bottom=0)
    ax.set_xticks(ticks := [rank for rank in table.index if rank.bit_count() == 1], map(str, ticks))
    ax.minorticks_off()
    ax.legend(frameon=False)
    return ax


def draw_running_nll(ax: Axes, draws: Mapping[str, Draws], colors: Mapping[str, str]) -> list[Any]:
    """Draw a curve for each posterior's draws, and return the lines."""
    lines = []
    for name, outputs in draws.items():
        curve = running_nll(outputs.log_likelihood.swapaxes(0, 1).reshape(outputs.count, -1))
        lines += ax.plot(np.arange(1, len(curve) + 1), curve, color=colors[name])
    ax.set(xscale="log", xlabel="Draws averaged", ylabel="NLL")
    ax.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    return lines


def draw_temperature(
    ax: Axes, posts: Mapping[str, Posterior], colors: Mapping[str, str]
) -> list[Any]:
    """Draw every chain that has a kinetic temperature, and return a line of each posterior."""
    ax.set(xlabel="Draw", ylabel="Kinetic temperature")
    return [
        ax.plot(as_array(chains).T, color=colors[name], linewidth=0.7)[0]
        for name, post in posts.items()
        if (chains := post.sample_stats.get("kinetic_temperature")) is not None
    ]


def draw_singular_range(
    ax: Axes, stats: Mapping[str, dict[str, Array]], colors: Mapping[str, str]
) -> list[Any]:
    """Draw bars from each posterior's `weight_stats`, and return one bar of each."""
    by_method = {name: layers_of(entries) for name, entries in stats.items() if layers_of(entries)}
    layers, bars = (
        list(dict.fromkeys(layer for entries in by_method.values() for layer in entries)),
        [],
    )
    for index, (name, entries) in enumerate(by_method.items()):
        offset = 0.6 * ((index + 0.5) / len(by_method) - 0.5)
        places = [layers.index(layer) + 1 + offset for layer in entries]
        ends = [
            [stats[name][end + layer].mean() for layer in entries] for end in (_SMALLEST, _LARGEST)
        ]
        bars.append(ax.plot([places, places], ends, "_-", color=colors[name], markersize=5)[0])
    ax.set(yscale="log", xlabel="Layer", ylabel="Singular values", xlim=(0.5, len(layers) + 0.5))
    low, high = ax.get_ylim()
    ax.yaxis.set(major_formatter="{x:g}", minor_formatter="{x:g}" if high < 10 * low else "")
    if len(layers) <= _NAMED_LAYERS:
        ax.set_xticks(range(1, len(layers) + 1), [style.literal(layer, 10) for layer in layers])
    return bars


def layers_of(stats: Mapping[str, Array]) -> list[str]:
    """Name the layers whose singular values `weight_stats` measured."""
    return [key.removeprefix(_LARGEST) for key in stats if key.startswith(_LARGEST)]


def _walk_axes(post: Posterior, ax: Axes | None) -> Axes:
    check_posterior(post)
    if "drift_by_step" not in post.sample_stats:
        raise IncompatibleError(
            f"This plot is for a posterior from LaplaceDiffusion(), not from {post.record.method}."
        )
    ax = style.axes(ax)
    ax.locator_params("x", integer=True)
    return ax
