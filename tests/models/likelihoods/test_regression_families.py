"""Mixtures, log-normals, negative binomials and grades, against SciPy and statsmodels."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import pyrobnn as pb
from pyrobnn.data.tables.resolution import recording_step
from pyrobnn.data.tables.warp import Warp
from pyrobnn.posterior.predictions.components import from_draws
from pyrobnn.posterior.predictions.warped import warped

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(1500, 2))
LINE = X @ [0.6, -0.4] + 0.5


def linear_fit(likelihood, y, method=None, outputs=1):
    net = pb.MLP(2, outputs, hidden=()).double()
    model = pb.BNN(net, pb.Isotropic(30.0), likelihood=likelihood)
    return pb.fit(model, (X, y), method or pb.Laplace(structure="full"), progress=False)


def assert_slopes(post, estimates, errors):
    slopes = post.sample(4000)["output.weight"][:, 0].numpy()
    assert slopes.mean(0) == pytest.approx(estimates, abs=0.15 * errors.max())
    assert slopes.std(0) == pytest.approx(errors, rel=0.08)


def test_a_log_normal_is_least_squares_on_the_logarithm():
    sm = pytest.importorskip("statsmodels.api")
    y = np.exp(LINE + 0.4 * np.random.default_rng(1).normal(size=len(X)))
    post, peer = linear_fit(pb.LogNormal(), y), sm.OLS(np.log(y), sm.add_constant(X)).fit()
    assert_slopes(post, peer.params[1:], peer.bse[1:])
    expected = stats.lognorm(peer.scale**0.5, scale=np.exp(peer.fittedvalues))
    prediction = post.predict(X)
    assert prediction.mean.numpy() == pytest.approx(expected.mean(), rel=0.01)
    assert prediction.quantile(0.9).numpy() == pytest.approx(expected.ppf(0.9), rel=0.01)


def test_a_negative_binomial_is_statsmodels():
    sm = pytest.importorskip("statsmodels.api")
    y = np.random.default_rng(2).negative_binomial(2, 2 / (2 + np.exp(LINE)))
    peer = sm.NegativeBinomial(y, sm.add_constant(X)).fit(disp=0)
    post = linear_fit(pb.NegativeBinomial(), y)
    assert_slopes(post, peer.params[1:3], peer.bse[1:3])
    assert post.predict(X).log_prob(y).sum() == pytest.approx(peer.llf, abs=2)
    assert float(post.sample(1)["dispersion"]) == pytest.approx(peer.params[-1], rel=0.02)


def test_grades_are_statsmodels_ordered_model(tmp_path):
    models = pytest.importorskip("statsmodels.miscmodels.ordinal_model")
    y = 3 + np.digitize(LINE + np.random.default_rng(3).logistic(size=len(X)), [-1, 0.2, 2])
    peer = models.OrderedModel(y, X, distr="logit").fit(method="bfgs", disp=0)
    linear_fit(pb.Ordinal(), y).save(tmp_path / "post")
    post = pb.load(tmp_path / "post")
    assert_slopes(post, peer.params[:2], peer.bse[:2])
    chances = [post.predict(X).log_prob(np.full(len(X), grade)).exp() for grade in range(3, 7)]
    assert np.stack(chances, 1) == pytest.approx(peer.predict(X), abs=0.005)
    assert set(post.predict(X).quantile(0.5).tolist()) <= {3, 4, 5, 6}
    with pytest.raises(pb.DataError, match=r"value 7 .*outside Ordinal"):
        post.predict(X[:1]).log_prob([7])


@pytest.mark.parametrize(
    ("likelihood", "bad"), [(pb.LogNormal(), 0), (pb.NegativeBinomial(), -1), (pb.Ordinal(), 1.5)]
)
def test_an_impossible_target_is_named(likelihood, bad):
    y = np.where(np.arange(len(X)) == 7, bad, 1.0 + (LINE > 0))
    with pytest.raises(pb.DataError, match="in row 7"):
        linear_fit(likelihood, y)


def test_a_mixture_finds_two_peaks():
    random = np.random.default_rng(4)
    y = LINE + np.where(random.random(len(X)) < 0.3, 1.4, -0.6) + 0.25 * random.normal(size=len(X))
    truth = np.log(
        0.3 * stats.norm.pdf(y, LINE + 1.4, 0.25) + 0.7 * stats.norm.pdf(y, LINE - 0.6, 0.25)
    )
    post = linear_fit(pb.MixtureDensity(2), y, pb.MAP(), outputs=6)
    assert post.predict(X).log_prob(y).mean() == pytest.approx(truth.mean(), abs=0.01)


@pytest.mark.parametrize("logarithm", [(), (0.5, 0.7)])
@pytest.mark.parametrize("components", [1, 3])
def test_a_mixtures_gradient_is_autograds(components, logarithm):
    likelihood = pb.MixtureDensity(components, resolution=0.4, logarithm=logarithm, ignore_nan=True)
    output, y = torch.randn(2, 9, 3 * components).double(), torch.randn(9, 1).double()
    y[4], values = torch.nan, {"noise_scale": torch.tensor([0.3, 0.8]).double().view(2, 1, 1)}
    given = likelihood.gradient(output.clone(), y, values, 2.0)
    torch.testing.assert_close(given, pb.Likelihood.gradient(likelihood, output, y, values, 2.0))


@pytest.mark.parametrize("warp", [None, Warp(offset=0.01, knee=30, shift=0.5, scale=0.4)])
def test_a_mixtures_prediction_is_what_its_density_implies(warp):
    likelihood, outputs = pb.MixtureDensity(3, scale=0.4), 0.6 * torch.randn(4, 2, 9).double()
    shares, means, scales = (part[:, 1].numpy() for part in likelihood.parts(outputs, {}))
    prediction = from_draws(likelihood, outputs, {}, ())
    prediction = warped(prediction, warp) if warp else prediction
    z = np.linspace(-10, 10, 40_001)
    mass = (np.exp(shares) * stats.norm.pdf(z[:, None, None], means, scales)).sum((1, 2)) / 4
    y = warp.inverse(torch.tensor(0.5 + 0.4 * z)).numpy() if warp else z
    below, mean = integrate.cumulative_trapezoid(mass, z, initial=0), np.trapezoid(y * mass, z)
    at, target = 21_000, torch.full((2,), y[21_000], dtype=torch.float64)
    found = [prediction.mean, prediction.std**2, prediction.quantile(0.8), prediction.cdf(target)]
    found += [prediction.crps(target), prediction.log_prob(target).exp()]
    expected = [mean, np.trapezoid((y - mean) ** 2 * mass, z), np.interp(0.8, below, y), below[at]]
    expected += [np.trapezoid((below - (y >= y[at])) ** 2, y), (mass / np.gradient(y, z))[at]]
    assert [float(part[1]) for part in found] == pytest.approx(expected, rel=2e-3)
    drawn = torch.stack([prediction.replicates(seed)[:, 1] for seed in range(500)])
    assert (drawn <= y[at]).double().mean() == pytest.approx(below[at], abs=0.04)


@pytest.mark.parametrize("step", [1, 250])
def test_no_density_on_tied_targets_exceeds_one_over_their_step(step):
    y = step * (4.0 + (X[:, 0] > 0))
    model = pb.BNN(pb.MLP(2, 6, hidden=[8]), likelihood=pb.MixtureDensity(2))
    prediction = pb.fit(model, (X, y), pb.MAP(epochs=400), progress=False).predict(X)
    assert 0.9 < step * prediction.density(y).max() <= 1.001


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (np.append(RANDOM.integers(3, 9, 500), 5.637), 1),
        (RANDOM.normal(50, 15, 900).round(2), 0.01),
        (RANDOM.integers(0, 40, 300) * 0.5 + 0.25, 0.5),
        (RANDOM.normal(size=500), 0),
        (RANDOM.normal(size=500).clip(0.5), 0),
    ],
)
def test_the_recording_step_is_found(values, step):
    assert recording_step(values) == pytest.approx(step, abs=1e-6)
