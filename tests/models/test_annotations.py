"""Sample weights, censoring and exposure, against statsmodels and SciPy on linear networks."""

import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import optimize, stats
from torch import nn

import pyrobnn as pb
from pyrobnn.models.likelihoods.censored import censored_log_prob, within

INF = math.inf
FLAT = pb.Isotropic(100.0)
QUICK = {
    "map": pb.MAP(epochs=400),
    "laplace": pb.Laplace(training=pb.MAP(epochs=400)),
    "diffusion": pb.LaplaceDiffusion(training=pb.MAP(epochs=400), num_samples=8),
    "mclmc": pb.MCLMC(num_samples=30, warmup_steps=20, steps_per_sample=8),
    "sghmc": pb.SGHMC(num_samples=30, warmup_steps=30, steps_per_sample=10, batch_size=100),
    "nuts": pb.NUTS(num_samples=20, warmup_steps=30, num_chains=1, max_tree_depth=3),
    "kernel": pb.MCMC(pyro.infer.HMC, 10, 1, 20, options={"num_steps": 3}),
    "vi": pb.VI(epochs=600, lr=0.03),
    "swag": pb.SWAG(training=pb.MAP(epochs=400)),
    "ensemble": pb.Ensemble(method=pb.Laplace(training=pb.MAP(epochs=400)), size=2),
}


def line(rows=300, seed=0):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 2))
    return random, x, 0.3 + x @ [1.0, -0.5]


def fit_line(likelihood, data, method=None, **options):
    torch.manual_seed(0)
    model = pb.BNN(nn.Linear(2, 1).double(), FLAT, likelihood=likelihood)
    method = method or pb.Laplace(structure="full", training=pb.MAP(epochs=1200, lr=0.05))
    return pb.fit(model, data, method, progress=False, **options)


def coefficients(post):
    """The intercept and the slopes, and their standard errors."""
    mean, covariance = post.joint(torch.tensor([[0.0, 0], [1, 0], [0, 1]]).double())
    contrast = torch.tensor([[1.0, 0, 0], [-1, 1, 0], [-1, 0, 1]]).double()
    errors = (contrast @ covariance.reshape(3, 3) @ contrast.T).diag().sqrt()
    return (contrast @ mean.flatten()).numpy(), errors.numpy()


@pytest.mark.parametrize("family", ["Gaussian", "Poisson", "Binomial"])
def test_weights_are_statsmodels_frequency_weights(family):
    sm = pytest.importorskip("statsmodels.api")
    random, x, f = line()
    y, likelihood = {
        "Gaussian": (f + random.normal(0, 0.5, 300), pb.Gaussian()),
        "Poisson": (random.poisson(np.exp(f / 2)), pb.Poisson()),
        "Binomial": (1.0 * (random.logistic(size=300) < f), pb.Bernoulli()),
    }[family]
    weights = random.integers(0, 3, 300) + 4 * (y > y.mean())
    kind = getattr(sm.families, family)()
    peer = sm.GLM(y, sm.add_constant(x), kind, freq_weights=weights).fit()
    post = fit_line(likelihood, (x, y), sample_weight=weights)
    mean, errors = coefficients(post)
    np.testing.assert_allclose(mean, peer.params, atol=2e-3)
    np.testing.assert_allclose(errors, peer.bse, rtol=0.01)
    assert post.model.likelihood.plain is post.model.likelihood and post.was_fitted_on((x, y))


@pytest.mark.parametrize(
    ("likelihood", "standard", "move"),
    [
        (pb.Gaussian(), stats.norm, lambda y: y),
        (pb.StudentT(4), stats.t(4), lambda y: y),
        (pb.LogNormal(), stats.norm, np.exp),
    ],
)
def test_censored_fits_match_scipy(likelihood, standard, move):
    random, x, f = line()
    true = f + 0.6 * standard.rvs(size=300, random_state=random)
    low, high, ends = true.copy(), true.copy(), random.normal(0.8, 0.5, 300)
    low[true > ends], high[true > ends] = ends[true > ends], INF
    low[true < -1], high[true < -1] = -INF, -1
    low[:30], high[:30] = np.floor(true[:30]), np.ceil(true[:30])
    exact = low == high

    def loss(p):
        a, b = ((end - p[0] - x @ p[1:3]) / np.exp(p[3]) for end in (low, high))
        mass = standard.cdf(b[~exact]) - standard.cdf(a[~exact])
        return -(standard.logpdf(a[exact]) - p[3]).sum() - np.log(mass).sum()

    best = optimize.minimize(loss, [0, 1, -0.5, -0.3]).x
    steps = 1e-3 * np.eye(4)[:3]
    hessian = [
        [sum(i * j * loss(best + i * a + j * b) for i in (1, -1) for j in (1, -1)) for a in steps]
        for b in steps
    ]
    bounds = move(np.stack([low, high], 1))
    post = fit_line(pb.Censored(likelihood), (x, bounds))
    mean, errors = coefficients(post)
    np.testing.assert_allclose(mean, best[:3], atol=0.01)
    expected = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 4e-6)))
    np.testing.assert_allclose(errors, expected, rtol=0.08)
    jacobian = true[exact].sum() if move is np.exp else 0
    nll = pb.diagnostics.evaluate(post, (x, bounds))["nll"]
    assert nll == pytest.approx((loss(best) + jacobian) / 300, abs=0.01)


def test_a_mixtures_mass_is_the_integral_of_its_density_far_into_the_tails():
    likelihood = pb.MixtureDensity(2, scale=0.7, resolution=0.0)
    output = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
    bounds = torch.tensor([[-1, 0.5], [0.2, INF], [-INF, -0.3], [400, INF], [0.1, 0.1]]).double()
    scores = censored_log_prob(likelihood, output, within(bounds)[:, None], bounds[:, None], {})
    shares, means, scales = (part.detach().numpy() for part in likelihood.parts(output, {}))
    cdfs = [(np.exp(shares) * stats.norm.cdf(e[:, None], means, scales)).sum(1) for e in bounds.T]
    np.testing.assert_allclose(scores[:3, 0].exp().detach(), (cdfs[1] - cdfs[0])[:3])
    assert scores[4] == likelihood.log_prob(output, bounds[:, :1], {})[4]
    assert scores[3] < -50 and torch.autograd.grad(scores.sum(), output)[0].isfinite().all()


@pytest.mark.parametrize("name", QUICK)
def test_every_method_honours_weights_and_censoring(name, tmp_path):
    random, x, f = line(200)
    y, weights = f + random.normal(0, 0.3, 200), np.where(np.arange(200) < 60, 0, 1.5)
    y[:60] = -4
    seen, model = (x, y.clip(None, 0.5)), pb.MLP(2, 1, hidden=()).double()
    model = pb.BNN(model, likelihood=pb.Censored(pb.Gaussian(), upper=0.5))
    valid = (x[60:100], seen[1][60:100]) if name in ("vi", "laplace") else None
    post = pb.fit(model, seen, QUICK[name], sample_weight=weights, valid=valid, progress=False)
    post.save(tmp_path / "post")
    prediction = (loaded := pb.load(tmp_path / "post")).predict(x)
    assert np.sqrt(np.square(prediction.mean.numpy() - f).mean()) < 0.15
    assert 0.2 < prediction.aleatoric_std.mean() < 0.45
    assert pb.diagnostics.evaluate(loaded, (x[60:], seen[1][60:]))["nll"] < 0.5
    with pytest.raises(pb.DataError, match="targets are censored"):
        pb.diagnostics.conformalize(loaded, (x + 0.01, seen[1]))


@pytest.mark.parametrize("name", ["laplace", "mclmc", "sghmc", "vi"])
def test_weights_move_a_classifiers_odds(name):
    x, y = 0.01 * torch.randn(200, 2), torch.arange(200) % 2
    model = pb.BNN(nn.Linear(2, 2), pb.Isotropic(2.0), likelihood=pb.Categorical())
    post = pb.fit(model, (x, y), QUICK[name], sample_weight=1 + 3 * y, progress=False)
    assert post.predict(x).probs[:, 1].mean() == pytest.approx(0.8, abs=0.04)


def test_targets_in_raw_units_are_censored_in_those_units():
    random, x, f = line()
    y = 5e4 + 2e3 * (f + random.normal(0, 0.3, 300))
    model = pb.BNN(pb.MLP(2, 1, hidden=(8,)), likelihood=pb.Censored(pb.Gaussian(), lower=5e4))
    post = pb.fit(model, (x, y.clip(5e4)), QUICK["laplace"], progress=False)
    near = f > -0.8
    errors = (post.predict(x).mean.numpy() - 5e4) / 2e3 - f
    assert np.sqrt(np.square(errors[near]).mean()) < 0.15


def test_the_pyro_trace_scores_a_censored_row_by_its_tail():
    model = pb.BNN(nn.Linear(2, 1), pb.Frozen(), likelihood=pb.Censored(pb.Gaussian(0.5), upper=1))
    x, y = torch.randn(3, 2), torch.tensor([0.2, 1.0, 3.0])
    mean = model.network({}, x)[:, 0].numpy()
    expected = stats.norm.logpdf(0.2, mean[0], 0.5) + stats.norm.logsf(1, mean[1:], 0.5).sum()
    total = pyro.poutine.trace(model).get_trace(x, y).log_prob_sum()
    assert float(total) == pytest.approx(expected, rel=1e-5)


def claims(rows, seed=0):
    random, x, f = line(rows, seed)
    frame = pd.DataFrame(x, columns=["a", "b"]).assign(years=random.lognormal(0, 1, rows))
    means = frame["years"] * np.exp(f / 2)
    return frame, pd.Series(random.poisson(means * random.gamma(4, 1 / 4, rows))), means


def test_an_exposure_is_statsmodels_exposure(tmp_path):
    sm = pytest.importorskip("statsmodels.api")
    frame, y, _ = claims(400)
    design, family = sm.add_constant(frame[["a", "b"]]), sm.families.NegativeBinomial(alpha=0.25)
    peer = sm.GLM(y, design, family, exposure=frame["years"]).fit()
    table = pb.Preprocessing.learn(frame, y, "regression", exposure="years")
    model = pb.BNN(pb.MLP(3, 1, hidden=()), FLAT, likelihood=pb.NegativeBinomial(0.25))
    pb.fit(model, (frame, y), pb.MAP(), preprocessing=table).save(tmp_path / "post")
    post, longer = pb.load(tmp_path / "post"), frame.assign(years=1000 * frame["years"])
    np.testing.assert_allclose(post.predict(frame).mean, peer.fittedvalues, rtol=5e-3)
    np.testing.assert_allclose(post.predict(longer).mean, 1000 * peer.fittedvalues, rtol=5e-3)
    with pytest.raises(pb.DataError, match="'years' must be above zero"):
        post.predict(frame.assign(years=0.0))


@pytest.mark.parametrize("method", [QUICK["mclmc"], pb.TableEnsemble(steps=150, size=1)])
def test_the_table_model_takes_an_exposure_and_a_weight(method):
    frame, y, means = claims(400)
    frame["w"], y = np.where(y.index < 100, 0.0, 700.0), y.where(y.index >= 100, 0)
    table = pb.Preprocessing.learn(frame, y, "regression", exposure="years", weight="w")
    post = pb.fit(pb.table_model(frame, table), (frame, y), method, preprocessing=table)
    predicted = post.predict(frame.drop(columns="w")).mean.numpy()
    assert np.abs(np.log(predicted / means)).mean() < 0.17
    doubled = post.predict(frame.assign(years=2 * frame["years"])).mean
    np.testing.assert_allclose(doubled, 2 * predicted, rtol=1e-4)


@pytest.mark.parametrize(
    ("likelihood", "y", "weights", "message"),
    [
        (pb.Gaussian(), [1, 2, 3], [1, -1, 1], "-1 in row 1"),
        (pb.Gaussian(), [1, 2, 3], [1, 1], "each of the 3 rows"),
        (pb.Gaussian(), [1, 2, 3], [0.2, 0.3, 0.5], "divide them by their mean"),
        (pb.Censored(pb.Gaussian()), [1, 2, 3], None, r"shape \(N, 2\)"),
        (pb.Censored(pb.Gaussian()), [[1, 1], [5, 0], [3, 1]], None, r"row 1.*\(time, inf\)"),
        (pb.Censored(pb.Gaussian(), upper=0), [1, 2, 3], None, "same side"),
    ],
)
def test_bad_annotations_are_named(likelihood, y, weights, message):
    with pytest.raises(pb.DataError, match=message):
        fit_line(likelihood, (torch.randn(3, 2), np.array(y, float)), sample_weight=weights)


def test_weights_follow_a_tables_index():
    random, x, f = line(50)
    frame = pd.DataFrame(x, index=np.arange(50) + 100)
    y = pd.Series(f + random.normal(size=50), frame.index)
    weights = (y > 0) + 0.1
    posts = [
        fit_line(pb.Gaussian(1.0), (frame, y), pb.MAP(epochs=50), sample_weight=w)
        for w in (weights, weights[::-1])
    ]
    assert posts[0].predict(frame).mean.equal(posts[1].predict(frame).mean)
