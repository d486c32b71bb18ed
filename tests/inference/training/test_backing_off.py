"""Samplers and walks whose step or rank is left out go on where they become unstable."""

import pytest
import torch
from torch import nn

import pyrobnn as pb

CHAINS = {"num_chains": 32, "num_samples": 2, "warmup_steps": 6, "steps_per_sample": 100}


def standard(values):
    return (values - values.mean(0)) / values.std(0)


def prices():
    area = 50 + 150 * torch.rand(200, 1)
    return standard(area), standard(15 * area[:, 0] ** 2 + 2000 * torch.randn(200))


def clean_rows_three_times():
    x = torch.randn(60, 3).repeat(3, 1)
    return x, standard(x @ torch.tensor([1.0, 2.0, -1.0]))


def rmse(post, x, y):
    return float((post.predict(x).mean - y).square().mean().sqrt())


@pytest.mark.parametrize("make", [prices, clean_rows_three_times])
def test_sghmc_fits_targets_with_little_or_no_noise(make):
    x, y = make()
    model = pb.BNN(pb.MLP(x.shape[1], 1, hidden=[8]), likelihood=pb.Gaussian())
    post = pb.fit(model, (x, y), pb.SGHMC(**CHAINS))
    assert rmse(post, x, y) < 0.03
    assert post.predict(x).std.max() < 0.1
    assert any("chains became unstable" in note for note in post.record.notes)


def test_a_noise_scale_is_not_thrown_far_up_by_three_rows():
    model = pb.BNN(pb.MLP(2, 1, hidden=[16]), likelihood=pb.Gaussian())
    method = pb.SGHMC(num_chains=8, num_samples=30, warmup_steps=4, steps_per_sample=30)
    post = pb.fit(model, (torch.randn(3, 2), torch.randn(3)), method)
    assert post.draws["noise_scale"].max() < 200  # the prior alone has 0.1% above this


def test_on_minibatches_the_noise_scale_reaches_its_level():
    x = torch.randn(500, 2)
    y = 2 * x[:, 0] - x[:, 1] + 0.02 * torch.randn(500)
    method = pb.SGHMC(num_chains=2, num_samples=20, warmup_steps=10, batch_size=128)
    post = pb.fit(pb.BNN(nn.Linear(2, 1), likelihood=pb.Gaussian()), (x, y), method)
    assert float(post.draws["noise_scale"].mean()) == pytest.approx(0.02, rel=0.25)


def test_nuts_follows_a_noise_that_falls_after_its_warm_up():
    x = torch.randn(200, 2)
    model, y = pb.BNN(nn.Linear(2, 1), likelihood=pb.Gaussian()), 2 * x[:, 0] - x[:, 1]
    method = pb.NUTS(num_chains=1, num_samples=40, warmup_steps=40, max_tree_depth=5)
    post = pb.fit(model, (x, y), method)
    assert rmse(post, x, y) < 0.01
    assert "shortened" in post.record.notes[-1]
    assert post.sample_stats["diverging"].double().mean() < 0.25


@pytest.mark.parametrize(
    "method",
    [
        pb.SGHMC(num_chains=1, num_samples=10, warmup_steps=10, steps_per_sample=20),
        pb.NUTS(num_chains=1, num_samples=10, warmup_steps=25, max_tree_depth=4),
    ],
    ids=["sghmc", "nuts"],
)
def test_a_start_that_overflows_is_shrunk(method):
    x, net = 500 * torch.randn(100, 1), nn.Linear(1, 1, bias=False)
    net.weight.data.fill_(0.5)
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Poisson())
    post = pb.fit(model, (x, torch.poisson((x[:, 0] / 500).exp())), method)
    assert float(post.draws["weight"].mean()) == pytest.approx(1 / 500, rel=0.2)
    assert any("overflowed" in note for note in post.record.notes)


def test_a_walk_that_underfits_is_taken_again(monkeypatch):
    x = torch.linspace(0, 1, 50)[:, None]
    net = pb.MLP(1, 1, hidden=[10, 10], activation="tanh")
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Gaussian(0.01))
    # As if the trials at the mode had passed a rank that is too high further out.
    monkeypatch.setattr("pyrobnn.inference.laplace.diffusion.kernel.fitting_rank", lambda *_: 20)
    method = pb.LaplaceDiffusion(num_samples=4, num_steps=2)
    post = pb.fit(model, (x, net(x).detach()), method, pretrained=True)
    assert "walks underfitted" in post.record.notes[-1]
    assert rmse(post, x, net(x).detach()) < 0.01
