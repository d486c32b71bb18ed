"""The state dicts of a Laplace posterior are networks that score about as `predict` does."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.func import functional_call

import pyrobnn as pb
from tests.problems import classification, regression, small_net


def outputs(post, net, x, count=20):
    return torch.stack([functional_call(net, state, x) for state in post.weights(count)])


@pytest.mark.parametrize("structure", ["kron", "lowrank"])
def test_networks_on_a_noisy_sine_fit_and_still_differ(structure, tmp_path):
    x = 4 * torch.rand(700, 1) - 2
    y = (2 * x).sin() + 0.1 * torch.randn(700, 1)
    net = pb.MLP(1, 1, hidden=[32, 32], activation="tanh")
    method = pb.Laplace(structure=structure, training=pb.MAP(epochs=400))
    post = pb.fit(pb.BNN(net, likelihood=pb.Gaussian()), (x[:200], y[:200]), method)
    post.save(tmp_path / "post")
    drawn, prediction = outputs(pb.load(tmp_path / "post"), net, x[200:]), post.predict(x[200:])
    errors = (drawn - y[200:]).square().mean((1, 2)).sqrt()
    assert errors.max() < 1.3 * (prediction.mean - y[200:]).square().mean().sqrt()
    assert drawn.std(0).mean() > prediction.epistemic_std.mean() / 3

    post.record = replace(post.record, fitting_temperature=None)
    with pytest.raises(pb.IncompatibleError, match="LaplaceDiffusion"):
        post.weights(1)


@pytest.mark.parametrize(
    "method",
    [
        pb.Laplace(logit_scale=3.0, training=pb.MAP(epochs=100)),
        pb.MAP(logit_scale=3.0, epochs=100),
        pb.Ensemble(method=pb.MAP(logit_scale=3.0, epochs=100), size=2),
    ],
    ids=["laplace", "map", "ensemble"],
)
def test_networks_have_the_logit_scale(method):
    net, (x, y) = small_net(3), classification(200)
    model = pb.BNN(net, pb.Isotropic(0.15), likelihood=pb.Categorical())
    post = pb.fit(model, (x, y), method)
    averaged = outputs(post, net, x, 200).softmax(-1).mean(0)
    assert (averaged - post.predict(x).probs).abs().mean() < 0.02


@pytest.mark.parametrize("case", ["last layer", "linear", "sampled"])
def test_draws_that_are_right_stay_the_gaussians_own(case):
    net, prior, likelihood, data = small_net(3), pb.LastLayer(), pb.Categorical(), classification()
    method = pb.Laplace()
    if case == "linear":
        net, prior, likelihood, data = nn.Linear(3, 1), pb.Isotropic(), pb.Gaussian(), regression()
    elif case == "sampled":
        prior, method = pb.Isotropic(0.3), pb.Laplace(predictive="sampled")
    post = pb.fit(pb.BNN(net, prior, likelihood=likelihood), data, method, pretrained=True)
    states = post.weights(3)
    for name, drawn in post.model.weights(post.sample(3)).items():
        assert torch.stack([state[name] for state in states]).equal(drawn)
