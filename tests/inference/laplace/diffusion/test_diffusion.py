"""`LaplaceDiffusion` through `fit`."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import pyrobnn as pb
from tests import problems, zoo

SHORT = pb.LaplaceDiffusion(num_samples=3, num_steps=2, training=pb.MAP(epochs=20))
FAR = torch.tensor([[-1.0], [-0.5], [1.5], [2.0]])


@cache
def sine():
    """A trained network on y = sin(5x + 1), with its data."""
    torch.manual_seed(0)
    x, net = torch.rand(50, 1), pb.MLP(1, 1, hidden=(10, 10), activation="tanh")
    y = (5 * x[:, 0] + 1).sin() + 0.1 * torch.randn(50)
    options = {"prior": pb.Isotropic(1.0), "likelihood": pb.Gaussian(0.1)}
    net.load_state_dict(pb.fit(pb.BNN(net, **options), (x, y), pb.MAP(epochs=1500)).weights(1)[0])
    return net, pb.BNN(net, **options), x, y


def on_sine(method):
    """Return the posterior, and its samples' RMS change from the mode on the training inputs."""
    net, model, x, y = sine()
    post = pb.fit(model, (x, y), method, pretrained=True)
    change = post.sample_functions(x, 20) - net(x)[:, 0].detach()
    return post, float(change.square().mean().sqrt())


@pytest.mark.filterwarnings("ignore:The sampled networks underfit:pyrobnn.PyroBNNWarning")
def test_the_image_walk_fits_where_sampled_laplace_does_not():
    post, misfit = on_sine(pb.LaplaceDiffusion(num_samples=20, num_steps=4, kernel_length=0))
    assert misfit < 0.06 and not post.record.warnings
    assert post.predict(FAR).epistemic_std.mean() > 0.05
    assert post.record.settings["rank"] < len(post.record.learned["spectrum"])
    with pytest.warns(pb.PyroBNNWarning, match="underfit"):
        _, wide = on_sine(pb.LaplaceDiffusion(rank=10, num_samples=20, num_steps=5))
    assert 3 * misfit < wide < on_sine(pb.Laplace(predictive="sampled"))[1] / 3


def test_an_excursion_adds_doubt_about_unfamiliar_inputs_and_keeps_the_fit():
    x = torch.randn(400, 30) * (torch.arange(30) < 3)  # the rest never vary in training
    data = x, x[:, :3].argmax(1)
    model = pb.BNN(pb.MLP(30, 3, hidden=[12]), pb.Isotropic(1.0), likelihood=pb.Categorical())
    method = pb.LaplaceDiffusion(num_samples=6, num_steps=1, training=pb.MAP(epochs=200))
    plain, post = (pb.fit(model, data, replace(method, kernel_length=at)) for at in (0, None))
    far = torch.randn(200, 30)
    doubts = [one.predict(far).mutual_information.mean() for one in (plain, post)]
    assert doubts[1] > 3 * doubts[0]
    assert (post.sample_stats["drift"] - plain.sample_stats["drift"]).mean() < 0.04


def test_a_noise_from_held_out_rows_does_not_count_the_samples_spread_twice():
    net, _, x, y = sine()
    model, options = pb.BNN(net, likelihood=pb.Gaussian()), {"valid": (x + 0.02, y)}
    mode, post = (pb.fit(model, (x, y), m, pretrained=True, **options) for m in (pb.MAP(), SHORT))
    variances = [one.predict(x).std.square().mean().item() for one in (post, mode)]
    assert variances[0] == pytest.approx(variances[1], rel=1e-3)


def test_outputs_that_are_not_means_take_nothing_from_the_noise():
    _, _, x, y = sine()
    model = pb.BNN(pb.MLP(1, 2, hidden=[8]), likelihood=pb.Heteroscedastic())
    options = {"pretrained": True, "valid": (x + 0.02, y)}
    mode, post = (pb.fit(model, (x, y), method, **options) for method in (pb.MAP(), SHORT))
    torch.testing.assert_close(post.sample(1)["noise_scale"], mode.sample(1)["noise_scale"])


def test_an_overfitted_network_gets_intervals_that_hold_on_new_rows():
    x, net = torch.randn(540, 3), pb.MLP(3, 1, activation="tanh")
    y, optimizer = x[:, 0].sin() + 0.3 * torch.randn(540), torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(1000):
        optimizer.zero_grad()
        (net(x[:40])[:, 0] - y[:40]).square().mean().backward()
        optimizer.step()
    post = pb.fit(pb.BNN(net, likelihood=pb.Gaussian()), (x[:40], y[:40]), SHORT, pretrained=True)
    low, high = post.predict(x[40:]).interval(0.9)
    assert 0.8 < ((low < y[40:]) & (y[40:] < high)).float().mean() < 0.99


def test_linearised_variance_is_the_dense_formula():
    net, _, x, _ = sine()
    names = [name for name, _ in net.named_parameters()]
    inside, outside = (zoo.dense_jacobian(net, at, names)[:, 0].double() for at in (x, FAR))
    covariance = torch.linalg.inv(inside.T @ inside / 0.01 + torch.eye(141))
    found = on_sine(pb.Laplace())[0].predict(FAR).epistemic_std.double()
    exact = (outside @ covariance @ outside.T).diagonal().sqrt()
    torch.testing.assert_close(found, exact, rtol=0.01, atol=0)


def test_samples_that_underfit_say_so():
    with pytest.warns(pb.PyroBNNWarning, match="underfit.*leave rank out"):
        on_sine(pb.LaplaceDiffusion(walk="full", num_samples=3, num_steps=1))


@pytest.mark.parametrize("name", problems.TASKS)
def test_fits_tunes_and_saves(name, tmp_path):
    net, likelihood, data = problems.task(name)
    post = pb.fit(pb.BNN(net, likelihood=likelihood), data, SHORT)
    assert not post.has_chains and post.sample_stats["drift_by_step"].shape == (1, 3, 2)
    assert ("noise_scale" in post.sample(1)) == (name in ("gaussian", "two outputs"))
    tuned = [prior.scale for prior in post.model.plan.values()]
    assert tuned == pytest.approx(list(post.record.learned["prior_scale"].values()))
    post.save(tmp_path / "post")
    again = pb.load(tmp_path / "post", net)
    assert again.record == post.record and again.sample_stats.keys() == post.sample_stats.keys()
    assert problems.summary(again.predict(data[0])).equal(problems.summary(post.predict(data[0])))


@pytest.mark.parametrize("name", ["conv", "lstm", "transformer", "tied", "custom", "pixels"])
def test_any_network_in_float32(name):
    net, x = zoo.build(name, rows=12, dtype=torch.float32)
    y = zoo.call(net, x).argmax(1)
    model = pb.BNN(net, likelihood=pb.Categorical(class_dim=1))
    post = pb.fit(model, (x, y), SHORT, pretrained=True)
    assert post.predict(x).mutual_information.mean() > 0
    state = post.weights(1)[0]
    assert all(state[key].equal(buffer) for key, buffer in net.named_buffers())


def test_a_walk_depends_on_its_seed_and_number_alone():
    _, model, x, y = sine()

    def draws(data=(x, y), count=3, **options):
        method = replace(SHORT, num_samples=count, kernel_length=0.01)
        return pb.fit(model, data, method, pretrained=True, **options).draws["output.weight"][0]

    alone = draws()
    assert alone[:2].equal(draws(count=2)) and not alone.equal(draws(seed=1))
    torch.testing.assert_close(draws(workers=2), alone)
    loader = DataLoader(list(zip(x, y, strict=True)), batch_size=16, shuffle=True)
    torch.testing.assert_close(draws(loader), alone, atol=1e-4, rtol=0)


def test_a_last_layer_is_linear_and_keeps_its_whole_rank():
    net, _, x, y = sine()
    model = pb.BNN(net, pb.LastLayer(pb.Isotropic(1.0)), likelihood=pb.Gaussian(0.1))
    post = pb.fit(model, (x, y), SHORT, pretrained=True)
    assert post.record.settings["rank"] == len(post.record.learned["spectrum"]) > 3
    assert post.weights(1)[0]["hidden.0.weight"].equal(net.hidden[0].weight)


def test_many_outputs_are_sketched_by_random_columns():
    x, y = torch.randn(20, 3), torch.randn(20, 40)
    model = pb.BNN(nn.Linear(3, 40), pb.Isotropic(1.0), likelihood=pb.Gaussian(1.0))
    post = pb.fit(model, (x, y), replace(SHORT, solver="sketch"), pretrained=True)
    trace = 40 * (float(x.square().sum()) + 20)
    assert sum(post.record.learned["spectrum"]) == pytest.approx(trace, rel=0.01)


def test_the_solver_follows_the_problem():
    def solver(rows, **settings):
        net, likelihood, data = problems.task("fixed noise", rows)
        net = nn.Sequential(net, pb.MLP(1, 1, hidden=(400,)))
        model = pb.BNN(net, pb.Isotropic(0.1), likelihood=likelihood)
        method = pb.LaplaceDiffusion(num_samples=1, num_steps=1, **settings)
        return pb.fit(model, data, method, pretrained=True).record.settings["solver"]

    assert (solver(30, rank=2), solver(1100, rank=2)) == ("sketch", "lanczos")


def test_sizes_left_out_shrink_to_the_budget_and_given_ones_are_refused(monkeypatch):
    _, model, x, y = sine()
    small = replace(SHORT, memory_budget_gb=4e-5, solver="sketch")
    assert " of the 50 rows" in pb.fit(model, (x, y), small, pretrained=True).record.notes[0]
    monkeypatch.setattr(pb.MAP, "infer", None)
    for solver in ("sketch", "lanczos", "auto"):
        with pytest.raises(pb.IncompatibleError, match=r"rank 40 .* needs about .* LastLayer"):
            pb.fit(model, (x, y), replace(small, rank=40, solver=solver))


def test_zero_curvature_is_reported():
    model = pb.BNN(nn.Linear(2, 1, bias=False), pb.Isotropic(1.0), likelihood=pb.Gaussian(1.0))
    with pytest.warns(pb.PyroBNNWarning, match="curvature is zero"):
        pb.fit(model, (torch.zeros(5, 2), torch.ones(5)), SHORT, pretrained=True)


@pytest.mark.parametrize(
    "settings", [{"rank": 0}, {"walk": "imag"}, {"solver": "dense"}, {"training": pb.VI()}]
)
def test_bad_settings(settings):
    with pytest.raises(pb.SettingError, match=next(iter(settings))):
        pb.LaplaceDiffusion(**settings)


def test_a_prior_that_is_not_gaussian_is_refused():
    model = pb.BNN(problems.small_net(), pb.Expanded(), likelihood=pb.Gaussian())
    with pytest.raises(pb.IncompatibleError, match="Gaussian priors"):
        pb.fit(model, problems.regression(), SHORT)


@pytest.mark.cuda
@pytest.mark.parametrize("solver", ["sketch", "lanczos"])
@pytest.mark.parametrize("name", ["conv", "lstm", "embedding"])
def test_cuda_takes_the_same_walks(name, solver):
    net, x = zoo.build(name)
    model = pb.BNN(net, pb.Isotropic(0.1), likelihood=pb.Categorical())
    method, data = replace(SHORT, solver=solver, rank=14), (x, torch.arange(7) % 3)
    posts = [pb.fit(model, data, method, pretrained=True, device=at) for at in ("cpu", "cuda")]
    torch.testing.assert_close(posts[0].draws, posts[1].draws, atol=1e-5, rtol=0)
