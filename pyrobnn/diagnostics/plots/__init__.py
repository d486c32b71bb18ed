"""The report's plots. Each `plot_` function draws on `ax` or a new figure, and returns the axes.

Where measuring is costly, a `draw_` function does the drawing, so that the report measures once.
"""

from pyrobnn.diagnostics.plots.draws import plot_pareto_k, plot_predictive, plot_rank, plot_trace
from pyrobnn.diagnostics.plots.explanations import plot_effects, plot_residuals
from pyrobnn.diagnostics.plots.fits import (
    plot_complexity,
    plot_drift,
    plot_running_nll,
    plot_singular_range,
    plot_spectrum,
    plot_temperature,
)
from pyrobnn.diagnostics.plots.prior import plot_prior_predictive
from pyrobnn.diagnostics.plots.rankings import plot_ranking, plot_stacking
from pyrobnn.diagnostics.plots.scores import (
    LABELS,
    plot_calibration,
    plot_ood,
    plot_risk_coverage,
    plot_shift,
)
from pyrobnn.diagnostics.plots.sweeps import plot_sweep, plot_tradeoff

__all__ = [
    "LABELS",
    "plot_calibration",
    "plot_complexity",
    "plot_drift",
    "plot_effects",
    "plot_ood",
    "plot_pareto_k",
    "plot_predictive",
    "plot_prior_predictive",
    "plot_rank",
    "plot_ranking",
    "plot_residuals",
    "plot_risk_coverage",
    "plot_running_nll",
    "plot_shift",
    "plot_singular_range",
    "plot_spectrum",
    "plot_stacking",
    "plot_sweep",
    "plot_temperature",
    "plot_trace",
    "plot_tradeoff",
]
