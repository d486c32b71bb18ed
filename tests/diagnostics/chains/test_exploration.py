import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import pyrobnn as pb
from pyrobnn.diagnostics.scores import metrics
from pyrobnn.posterior import ClassificationPrediction
from tests.diagnostics.pages import Page
from tests.problems import classification, regression, small_net

SHORT = {"num_samples": 6, "num_chains": 2, "warmup_steps": 1, "steps_per_sample": 5}


def sampled(prior, method=pb.SGHMC):
    model = pb.BNN(small_net(3).double(), prior, likelihood=pb.Categorical())
    return pb.fit(model, classification(), method(**SHORT))


def new_rows(count):
    """Rows that do not start with the training rows, as `classification(count)` does."""
    return tuple(part[32:] for part in classification(32 + count))


def ambiguity(logits, y):
    """The definition, with labels, for (draws, rows, classes)."""
    alone = torch.stack([cross_entropy(one, y) for one in logits]).mean()
    return float(alone - cross_entropy(logits.mean(0), y))


def test_ambiguity_is_its_definition_for_chains_and_ensembles():
    x, y = new_rows(200)  # more rows than one chunk of `collect`
    chains = sampled(pb.Expanded(), pb.PXSGHMC)
    members = pb.fit(chains.model, classification(), pb.Ensemble(method=pb.MAP(epochs=5), size=3))
    for post in (chains, members):
        expected = ambiguity(post.predictive_draws(x).outputs.flatten(0, 1), y)
        assert expected > 1e-4
        assert pb.diagnostics.evaluate(post, (x, y))["ambiguity"] == pytest.approx(expected)
        stats = pb.diagnostics.to_arviz(post, (x, y)).sample_stats
        assert float(stats["ambiguity"].mean()) == pytest.approx(expected)


def test_identical_draws_have_no_ambiguity():
    logits = torch.randn(1, 7, 4, dtype=torch.float64) + torch.randn(5, 7, 1, dtype=torch.float64)
    assert ClassificationPrediction.from_logits(logits).ambiguity.abs().max() < 1e-12


def test_regression_ambiguity_is_the_variance_of_the_means():
    data = regression()
    post = pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), data, pb.SGHMC(**SHORT))
    found = float(pb.diagnostics.to_arviz(post, data).sample_stats["ambiguity"].mean())
    expected = float(post.predict(data[0]).epistemic_std.square().mean())
    assert found == pytest.approx(expected, rel=1e-4)


def test_auroc_counts_pairs():
    inside, outside = np.random.default_rng(0).integers(0, [[6], [8]], (2, 40)).astype(float)
    wins = [(out > one) + (out == one) / 2 for one in inside for out in outside]
    assert metrics.auroc(inside, outside) == pytest.approx(np.mean(wins))


@pytest.mark.parametrize("prior", [pb.Expanded(), pb.Hierarchical()], ids=["merged", "assembled"])
def test_weight_statistics_are_those_of_the_networks(prior, tmp_path):
    net = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Flatten(), nn.Linear(6, 8)).double()
    data = torch.randn(20, 2, 3), torch.randint(8, (20,))
    post = pb.fit(pb.BNN(net, prior, likelihood=pb.Categorical()), data, pb.SGHMC(**SHORT))
    exported = pb.diagnostics.to_arviz(post, data)
    exported.to_netcdf(str(tmp_path / "post.nc"))
    stats = {name: value.to_numpy() for name, value in exported.sample_stats.data_vars.items()}
    weights = post.model.weights(post.draws)

    flat = torch.cat([weight.flatten(2) for weight in weights.values()], 2)
    steps = flat.diff(dim=1).norm(dim=2)
    np.testing.assert_allclose(stats["distance"][:, 1:], steps)
    np.testing.assert_allclose(stats["relative_distance"][:, 1:], steps / flat[:, :-1].norm(dim=2))
    assert np.isnan(stats["distance"][:, 0]).all()
    for layer in "02":
        values = torch.linalg.svdvals(weights[f"{layer}.weight"].flatten(3))
        np.testing.assert_allclose(stats[f"largest_singular_value.{layer}"], values[..., 0])
        np.testing.assert_allclose(stats[f"smallest_singular_value.{layer}"], values[..., -1], 1e-5)
    probs = post.predictive_draws(data[0]).outputs[1, :4].softmax(-1).mean(0)
    assert stats["running_nll"][1, 3] == pytest.approx(cross_entropy(probs.log(), data[1]).item())
    assert stats["kinetic_temperature"].shape == (2, 6)


def test_the_report_shows_exploration(tmp_path):
    posts = {"px": sampled(pb.Expanded(), pb.PXSGHMC)}
    data = new_rows(40)
    page = Page(pb.diagnostics.report(posts, data, tmp_path / "report.html").path)
    assert "Exploration" in page.headings
    assert f"{pb.diagnostics.evaluate(posts['px'], data)['ambiguity']:.3f}" in page.text
    assert {"0", "2"} <= set(page.pictures["Extreme singular values of each layer"])
    assert "NLL against the number of draws" in page.pictures
