"""Targets that are NaN, against closed forms and against data without them."""

import math
from dataclasses import replace

import numpy as np
import pyro
import pytest
import torch
from scipy import stats
from torch import nn

import pyrobnn as pb
from pyrobnn import diagnostics
from pyrobnn.posterior import RegressionPrediction
from tests.problems import QUICK, regression, small_net

X, FULL = (part.double() for part in regression(40, 2))
KNOWN = torch.stack([torch.arange(40) % 7 > 0, torch.arange(40) % 2 > 0], 1)
Y = FULL.where(KNOWN, math.nan)
LIKELIHOODS = {
    "gaussian": pb.Gaussian(ignore_nan=True),
    "student": pb.StudentT(ignore_nan=True),
    "heteroscedastic": pb.Heteroscedastic(ignore_nan=True),
    "poisson": pb.Poisson(ignore_nan=True),
}


def test_the_refusal_names_the_way_forward():
    with pytest.raises(pb.DataError, match=r"NaN in row 0, column 0.*StudentT\(ignore_nan=True\)"):
        pb.fit(pb.BNN(small_net(2), likelihood=pb.StudentT()), (X, Y))
    model = pb.BNN(small_net(2), likelihood=LIKELIHOODS["gaussian"])
    with pytest.raises(pb.DataError, match="Every target is missing"):
        pb.fit(model, (X, Y * math.nan))
    with pytest.raises(pb.DataError, match="inf in row 1"):
        pb.fit(model, (X, Y * math.inf))


@pytest.mark.parametrize("structure", ["full", "lowrank"])
def test_a_linear_model_has_each_column_s_conjugate_posterior(structure):
    design, net = torch.cat([X, torch.ones(40, 1)], 1), nn.Linear(3, 2).double()
    means, variances, evidence = [], [], 0.0
    for column, noise in enumerate((0.3, 0.6)):
        seen, y = design[KNOWN[:, column]], Y[KNOWN[:, column], column]
        covariance = torch.linalg.inv(seen.T @ seen / noise**2 + torch.eye(4))
        means.append(covariance @ seen.T @ y / noise**2)
        variances.append((design @ covariance * design).sum(1))
        marginal = seen @ seen.T + noise**2 * torch.eye(len(y)).double()
        evidence += stats.multivariate_normal(cov=marginal).logpdf(y)
    net.load_state_dict({"weight": torch.stack(means)[:, :3], "bias": torch.stack(means)[:, 3]})
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Gaussian((0.3, 0.6), ignore_nan=True))
    method = pb.Laplace(structure=structure, rank=8 if structure == "lowrank" else None)
    post = pb.fit(model, (X, np.ma.masked_array(FULL, ~KNOWN)), method, pretrained=True)
    torch.testing.assert_close(post.predict(X).epistemic_std ** 2, torch.stack(variances, 1))
    assert post.log_evidence == pytest.approx(evidence)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_density_gradient_and_noise_are_those_of_the_known_entries(name):
    likelihood, y = LIKELIHOODS[name], Y.exp().round() if name == "poisson" else Y
    net = small_net(4 if name == "heteroscedastic" else 2).double()
    output, plain = net(X).detach().requires_grad_(), replace(likelihood, ignore_nan=False)
    values = {n: v.requires_grad_() for n, v in likelihood.initialize(output.detach(), y).items()}
    total = plain.distribution(output, values).log_prob(y.nan_to_num(1))[KNOWN].sum()
    expected = torch.autograd.grad(-total, [output, *values.values()])
    own = likelihood.log_prob(output, y, values).sum()
    torch.testing.assert_close(own, total)
    torch.testing.assert_close(torch.autograd.grad(-own, [output, *values.values()]), expected)
    with torch.no_grad():
        slope, slopes = likelihood.gradient(output, y, values, 1.0)
    torch.testing.assert_close((slope, *slopes.values()), expected)
    assert all(slope.abs().max() < 1e-3 for slope in slopes.values())
    model = pyro.condition(pb.BNN(net, pb.Frozen(), likelihood=likelihood), values)
    trace = pyro.poutine.trace(model).get_trace(X, y)
    torch.testing.assert_close(trace.log_prob_sum(lambda site, _: site == "obs"), total)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_rows_without_targets_change_neither_laplace_nor_its_scores(name):
    y = Y.exp().round() if name == "poisson" else Y
    net, kept = small_net(4 if name == "heteroscedastic" else 2).double(), KNOWN.any(1)
    model, method = pb.BNN(net, likelihood=LIKELIHOODS[name]), pb.Laplace(structure="full")
    scores = [
        diagnostics.evaluate(pb.fit(model, data, method, pretrained=True), data)
        for data in ((X, y), (X[kept], y[kept]))
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


@pytest.mark.parametrize("method", QUICK)
def test_every_method_scores_the_known_entries(method):
    model = pb.BNN(small_net(2).double(), likelihood=LIKELIHOODS["gaussian"])
    post = pb.fit(model, (X[:30], Y[:30]), QUICK[method], valid=(X[30:], Y[30:]))
    scores, prediction = diagnostics.evaluate(post, (X + 0.01, Y)), post.predict(X + 0.01)
    assert scores["rmse"] == pytest.approx((prediction.mean - FULL)[KNOWN].square().mean().sqrt())
    assert scores["crps"] == pytest.approx(prediction.crps(FULL)[KNOWN].mean())


def test_each_column_s_noise_comes_from_its_own_rows(tmp_path):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(400, 2, generator=generator)
    y = x + torch.tensor([0.1, 0.5]) * torch.randn(400, 2, generator=generator)
    y[::2, 1] = math.nan
    post = pb.fit(pb.BNN(nn.Linear(2, 2), likelihood=LIKELIHOODS["gaussian"]), (x, y), pb.Laplace())
    assert post.predict(x[:1]).aleatoric_std[0].tolist() == pytest.approx([0.1, 0.5], rel=0.12)
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", nn.Linear(2, 2))
    assert loaded.predict(x).log_prob(y).equal(post.predict(x).log_prob(y))


def test_a_missing_target_is_integrated_out_of_a_joint_density():
    root, loc = torch.randn(1, 1, 3, 3).double(), torch.randn(1, 1, 3).double()
    parts = loc, torch.full_like(loc, 0.5), torch.ones(1), root @ root.mT
    covariance = (parts[-1][0, 0] + 0.25 * torch.eye(3))[::2, ::2]
    expected = stats.multivariate_normal(loc[0, 0, ::2], covariance).logpdf([0.3, -1.0])
    y = [[0.3, math.nan, -1.0]]
    assert RegressionPrediction(*parts, True).log_prob(y).item() == pytest.approx(expected)
    with pytest.raises(pb.DataError, match="ignore_nan=True"):
        RegressionPrediction(*parts).log_prob(y)
