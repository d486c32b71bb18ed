"""Whole fits under the likelihoods that are not normal, against exact posteriors."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

import pyrobnn as pb
from pyrobnn.diagnostics.scores.evaluation import score
from tests.likelihoods import NegativeBinomial, case, counts
from tests.problems import QUICK, regression, small_net, summary
from tests.zoo import Wired

MODE = pb.MAP(epochs=150, lr=0.1)
METHODS = {
    "laplace": pb.Laplace(training=MODE),
    "diffusion": pb.LaplaceDiffusion(num_samples=150, num_steps=1, training=MODE),
    "vi": pb.VI(epochs=600, lr=0.05, init_scale=0.05),
    "sghmc": pb.SGHMC(
        num_samples=60,
        num_chains=8,
        warmup_steps=10,
        steps_per_sample=5,
        step_size=0.025,
        friction=12,
    ),
}
# A likelihood, and SciPy's distribution at the output f.
LINES = {
    "poisson": (pb.Poisson(), lambda f: stats.poisson(np.exp(f))),
    "student": (pb.StudentT(3, 0.5), lambda f: stats.t(3, f, 0.5)),
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", LINES)
def test_one_weight_has_the_posterior_of_quadrature(name, method):
    likelihood, given = LINES[name]
    x = np.linspace(-1, 1, 300)
    y, weights = given(0.8 * x).rvs(random_state=0), np.linspace(0, 2, 401)
    found = given(weights[:, None] * x)
    log_joint = (found.logpmf if name == "poisson" else found.logpdf)(y).sum(1)
    log_joint += stats.norm.logpdf(weights)
    exact, means = np.exp(log_joint - np.logaddexp.reduce(log_joint)), given(weights).mean()
    spread = np.sqrt(exact @ (means - exact @ means) ** 2)

    model = pb.BNN(nn.Linear(1, 1, bias=False).double(), pb.Isotropic(1.0), likelihood=likelihood)
    post = pb.fit(model, (x[:, None], y), METHODS[method])
    prediction = post.predict([[1.0]], num_samples=400)
    assert prediction.mean.item() == pytest.approx(exact @ means, abs=0.3 * spread)
    assert prediction.epistemic_std.item() == pytest.approx(spread, rel=0.2)
    if method == "laplace":
        evidence = np.logaddexp.reduce(log_joint) + np.log(0.005)
        assert post.log_evidence == pytest.approx(evidence, abs=0.1)


def test_chains_reach_large_counts_from_a_cold_start():
    x = torch.randn(100, 1)
    y = torch.poisson((7 + x / 2).exp())
    method = pb.SGHMC(num_chains=1, num_samples=10, warmup_steps=10, steps_per_sample=10)
    post = pb.fit(pb.BNN(nn.Linear(1, 1), likelihood=pb.Poisson()), (x, y), method)
    assert post.predict([[0.0]]).mean.item() == pytest.approx(np.exp(7), rel=0.015)
    assert not post.sample_stats["diverging"].any()


def test_outliers_move_neither_the_line_nor_the_scale():
    x = torch.randn(300, 1)
    y = x + 0.1 * torch.randn(300, 1)
    y[:15] += 30
    post = pb.fit(pb.BNN(nn.Linear(1, 1), likelihood=pb.StudentT()), (x, y), METHODS["laplace"])
    assert post.predict([[0.0], [1.0]]).mean.flatten().tolist() == pytest.approx([0, 1], abs=0.03)
    assert post.record.learned["noise_scale"] == pytest.approx([0.1], rel=0.15)


def test_a_noise_that_varies_is_found_in_the_targets_units():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"size": random.normal(size=1000), "loud": np.arange(1000) % 2})
    y = 5000 + 100 * x["size"] + (20 + 40 * x["loud"]) * random.normal(size=1000)
    model = pb.BNN(nn.Linear(2, 2), pb.Isotropic(10.0), likelihood=pb.Heteroscedastic())
    columns = pb.Preprocessing.learn(x, y, "regression")
    post = pb.fit(
        model, (x, y), pb.Laplace(training=pb.MAP(epochs=300, lr=0.2)), preprocessing=columns
    )
    new = pd.DataFrame({"size": [1.0, 1.0], "loud": [0, 1]})
    prediction = post.predict(new)
    assert prediction.aleatoric_std.tolist() == pytest.approx([20, 60], rel=0.1)
    assert prediction.mean.tolist() == pytest.approx([5100, 5100], abs=8)
    mean, covariance = post.joint(new)
    assert torch.allclose(mean[:, 0], prediction.mean)
    assert torch.allclose(covariance.diagonal()[::2].sqrt(), prediction.epistemic_std, rtol=1e-3)


def test_a_tables_counts_are_not_standardised_and_a_given_scale_is():
    x, y = counts()
    x, y = pd.DataFrame(x.numpy(), columns=list("abc")), pd.Series(y.numpy(), name="y")
    columns, net = pb.Preprocessing.learn(x, y, "regression"), small_net()
    for likelihood in (pb.Poisson(), NegativeBinomial()):
        model = pb.BNN(net, likelihood=likelihood)
        table = pb.fit(model, (x, y), QUICK["map"], preprocessing=columns).predict(x)
        arrays = pb.fit(model, (columns.inputs(x), y), QUICK["map"]).predict(columns.inputs(x))
        assert torch.allclose(table.log_prob(y).float(), arrays.log_prob(y))
    model = pb.BNN(net, likelihood=pb.StudentT(4, 5.0))
    post = pb.fit(model, (x, 100 * y), QUICK["map"], preprocessing=columns)
    assert post.predict(x).aleatoric_std[0].item() == pytest.approx(5 * 2**0.5)


def test_true_counts_have_uniform_ranks():
    net, x = nn.Linear(1, 1), torch.randn(3000, 1)
    y = torch.poisson(net(x).exp()).detach()
    post = pb.fit(pb.BNN(net, likelihood=pb.Poisson()), (x, y), pb.MAP(), pretrained=True)
    scores = score(post.predict(x), y)
    assert stats.kstest(scores.ranks, "uniform").pvalue > 0.01
    assert scores.summary["coverage"] > 0.9


def test_arviz_gets_each_draws_own_density_and_counts():
    net, likelihood, (x, y) = case("Your own, with a learned parameter")
    post = pb.fit(pb.BNN(net, likelihood=likelihood), (x, y), QUICK["sghmc"])
    draws, data = post.predictive_draws(x), pb.diagnostics.to_arviz(post, (x, y))
    size = draws.values["dispersion"].double()
    expected = stats.nbinom(size, size / (size + draws.outputs)).logpmf(y)
    assert np.allclose(data["log_likelihood"]["y"], expected, rtol=1e-4)
    assert data["posterior_predictive"]["y"].dtype.kind == "i"
    assert data["posterior"]["dispersion"].shape == (2, 4, 1)


@pytest.mark.parametrize(
    "method",
    [pb.Laplace(), pb.Laplace(structure="diag"), pb.LaplaceDiffusion(num_samples=2, num_steps=1)],
    ids=["full", "diag", "diffusion"],
)
def test_ignored_positions_are_as_good_as_absent(method):
    net, x = small_net(3).double(), torch.randn(20, 4, 3).double()
    y = net(x).detach().argmax(-1).masked_fill(torch.rand(20, 4) < 0.5, -100)
    padded, plain = (x, y), (x[y >= 0], y[y >= 0])
    posts = [
        pb.fit(pb.BNN(net, likelihood=likelihood), data, method, pretrained=True)
        for likelihood, data in (
            (pb.Categorical(ignore_index=-100), padded),
            (pb.Categorical(), plain),
        )
    ]
    first, second = (post.record.learned for post in posts)
    for key in first.keys() & {"prior_scale", "curvature_factor", "spectrum"}:
        assert first[key] == pytest.approx(second[key], rel=0.02)
    if method.name == "laplace":
        assert posts[0].log_evidence == pytest.approx(posts[1].log_evidence, rel=1e-3)
        first, second = map(pb.diagnostics.evaluate, posts, (padded, plain))
        assert first.pop("nll") * 20 == pytest.approx(second.pop("nll") * len(plain[1]), rel=0.01)
        assert first == pytest.approx(second, abs=0.01)


def test_batches_of_unequal_length_keep_means_and_noise_terms_apart():
    net, likelihood = nn.Linear(3, 2), pb.Heteroscedastic()
    rows = [(torch.randn(length, 3), torch.randn(length)) for length in (2, 5, 3)]

    def cut_to_shortest(batch):
        length = min(len(y) for _, y in batch)
        return default_collate([(x[:length], y[:length]) for x, y in batch])

    loader = DataLoader(rows, collate_fn=cut_to_shortest)
    post = pb.fit(pb.BNN(net, likelihood=likelihood), loader, pb.MAP(), pretrained=True)
    whole = tuple(map(torch.cat, zip(*rows, strict=True)))
    expected = pb.fit(pb.BNN(net, likelihood=likelihood), whole, pb.MAP(), pretrained=True)
    assert torch.allclose(
        summary(post.predict(whole[0][None])), summary(expected.predict(whole[0]))
    )


def test_predict_names_the_row_of_an_id_out_of_range():
    net = Wired(lambda m, x: m.words(x).mean(1), words=nn.Embedding(7, 1))
    x = torch.randint(7, (30, 3))
    post = pb.fit(pb.BNN(net, likelihood=pb.Gaussian()), (x, regression()[1]), QUICK["map"])
    with pytest.raises(pb.DataError, match=r"row 30 .* id 7 "):
        post.predict(F.pad(x, (0, 0, 0, 1), value=7))


def test_a_subclass_that_keeps_its_parents_gradient_is_refused():
    @dataclass(frozen=True)
    class Softened(pb.Categorical):
        def logits(self, output):
            return output / 4

    data = torch.eye(3), torch.arange(3)
    with pytest.raises(pb.IncompatibleError, match="`gradient`"):
        pb.fit(pb.BNN(nn.Linear(3, 3), likelihood=Softened()), data, pb.MAP(epochs=1))


def test_a_grid_too_coarse_for_the_noise_is_refined():
    from scipy import stats

    net, x = torch.nn.Linear(1, 1).double(), torch.tensor([[0.0], [1.0]]).double()
    net.weight.data.fill_(0), net.bias.data.fill_(9.0)
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Poisson())
    y = torch.tensor([8103.0, 8103.0]).double()
    post = pb.fit(model, (x[:1], y[:1]), pb.Laplace(), pretrained=True)
    # The count pins the log rate down, so its mass is the log rate's density over the count.
    expected = stats.norm.logpdf(0) - torch.log(y[1])
    assert float(post.predict(x).log_prob(y)[1]) == pytest.approx(float(expected), abs=0.01)
