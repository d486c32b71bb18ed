"""Plots of one posterior's draws: ArviZ's predictive check, traces and ranks, and Pareto k."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn import arviz_compat
from pyrobnn.diagnostics.chains.draws import Draws
from pyrobnn.diagnostics.chains.loo import MIN_DRAWS, ParetoK
from pyrobnn.diagnostics.comparison import NUM_REPLICATES, Entry, assess
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.errors import IncompatibleError, PyroBNNWarning
from pyrobnn.inference.chains.convergence import split, thin
from pyrobnn.posterior import Posterior
from pyrobnn.settings import check_choice

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMES = {
    "prediction": "Predictions",
    "total_log_likelihood": "Log-likelihood",
    "noise_scale": "Noise scale",
}
_MAX_VALUES = 5000
_NAMED_CLASSES = 12


def plot_predictive(post: Posterior, data: Any, *, ax: Axes | None = None, seed: int = 0) -> Axes:
    """Plot the distribution of the targets, in black, among 20 sets that the posterior makes up."""
    draws = measure(post, data, seed).draws
    return draw_predictive(style.axes(ax), post, draws, style.ACCENT)


def plot_trace(
    post: Posterior, data: Any, quantity: str = "prediction", *, ax: Axes | None = None
) -> Axes:
    """Plot a quantity against the draw, a shade for each chain.

    `quantity` is "prediction", at the target with the worst R-hat; "total_log_likelihood"; or a
    named parameter, such as "noise_scale".
    """
    entry = _chains(post, data, quantity)
    return draw_chains(style.axes(ax), entry, quantity, "trace", style.ACCENT)


def plot_rank(
    post: Posterior, data: Any, quantity: str = "prediction", *, ax: Axes | None = None
) -> Axes:
    """Plot each chain's ranks among all draws of a quantity, which is as in `plot_trace`."""
    entry = _chains(post, data, quantity)
    return draw_chains(style.axes(ax), entry, quantity, "rank", style.ACCENT)


def plot_pareto_k(post: Posterior, data: Any, *, ax: Axes | None = None, seed: int = 0) -> Axes:
    """Plot each row's Pareto k: that of LOO on the training rows, or of adding a held-out row."""
    k = pareto_k(measure(post, data, seed))
    if k is None:
        raise IncompatibleError(
            f"Pareto k needs at least {MIN_DRAWS} draws with a finite likelihood, and this "
            f"posterior has fewer. Sample more, or use Laplace() or VI()."
        )
    return draw_pareto_k(style.axes(ax), k, style.ACCENT)


def draw_predictive(ax: Axes, post: Posterior, draws: Draws, color: str) -> Axes:
    """Draw densities of the real and made-up targets, or histograms of classes."""
    ignored = draws.observed == post.model.likelihood.ignore_index
    counted = np.flatnonzero(~(ignored | np.isnan(draws.observed)))
    values = counted[thin(len(counted), _MAX_VALUES)]
    observed = draws.observed.reshape(-1)[values]
    replicated = draws.replicated.reshape(draws.count, -1)[thin(draws.count, NUM_REPLICATES)]
    replicated = replicated[:, values]
    replicated = replicated[np.isfinite(replicated).all(axis=1)]
    style.copy_marks(arviz_compat.plot_predictive(observed, replicated, color, style.SCRATCH), ax)
    label, preprocessing = "Target", post.preprocessing
    if post.task == "classification":
        label, count = "Class", int(max(observed.max(), replicated.max())) + 1
        classes = preprocessing.classes if preprocessing and preprocessing.classes else range(count)
        if len(classes) <= _NAMED_CLASSES:
            names = [style.literal(name, 14) for name in classes]
            ax.set_xticks(np.arange(len(names)) + 0.5, names)
            ax.tick_params(axis="x", labelrotation=40 if len("".join(names)) > 36 else 0)
        ax.set_ylim(bottom=0)
    ax.set(yticks=[], xlabel=style.literal(preprocessing.target if preprocessing else label))
    ax.spines["left"].set_visible(False)
    return ax


def draw_chains(ax: Axes, entry: Entry, quantity: str, kind: str, color: str) -> Axes:
    """Draw the "trace" or "rank" plot of the column of a quantity that mixes worst."""
    chains = entry.convergence
    assert chains is not None
    values = entry.draws.quantities[quantity].reshape(chains.num_chains, chains.length, -1)
    values = values[..., chains.mixing[quantity].worst if quantity in chains.mixing else 0]
    values = values if kind == "trace" else split(values)
    (drawn,) = arviz_compat.plot_chains(
        kind, [values], style.shades(color, len(values)), style.SCRATCH
    )
    label = style.literal(quantity_name(quantity))
    if kind == "trace":
        for line in drawn.lines:
            line.set_linewidth(0.8)
        ax.set(xlabel="Draw", ylabel=label)
    else:
        ax.set(xlabel=f"{label}: rank among all chains", ylabel=drawn.get_ylabel())
        if drawn.patches:  # histograms, a row for each chain
            ax.set_yticks(drawn.get_yticks(), [text.get_text() for text in drawn.get_yticklabels()])
    style.copy_marks(drawn, ax)
    return ax


def draw_pareto_k(ax: Axes, k: ParetoK, color: str) -> Axes:
    """Draw each row's Pareto k and the limit; a k above 2, or infinite, is a triangle at 2."""
    rows, beyond = np.arange(len(k.values)), k.values > 2
    ax.scatter(rows[~beyond], k.values[~beyond], 6, color, linewidths=0, rasterized=True)
    ax.scatter(rows[beyond], np.full(beyond.sum(), 2), 12, color, marker="^", rasterized=True)
    ax.axhline(k.limit, color=style.INK, linewidth=0.8, linestyle=style.DASHED)
    ax.set(xlabel="Rows checked", ylabel="Pareto k", ylim=(-0.6, 2.1))
    return ax


def measure(post: Posterior, data: Any, seed: int) -> Entry:
    """Measure one posterior as the report does, on rows that need not be held out."""
    check_posterior(post)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*scores are not held out", PyroBNNWarning)
        return assess({"post": post}, data, None, seed)[0]


def pareto_k(entry: Entry) -> ParetoK | None:
    """Return the k of LOO, or without training rows, that of the held-out ones."""
    return entry.loo.pareto_k if entry.loo else entry.influence


def quantity_name(quantity: str) -> str:
    """Spell a quantity for a reader."""
    return _NAMES.get(quantity, quantity)


def _chains(post: Posterior, data: Any, quantity: str) -> Entry:
    check_posterior(post)
    if not post.has_chains:
        raise IncompatibleError(
            f"This posterior is from {post.record.method}, whose draws are not Markov chains. "
            f"Trace and rank plots are for samplers, such as MCLMC()."
        )
    entry = measure(post, data, 0)
    check_choice("quantity", quantity, entry.draws.quantities)
    return entry
