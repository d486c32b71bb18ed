"""`to_module` against `predict`, under `torch.export`, in threads and without pyrobnn."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pyrobnn as pb
from tests import likelihoods, pyro_models
from tests.problems import QUICK, classification, regression, small_net

ROWS = {0: torch.export.Dim("rows")}


def fitted(net, likelihood, data, method, prior=None, **options):
    model = pb.BNN(net, prior or pb.Isotropic(), likelihood=likelihood)
    return pb.fit(model, data, method, progress=False, **options)


def exported(module, *x):
    shapes = torch.export.ShapesCollection()
    for part in x:
        shapes[part] = ROWS
    return torch.export.export(module, x, dynamic_shapes=shapes)


def agree(post, x, rtol, atol=1e-6, inputs=None, **options):
    module, expected = post.to_module(**options), post.predict(x)
    inputs = inputs or (x,)
    program = exported(module, *(part[:5] for part in inputs)).module()
    results = module(*inputs)
    assert len(results) == 3
    for name, result in results.items():
        torch.testing.assert_close(result, getattr(expected, name), rtol=rtol, atol=atol)
        torch.testing.assert_close(program(*inputs)[name], result, rtol=1e-3, atol=1e-4)
    return module


@pytest.mark.parametrize("name", likelihoods.CASES)
def test_stored_draws_are_served_exactly_under_every_likelihood(name):
    net, likelihood, data = likelihoods.case(name)
    method = pb.MCLMC(
        num_samples=2, num_chains=2, warmup_steps=0, steps_per_sample=2, step_size=0.1
    )
    assert agree(fitted(net, likelihood, data, method), data[0], 1e-3, 1e-5).error == 0


@pytest.mark.parametrize("prior", [pb.Isotropic(), pb.LastLayer()])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_trained_classifiers_default_is_served_exactly(prior, outputs):
    data = classification(60, max(outputs, 2))
    likelihood = pb.Categorical() if outputs > 1 else pb.Bernoulli()
    post = fitted(small_net(outputs), likelihood, data, None, prior, pretrained=True)
    module = agree(post, data[0], 1e-4, 1e-5)
    assert (module.error, module.passes) == (0, 6 if prior == pb.Isotropic() else 1)


def test_a_last_layers_regression_is_served_exactly_in_raw_units():
    x, y = regression(60)
    post = fitted(
        small_net(), pb.Gaussian(), (x * 90, y * 700 + 900), QUICK["laplace"], pb.LastLayer()
    )
    assert agree(post, x * 90, 1e-3, 1e-2).passes == 1


@pytest.mark.parametrize("name", ["laplace", "vi", "ensemble", "laplaces", "stack"])
def test_fixed_draws_come_as_near_as_their_error_says(name):
    (x, y), methods = (
        regression(60),
        QUICK | {"laplaces": pb.Ensemble(method=QUICK["laplace"], size=2)},
    )
    if name == "stack":
        posts = {
            n: fitted(small_net(), pb.Gaussian(), (x, y), QUICK[n]) for n in ("map", "laplace")
        }
        post = pb.posterior.forms.stacked.StackedPosterior(posts, {"map": 0.4, "laplace": 0.6})
    else:
        post = fitted(small_net(), pb.Gaussian(), (x, y), methods[name])
    module, expected = post.to_module(x), post.predict(x, num_samples=2000)
    ratios = module(x)["epistemic_std"] / expected.epistemic_std
    assert (ratios - 1).abs().mean() <= 2 * module.error + 1e-4
    assert module.gaps["std"] < 0.3 * expected.std.max()
    assert exported(post.to_module(num_samples=2), x).module()(x[:3])["mean"].shape == (3,)


def test_a_table_is_served_from_its_encoded_rows_through_the_warp():
    random = np.random.default_rng(0)
    x = pd.DataFrame({"a": random.normal(size=200), "b": random.choice(list("uv"), 200)})
    y = np.exp(5 + x["a"] + random.normal(0, 0.4, 200))
    table = pb.Preprocessing.learn(x, y, "regression")
    method = pb.MCLMC(num_samples=2, num_chains=2, warmup_steps=5, steps_per_sample=5)
    post = pb.fit(pb.table_model(x, table), (x, y), method, preprocessing=table, progress=False)
    assert post.preprocessing.warp.knee
    agree(post, x, 0.04, 0.1, inputs=(post.preprocessing.inputs(x),))


def test_a_pyro_model_is_served():
    model, (x, y) = pyro_models.with_network(), pyro_models.grouped_data()
    method = pb.MCLMC(
        num_samples=2, num_chains=2, warmup_steps=0, steps_per_sample=2, step_size=0.1
    )
    post = pb.fit(model, (x, y), method, progress=False)
    module = post.to_module()  # its plate's len(x) fixes the rows of an export
    results, expected = torch.export.export(module, x).module()(*x), post.predict(x)
    torch.testing.assert_close(results, {name: getattr(expected, name) for name in results})
    with ThreadPoolExecutor(4) as pool:
        means = list(pool.map(lambda _: module(*x)["mean"], range(20)))
    assert all(mean.equal(means[0]) for mean in means)


def test_threads_share_it_and_a_process_without_pyrobnn_runs_it(tmp_path):
    net = nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 3)
    )
    x, y = classification(60)
    module = fitted(net, pb.Categorical(), (x, y), None, pretrained=True).to_module().train()
    alone = [module(rows)["probs"] for rows in x.split(3)]
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda rows: module(rows)["probs"], x.split(3)))
    assert torch.cat(shared).equal(torch.cat(alone))
    torch.export.save(exported(module, x), tmp_path / "served.pt2")
    torch.save((x[:1], alone[0][:1]), tmp_path / "row.pt")
    script = (
        "import sys, torch; sys.modules['pyrobnn'] = sys.modules['pyro'] = None; "
        "x, probs = torch.load('row.pt'); "
        "assert torch.export.load('served.pt2').module()(x)['probs'].allclose(probs, atol=1e-3)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_a_relu_regression_is_served_well_on_every_row():
    x = torch.rand(600, 3)
    data = x[:150], (3 * x[:150, 0]).cos() + 0.05 * torch.randn(150)
    net = pb.MLP(3, 1, hidden=[16])
    net.load_state_dict(fitted(net, pb.Gaussian(0.05), data, pb.MAP(epochs=500)).weights(1)[0])
    post = fitted(net, pb.Gaussian(), data, pb.Laplace(), pretrained=True)
    ratio = post.to_module(num_samples=200)(x)["epistemic_std"] / post.predict(x).epistemic_std
    assert ratio.log().abs().max() < 0.3
