"""Judge posteriors: scores, comparisons, ArviZ data, sensitivity sweeps and the HTML report."""

from pyrobnn.diagnostics.certificate import Certificate, certify
from pyrobnn.diagnostics.comparison import compare
from pyrobnn.diagnostics.complexity import gaussian_complexity, pac_bayes_complexity
from pyrobnn.diagnostics.conformal import Conformal, conformalize
from pyrobnn.diagnostics.export import to_arviz
from pyrobnn.diagnostics.plots import (
    plot_calibration,
    plot_complexity,
    plot_drift,
    plot_ood,
    plot_pareto_k,
    plot_predictive,
    plot_prior_predictive,
    plot_rank,
    plot_ranking,
    plot_risk_coverage,
    plot_running_nll,
    plot_shift,
    plot_singular_range,
    plot_spectrum,
    plot_stacking,
    plot_sweep,
    plot_temperature,
    plot_trace,
    plot_tradeoff,
)
from pyrobnn.diagnostics.prior import PriorCheck, check_prior
from pyrobnn.diagnostics.reporting.page import Report, report
from pyrobnn.diagnostics.scores import evaluate, evaluate_ood
from pyrobnn.diagnostics.sensitivity import importance, tradeoff
from pyrobnn.diagnostics.slicing import worst_slices
from pyrobnn.diagnostics.spectra import plot_singular_values, rank_error, singular_values
from pyrobnn.diagnostics.stacking import stack
from pyrobnn.diagnostics.sweeping import sweep

__all__ = [
    "Certificate",
    "Conformal",
    "PriorCheck",
    "Report",
    "certify",
    "check_prior",
    "compare",
    "conformalize",
    "evaluate",
    "evaluate_ood",
    "gaussian_complexity",
    "importance",
    "pac_bayes_complexity",
    "plot_calibration",
    "plot_complexity",
    "plot_drift",
    "plot_ood",
    "plot_pareto_k",
    "plot_predictive",
    "plot_prior_predictive",
    "plot_rank",
    "plot_ranking",
    "plot_risk_coverage",
    "plot_running_nll",
    "plot_shift",
    "plot_singular_range",
    "plot_singular_values",
    "plot_spectrum",
    "plot_stacking",
    "plot_sweep",
    "plot_temperature",
    "plot_trace",
    "plot_tradeoff",
    "rank_error",
    "report",
    "singular_values",
    "stack",
    "sweep",
    "to_arviz",
    "tradeoff",
    "worst_slices",
]
