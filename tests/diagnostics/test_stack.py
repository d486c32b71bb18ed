import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, optimize, stats

import pyrobnn as pb
from pyrobnn.diagnostics.guarantees.conformal import conformalize
from pyrobnn.diagnostics.stacking import stack
from pyrobnn.posterior.forms.stacked import StackedPosterior
from pyrobnn.posterior.shares import best_shares
from tests import problems
from tests.diagnostics import linear
from tests.diagnostics.pages import Page

TRAIN, HELD = linear.regression_rows(30, 0), linear.regression_rows(60, 1)


def level(value, noise=0.5):
    """A posterior that predicts N(value, noise²) everywhere."""
    draws = torch.tensor([[[0.0, 0.0, value]]], dtype=torch.float64)
    return linear.regression_posterior(TRAIN, draws, noise=noise, method="map")


def test_the_shares_are_those_that_made_the_data():
    x = linear.regression_rows(400, 1)[0]
    y = torch.tensor([-4.0] * 100 + [4.0] * 300) + 0.5 * torch.randn(400)
    stacked = stack({"low": level(-4), "high": level(4), "neither": level(0)}, (x, y))
    assert stacked.shares == pytest.approx({"low": 0.25, "high": 0.75, "neither": 0})
    assert list(stacked.members) == ["low", "high"]
    assert "high     75.0%  map" in repr(stacked)
    assert (stacked.sample_functions(x[:1], 40) > 0).sum() == 30
    assert (stacked.sample(40)["bias"] > 0).sum() == 30
    single = [float(stacked.weights(1, seed=seed)[0]["bias"]) > 0 for seed in range(100)]
    assert np.mean(single) == pytest.approx(0.75, abs=0.12)


def test_the_shares_meet_the_conditions_of_an_optimum():
    rng = np.random.default_rng(0)
    for spread in (0.01, 1, 300):
        scores = spread * rng.normal(size=(50, 6)) - 1e4 * rng.random((50, 1))
        scores[0, 1:] = -np.inf
        density = np.exp(scores - scores.max(1, keepdims=True))
        slopes = (density / (density @ best_shares(scores))[:, None]).mean(0)
        assert slopes.max() < 1 + 1e-4  # this bounds the gap to the best mean log score


def test_a_mixture_of_families_matches_scipy():
    x, y = HELD[0][:2], HELD[1][:2]
    heavy = level(2.0)
    heavy.model = heavy.model.replace(likelihood=pb.StudentT(df=4.0, scale=1.0))
    stacked = StackedPosterior({"n": level(0.0), "t": heavy}, {"n": 0.7, "t": 0.3})
    parts, prediction = ((0.7, stats.norm(0, 0.5)), (0.3, stats.t(4, 2, 1))), stacked.predict(x)

    def cdf(value):
        return sum(share * part.cdf(value) for share, part in parts)

    np.testing.assert_allclose(prediction.log_prob(y).exp(), sum(s * p.pdf(y) for s, p in parts))
    np.testing.assert_allclose(prediction.mean, 0.6)
    np.testing.assert_allclose(prediction.epistemic_std**2, 0.7 * 0.3 * 4)
    np.testing.assert_allclose(prediction.std**2, 0.7 * 0.25 + 0.3 * 2 + 0.84)
    for end, q in zip(prediction.interval(0.9), (0.05, 0.95), strict=True):
        np.testing.assert_allclose(end, optimize.brentq(lambda t, q=q: cdf(t) - q, -9, 9))
    below = integrate.quad(lambda t: cdf(t) ** 2, -np.inf, y[0])[0]
    above = integrate.quad(lambda t: (1 - cdf(t)) ** 2, y[0], np.inf)[0]
    assert prediction.crps(y)[0] == pytest.approx(below + above, rel=1e-3)
    draws = stacked.predictive_draws(x, num_samples=200)
    np.testing.assert_allclose(draws.log_prob(y)[0].exp().mean(0), prediction.log_prob(y).exp())
    assert stats.kstest(draws.sample()[0, :, 0], cdf).pvalue > 0.01


def test_classifiers_mix_by_their_shares():
    train, held = linear.classification_rows(10, 0), linear.classification_rows(200, 1)
    posts = {str(k): linear.classification_posterior(train, sharpness=k) for k in (0.5, 4.0)}
    stacked = stack(posts, held)
    parts = [(stacked.shares[name], post.predict(held[0])) for name, post in posts.items()]
    prediction = stacked.predict(held[0])
    assert 0.1 < parts[0][0] < 0.45
    torch.testing.assert_close(prediction.probs, sum(s * part.probs for s, part in parts))
    noise = sum(s * (part.entropy - part.mutual_information) for s, part in parts)
    torch.testing.assert_close(prediction.mutual_information, prediction.entropy - noise)


def test_unlike_members_save_load_and_get_a_report(tmp_path):
    x, y = problems.regression(90)
    x, y = pd.DataFrame(x.numpy(), columns=list("abc")), pd.Series(100 + 10 * y.numpy())
    y[30] += 200  # which only the member with heavy tails explains, so that both get a share
    own, train = problems.small_net(inputs=2).double(), (x[:30], y[:30])
    members = {
        "laplace": (pb.MLP(3, 1, hidden=[4]), pb.Isotropic(), pb.Gaussian(), "abc"),
        "sghmc": (own, pb.Hierarchical(), pb.StudentT(), "ab"),
    }
    posts = {
        name: pb.fit(
            pb.BNN(net, prior, likelihood=likelihood),
            train,
            problems.QUICK[name],
            preprocessing=pb.Preprocessing.learn(x[:30][list(columns)], y[:30], "regression"),
        )
        for name, (net, prior, likelihood, columns) in members.items()
    }
    stacked, test = stack(posts, (x[30:60], y[30:60])), (x[60:], y[60:])
    assert len(stacked.members) == 2
    stacked.save(tmp_path / "stack.safetensors")
    loaded = pb.load(tmp_path / "stack.safetensors", {"sghmc": own})
    assert torch.equal(problems.summary(loaded.predict(x)), problems.summary(stacked.predict(x)))
    assert (loaded.shares, loaded.record) == (stacked.shares, stacked.record)
    with pytest.raises(pb.FormatError, match="member 'sghmc'"):
        pb.load(tmp_path / "stack.safetensors")
    with pytest.raises(pb.IncompatibleError, match="differ in network"):
        loaded.weights(2)
    for seen in (train, (x[30:60], y[30:60])):
        with pytest.raises(pb.DataError, match="was fitted to"):
            conformalize(loaded, seen)
    page = Page(pb.diagnostics.report({"both": loaded}, test, tmp_path / "report.html").path)
    assert "Stack of posteriors" in page.text


def test_what_cannot_be_stacked_is_refused():
    with pytest.raises(pb.DataError, match="rows that 'a' was fitted to"):
        stack({"a": level(0), "b": level(1)}, TRAIN)
    counts = level(0)
    counts.model = counts.model.replace(likelihood=pb.Poisson())
    with pytest.raises(pb.IncompatibleError, match=r"'a' and 'b'.*counts"):
        stack({"a": level(0), "b": counts}, (HELD[0], torch.ones(60)))
    with pytest.warns(pb.PyroBNNWarning, match="5 rows are few"):
        stack({"a": level(0), "b": level(1)}, (HELD[0][:5], HELD[1][:5]))
