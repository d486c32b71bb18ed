"""`update`, batches in `joint`, and BoTorch, against closed forms and dense algebra."""

import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.posterior.latents import Latents
from tests.problems import QUICK, classification, regression, small_net


def laplace(net, likelihood, data, prior=None, **settings):
    model = pb.BNN(net.double(), prior or pb.Isotropic(1.0), likelihood=likelihood)
    method = pb.Laplace(**settings or {"structure": "full"})
    return pb.fit(model, data, method, pretrained=True, progress=False)


def conjugate(x, y):
    design = nn.functional.pad(x, (0, 1), value=1.0)
    covariance = torch.linalg.inv(design.T @ design / 0.25 + torch.eye(4))
    return covariance @ design.T @ y / 0.25, covariance


@pytest.mark.parametrize("structure", ["full", "kron", "lowrank"])
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.Sequential])
def test_updates_of_a_linear_model_give_the_posterior_of_all_rows(structure, wrap, tmp_path):
    (x, y), layer = (part.double() for part in regression(60)), nn.Linear(3, 1).double()
    mode = conjugate(x[:20], y[:20])[0]
    layer.weight.data, layer.bias.data = mode[None, :3], mode[3:]
    first = laplace(wrap(layer), pb.Gaussian(0.5), (x[:20], y[:20]), structure=structure)
    before = first.predict(x).mean
    first.update((x[20:21], y[20:21])).update((x[21:], y[21:])).save(tmp_path / "post")
    post, (mean, covariance) = pb.load(tmp_path / "post", wrap(layer)), conjugate(x, y)
    design, prediction = nn.functional.pad(x, (0, 1), value=1.0), post.predict(x)
    torch.testing.assert_close(prediction.mean, design @ mean)
    torch.testing.assert_close(prediction.epistemic_std**2, (design @ covariance * design).sum(1))
    torch.testing.assert_close(post.joint(x)[0][:, 0], design @ mean)
    torch.testing.assert_close(post.to_module()(x)["mean"], design @ mean)
    assert (post.sample_functions(x, 400).mean(0) - design @ mean).abs().max() < 0.05
    assert post.record.num_data == 60 and first.predict(x).mean.equal(before)


@pytest.mark.parametrize("structure", ["full", "kron", "diag"])
def test_a_classifiers_update_is_the_mode_of_its_linearised_network(structure):
    x, y = classification(60)
    old = laplace(small_net(3), pb.Categorical(), (x[:30].double(), y[:30]), structure=structure)
    shift = old.update((x[30:], y[30:])).shift.requires_grad_()
    logits = old.linearization.output(x[30:].double())
    logits = logits + old.linearization.jacobian(x[30:].double()) @ shift
    root = old.covariance.root()
    loss = nn.functional.cross_entropy(logits, y[30:], reduction="sum")
    loss = loss + shift @ torch.linalg.solve(root.T @ root, shift) / 2
    assert shift.norm() > 0.3 and torch.autograd.grad(loss, shift)[0].norm() < 0.02


def test_updated_rows_are_not_held_out():
    x, y = regression(90)
    model = pb.BNN(small_net(), likelihood=pb.Gaussian())
    post = pb.fit(model, (x[:30], y[:30]), pb.Ensemble(method=QUICK["laplace"], size=2))
    post = post.update((x[30:60], y[30:60]))
    assert Latents(post.members[0].model).mode().shape == post.members[0].shift.shape
    with pytest.raises(pb.DataError, match="among those"):
        pb.diagnostics.conformalize(post, (x[30:60], y[30:60]))
    with pytest.raises(pb.DataError, match="NaN in row 1"):
        post.update((x[:2], torch.tensor([0, torch.nan])))


def test_draws_are_resampled_while_enough_of_them_count():
    x, y = (part.double() for part in regression(200))
    model = pb.BNN(nn.Linear(3, 1).double(), pb.Isotropic(1.0), likelihood=pb.Gaussian(0.5))
    method = pb.MCLMC(num_samples=300, warmup_steps=50, steps_per_sample=4)
    post = pb.fit(model, (x[:10], y[:10]), method, progress=False)
    (mean, covariance), draws = conjugate(x[:16], y[:16]), post.update((x[10:16], y[10:16])).draws
    found = torch.cat([draws["weight"][0, :, 0], draws["bias"][0]], 1)
    assert ((found.mean(0) - mean).abs() < 0.3 * covariance.diag().sqrt()).all()
    torch.testing.assert_close(found.std(0), covariance.diag().sqrt(), rtol=0.2, atol=0)
    with pytest.raises(pb.IncompatibleError, match="init=post"):
        post.update((x[10:], y[10:] + 1))


@pytest.mark.parametrize(
    "net", [small_net(2), pb.MLP(3, 2, hidden=(4,))], ids=["dense", "flattens"]
)
def test_joint_takes_batches(net):
    post = laplace(
        net, pb.Gaussian(0.5), (torch.randn(20, 3), torch.randn(20, 2)), structure="kron"
    )
    x = torch.randn(5, 4, 3, dtype=torch.float64, requires_grad=True)
    mean, covariance = post.joint(x)
    each = [torch.stack(parts) for parts in zip(*map(post.joint, x), strict=True)]
    torch.testing.assert_close([mean, covariance], each)
    slopes = [torch.autograd.grad(c.sum(), x)[0] for c in (covariance, each[1])]
    torch.testing.assert_close(*slopes)


@pytest.mark.filterwarnings("ignore::Warning:botorch")
@pytest.mark.parametrize("name", ["laplace", "mclmc"])
def test_botorch_acquires_from_it(name):
    acquisition = pytest.importorskip("botorch.acquisition")
    from botorch.optim import optimize_acqf

    from pyrobnn.botorch import as_model

    x = torch.rand(40, 2, dtype=torch.float64)
    y = 50 - 100 * (x - 0.3).square().sum(1, keepdim=True) + torch.randn(40, 1)
    model = pb.BNN(pb.MLP(2, 1, hidden=(8,), activation="tanh").double(), likelihood=pb.Gaussian())
    sampler = pb.MCLMC(num_samples=16, warmup_steps=30, steps_per_sample=20)
    method = sampler if name == "mclmc" else pb.Laplace(training=pb.MAP(epochs=600))
    post = pb.fit(model, (x, y), method, progress=False)
    surrogate, expected = as_model(post), post.predict(x)
    noisy = surrogate.posterior(x[:, None], observation_noise=True)
    torch.testing.assert_close(noisy.mean[:, 0], expected.mean)
    torch.testing.assert_close(noisy.variance[:, 0].sqrt(), expected.std, rtol=0.01, atol=0)
    analytic = acquisition.LogExpectedImprovement(surrogate, 45.0)
    sampled = acquisition.qLogExpectedImprovement(surrogate, 45.0)
    near = 0.3 + 0.1 * torch.rand(5, 1, 2, dtype=torch.float64)
    torch.testing.assert_close(analytic(near), sampled(near), rtol=0, atol=0.02)
    box, options = torch.tensor([[0.0, 0], [1, 1]]).double(), {"maxiter": 15}
    for function, count in ((analytic, 1), (sampled, 2)):
        points = optimize_acqf(function, box, count, 2, 32, options)[0]
        assert (points - 0.3).norm(dim=1).min() < 0.15
