import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.swag.method import draw_like
from tests import problems, zoo

SHORT = pb.SWAG(num_samples=4, num_snapshots=3, epochs=2, training=pb.MAP(epochs=20))


def test_draws_have_half_the_covariance_and_half_its_diagonal():
    snapshots = torch.randn(4, 3).cumsum(1) + 5
    draws, covariance = draw_like(snapshots, 100_000, torch.Generator()), snapshots.T.cov()
    torch.testing.assert_close(draws.mean(0), snapshots.mean(0), atol=0.03, rtol=0)
    expected = (covariance + covariance.diag().diag()) / 2
    torch.testing.assert_close(draws.T.cov(), expected, atol=0.02 * covariance.max(), rtol=0)


def test_the_spread_is_that_of_sgd_on_a_quadratic():
    # With momentum β, gradient variance v and curvature h, it is lr · v / (2h (1 - β)).
    y, net = torch.randn(2000), nn.Linear(1, 1, bias=False)
    net.weight.data.zero_()
    model = pb.BNN(net, pb.Isotropic(10.0), likelihood=pb.Gaussian(1.0))
    method = pb.SWAG(num_samples=2000, num_snapshots=150, epochs=3, batch_size=1, lr=0.02)
    post = pb.fit(model, (torch.ones(2000, 1), y), method, pretrained=True)
    assert float(post.draws["weight"].var()) == pytest.approx(0.1 * float(y.var()), rel=0.3)
    assert float(post.draws["weight"].mean()) == pytest.approx(float(y.mean()), abs=0.1)


@pytest.mark.parametrize("name", problems.TASKS)
def test_fits_and_saves(name, tmp_path):
    net, likelihood, (x, y) = problems.task(name)
    post = pb.fit(pb.BNN(net, likelihood=likelihood), (x, y), SHORT)
    assert 0 < post.record.settings["lr"] <= 0.05 and post.draws["0.weight"].std(1).min() > 0
    post.save(tmp_path / "post")
    again = pb.load(tmp_path / "post", net)
    assert problems.summary(again.predict(x)).equal(problems.summary(post.predict(x)))


def test_batch_statistics_stay_at_the_mode():
    net, x = zoo.build("conv", rows=20)
    model = pb.BNN(net, likelihood=pb.Categorical())
    post = pb.fit(model, (x, torch.arange(20) % 3), SHORT, pretrained=True)
    assert post.weights(1)[0]["1.running_var"].equal(net[1].running_var)


def test_what_cannot_work_is_said():
    model, data = problems.linear_model(), (problems.X, problems.Y)
    with pytest.raises(pb.SettingError, match="too few for 20 snapshots"):
        pb.fit(model, data, pb.SWAG(epochs=1))
    with pytest.raises(pb.DivergenceError, match="Lower lr"):
        pb.fit(model, data, pb.SWAG(lr=100), pretrained=True)
    with pytest.warns(pb.PyroBNNWarning, match="full batch"):
        pb.fit(model, data, pb.SWAG(batch_size=4, epochs=20), pretrained=True)


def test_sgd_that_would_fit_the_noise_leaves_the_mean_at_the_mode():
    x = torch.randn(1100, 10)
    y = 0.7 * (x[:, 0] + torch.randn(1100))
    model, data = pb.BNN(pb.MLP(10, 1), likelihood=pb.Gaussian()), (x[:100], y[:100])
    mode, post = (pb.fit(model, data, method) for method in (pb.MAP(), pb.SWAG()))
    errors = [(one.predict(x[100:]).mean - y[100:]).square().mean() for one in (mode, post)]
    assert "centred on the mode" in post.record.notes[-1] and errors[1] < 1.1 * errors[0]
