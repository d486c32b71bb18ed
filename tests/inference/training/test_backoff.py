"""A rate that is left out never ends in a divergence, and targets need no noise."""

import math
from dataclasses import replace

import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyrobnn as pb


class Logarithm(nn.Module):
    """Its output is NaN once the bias falls by 0.01, which is half of Adam's usual first step."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        nn.init.zeros_(self.layer.weight), nn.init.zeros_(self.layer.bias)

    def forward(self, x):
        return (1 + 100 * self.layer(x)).log()


def fit_logarithm(method, target=-0.3):
    model = pb.BNN(Logarithm(), pb.Isotropic(0.01), likelihood=pb.Gaussian(0.1))
    return pb.fit(model, (torch.zeros(40, 1), torch.full((40,), target)), method)


SHORT = pb.MAP(epochs=100)


@pytest.mark.filterwarnings("ignore:Encountered NaN")  # Pyro's, in the attempt that diverges
@pytest.mark.parametrize(
    "method",
    [
        SHORT,
        pb.Laplace(training=SHORT),
        pb.SWAG(epochs=4, training=SHORT),
        pb.Ensemble(method=SHORT, size=1),
        pb.VI(epochs=100),
        pb.VI(guide=AutoNormal, epochs=60, init_scale=1e-4),
    ],
    ids=["map", "laplace", "swag", "ensemble", "vi", "traced vi"],
)
def test_a_rate_left_out_backs_off_and_the_record_says_so(method):
    post = fit_logarithm(method)
    assert post.predict([[0.0]]).mean.item() == pytest.approx(-0.3, abs=0.05)
    assert any("at lr=0.02, so it backed off to lr=" in note for note in post.record.notes)


@pytest.mark.parametrize("method", [SHORT, pb.VI(epochs=100)], ids=["map", "vi"])
def test_a_given_rate_is_never_changed_and_the_recorded_one_repeats_the_fit(method):
    with pytest.raises(pb.DivergenceError, match=r"at lr=0\.02\. Lower lr"):
        fit_logarithm(replace(method, lr=0.02))
    post = fit_logarithm(method)
    again = fit_logarithm(replace(method, lr=post.record.settings["lr"]))
    torch.testing.assert_close(again.start(0), post.start(0), rtol=0, atol=0)


def test_a_gradient_that_no_rate_mends_is_named():
    class Root(Logarithm):
        def forward(self, x):
            return self.layer(x).abs().sqrt()

    model = pb.BNN(Root(), likelihood=pb.Gaussian(0.1))
    with pytest.raises(pb.DivergenceError, match="the rate is not the cause"):
        pb.fit(model, (torch.ones(8, 1), torch.ones(8)), SHORT)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_laplace_fits_an_exact_plane_with_a_noise_that_follows_the_dtype(dtype):
    x = torch.randn(400, 2, dtype=dtype)
    y = 2 * x[:, 0] - x[:, 1]
    model = pb.BNN(nn.Linear(2, 1).to(dtype), likelihood=pb.Gaussian())
    prediction = pb.fit(model, (x[:200], y[:200]), pb.Laplace()).predict(x[200:])
    floor = torch.finfo(dtype).eps ** (2 / 3) * math.sqrt(5)
    assert ((prediction.mean - y[200:]).abs() < prediction.std).all()
    assert floor / 2 < prediction.std.min() and prediction.std.max() < 100 * floor


def test_swag_backs_off_on_a_noisy_sine():
    torch.manual_seed(1)
    x = torch.randn(60, 3)
    y = x[:, 0].sin() + 0.1 * torch.randn(60)
    net = nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 1))
    post = pb.fit(pb.BNN(net, likelihood=pb.Gaussian()), (x, y), pb.SWAG())
    assert (post.predict(x).mean - x[:, 0].sin()).square().mean().sqrt() < 0.15


def test_validation_rows_raise_a_noise_however_far_it_had_collapsed():
    net, x = nn.Linear(3, 1), torch.randn(600, 3)
    y = net(x).detach() + 0.5 * torch.randn(600, 1) * (torch.arange(600) >= 100)[:, None]
    model = pb.BNN(net, likelihood=pb.Gaussian())
    post = pb.fit(
        model, (x[:100], y[:100]), pb.Laplace(), pretrained=True, valid=(x[100:], y[100:])
    )
    assert post.predict(x).std.mean().item() == pytest.approx(0.5, rel=0.1)
