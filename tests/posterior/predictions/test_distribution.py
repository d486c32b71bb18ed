"""Predictions that are not normal, against SciPy's distributions and quadrature."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import pyrobnn as pb
from pyrobnn.posterior.predictions.components import from_draws, from_normal
from tests.likelihoods import Gamma, NegativeBinomial, Ordinal

WEIGHTS = np.array([0.5, 0.3, 0.2])
OUTPUTS = np.array([[0.2, -3.0, 6.0], [1.5, -2.0, 6.2], [-0.5, 0.5, 5.7]])  # (draws, rows)
SIZES = np.array([[0.7], [2.0], [9.0]])
# The likelihood, its sites, and SciPy's components.
FAMILIES = {
    "t, even": (pb.StudentT(4), {"noise_scale": SIZES / 5}, stats.t(4, OUTPUTS, SIZES / 5)),
    "t, odd": (pb.StudentT(7, 0.4), {}, stats.t(7, OUTPUTS, 0.4)),
    "t": (pb.StudentT(2.5, 0.4), {}, stats.t(2.5, OUTPUTS, 0.4)),
    "poisson": (pb.Poisson(), {}, stats.poisson(np.exp(OUTPUTS))),
    "negative binomial": (
        NegativeBinomial(),
        {"dispersion": SIZES},
        stats.nbinom(SIZES, SIZES / (SIZES + np.exp(OUTPUTS))),
    ),
}


def mixture(likelihood, values, outputs=OUTPUTS[..., None]):
    values = {name: torch.tensor(value) for name, value in values.items()}
    return from_draws(likelihood, torch.tensor(outputs), values, (), torch.tensor(WEIGHTS))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_mixture_matches_scipy(name):
    likelihood, values, parts = FAMILIES[name]
    prediction, y = mixture(likelihood, values), np.array([3.0, 0.0, 350.0])
    mean = WEIGHTS @ parts.mean()
    assert np.allclose(prediction.mean, mean)
    assert np.allclose(prediction.epistemic_std**2, WEIGHTS @ (parts.mean() - mean) ** 2)
    assert np.allclose(prediction.aleatoric_std**2, WEIGHTS @ parts.var())
    assert np.allclose(prediction.std**2, WEIGHTS @ (parts.var() + parts.mean() ** 2) - mean**2)
    density = parts.pmf if prediction.is_discrete else parts.pdf
    assert np.allclose(prediction.log_prob(y), np.log(WEIGHTS @ density(y)))
    assert np.allclose(prediction.cdf(y), WEIGHTS @ parts.cdf(y))
    for q in (1e-4, 0.05, 0.5, 0.999):
        found = prediction.quantile(q).numpy()
        if prediction.is_discrete:
            assert (found % 1 == 0).all()
            assert (WEIGHTS @ parts.cdf(found - 1) < q).all()
            assert (WEIGHTS @ parts.cdf(found) >= q).all()
        else:
            assert np.allclose(WEIGHTS @ parts.cdf(found), q, rtol=1e-8, atol=0)
    step = 1 if prediction.is_discrete else 0.02
    grid = (np.arange(0, 8000) if step == 1 else np.arange(-80, 450, step) + step / 2)[:, None]
    crps = step * ((WEIGHTS @ parts.cdf(grid[:, None]) - (grid >= y)) ** 2).sum(0)
    assert np.allclose(prediction.crps(y), crps, rtol=5e-3)


def test_a_bounded_range_and_a_finite_one():
    outputs = np.stack([OUTPUTS, OUTPUTS / 3], -1)
    parts = stats.gamma(np.logaddexp(0, OUTPUTS) + 0.1, scale=np.exp(-OUTPUTS / 3))
    low, high = mixture(Gamma(), {}, outputs).interval(0.6)
    assert np.allclose([WEIGHTS @ parts.cdf(end) for end in (low, high)], [[0.2], [0.8]], rtol=1e-3)
    ratings = mixture(Ordinal(), {})
    below = np.stack([WEIGHTS @ stats.logistic(OUTPUTS).cdf(cut) for cut in Ordinal().cuts])
    assert np.allclose(ratings.mean, (1 - below).sum(0))
    assert np.array_equal(ratings.quantile(0.4), (below < 0.4).sum(0))


def test_units_carry_through():
    likelihood, values, _ = FAMILIES["t, even"]
    plain, y = mixture(likelihood, values), torch.tensor([0.5, -1.0, 7.0]).double()
    moved, far = plain.rescaled(1e6, 30.0), 1e6 + 30 * y
    assert torch.allclose(moved.log_prob(far), plain.log_prob(y) - np.log(30))
    assert torch.allclose(moved.quantile(0.9) - 1e6, 30 * plain.quantile(0.9))
    assert torch.allclose(moved.crps(far), 30 * plain.crps(y))
    assert torch.allclose(moved.std, 30 * plain.std)


@pytest.mark.parametrize("df", [4.0, 3.0])
def test_a_quantile_has_its_gradient(df):
    def quantile(outputs):
        return from_draws(pb.StudentT(df, 0.5), outputs, {}, ()).quantile(0.8)

    assert torch.autograd.gradcheck(quantile, torch.randn(2, 1, 1).double().requires_grad_())


def test_a_normal_log_rate_gives_lognormal_moments():
    mean, variance = torch.tensor([[0.5], [4.0]]).double(), torch.tensor([[0.8], [0.1]]).double()
    prediction = from_normal(pb.Poisson(), mean, variance[..., None], {}, (1,))
    rate = stats.lognorm(variance.sqrt(), scale=mean.exp())
    assert np.allclose(prediction.mean, rate.mean())
    assert np.allclose(prediction.epistemic_std, rate.std(), rtol=1e-4)
    assert np.allclose(prediction.aleatoric_std**2, rate.mean())
    tail = stats.lognorm(0.1**0.5, scale=np.exp(4)).expect(
        lambda r: stats.poisson.pmf(170, r), ub=400
    )
    assert prediction.log_prob([1, 170])[1] == pytest.approx(np.log(tail), abs=1e-3)

    covariance = torch.tensor([[[0.3, 0.2], [0.2, 0.2]]]).double()
    pair = from_normal(pb.Poisson(), mean.T, covariance, {}, (2,))
    assert torch.allclose(pair.mean, (mean.T + covariance.diagonal(0, 1, 2) / 2).exp(), rtol=0.01)


def test_a_normal_mean_and_noise_term_are_integrated_together():
    likelihood, mean = pb.Heteroscedastic(0.1), np.array([1.0, -3.0])
    covariance = np.array([[0.5, 2.0], [2.0, 25.0]])
    prediction = from_normal(
        likelihood, torch.tensor(mean)[None], torch.tensor(covariance)[None], {}, ()
    )
    f, s = np.linspace(-5, 7, 2001)[:, None], np.linspace(-35, 29, 101)
    weights = stats.multivariate_normal(mean, covariance).pdf(
        np.stack(np.broadcast_arrays(f, s), -1)
    )
    noise = 0.1 * (s / 10 + np.sqrt(1 + (s / 10) ** 2))

    def expect(values):
        return integrate.trapezoid(integrate.trapezoid(weights * values, s), f[:, 0])

    assert prediction.epistemic_std.item() ** 2 == pytest.approx(0.5)
    assert prediction.aleatoric_std.item() ** 2 == pytest.approx(expect(noise**2), rel=1e-4)
    density = expect(stats.norm.pdf(3.5, f, noise))
    assert prediction.log_prob([3.5]).item() == pytest.approx(np.log(density), abs=1e-3)


@pytest.mark.parametrize("name", ["student", "poisson"])
def test_noise_far_narrower_than_the_posterior_is_resolved(name):
    """The prediction is then the output's own normal, to within the noise."""
    means, spreads = np.array([14.0, 15.0]), np.array([0.5, 0.7])
    likelihood = pb.Poisson() if name == "poisson" else pb.StudentT(6, 1e-3)
    parts = [
        from_normal(likelihood, torch.full((3, 1), m).double(), torch.full((3, 1, 1), s**2), {}, ())
        for m, s in zip(means, spreads, strict=True)
    ]
    prediction, f = type(parts[0]).mix(parts), np.array([12.71, 14.333, 16.05])
    y = np.exp(f).round() if name == "poisson" else f
    exact = stats.norm(means[:, None], spreads[:, None])
    density = exact.pdf(f).mean(0) / (y if name == "poisson" else 1)
    assert np.allclose(prediction.log_prob(y), np.log(density), rtol=0, atol=1e-3)
    assert np.allclose(prediction.cdf(y), exact.cdf(f).mean(0), rtol=0, atol=1e-4)
    found = prediction.quantile(0.3).log() if name == "poisson" else prediction.quantile(0.3)
    assert np.allclose(exact.cdf(found).mean(0), 0.3, rtol=0, atol=1e-4)
