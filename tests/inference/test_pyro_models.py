"""`fit` on hand-written Pyro models: against closed forms and Pyro's tools, and its refusals."""

import functools
import itertools
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from scipy import stats
from torch import nn

import pyrobnn as pb
from pyrobnn import diagnostics
from pyrobnn.arviz_compat import arviz
from pyrobnn.inference.preparation.pyro_models import adopt
from pyrobnn.inference.runtime.checkpoints import folder
from pyrobnn.inference.targets import recorded
from tests.problems import QUICK
from tests.pyro_models import (
    GROUPS,
    NOISE,
    conjugate,
    grouped_data,
    levels,
    linear,
    linear_data,
    unrecorded,
    with_network,
)

BRIEF = pb.MAP(epochs=300)
SHORT = pb.MCLMC(num_samples=20, warmup_steps=10, steps_per_sample=5)


def test_laplace_is_exact_on_a_conjugate_model():
    (x, y), new = linear_data(12), linear_data(5, seed=1)[0]
    mean, covariance = conjugate(x, y)
    assert pb.fit(linear, (x, y), pb.MAP()).sample(1)["w"][0].allclose(mean, atol=1e-5)
    post = pb.fit(linear, (x, y), pb.Laplace())
    root = post.factor * post.model.conditioned.spread
    assert (root.T @ root).allclose(covariance, rtol=1e-3)
    prediction = post.predict(new, num_samples=20_000)
    assert prediction.mean.allclose(new @ mean, atol=1e-5)
    assert prediction.std.allclose(((new @ covariance * new).sum(1) + NOISE**2).sqrt(), rtol=0.01)


@pytest.mark.parametrize(
    ("method", "tolerance"),
    [
        (pb.MCLMC(num_chains=24, steps_per_sample=8), 0.05),
        (pb.VI(guide="full"), 0.1),
        (pb.SGHMC(num_chains=24, num_samples=60, steps_per_sample=40, batch_size=20), 0.12),
    ],
    ids=["mclmc", "vi", "minibatches"],
)
def test_a_conjugate_posterior_is_matched(method, tolerance):
    mean, covariance = conjugate(*linear_data())
    draws, std = pb.fit(linear, linear_data(), method).sample(6000)["w"], covariance.diag().sqrt()
    assert draws.std(0).allclose(std, rtol=tolerance)
    assert ((draws.mean(0) - mean).abs() < 3 * tolerance * std).all()


@functools.cache
def exact_spread():
    """The posterior mean and deviation of `levels`' spread, with the normal sites summed out."""
    (x, group), y = grouped_data()
    same, slope = (group[:, None] == group).double(), (x @ x.T).double()
    spread, noise = torch.linspace(0.1, 4, 60).double(), torch.linspace(0.2, 0.45, 20).double()
    grid = (
        spread[:, None, None, None] ** 2 * same
        + slope
        + noise[:, None, None] ** 2 * torch.eye(len(y))
    )
    log = dist.MultivariateNormal(0 * y.double(), grid).log_prob(y.double())
    weights = ((log - noise**2 / 2).logsumexp(1) - spread**2 / 8).softmax(0)
    return float(weights @ spread), float(weights @ spread**2 - (weights @ spread) ** 2) ** 0.5


@pytest.mark.parametrize("centered", [True, False])
def test_the_spread_of_group_levels_is_the_exact_one(centered):
    mean, std = exact_spread()
    method = pb.MCLMC(num_chains=16, num_samples=100, warmup_steps=50, steps_per_sample=20)
    spread = pb.fit(levels(centered), grouped_data(), method).sample(1600)["spread"]
    assert spread.mean() == pytest.approx(mean, rel=0.06)
    assert spread.std() == pytest.approx(std, rel=0.2)
    at_mode = pb.fit(levels(centered), grouped_data(), pb.Laplace(training=BRIEF))
    assert at_mode.sample(1000)["spread"].median() == pytest.approx(mean, rel=0.25)
    assert 0.85 < diagnostics.evaluate(at_mode, grouped_data(800, seed=1))["coverage"] < 0.96


@pytest.mark.parametrize(
    "method",
    [pb.Laplace(), pb.VI(guide="full"), pb.MCLMC(steps_per_sample=10)],
    ids=lambda m: m.name,
)
def test_raw_units_and_vague_priors_need_no_settings(method):
    def model(x, y=None):
        a, b = pyro.sample("a", dist.Normal(0.0, 1e6)), pyro.sample("b", dist.Normal(0.0, 1e6))
        noise = pyro.sample("precision", dist.Gamma(0.001, 0.001)) ** -0.5
        pyro.sample("y", dist.Normal(a + b * x, noise), obs=y)

    random = np.random.default_rng(0)
    x = random.uniform(500, 4000, 200)
    y = 250_000 + 120 * x + random.normal(0, 20_000, 200)
    exact, slope = stats.linregress(x, y), pb.fit(model, (x, y), method).sample(1000)["b"]
    assert slope.mean() == pytest.approx(exact.slope, abs=0.3 * exact.stderr)
    assert slope.std() == pytest.approx(exact.stderr, rel=0.15)


FAMILIES = {
    "StudentT": lambda f, s: dist.StudentT(4.0, f, s),
    "LogNormal": lambda f, s: dist.LogNormal(f, s),
    "Gamma": lambda f, s: dist.Gamma(s + 2, (-f).exp()),
    "Beta": lambda f, s: dist.Beta(f.exp() + 1, s + 1),
    "Poisson": lambda f, s: dist.Poisson(f.exp()),
    "NegativeBinomial": lambda f, s: dist.NegativeBinomial(s + 1, logits=f),
    "GammaPoisson": lambda f, s: dist.GammaPoisson(s + 1, (-f).exp()),
    "ZeroInflatedPoisson": lambda f, s: dist.ZeroInflatedPoisson(f.exp(), gate=s / (1 + s)),
    "Bernoulli": lambda f, s: dist.Bernoulli(logits=f),
    "Categorical": lambda f, s: dist.Categorical(logits=torch.stack([f, -f, s + 0 * f], -1)),
    "OrderedLogistic": lambda f, s: dist.OrderedLogistic(f, torch.stack([-s, s], -1)),
}


@pytest.mark.parametrize("name", [*FAMILIES, "Binomial"])
def test_each_family_scores_as_pyro_does(name):
    def family(x, w, s):
        trials = 3 + (x[:, 1] > 0).float() * 4
        return FAMILIES.get(name, lambda f, _: dist.Binomial(trials, logits=f))(x @ w, s)

    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        s = pyro.sample("s", dist.LogNormal(-1.0, 0.3))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", family(x, w, s), obs=y)

    x = torch.randn(60, 2)
    y = family(x, torch.tensor([0.7, -0.4]), torch.tensor(0.4)).sample()
    y = y.long() if name == "Bernoulli" else y
    post = pb.fit(model, (x, y), pb.Laplace(predictive="sampled", training=BRIEF))
    draws = post.sample(50)
    assert (draws["w"].mean(0) - torch.tensor([0.7, -0.4])).abs().max() < 0.6
    each = [family(x, w, s) for w, s in zip(draws["w"], draws["s"], strict=True)]
    prediction, y = post.predict(x, num_samples=50), y.float()
    expected = torch.stack([one.log_prob(y) for one in each]).logsumexp(0) - np.log(50)
    assert prediction.log_prob(y).float().allclose(expected, atol=1e-3)
    if post.task == "regression":
        simulated = torch.cat([one.sample((400,)) for one in each])
        assert prediction.cdf(y).float().allclose((simulated <= y).float().mean(0), atol=0.02)


@pytest.fixture(scope="module")
def fitted():
    methods = {
        name: QUICK[name] for name in ("map", "laplace", "swag", "sghmc", "nuts", "vi", "ensemble")
    }
    methods |= {"mclmc": SHORT, "guide": pb.VI(guide=AutoNormal, epochs=5)}
    prior = {"hidden.0.weight": pb.Frozen(), "hidden.0.bias": pb.Point(), "*": pb.Isotropic()}

    def build(seed):
        torch.manual_seed(seed)
        effect, spread = (pb.RandomNetwork(pb.MLP(1, 1, hidden=[3]), prior, name=n) for n in "fg")

        def model(x, group, y=None):
            with pyro.plate("group", GROUPS):
                level = pyro.sample("level", dist.Normal(0.0, 1.0))
            offset = pyro.param("offset", torch.tensor(0.5), constraint=dist.constraints.positive)
            pyro.deterministic("contrast", level[0] - level[1])
            mean = pyro.deterministic("mean", effect(x)[:, 0] + level[group])
            pyro.sample("y", dist.Normal(mean, offset + spread(x)[:, 0].sigmoid()), obs=y)

        return model

    @functools.cache
    @unrecorded()
    def fit(name):
        return pb.fit(build(0), grouped_data(40), methods[name])

    return build, fit


@pytest.mark.parametrize(
    "name", ["map", "laplace", "swag", "sghmc", "nuts", "vi", "guide", "ensemble", "mclmc"]
)
def test_each_method_fits_and_reopens_with_the_frozen_weights(fitted, name, tmp_path):
    build, fit = fitted
    before = set(pyro.get_param_store().keys())
    post, x = fit(name), grouped_data(9, seed=1)[0]
    assert set(pyro.get_param_store().keys()) == before
    post.save(tmp_path / "post")
    again = pb.load(tmp_path / "post", build(1))
    assert again.predict(x).mean.equal(post.predict(x).mean)
    draws = again.sample(2)
    assert {"level", "offset", "contrast", "f.output.weight", "g.output.bias"} <= draws.keys()
    assert "mean" not in draws and (draws["offset"] != 0.5).all()
    assert draws["contrast"].allclose(draws["level"][:, 0] - draws["level"][:, 1])


def test_it_is_compared_stacked_and_conformalised_beside_a_bnn(fitted, tmp_path):
    class Both(nn.Linear):
        def forward(self, x, group):
            return super().forward(x)

    (build, fit), test = fitted, grouped_data(200, seed=1)
    bnn = pb.fit(pb.BNN(Both(1, 1), likelihood=pb.Gaussian()), grouped_data(40), BRIEF)
    posts = {"pyro": fit("mclmc"), "bnn": bnn}
    table = diagnostics.compare(posts, test, train=grouped_data(40))
    stacked = diagnostics.stack(posts, test)
    assert -stacked.predict(test[0]).log_prob(test[1]).mean() <= table["nll"].min() + 1e-4
    stacked.save(tmp_path / "stack")
    again = pb.load(tmp_path / "stack", {"pyro": build(1), "bnn": Both(1, 1)})
    assert again.predict(test[0]).mean.equal(stacked.predict(test[0]).mean)
    x, y = grouped_data(1000, seed=2)
    low, high = diagnostics.conformalize(posts["pyro"], test).interval(x)
    assert 0.84 < ((low <= y) & (y <= high)).float().mean() < 0.96


def test_another_model_and_none_are_refused_at_load(tmp_path):
    def other(x, y=None):
        linear(2 * x, y)

    pb.fit(linear, linear_data(), BRIEF).save(tmp_path / "post")
    for model, message in (
        (None, "load.path, model"),
        (other, "predicts otherwise"),
        (levels(), "another model"),
    ):
        with pytest.raises(pb.FormatError, match=message):
            pb.load(tmp_path / "post", model)


def sized_by_the_rows(x, group, y=None):
    with pyro.plate("group", int(group.max()) + 1):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(level[group] + x[:, 0], 0.3), obs=y)


def branching(x, group, y=None):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal((slope if slope > 0 else 3 * slope) * x[:, 0], 0.3), obs=y)


def moving_bounds(x, group, y=None):
    top = pyro.sample("top", dist.Exponential(1.0))
    with poutine.scale(scale=0.5):
        pyro.sample(
            "y", dist.Normal(pyro.sample("w", dist.Uniform(0.0, top)) * x[:, 0], 1.0), obs=y
        )


def selecting(x, group, y=None):
    mean = torch.zeros(len(x))
    mean[group > 3] = pyro.sample("w", dist.Normal(0.0, 1.0)) * x[group > 3, 0]
    pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@pytest.mark.parametrize("size", [None, 5])
@pytest.mark.parametrize(
    ("model", "is_replayed"),
    [
        (with_network(pb.Hierarchical()), True),
        (levels(False), True),
        (moving_bounds, True),
        (sized_by_the_rows, None),
        (selecting, None),
        (branching, False),
    ],
    ids=["network", "levels", "bounds", "sized", "selecting", "branching"],
)
@torch.no_grad()
def test_gradients_are_those_of_pyros_trace(model, is_replayed, size):
    data = grouped_data(40)
    adopted = adopt(model, data, None, None)
    rows, module = adopted.rows(data), adopted.conditioned
    target = recorded.RecordedTarget(adopted, rows, adopted.network({}, data[0]))

    def generators():
        return [torch.Generator().manual_seed(at) for at in (1, 2)]

    position = torch.zeros(2, target.layout.size)
    gradients = target.gradients(position, size, generators())
    if is_replayed is not None:
        assert hasattr(gradients._gradient, "__self__") == is_replayed

    def potential(u, batch):
        values, free = {}, module.free({"(latents)": u})

        class Place(poutine.messenger.Messenger):
            def _pyro_sample(self, site):
                if site["name"] in free:
                    move = torch.distributions.biject_to(site["fn"].support)
                    site["value"] = move(z := free[site["name"]])
                    values[site["name"]] = move.log_abs_det_jacobian(z, site["value"]).sum()

        def total(rows, wanted):
            trace = poutine.trace(Place()(model)).get_trace(*rows[0], rows[1])
            return trace.log_prob_sum(lambda name, _: (name == "y") == wanted)

        return -total(batch, True) * 40 / len(batch[1]) - total(data, False) - sum(values.values())

    streams = [rows.shuffled(size or 40, generator) for generator in generators()]
    for _ in range(4):
        position.normal_(0, 0.5)
        with torch.enable_grad(), pyro.validation_enabled(False):
            leaf = position.clone().requires_grad_()
            exact = torch.stack([potential(u, next(s)) for u, s in zip(leaf, streams, strict=True)])
            slope = torch.autograd.grad(exact.sum(), leaf)[0]
        assert gradients().allclose(slope, rtol=1e-3, atol=1e-3)
        assert gradients.potential().allclose(exact, rtol=1e-4)


def test_a_fit_keeps_no_row_and_predicts_one():
    (x, group), y = grouped_data(40)
    post = pb.fit(sized_by_the_rows, ((x, group), y), SHORT)
    assert x[:4].numpy().tobytes() not in pickle.dumps(post)
    assert post.predict((x[:1], group[:1])).mean.allclose(post.predict((x, group)).mean[:1])
    with pytest.raises(pb.DataError, match="out of bounds"):
        post.predict((x, group.index_fill(0, torch.tensor(30), GROUPS)))


def test_an_interrupted_fit_resumes_unless_the_prior_has_changed(tmp_path, monkeypatch):
    def wider(x, y=None):
        with poutine.scale(scale=0.5):
            linear(x, y)

    method = pb.SGHMC(num_samples=6, warmup_steps=2, steps_per_sample=5, batch_size=8)
    whole = pb.fit(linear, linear_data(), method).sample(24)["w"]
    calls, call = itertools.count(), recorded._Gradients.__call__

    def stopping(gradients):
        if next(calls) == 4 * 500 + 27:
            raise KeyboardInterrupt
        return call(gradients)

    monkeypatch.setattr(recorded._Gradients, "__call__", stopping)
    monkeypatch.setattr(folder.Loop, "is_due", lambda *_: True)
    with pytest.raises(KeyboardInterrupt):
        pb.fit(linear, linear_data(), method, checkpoint=tmp_path, on_interrupt="raise")
    assert pb.fit(linear, linear_data(), method, checkpoint=tmp_path).sample(24)["w"].equal(whole)
    with pytest.raises(pb.FormatError, match="priors"):
        pb.fit(wider, linear_data(), method, checkpoint=tmp_path)


@unrecorded()
def test_a_pyro_module_with_random_layers_fits():
    class Net(PyroModule):
        def __init__(self):
            super().__init__()
            self.first, self.last = PyroModule[nn.Linear](1, 6), PyroModule[nn.Linear](6, 1)
            for layer in (self.first, self.last):
                for name, shape in (("weight", layer.weight.shape), ("bias", layer.bias.shape)):
                    setattr(layer, name, PyroSample(dist.Normal(0.0, 2.0).expand(shape).to_event()))

        def forward(self, x, y=None):
            mean = self.last(self.first(x).tanh())[:, 0]
            pyro.sample("y", dist.Normal(mean, 0.1).to_event(1), obs=y)

    x = torch.linspace(-2, 2, 200)[:, None]
    post = pb.fit(
        Net(), (x, (2 * x[:, 0]).sin()), pb.MCLMC(num_samples=10, warmup_steps=20, num_chains=2)
    )
    assert (post.predict(x).mean - (2 * x[:, 0]).sin()).abs().mean() < 0.05
    assert not post.model.is_identified("first.bias")


def test_a_table_hands_over_its_group_and_a_new_one_is_wider():
    def model(x, group, y=None):
        assert x.shape[1] == 1
        levels()(x, group, y)

    (x, group), y = grouped_data()
    table = pd.DataFrame({"site": [f"s{at}" for at in group.tolist()], "x": x[:, 0].numpy()})
    columns = pb.Preprocessing.learn(table, y, "regression")
    post = pb.fit(
        model,
        (table, y),
        pb.MCLMC(num_samples=30, warmup_steps=20, steps_per_sample=10),
        preprocessing=columns,
    )
    assert (post.predict(table).mean - y).square().mean().sqrt() < 0.35
    known, new = post.predict(pd.DataFrame({"site": ["s1", "elsewhere"], "x": 0.0})).std
    assert new > 1.5 * known
    labels = diagnostics.to_arviz(post, (table, y))["posterior"]["level"]["group"]
    assert labels.values.tolist() == [f"s{at}" for at in range(GROUPS)]


def test_with_no_method_it_is_sampled(monkeypatch):
    monkeypatch.setattr("pyrobnn.inference.auto.choice._USUAL_STEPS", 2000)
    post = pb.fit(linear, linear_data(), progress=False)
    assert post.record.method == "mclmc"
    assert (
        arviz().summary(diagnostics.to_arviz(post, linear_data()), var_names=["w"])["r_hat"].max()
        < 1.03
    )


def slope():
    return pyro.sample("w", dist.Normal(0.0, 1.0))


def observe(mean, y):
    pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


def subsampled(x, y=None):
    w = slope()
    with pyro.plate("rows", len(x), subsample_size=4) as rows:
        observe(w * x[rows], y[rows])


def fixed_plate(x, y=None):
    w = slope()
    with pyro.plate("rows", 12):
        observe(w * x, y)


LAYER, SHARED = nn.Linear(1, 1), pb.RandomNetwork(nn.Linear(1, 1))
REFUSED = {
    "is discrete": lambda x, y=None: observe(pyro.sample("k", dist.Poisson(1.0)) * x, y),
    "for each row": lambda x, y=None: observe(pyro.sample("z", dist.Normal(x, 1.0).to_event(1)), y),
    "would broadcast": lambda x, y=None: observe(slope() * x[:, None], y),
    "as they are": lambda x, y=None: observe(slope() * x, y.exp()),
    "rows beside it": lambda x, y=None: observe(slope() * (x - x.mean()), y),
    "from call to call": lambda x, y=None: observe(slope() * torch.randn_like(x), y),
    "y=None": lambda x, y=None: observe(slope() + y.mean(), y),
    "reads y": lambda x, y=None: observe(slope() + (0 if y is None else y), y),
    "no latent": lambda x, y=None: observe(x, y),
    "gradient is zero": lambda x, y=None: observe(slope().detach() * x, y),
    "a mean, a variance and a cdf": lambda x, y=None: pyro.sample(
        "y", dist.Stable(1.5, 0.0, 1.0, slope() * x), obs=y
    ),
    "single numbers": lambda x, y=None: pyro.sample(
        "y", dist.MultivariateNormal(slope() * x, torch.eye(len(x))), obs=y
    ),
    "use RandomNetwork": lambda x, y=None: observe(
        slope() * pyro.module("m", LAYER)(x[:, None])[:, 0], y
    ),
    "twice": lambda x, y=None: observe((SHARED(x[:, None]) - SHARED(-x[:, None]))[:, 0], y),
    "bounds must not depend": lambda x, y=None: observe(
        slope() + 0 * pyro.sample("b", dist.Uniform(0.0, len(x))), y
    ),
    "subsampled plate": subsampled,
    "any number of rows": fixed_plate,
    "fails as model": lambda x, y=None: x[0, 0, 0],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_fitted_soundly_is_refused_by_name(message):
    with pytest.raises(pb.IncompatibleError, match=message):
        pb.fit(REFUSED[message], (torch.randn(12), torch.randn(12)))


def test_what_needs_a_bnn_says_so():
    for method in (pb.LaplaceDiffusion(), pb.Laplace(structure="kron")):
        with pytest.raises(pb.IncompatibleError, match="needs a BNN"):
            pb.fit(linear, linear_data(), method)
    post = pb.fit(linear, linear_data(), pb.VI(epochs=2))
    for call in (
        lambda: post.weights(1),
        post.as_prior,
        lambda: diagnostics.certify(post, linear_data()),
    ):
        with pytest.raises(pb.IncompatibleError, match="needs a BNN"):
            call()
    with pytest.raises(pb.DataError, match="row 0"):
        pb.fit(
            lambda x, y=None: pyro.sample("y", dist.Poisson((slope() * x).exp()), obs=y),
            (torch.ones(3), -torch.ones(3)),
        )
