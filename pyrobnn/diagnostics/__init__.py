"""Judge posteriors: scores, comparisons, ArviZ data, sensitivity sweeps and the HTML report."""

from pyrobnn.diagnostics.chains.export import to_arviz
from pyrobnn.diagnostics.comparison import compare
from pyrobnn.diagnostics.explaining.inputs import effects, feature_importance
from pyrobnn.diagnostics.guarantees.certificate import Certificate, certify
from pyrobnn.diagnostics.guarantees.complexity import gaussian_complexity, pac_bayes_complexity
from pyrobnn.diagnostics.guarantees.conformal import Conformal, conformalize
from pyrobnn.diagnostics.guarantees.spectra import rank_error, singular_values
from pyrobnn.diagnostics.plots import (
    plot_calibration,
    plot_complexity,
    plot_drift,
    plot_effects,
    plot_ood,
    plot_pareto_k,
    plot_predictive,
    plot_prior_predictive,
    plot_rank,
    plot_ranking,
    plot_residuals,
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
from pyrobnn.diagnostics.plots.fits import plot_singular_values
from pyrobnn.diagnostics.prior_check import PriorCheck, check_prior
from pyrobnn.diagnostics.reporting.page import Report, report
from pyrobnn.diagnostics.scores.evaluation import evaluate, evaluate_ood
from pyrobnn.diagnostics.slices import worst_slices
from pyrobnn.diagnostics.stacking import stack
from pyrobnn.diagnostics.sweeps.sensitivity import importance, tradeoff
from pyrobnn.diagnostics.sweeps.sweep import sweep

__all__ = [
    "Certificate",
    "Conformal",
    "PriorCheck",
    "Report",
    "certify",
    "check_prior",
    "compare",
    "conformalize",
    "effects",
    "evaluate",
    "evaluate_ood",
    "feature_importance",
    "gaussian_complexity",
    "importance",
    "pac_bayes_complexity",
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
