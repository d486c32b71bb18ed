"""The diagnostics on posteriors from `fit`: every method, and targets of every shape."""

import dataclasses
import re

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.arviz_compat import arviz
from pyrobnn.diagnostics import compare, evaluate, report, to_arviz
from pyrobnn.diagnostics.comparison import assess
from pyrobnn.diagnostics.reporting import verdict
from pyrobnn.diagnostics.scores.calibration import Miscalibration
from tests.diagnostics import linear
from tests.diagnostics.pages import Page

pytestmark = pytest.mark.filterwarnings(
    "ignore:Estimated shape parameter",
    # These chains have a warm-up of five steps.
    "ignore:The chains ran at a kinetic temperature",
)

TRAIN, TEST = linear.regression_rows(20, 0), linear.regression_rows(140, 1)
QUICK = pb.MAP(epochs=20)
CHAINS = pb.SGHMC(num_chains=2, num_samples=15, warmup_steps=5, steps_per_sample=3, batch_size=5)
METHODS = {
    "map": QUICK,
    "laplace": pb.Laplace(training=QUICK, likelihood_temperature=0.5),
    "sghmc": dataclasses.replace(CHAINS, temperature=0.5),
    "nuts": pb.NUTS(num_chains=1, num_samples=30, warmup_steps=5, max_tree_depth=2),
    "vi": pb.VI(epochs=20),
    "ensemble": pb.Ensemble(method=QUICK, size=3),
}


@pytest.fixture(scope="module")
def posts():
    torch.manual_seed(0)
    model = pb.BNN(pb.MLP(2, 1, hidden=(4,)).double(), likelihood=pb.Gaussian())
    return {name: pb.fit(model, TRAIN, method) for name, method in METHODS.items()}


@pytest.mark.parametrize("name", METHODS)
def test_every_method_goes_to_arviz_unscaled(posts, name):
    result = to_arviz(posts[name], TEST)
    for group in ("posterior_predictive", "observed_data", "sample_stats"):
        assert len(result[group].data_vars)
    draws = result.posterior
    rows, noise = draws["prediction"].probe_row, draws["noise_scale"].values
    z = (TEST[1].numpy()[rows] - draws["prediction"].values) / noise
    expected = -(z**2) / 2 - np.log(noise * np.sqrt(2 * np.pi))
    np.testing.assert_allclose(result.log_likelihood["y"][..., rows], expected, 1e-7, 1e-7)
    few = to_arviz(posts[name], TEST, max_rows=5)
    whole = result.log_likelihood["y"].sel(row=few.log_likelihood["row"])
    np.testing.assert_allclose(few.log_likelihood["y"], whole)  # a draw is one function
    assert np.isfinite(arviz().loo(few, pointwise=True).se)


def test_every_remedy_names_real_arguments(posts):
    remedies = set()
    for entry in assess(posts, (TEST[0][:10], TEST[1][:10]), None, 0):
        for index, status in enumerate(["short", "broken", "stuck", "unmixed", "sparse"]):
            failed = Miscalibration("coverage", 0.5, index % 2, 0.4, 0.6)
            chains = entry.convergence and dataclasses.replace(entry.convergence, status=status)
            faulty = dataclasses.replace(entry, miscalibration=failed, convergence=chains)
            remedies |= {finding.remedy for finding in verdict.findings([faulty])}
    calls = {code for remedy in remedies for code in re.findall("`([A-Z].*?)`", remedy)}
    assert {call.partition("(")[0] for call in calls} >= {
        "Ensemble",
        "MAP",
        "MCLMC",
        "NUTS",
        "SGHMC",
    }
    for call in calls:
        method = eval(call.replace("...", "1"), {name: getattr(pb, name) for name in pb.__all__})
        assert isinstance(method, pb.inference.methods.Method | pb.Isotropic)


def test_a_table_is_scored_in_its_own_units_and_words(tmp_path):
    x = pd.DataFrame(TEST[0].numpy(), columns=["a", "b"], index=range(500, 640))
    classes = np.where(TEST[1] > 0, "$_$", "<да>")
    for task, y, likelihood in (
        ("regression", pd.Series(1000 * TEST[1].numpy() + 5e4, x.index), pb.Gaussian()),
        ("classification", pd.Series(classes, x.index, name="_y $"), pb.Bernoulli()),
    ):
        train, test = (x[:100], y[:100]), (x[100:], y[100:])
        post = pb.fit(
            pb.BNN(nn.Linear(2, 1), likelihood=likelihood),
            train,
            pb.Laplace(training=pb.MAP(epochs=100, lr=0.05)),
            preprocessing=pb.Preprocessing.learn(*train, task),
        )
        if task == "regression":
            row = compare({"laplace": post}, test, train=train).iloc[0]
            assert row.rmse == pytest.approx(1000 * linear.NOISE, rel=0.25)
            assert -row.loo_elpd / 100 == pytest.approx(row.nll, abs=0.3)
    page = Page(report({"laplace": post}, test, tmp_path / "report.html").path)
    assert {"$_$", "<да>", "_y $"} <= set(page.pictures["Posterior-predictive check of laplace"])


@pytest.mark.parametrize("likelihood", [pb.Categorical(), pb.Gaussian()], ids=str)
def test_targets_for_every_pixel(likelihood):
    x = torch.randn(12, 3, 4, 5)
    y = x.argmax(1) if likelihood.task == "classification" else x.sin()
    post = pb.fit(pb.BNN(nn.Conv2d(3, 3, 1), likelihood=likelihood), (x[:6], y[:6]), CHAINS)
    test, prediction = (x[6:], y[6:]), post.predict(x[6:])
    scores = evaluate(post, test)
    if likelihood.task == "classification":
        expected = (prediction.probs.argmax(1) == test[1]).float().mean()
        assert scores["accuracy"] == pytest.approx(float(expected))
    else:
        expected = (prediction.mean - test[1]).square().mean().sqrt()
        assert scores["rmse"] == pytest.approx(float(expected))
    result = to_arviz(post, test)
    assert result.posterior_predictive["y"].shape == (2, 15, *test[1].shape)
    joint = torch.tensor(result.log_likelihood["y"].values).logsumexp((0, 1)) - np.log(30)
    assert scores["nll"] == pytest.approx(-float(joint.mean()), rel=1e-5)
    assert compare({"sghmc": post}, test).nll.item() == pytest.approx(scores["nll"])
