"""The model and the methods that a table gets with no settings."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits

import pyrobnn as pb
from pyrobnn.inference.auto import choice
from pyrobnn.inference.ensemble import table as ensemble
from pyrobnn.inference.ensemble.last_layers import last_layer_offsets
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.targets.table import TableStack
from pyrobnn.models.nets.table import knots_of
from pyrobnn.sklearn import BNNClassifier, BNNRegressor

QUICK = pb.TableEnsemble(size=2, steps=250, batch_size=64)


def table(rows, seed=0):
    """The noise is skewed, and grows with b. c does nothing."""
    random = np.random.default_rng(seed)
    x = pd.DataFrame(random.normal(size=(rows, 3)), columns=list("abc"))
    x["kind"] = random.choice(["p", "q"], rows)
    noise = (random.exponential(size=rows) - 1) * (0.2 + 0.4 * (x["b"] > 0))
    return x, (np.sin(2 * x["a"]) + (x["kind"] == "p") + noise).rename("y")


def built(x, y, task="regression", **options):
    learned = pb.Preprocessing.learn(x, y, task)
    return pb.table_model(x, learned, **options), learned


def target_of(model, learned, x, y):
    rows = model.rows((learned.inputs(x), learned.targets(y)))
    return DirectTarget(model, rows, model.network({}, rows.tensors()[0][:2]))


@pytest.mark.parametrize(("chains", "batch"), [(1, None), (3, None), (3, 20)])
def test_the_hand_written_gradient_is_autograds(chains, batch, monkeypatch):
    x, y = table(80)
    target = target_of(*built(x, y), x, y)
    position = 0.3 * torch.randn(chains, target.layout.size)

    def gradients():
        return target.gradients(position, batch, [torch.Generator() for _ in range(chains)])

    fast = gradients()
    monkeypatch.setattr("pyrobnn.inference.targets.direct.is_plain_table_net", lambda _: False)
    assert isinstance(fast._stack, TableStack) and gradients()._stack is None
    torch.testing.assert_close(fast(), gradients()(), rtol=1e-3, atol=1e-3)


def test_a_small_table_is_sampled_and_beats_even_noise(monkeypatch, tmp_path):
    monkeypatch.setattr(choice, "_USUAL_TABLE_STEPS", 600)
    monkeypatch.setattr("pyrobnn.inference.mcmc.sampler.APPROACH_STEPS", 200)
    (x, y), test = table(400), table(1000, 1)
    post = BNNRegressor().fit(x, y).posterior_
    assert post.record.method == "mclmc" and "LogScale" in str(post.model)
    scores, best_normal = pb.diagnostics.evaluate(post, test), np.log(0.2**0.5 * 17.08**0.5)
    assert scores["nll"] < best_normal - 0.15 and 0.86 < scores["coverage"] < 0.95
    post.save(tmp_path / "post")
    assert (
        pb.load(tmp_path / "post").predict(test[0][:9]).mean.equal(post.predict(test[0][:9]).mean)
    )
    gaps = test[0].assign(a=np.nan)[:200]
    low, high = post.predict(gaps).interval(0.9)
    assert ((low.numpy() <= test[1][:200]) & (test[1][:200] <= high.numpy())).mean() > 0.85


def test_waves_find_an_effect_that_jumps_from_value_to_value():
    random = np.random.default_rng(0)
    codes = random.integers(60, size=3000)
    y = pd.Series(random.random(60)[codes] < 0.5)
    x = pd.DataFrame({"amount": codes + 0.5, "other": random.normal(size=3000)})
    model = BNNClassifier(method=replace(QUICK, steps=600)).fit(x[:2400], y[:2400])
    assert model.score(x[2400:], y[2400:]) > 0.97
    assert model.posterior_.record.learned["shares"][0] < 0.1


def test_the_size_of_the_table_picks_the_method(monkeypatch):
    def stop(problem, budget):
        raise StopIteration(choice.choose(problem, budget)[0])

    monkeypatch.setattr("pyrobnn.inference.fitting.choose", stop)
    for rows, kind in ((10, pb.MCLMC), (1900, pb.MCLMC), (2100, pb.TableEnsemble)):
        with pytest.raises(StopIteration) as caught:
            BNNRegressor().fit(*table(rows))
        assert type(caught.value.value) is kind


def test_a_given_size_means_a_plain_network():
    post = BNNRegressor(hidden=(4,), method=pb.MAP(epochs=2)).fit(*table(300)).posterior_
    assert type(post.model.network.module) is pb.MLP and post.model.likelihood == pb.Gaussian()
    with pytest.raises(pb.IncompatibleError, match="table_model"):
        BNNRegressor(hidden=(4,), method=QUICK).fit(*table(300))


def test_last_layers_are_drawn_with_the_errors_of_least_squares():
    random = np.random.default_rng(0)
    x = pd.DataFrame(random.normal(size=(1500, 2)), columns=["a", "b"])
    y = pd.Series(random.normal(size=1500))
    model, learned = built(x, y, likelihood=pb.Gaussian(1.0))
    target, generator = target_of(model, learned, x, y), torch.Generator().manual_seed(0)
    position = torch.zeros(target.layout.size)
    draws = torch.cat([last_layer_offsets(target, position, generator) for _ in range(300)])
    slopes = target.layout.unflatten(draws)["linear.weight"][:, 0]
    assert slopes.std(0).tolist() == pytest.approx([1500**-0.5] * 2, rel=0.15)


def test_draws_do_not_blur_classes_that_the_ensemble_separates():
    x, y = load_digits(return_X_y=True)
    model = BNNClassifier(method=pb.TableEnsemble(size=1, steps=400)).fit(x[:1200:2], y[:1200:2])
    assert pb.diagnostics.evaluate(model.posterior_, (x[1:1200:2], y[1:1200:2]))["nll"] < 0.3


@pytest.mark.parametrize("stop", [70, 170])
def test_a_stopped_ensemble_resumes_to_the_same_draws(stop, tmp_path, monkeypatch):
    x, y = table(200)
    (model, learned), method = built(x, y), pb.TableEnsemble(size=1, steps=120, batch_size=16)
    options, update, calls = (
        {"preprocessing": learned, "progress": False},
        ensemble._AdamW.update,
        [],
    )
    whole = pb.fit(model, (x, y), method, **options)

    def stopping(*arguments):
        calls.append(None)
        if len(calls) == stop:
            raise KeyboardInterrupt
        update(*arguments)

    monkeypatch.setattr(ensemble._AdamW, "update", stopping)
    for name, value in {"_SHORTEST_WAIT": 0, "_LONGEST_WAIT": 0, "_WRITING_SHARE": 1e9}.items():
        monkeypatch.setattr(f"pyrobnn.inference.runtime.checkpoints.folder.{name}", value)
    with pytest.raises(KeyboardInterrupt):
        pb.fit(model, (x, y), method, checkpoint=tmp_path, **options)
    resumed = pb.fit(model, (x, y), method, checkpoint=tmp_path, **options)
    torch.testing.assert_close(resumed.draws, whole.draws, rtol=0, atol=0)
    assert len(calls) < 245


def test_no_knot_is_a_single_rows_value():
    values = np.append(np.zeros(5000), np.random.default_rng(0).lognormal(size=203))
    knots = knots_of(values, 512)
    assert 20 < len(knots) < 28 and not np.isin(knots[1:], values.astype("f4")).any()
