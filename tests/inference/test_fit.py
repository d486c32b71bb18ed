"""The contract that every method keeps."""

import copy
import itertools
import random

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer.autoguide import AutoMultivariateNormal
from torch import nn

import pyrobnn as pb
from tests.problems import (
    COVARIANCE,
    MEAN,
    QUICK,
    X,
    Y,
    linear_model,
    regression,
    small_net,
    summary,
    task,
    weight_and_bias,
)

PRIORS = {
    "all": pb.Isotropic(),
    "last layer": pb.LastLayer(),
    "frozen body": {"0": pb.Frozen(), "*": pb.Isotropic()},
}


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        list(pyro.get_param_store().keys()),
        pyro.settings.get(),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize(
    ("name", "prior"),
    [
        ("gaussian", "all"),
        ("two outputs", "last layer"),
        ("categorical", "frozen body"),
        ("bernoulli", "all"),
    ],
)
@pytest.mark.parametrize("method", QUICK)
def test_a_fit_is_seeded_has_no_side_effects_and_survives_saving(
    method, name, prior, tmp_path, quick_stage
):
    net, likelihood, (x, y) = task(name)
    model, original = pb.BNN(net, PRIORS[prior], likelihood=likelihood), copy.deepcopy(net)
    fresh, before = task(name)[0], global_state()
    post = pb.fit(model, (x, y), QUICK[method])
    expected = summary(post.predict(x))
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", fresh)
    drawn = post.weights(3)
    assert global_state() == before
    for key, value in original.state_dict().items():
        assert net.state_dict()[key].equal(value)
        assert model.network.weights[key].equal(value)

    nn.init.zeros_(net[2].weight)
    assert expected.isfinite().all()
    assert summary(post.predict(x)).equal(expected)
    assert summary(loaded.predict(x)).equal(expected)
    assert loaded.record == post.record
    assert post.record.method == method
    assert post.predict(x).log_prob(y).shape == (len(y),)
    assert torch.allclose(
        summary(post.predict(x[:1])), summary(post.predict(x[[0, 5]]))[_first_row(post)], atol=1e-5
    )
    assert summary(pb.fit(model, (x, y), QUICK[method]).predict(x)).equal(expected)
    assert post.was_fitted_on((x.flip(0), y.flip(0)))
    assert not post.was_fitted_on((x + 1, y))
    for state in drawn:
        fresh.load_state_dict(state)
        assert fresh[0].weight.equal(original[0].weight) == (prior == "frozen body")


def _first_row(post):
    """Where the first of two rows lies in `summary`."""
    width = max(1, sum(post.target_shape))
    if post.task == "regression":
        return [part * 2 * width + at for part in range(3) for at in range(width)]
    classes = 2 if isinstance(post.model.likelihood, pb.Bernoulli) else 3
    return [*range(classes), 2 * classes]


@pytest.fixture
def quick_stage(monkeypatch):
    monkeypatch.setattr("pyrobnn.inference.training.map._STEPS", 20)


@pytest.mark.parametrize("method", ["map", "sghmc", "vi", "ensemble"])
def test_drawn_weights_are_the_networks_that_predict(method):
    net, likelihood, (x, y) = task("categorical")
    post = pb.fit(pb.BNN(net, likelihood=likelihood), (x, y), QUICK[method])
    count = {"map": 1, "sghmc": 8, "vi": 100, "ensemble": 2}[method]
    probs = torch.stack(
        [torch.func.functional_call(net, w, x).softmax(1) for w in post.weights(count)]
    )
    entropy = torch.special.entr
    prediction = post.predict(x)
    assert torch.allclose(prediction.probs, probs.mean(0), atol=1e-6)
    expected = entropy(probs.mean(0)).sum(1) - entropy(probs).sum(2).mean(0)
    assert torch.allclose(prediction.mutual_information, expected, atol=1e-5)


@pytest.mark.parametrize("method", QUICK)
def test_float64_stays_float64_also_after_saving(method, tmp_path):
    post = pb.fit(
        pb.BNN(small_net().double(), likelihood=pb.Gaussian()), regression(), QUICK[method]
    )
    post.save(tmp_path / "post.safetensors")
    loaded = pb.load(tmp_path / "post.safetensors", small_net())
    assert loaded.predict(regression()[0]).std.dtype == torch.float64
    assert {value.dtype for value in loaded.sample(2).values()} == {torch.float64}


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gaussian", "categorical"])
@pytest.mark.parametrize("method", QUICK)
def test_a_posterior_fitted_on_cuda_predicts_alike_on_the_cpu(method, name, tmp_path):
    net, likelihood, (x, y) = task(name)
    post = pb.fit(pb.BNN(net, likelihood=likelihood), (x, y), QUICK[method], device="cuda")
    post.save(tmp_path / "post.safetensors")
    there, here = (
        post.predict(x).log_prob(y),
        pb.load(tmp_path / "post.safetensors", net).predict(x).log_prob(y),
    )
    assert there.is_cuda
    assert torch.allclose(there.cpu(), here, atol=0.05 if method == "vi" else 1e-3)
    assert np.isfinite(pb.diagnostics.evaluate(post, (x, y))["nll"])


def test_map_and_nuts_match_the_conjugate_posterior():
    mode = pb.fit(linear_model(), (X, Y), pb.MAP())
    assert torch.allclose(weight_and_bias(mode.sample(1))[0], MEAN, atol=1e-6)
    post = pb.fit(linear_model(), (X, Y), pb.NUTS(num_samples=250, warmup_steps=60))
    white = torch.linalg.solve(
        torch.linalg.cholesky(COVARIANCE), (weight_and_bias(post.draws) - MEAN).T
    )
    assert white.mean(1).abs().max() < 0.2
    assert (white.cov() - torch.eye(2)).abs().max() < 0.3
    assert post.sample_stats["diverging"].shape == (2, 250)


@pytest.mark.parametrize("kl_weight", [1.0, 0.25])
def test_mean_field_vi_reaches_its_known_optimum(kl_weight):
    precision = (torch.linalg.inv(COVARIANCE) - torch.eye(2)) / kl_weight + torch.eye(2)
    mean = torch.linalg.solve(precision, torch.linalg.solve(COVARIANCE, MEAN) / kl_weight)
    post = pb.fit(linear_model(), (X, Y), pb.VI(kl_weight=kl_weight))
    assert torch.allclose(weight_and_bias(post.loc)[0], mean, atol=0.04)
    assert torch.allclose(weight_and_bias(post.scale)[0], precision.diag().rsqrt(), rtol=0.1)


def test_a_pyro_guide_recovers_the_correlation_that_mean_field_cannot():
    post = pb.fit(linear_model(), (X, Y), pb.VI(guide=AutoMultivariateNormal, epochs=500, lr=0.1))
    draws = weight_and_bias(post.sample(400))
    assert torch.allclose(draws.mean(0), MEAN, atol=0.1)
    assert torch.allclose(draws.T.cov(), COVARIANCE, atol=0.02)


@pytest.mark.parametrize("lr", [1e-9, 0.02], ids=["start", "end"])
def test_members_start_apart_and_end_different(lr):
    class Bare(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.out = nn.Linear(3, 4), nn.Parameter(torch.randn(4))

        def forward(self, x):
            return self.layer(x).tanh() @ self.out

    method = pb.Ensemble(method=pb.MAP(epochs=50, lr=lr), size=3)
    members = pb.fit(pb.BNN(Bare(), likelihood=pb.Gaussian()), regression(), method).weights(3)
    for a, b in itertools.combinations(members, 2):
        assert all((a[name] - b[name]).abs().max() > 0.05 for name in a)


def test_an_ensemble_of_laplace_posteriors_mixes_their_densities():
    x, y = regression()
    post = pb.fit(
        pb.BNN(small_net(), likelihood=pb.Gaussian()),
        (x, y),
        pb.Ensemble(method=QUICK["laplace"], size=2),
    )
    each = torch.stack([member.predict(x).log_prob(y).exp() for member in post.members])
    assert torch.allclose(post.predict(x).log_prob(y).exp(), each.mean(0))
    with pytest.raises(pb.IncompatibleError, match="the same network"):
        pb.fit(post.model, (x, y), pb.Ensemble(), pretrained=True)


@pytest.mark.filterwarnings("ignore:The noise was estimated on rows")
def test_map_keeps_an_honest_noise_where_the_mode_would_overfit():
    x, y = torch.randn(1100, 10), torch.randn(1100)
    model = pb.BNN(pb.MLP(10, 1), likelihood=pb.Gaussian())
    default, at_mode = (
        -pb.fit(model, (x[:100], y[:100]), method).predict(x[100:]).log_prob(y[100:]).mean()
        for method in (pb.MAP(), pb.MAP(epochs=1000))
    )
    assert default < 1.8 < 10 < at_mode  # the truth scores 1.42


def test_pretrained_trains_nothing():
    net, (x, y) = small_net(), regression()
    for method in (pb.MAP(), pb.Laplace()):
        post = pb.fit(
            pb.BNN(net, pb.LastLayer(), likelihood=pb.Gaussian()), (x, y), method, pretrained=True
        )
        assert torch.allclose(post.predict(x).mean, net(x)[:, 0], atol=1e-6)
        assert post.record.gradient_steps == 0


def test_a_frozen_body_runs_once_however_long_the_head_trains():
    def rows_through_the_body(count, epochs):
        rows, net = [], small_net()
        net[0].register_forward_hook(lambda module, inputs, output: rows.append(len(output)))
        model = pb.BNN(net, PRIORS["frozen body"], likelihood=pb.Gaussian())
        pb.fit(model, regression(count), pb.VI(epochs=epochs))
        return sum(rows)

    few = rows_through_the_body(100, 2)  # the checks of the network take some rows too
    assert rows_through_the_body(100, 50) == few
    assert rows_through_the_body(300, 2) == few + 200


def test_tuple_and_dict_inputs_and_whole_numbers():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(4, 1), nn.Linear(3, 1)

        def forward(self, numbers, ids):
            return self.layer(numbers) + self.table(ids)

    (x, y), ids, model = regression(), torch.arange(30) % 4, pb.BNN(Two(), likelihood=pb.Gaussian())
    forms = [(x, ids), {"ids": ids.numpy(), "numbers": x.numpy()}]
    for method in ("laplace", "sghmc"):
        first, second = (
            pb.fit(model, (form, y), QUICK[method]).predict(form).std for form in forms
        )
        assert first.equal(second)
    plain = pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), (x.long(), y), QUICK["map"])
    assert plain.predict(x.long()).mean.equal(plain.predict(x.long().float()).mean)


def test_preprocessing_gives_results_in_the_targets_units(tmp_path):
    x = pd.DataFrame({"size": np.linspace(100, 900, 200), "kind": ["a", "b"] * 100})
    y = pd.Series(
        1e7
        + 3 * x["size"]
        + 40 * (x["kind"] == "b")
        + 10 * np.random.default_rng(0).normal(size=200),
        name="price",
    )
    preprocessing = pb.Preprocessing.learn(x, y, "regression")
    model = pb.BNN(pb.MLP(preprocessing.num_features, 1, hidden=()), likelihood=pb.Gaussian())
    pb.fit(model, (x, y), pb.Laplace(), preprocessing=preprocessing).save(
        tmp_path / "post.safetensors"
    )
    prediction = pb.load(tmp_path / "post.safetensors").predict(
        pd.DataFrame({"kind": ["b"], "size": [500]})
    )
    assert prediction.mean.item() == pytest.approx(1e7 + 1540, abs=4)
    assert prediction.std.item() == pytest.approx(10, rel=0.15)
    assert prediction.log_prob(prediction.mean).item() == pytest.approx(
        -np.log(10 * (2 * np.pi) ** 0.5), abs=0.15
    )


def test_with_no_method_one_is_picked_and_named(capsys):
    post = pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), regression(), pretrained=True)
    assert post.record.method == "laplace"
    assert "chose Laplace, because" in capsys.readouterr().err


def with_value(tensor, row, value):
    changed = tensor.clone()
    changed[row] = value
    return changed


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("gaussian", lambda x, y: (with_value(x, 17, torch.nan), y), "x has NaN in row 17"),
        ("gaussian", lambda x, y: (x, with_value(y, 4, torch.inf)), "y has inf in row 4"),
        ("gaussian", lambda x, y: (x[:, :2], y), r"cannot take x of shape \(rows, 2\)"),
        ("categorical", lambda x, y: (x, with_value(y, 9, 3)), "label 3 in row 9"),
        ("categorical", lambda x, y: (x, with_value(y.float(), 2, 0.5)), r"label 0\.5 in row 2"),
        (
            "categorical",
            lambda x, y: (x, nn.functional.one_hot(y, 4)),
            r"\(N,\), but y has shape \(N, 4\)",
        ),
        ("bernoulli", lambda x, y: (x, with_value(y, 0, -1)), "value -1 in row 0"),
    ],
)
def test_bad_data_are_named_before_training(name, spoil, message):
    net, likelihood, data = task(name)
    with pytest.raises(pb.DataError, match=message):
        pb.fit(pb.BNN(net, likelihood=likelihood), spoil(*data), pb.MAP(epochs=10**9))


def test_bad_inputs_and_settings_are_named():
    post = pb.fit(linear_model(), (X, Y), QUICK["map"])
    with pytest.raises(pb.DataError, match="NaN in row 2"):
        post.predict(with_value(X, 2, torch.nan))
    with pytest.raises(pb.DataError, match="4 rows but y has 3"):
        post.predict(X).log_prob(Y[:3])
    with pytest.raises(pb.SettingError, match="Did you mean 'kron'"):
        pb.Laplace(structure="kronn")
    with pytest.raises(pb.SettingError, match="num_chains"):
        pb.SGHMC(num_chains=0)
    with pytest.raises(pb.SettingError, match="with the call"):
        pb.fit(linear_model(), (X, Y), pb.Laplace)
    with pytest.raises(pb.IncompatibleError, match="needs random weights"):
        pb.fit(pb.BNN(small_net(), pb.Point(), likelihood=pb.Gaussian()), regression(), pb.VI())
    with pytest.raises(pb.IncompatibleError, match="another network"):
        pb.fit(pb.BNN(small_net(), likelihood=pb.Gaussian()), regression(), pb.MAP(), init=post)
    with pytest.raises(pb.DivergenceError, match="Lower lr"):
        pb.fit(
            pb.BNN(small_net(), likelihood=pb.Gaussian()), regression(), pb.MAP(lr=1e6, epochs=50)
        )
