"""The prior predictive check as a plot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.diagnostics.comparison import NUM_REPLICATES
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.plots.draws import draw_predictive
from pyrobnn.diagnostics.prior_check import prior_draws
from pyrobnn.models import BNN

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_prior_predictive(
    model: BNN,
    data: Any,
    *,
    preprocessing: Preprocessing | None = None,
    ax: Axes | None = None,
    seed: int = 0,
) -> Axes:
    """Plot the distribution of the targets, in black, among 20 sets that the prior makes up."""
    prior, draws = prior_draws(model, data, NUM_REPLICATES, preprocessing, seed)
    ax = draw_predictive(style.axes(ax), prior, draws, style.ACCENT)
    if prior.task == "regression":  # the widest draw of the noise would squeeze the rest to a line
        sets = draws.replicated.reshape(draws.count, -1)
        low = min(np.median(sets.min(1)), np.nanmin(draws.observed))
        high = max(np.median(sets.max(1)), np.nanmax(draws.observed))
        if high > low:
            ax.set_xlim(low - (high - low) / 4, high + (high - low) / 4)
    return ax
