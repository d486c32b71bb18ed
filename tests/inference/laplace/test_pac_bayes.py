"""Tuning Laplace on a PAC-Bayes objective."""

import math

import pytest
import torch
from torch import nn
from torch.distributions import kl_divergence

import pyrobnn as pb
from pyrobnn import bounds
from pyrobnn.inference.laplace.expansion import Tuned, expand
from pyrobnn.inference.laplace.pac_bayes import Objective, measure
from pyrobnn.inference.laplace.tuning import Tuning
from pyrobnn.posterior.forms.gaussian import Predictive
from pyrobnn.posterior.latents import prior_precision
from tests import problems
from tests.gaussians import linear_rows, posterior_of, prior_of

ROWS = 300
DATA = problems.classification(ROWS)


def trained(prior=None):
    torch.manual_seed(0)
    net = nn.Linear(3, 3).double()
    net.weight.data = 3 * torch.eye(3).double()
    return pb.BNN(net, prior or pb.Isotropic(2.0), likelihood=pb.Categorical())


def fit(prior=None, pretrained=True, **settings):
    method = pb.Laplace(training=pb.MAP(epochs=200, lr=0.2), **settings)
    return pb.fit(trained(prior), DATA, method, pretrained=pretrained, progress=False)


def test_the_approximate_error_is_a_linear_models_expected_nll():
    x, y = linear_rows(9)
    prior = pb.MatrixNormal(torch.randn(2, 4), 0.8, torch.rand(2, 2) + 1, torch.randn(4, 4))
    model = pb.BNN(nn.Linear(3, 2).double(), prior, likelihood=pb.Gaussian(0.5))
    options = {"rank": None, "mc_samples": 0, "batch_size": 4, "generator": None}
    expansion = expand(model, model.rows((x, y)), {}, structure="kron", **options)
    tuning, tuned = Tuning(model, expansion, (2,), "layer", 1), Tuned(prior_precision(model))
    scales = Predictive(temperature=0.4, prior_scaling=0.7, curvature_scaling=1.9)
    terms = measure(Objective("catoni", 9), tuning, tuned, scales)

    q, p = posterior_of(tuning.posterior(tuned, scales)), prior_of(model)
    eye = torch.eye(2).double()
    design = torch.cat([torch.cat([torch.kron(eye, row[None]), eye], 1) for row in x])
    curvature = design.T @ design / 0.25
    torch.testing.assert_close(
        q.precision_matrix, (1.9 * curvature + 0.7 * p.precision_matrix) / 0.4
    )
    nll = -torch.distributions.Normal(design @ q.mean, 0.5).log_prob(y.flatten()).sum()
    nll += (curvature @ q.covariance_matrix).trace() / 2
    assert terms.error * 9 * math.log(2) == pytest.approx(float(nll))
    assert terms.kl == pytest.approx(float(kl_divergence(q, p)))


@pytest.mark.parametrize("structure", ["kron", "diag", "full", "lowrank"])
def test_mcallesters_scaling_is_the_fixed_point(structure):
    post = fit(bound="mcallester", structure=structure, temperature=0.5)
    settings = post.record.settings
    expected = math.sqrt(8 * bounds.complexity(post.kl_divergence(), ROWS, 0.05)) / math.log(2)
    assert settings["prior_scaling"] == settings["temperature"] == 0.5
    assert settings["curvature_scaling"] / 0.5 == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("bound", ["mcallester", "catoni"])
def test_no_other_scales_give_a_lower_objective(bound):
    best = fit(bound=bound).record
    beta = best.settings["curvature_scaling"]
    for alpha, factor in ((1.5, 1), (0.7, 1), (1, 1.2), (1, 0.8)):
        other = fit(bound=bound, prior_scaling=alpha, curvature_scaling=beta * factor).record
        assert other.settings["curvature_scaling"] == beta * factor
        assert other.learned["approximate_bound"] > best.learned["approximate_bound"]
    tuned = fit(pb.Isotropic(), bound=bound).record.learned
    assert tuned["approximate_bound"] < best.learned["approximate_bound"]


@pytest.mark.parametrize("bound", ["mcallester", "catoni"])
def test_projection_ends_where_the_objective_of_the_mode_is_flat(bound):
    def slope(post):
        weights = {n: w.clone().requires_grad_() for n, w in post.model.network.weights.items()}
        logits = post.model.network(weights, DATA[0].double())
        error = nn.functional.cross_entropy(logits, DATA[1]) / math.log(2)
        kl = sum(w.square().sum() for w in weights.values()) / 0.5
        if bound == "catoni":
            rate = bounds.catoni_rate(error.item(), kl.item(), ROWS, 0.05)
            value = error + kl / (rate * ROWS)
        else:
            value = error + ((kl + math.log(2 * ROWS**0.5 / 0.05)) / (2 * ROWS)).sqrt()
        return torch.autograd.grad(value, weights["weight"])[0].norm()

    plain, projected = (
        fit(pb.Isotropic(0.5), pretrained=False, bound=bound, projection=p) for p in (False, True)
    )
    assert slope(projected) < slope(plain) / 5


def test_scalings_are_saved(tmp_path):
    post = fit(bound="catoni", prior_scaling=2.0)
    post.save(tmp_path / "post")
    assert pb.load(tmp_path / "post", nn.Linear(3, 3)).kl_divergence() == post.kl_divergence()


def test_settings_that_make_no_sense_are_refused():
    with pytest.raises(pb.SettingError, match="Did you mean 'catoni'"):
        pb.Laplace(bound="catony")
    with pytest.raises(pb.SettingError, match="Give bound="):
        pb.Laplace(projection=True)
    with pytest.raises(pb.SettingError, match="pretrained"):
        fit(bound="catoni", projection=True)
    with pytest.raises(pb.IncompatibleError, match="classifier"):
        pb.Laplace(bound="catoni").check(problems.linear_model())
