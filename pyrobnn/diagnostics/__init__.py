"""Judge posteriors: scores, comparisons, ArviZ data, sensitivity sweeps and the HTML report."""

from pyrobnn.diagnostics.certificate import Certificate, certify
from pyrobnn.diagnostics.comparison import compare
from pyrobnn.diagnostics.complexity import gaussian_complexity, pac_bayes_complexity
from pyrobnn.diagnostics.export import to_arviz
from pyrobnn.diagnostics.plots import plot_calibration, plot_shift
from pyrobnn.diagnostics.reporting.page import Report, report
from pyrobnn.diagnostics.scores import evaluate, evaluate_ood
from pyrobnn.diagnostics.sensitivity import importance, tradeoff
from pyrobnn.diagnostics.spectra import plot_singular_values, rank_error, singular_values
from pyrobnn.diagnostics.sweeping import sweep

__all__ = [
    "Certificate",
    "Report",
    "certify",
    "compare",
    "evaluate",
    "evaluate_ood",
    "gaussian_complexity",
    "importance",
    "pac_bayes_complexity",
    "plot_calibration",
    "plot_shift",
    "plot_singular_values",
    "rank_error",
    "report",
    "singular_values",
    "sweep",
    "to_arviz",
    "tradeoff",
]
