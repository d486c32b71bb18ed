"""Each remedy that the report gives for a fault of the scores helps, in a case with that fault."""

import re
import shlex

import pytest
import torch

import pyrobnn as pb
from pyrobnn.diagnostics.reporting.flags import as_flags
from pyrobnn.diagnostics.reporting.verdict import Finding
from pyrobnn.settings import build
from pyrobnn.study.arms import read_method

pytestmark = pytest.mark.filterwarnings("ignore::pyrobnn.PyroBNNWarning")


def rows(count, seed, noise=lambda x: 0.2):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 3, generator=generator)
    return x, (1.5 * x[:, 0]).sin() + noise(x) * torch.randn(count, generator=generator)


def fit(method, data, likelihood=None, **options):
    torch.manual_seed(0)
    model = pb.BNN(
        pb.MLP(3, 1 + bool(likelihood), hidden=[30]), likelihood=likelihood or pb.Gaussian()
    )
    return pb.fit(model, data, method, progress=False, **options)


def nll(post, data=None):
    return pb.diagnostics.evaluate(post, data or rows(500, 1))["nll"]


CHAINS = {"num_chains": 2, "num_samples": 5, "steps_per_sample": 5}
CASES = {
    "an overfitted mode": (pb.MAP(epochs=1500), "overconfident", 30),
    "a short training": (pb.MAP(epochs=15), "underconfident", 200),
    "a short VI": (pb.VI(epochs=40), "underconfident", 200),
    "sampled Laplace": (
        pb.Laplace(predictive="sampled", training=pb.MAP(epochs=300)),
        "underconfident",
        100,
    ),
    "a short warm-up": (pb.SGHMC(**CHAINS, warmup_steps=1), "underconfident", 200),
}


@pytest.mark.parametrize("case", CASES)
def test_the_flag_that_is_advised_lowers_the_loss(case, tmp_path):
    method, fault, count = CASES[case]
    post = fit(method, rows(count, 0))
    remedy = as_flags(Finding("", "", "", type(method).remedy(fault, post.record.settings))).remedy
    flag, call = shlex.split(re.search("`(.*?)`", remedy)[1])
    advised = build(read_method(call, tmp_path), pb.inference.method.METHODS, flag)
    assert flag == "--method" and nll(fit(advised, rows(count, 0))) < nll(post) - 0.05


def test_validation_rows_mend_a_laplace_around_an_overfitted_mode():
    method = pb.Laplace(training=pb.MAP(epochs=1000))
    post = fit(method, rows(30, 0))
    assert "valid=" in pb.Laplace.remedy("overconfident", post.record.settings)
    assert nll(fit(method, rows(30, 0), valid=rows(100, 2))) < nll(post) - 0.05


def test_noise_that_varies_is_flagged_in_a_slice_and_mended(tmp_path):
    train, test = (rows(1500, seed, lambda x: 0.1 + 0.5 * (x[:, 1] > 0)) for seed in (0, 1))
    post = fit(pb.MAP(epochs=400), train)
    verdict = pb.diagnostics.report({"a": post}, test, tmp_path / "r", command_line=True).verdict
    assert "Try --likelihood heteroscedastic" in " ".join(verdict)
    assert nll(fit(pb.MAP(), train, pb.Heteroscedastic()), test) < nll(post, test) - 0.2


@pytest.mark.parametrize(
    ("remedy", "flags"),
    [
        ("`fit(..., time_budget=40)` again", "`--time-budget 40` again"),
        ("`fit(..., valid=(x, y))`", ""),
        ("`MCMC(..., num_samples=9)`", ""),
    ],
)
def test_advice_is_a_flag_or_is_not_given(remedy, flags):
    assert as_flags(Finding("a", "b", "c", remedy)).remedy == flags


@pytest.mark.parametrize("call", ["MAP(3)", "MAP(epochs=print(1))", "MAP(epochs=a.b)", "MAP(**x)"])
def test_a_call_on_the_command_line_runs_nothing(call, tmp_path):
    with pytest.raises(pb.SettingError):
        read_method(call, tmp_path)
