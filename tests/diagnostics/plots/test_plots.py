import matplotlib
import numpy as np
import pytest
import torch
import xarray as xr
from matplotlib import pyplot
from matplotlib.figure import Figure

import pyrobnn as pb
from pyrobnn.diagnostics import compare, plots
from tests import problems
from tests.diagnostics import linear

TRAIN, TEST = linear.regression_rows(30, 0), linear.regression_rows(60, 1)
CHAINS = linear.regression_posterior(TRAIN, linear.exact_draws(TRAIN, 2, 50))
CHAINS.sample_stats["kinetic_temperature"] = torch.rand(2, 50)
POINT = linear.point_posterior(TRAIN, noise=0.2)
GRID = {"model": ["m"], "seed": [0], "shift": [0, 30], "temperature": [0.1, 1.0]}
SWEEP = xr.Dataset({"nll": (list(GRID), np.array([[[[1.0, 2.0], [5.0, 3.0]]]]))}, GRID)


def arguments(name):
    if name in ("spectrum", "drift"):
        return (
            pb.fit(problems.linear_model(), (problems.X, problems.Y), problems.QUICK["diffusion"]),
        )
    if name == "complexity":
        model = pb.BNN(problems.small_net(), pb.LowRank(1), likelihood=pb.Gaussian())
        return (pb.fit(model, problems.regression(), pb.VI(epochs=2)),)
    if name in ("ranking", "stacking"):
        return (compare({"chains": CHAINS, "point": POINT}, TEST),)
    return {
        "ood": (CHAINS, TEST, 9 * TEST[0]),
        "prior_predictive": (CHAINS.model, TRAIN),
        "shift": ({"a": POINT}, {0: TEST}),
        **dict.fromkeys(["sweep", "tradeoff"], (SWEEP, "temperature")),
        **dict.fromkeys(["temperature", "singular_range"], ({"a": CHAINS},)),
        **dict.fromkeys(["calibration", "risk_coverage", "running_nll"], ({"a": CHAINS}, TEST)),
    }.get(name, (CHAINS, TRAIN))


@pytest.mark.filterwarnings("error::pyrobnn.PyroBNNWarning")
@pytest.mark.parametrize("name", [name[5:] for name in plots.__all__ if name.startswith("plot_")])
def test_every_plot_draws_on_the_given_axes_alone(name):
    ax, beside = Figure().subplots(1, 2)
    before = pyplot.get_fignums(), dict(matplotlib.rcParams)
    assert getattr(plots, f"plot_{name}")(*arguments(name), ax=ax) is ax
    assert (ax.has_data(), beside.has_data(), bool(ax.get_xlabel())) == (True, False, True)
    assert (pyplot.get_fignums(), dict(matplotlib.rcParams)) == before


def test_arviz_marks_arrive_with_their_values():
    ax = plots.plot_trace(CHAINS, TEST, "total_log_likelihood", ax=Figure().subplots())
    totals = CHAINS.predictive_draws(TEST[0]).log_prob(TEST[1]).sum(-1)
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], totals)
    ax = plots.plot_predictive(POINT, TEST, ax=Figure().subplots())
    curves = [line.get_data() for line in ax.lines if len(line.get_xdata())]
    assert len(curves) == 21
    assert [np.trapezoid(y, x) for x, y in curves] == pytest.approx([1] * 21, abs=0.05)


def test_the_risk_curve_ends_at_the_rmse():
    ax = plots.plot_risk_coverage({"a": CHAINS}, TEST, ax=Figure().subplots())
    rmse = pb.diagnostics.evaluate(CHAINS, TEST)["rmse"]
    assert ax.lines[1].get_xydata()[-1] == pytest.approx([1, rmse])


def test_a_plot_that_does_not_apply_says_so_and_opens_no_figure():
    before = pyplot.get_fignums()
    for call, text in [
        (lambda: plots.plot_trace(POINT, TEST), "not Markov chains"),
        (lambda: plots.plot_rank(CHAINS, TEST, "predictions"), "Did you mean 'prediction'"),
        (lambda: plots.plot_pareto_k(POINT, TEST), "at least 100 draws"),
        (lambda: plots.plot_drift(POINT), "LaplaceDiffusion"),
        (lambda: plots.plot_temperature({"a": POINT}), "no kinetic temperature"),
        (lambda: plots.plot_ranking({"a": POINT}), "compare"),
        (lambda: plots.plot_sweep(SWEEP, "link"), "Known: 'temperature'"),
    ]:
        with pytest.raises(pb.PyroBNNError, match=text):
            call()
    assert pyplot.get_fignums() == before
