"""Data in raw units fit as standardised data do, and everything comes back in raw units."""

import math
from dataclasses import dataclass

import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrobnn as pb
from tests.zoo import Wired

# A given number of epochs runs to the end, also where the targets have no noise.
pytestmark = pytest.mark.filterwarnings("ignore:The noise was estimated on rows")

QUICK = pb.MAP(epochs=300)
LAPLACE = pb.Laplace(training=QUICK)
SAMPLER = pb.SGHMC(num_samples=10, num_chains=2, warmup_steps=10, steps_per_sample=20)


def mlp(inputs=1, outputs=1):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Tanh(), nn.Linear(16, outputs))


def houses(rows=200):
    area = 50 + 150 * torch.rand(rows, 1, dtype=torch.float64)
    return area, 3000 * area[:, 0] + 20_000 * torch.randn(rows, dtype=torch.float64)


def fitted(net, data, method, prior=None, likelihood=None, **options):
    model = pb.BNN(net, prior or pb.Isotropic(), likelihood=likelihood or pb.Gaussian())
    return pb.fit(model, data, method, progress=False, **options)


def rmse(prediction, y):
    return float((prediction - y).square().mean().sqrt())


@pytest.mark.parametrize(
    "method",
    [
        QUICK,
        LAPLACE,
        SAMPLER,
        pb.VI(),
        pb.Ensemble(method=QUICK, size=2),
        pb.NUTS(num_samples=10, num_chains=1, warmup_steps=20, max_tree_depth=4),
    ],
    ids=lambda method: method.name,
)
def test_prices_from_areas(method, tmp_path):
    net, (x, y) = mlp(), houses(1000)
    post = fitted(net, houses(), method)
    prediction = post.predict(x)
    assert rmse(prediction.mean, y) < 24_000
    assert float(prediction.std.mean()) == pytest.approx(20_000, rel=0.25)
    assert pb.diagnostics.evaluate(post, (x, y))["rmse"] == pytest.approx(rmse(prediction.mean, y))
    post.save(tmp_path / "post.safetensors")
    assert pb.load(tmp_path / "post.safetensors", mlp()).predict(x).mean.equal(prediction.mean)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1e-9), (1e9, 1), (-3e12, 1e11)])
def test_the_fit_is_that_of_the_standardised_data(shift, scale):
    x = torch.randn(80, 2, dtype=torch.float64)
    y = x.sin() + 0.1 * torch.randn(80, 2)
    x, y = ((part - part.mean(0)) / part.std(0, correction=0) for part in (x, y))
    scales, net = scale * torch.tensor([1.0, 50.0]).double(), mlp(2, 2)
    raw = x * torch.tensor([1e-4, 300.0]) + torch.tensor([0.0, 2000.0])
    method = pb.Laplace(training=pb.MAP(epochs=60))
    post, unit = fitted(net, (raw, shift + scales * y), method), fitted(net, (x, y), method)
    found, expected = post.predict(raw), unit.predict(x)
    close = {"rtol": 0.01, "atol": 0.01, "check_dtype": False}
    torch.testing.assert_close((found.mean - shift) / scales, expected.mean, **close)
    torch.testing.assert_close(found.std / scales, expected.std, **close)
    noise = [torch.tensor(one.record.learned["noise_scale"]) for one in (post, unit)]
    torch.testing.assert_close(noise[0] / scales, noise[1], **close)
    volume = 80 * float(scales.log().sum())
    assert post.log_evidence + volume == pytest.approx(unit.log_evidence, abs=0.5)
    (mean, covariance), (_, unit_covariance) = post.joint(raw[:3]), unit.joint(x[:3])
    torch.testing.assert_close(mean, found.mean[:3], check_dtype=False, rtol=1e-5, atol=0)
    each = scales.repeat(3)
    torch.testing.assert_close(covariance / each.outer(each), unit_covariance, **close)


def sequences(rows):
    x = 290 + 10 * torch.randn(rows, 1, 1) + torch.randn(rows, 4, 1)
    return x, 50 * x.mean((1, 2))


def mixed(rows):
    ids, amount = torch.randint(3, (rows,)), 1e4 * torch.rand(rows, 1)
    return (ids, amount), amount[:, 0] + 3000 * ids


def series(rows):
    x = 1000 + 200 * torch.randn(rows, 1)
    return x, x[:, 0] + 0.05 * (x[:, 0] - 1000) + 40


def forces(m, x):
    return -torch.autograd.grad(m.body(x).sum(), x, create_graph=True)[0]


def two_heads(m, x):
    h = m.body(x).tanh()
    return torch.cat([m.second(h), m.first(h)], 1)


def wide(rows):
    x = houses(rows)[0]
    return x, torch.stack([3000 * x[:, 0], 1e-3 / x[:, 0]], 1)


def exact(rows):
    x = houses(rows)[0]
    return x, 3000 * x[:, 0]


NETWORKS = {
    "plain": (mlp, exact),
    "softplus": (lambda: nn.Sequential(mlp(), nn.Softplus()), exact),
    "exp": (lambda: Wired(lambda m, x: m.body(x.log()).exp(), body=mlp()), exact),
    "own units": (lambda: Wired(lambda m, x: m.body(x / 100) * 1e5 + 4e5, body=mlp()), exact),
    "no bias": (lambda: nn.Linear(1, 1, bias=False), exact),
    "batch norm": (lambda: nn.Sequential(nn.BatchNorm1d(1), mlp()), exact),
    "residual": (lambda: Wired(lambda m, x: x + m.body(x), body=mlp()), series),
    "forces": (lambda: Wired(forces, body=mlp()), lambda n: (x := torch.randn(n, 1), 500 * x)),
    "two heads": (
        lambda: Wired(two_heads, body=mlp(1, 4), first=nn.Linear(4, 1), second=nn.Linear(4, 1)),
        wide,
    ),
    "embedding": (
        lambda: Wired(
            lambda m, ids, x: m.body(torch.cat([m.table(ids), x], 1)),
            table=nn.Embedding(3, 2),
            body=mlp(3),
        ),
        mixed,
    ),
    "gru": (
        lambda: Wired(
            lambda m, x: m.head(m.gru(x)[0].mean(1)),
            gru=nn.GRU(1, 6, batch_first=True),
            head=nn.Linear(6, 1),
        ),
        sequences,
    ),
    "conv": (
        lambda: Wired(
            lambda m, x: m.body(x.mT).mean(2),
            body=nn.Sequential(nn.Conv1d(1, 4, 2), nn.Tanh(), nn.Conv1d(4, 1, 1)),
        ),
        sequences,
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_any_network_fits_raw_units_and_its_weights_load(name):
    build, make = NETWORKS[name]
    net, (x, y) = build().eval(), make(100)
    post = fitted(net, (x, y), QUICK)
    mean = post.predict(x).mean
    assert ((mean - y).square().mean(0).sqrt() < 0.1 * y.std(0)).all()
    net.load_state_dict(post.weights(1)[0])
    own = net(*x) if isinstance(x, tuple) else net(x.float().requires_grad_())
    assert ((own.reshape(mean.shape) - mean).abs() < 1e-3 * y.std(0)).all()


@pytest.mark.parametrize(
    "net",
    [
        Wired(lambda m, x: m.head(m.conv(x.mT).tanh().mean(2)), conv=nn.Conv1d(1, 4, 3, padding=1)),
        Wired(
            lambda m, x: m.head((x @ m.matrix).tanh().mean(1)), matrix=nn.Parameter(torch.eye(1, 4))
        ),
    ],
)
def test_weights_say_why_they_cannot_be_given(net):
    net.head, (x, y) = nn.Linear(4, 1), sequences(100)
    post = fitted(net, (x, y), QUICK)
    assert rmse(post.predict(x).mean, y) < 0.15 * y.std()
    with pytest.raises(pb.IncompatibleError, match="cannot be folded"):
        post.weights(1)
    assert rmse(post.sample_functions(x, 1)[0], y) < 0.15 * y.std()


def test_scales_that_are_given_keep_their_meaning():
    x, y = houses(50)
    post = fitted(mlp(), (x, y), LAPLACE, likelihood=pb.Gaussian(5000.0))
    torch.testing.assert_close(post.predict(x).aleatoric_std, torch.full((50,), 5000.0))

    net, design = nn.Linear(1, 1).double(), torch.cat([x, torch.ones_like(x)], 1)
    covariance = (design.T @ design / 2e4**2 + torch.eye(2) / 100**2).inverse()
    post = fitted(net, (x, y), pb.Laplace(), pb.Isotropic(100.0), pb.Gaussian(2e4), pretrained=True)
    expected = (design @ covariance * design).sum(1).sqrt()
    torch.testing.assert_close(post.predict(x).epistemic_std, expected)


def test_data_near_unit_scale_and_trained_networks_are_left_alone():
    pixels = torch.rand(50, 9) * (torch.rand(50, 9) < torch.linspace(0.02, 0.6, 9))
    post = fitted(mlp(9), (pixels, pixels.sum(1)), pb.MAP(epochs=1))
    assert not list(post.model.network.module.buffers())
    net, (x, y) = mlp(), houses()
    post = fitted(net, (x, y), pb.MAP(), pretrained=True)
    torch.testing.assert_close(post.predict(x).mean, net(x.float())[:, 0].detach())


def test_a_pixel_that_training_hardly_saw_is_not_blown_up():
    pixels = 255 * torch.rand(100, 40) * (torch.rand(100, 40) < 0.3)
    pixels[:, :2], pixels[0, 1] = 0, 3
    post = fitted(nn.Linear(40, 1), (pixels, pixels[:, 2:].mean(1)), QUICK)
    lit = pixels.clone()
    lit[:, :2] = 255
    assert rmse(post.predict(lit).mean, post.predict(pixels).mean) < pixels.mean(1).std()


def test_later_fits_keep_the_units_of_the_weights_that_they_start_from():
    x, y = houses(500)
    first = fitted(mlp(), houses(), LAPLACE)
    larger = [part[x[:, 0] > 150] for part in (x, y)]
    again = fitted(mlp(), larger, pb.MAP(epochs=1, lr=1e-6), init=first)
    torch.testing.assert_close(again.predict(x).mean, first.predict(x).mean, rtol=1e-3, atol=0)
    for model in (first.model, pb.BNN(mlp(), first.as_prior(), likelihood=pb.Gaussian())):
        assert rmse(pb.fit(model, houses(), QUICK, progress=False).predict(x).mean, y) < 24_000
    with pytest.raises(pb.IncompatibleError, match="pretrained=True"):
        fitted(mlp(), (x, y), QUICK, pb.Isotropic(1.0), init=first)


def test_members_and_the_pyro_model_take_raw_units():
    x, y = houses()
    post = fitted(mlp(), (x, y), pb.Ensemble(method=QUICK, size=2))
    assert post.was_fitted_on((x, y)) and rmse(post.members[1].predict(x).mean, y) < 24_000
    torch.testing.assert_close(post.model(x, y)[:, 0], y.float(), rtol=1e-5, atol=0)


@dataclass(frozen=True)
class LogLink(pb.Likelihood):
    def distribution(self, output, values):
        return dist.Gamma(50.0, 50 * (-output).exp())


@pytest.mark.parametrize("likelihood", [pb.Poisson(), LogLink()], ids=["poisson", "own"])
def test_a_log_link_starts_at_the_targets_level(likelihood):
    x = torch.randn(200, 1)
    mean = 20_000 * (0.4 * x[:, 0]).exp()
    y = likelihood.distribution(mean.log(), {}).sample()
    post = fitted(mlp(), (x, y), pb.MAP(epochs=200), likelihood=likelihood)
    assert rmse(post.predict(x).mean / mean, 1) < 0.05


def test_noise_that_depends_on_the_input_comes_back_in_raw_units():
    net, x = mlp(1, 2), houses(400)[0]
    noise = 200 * (x[:, 0] - 30)
    post = fitted(
        net, (x, 3000 * x[:, 0] + noise * torch.randn(400)), QUICK, None, pb.Heteroscedastic()
    )
    assert float((post.predict(x).std / noise).log().abs().mean()) < math.log(1.3)


def test_a_column_that_float32_would_erase_is_refused():
    seconds = 1.7e9 + 60 * torch.rand(50, 1, dtype=torch.float64)
    data = seconds, (seconds[:, 0] - 1.7e9) / 30
    with pytest.raises(pb.DataError, match=r"Column 0 of x .* net\.double\(\)"):
        fitted(mlp(), data, QUICK)
    assert rmse(fitted(mlp().double(), data, QUICK).predict(seconds).mean, data[1]) < 0.05
