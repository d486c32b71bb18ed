import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import pyrobnn as pb
from pyrobnn.inference.transfer import progressive
from pyrobnn.inference.transfer.progressive import fit_progressive
from pyrobnn.seeds import seeded

TRAINING = pb.MAP(epochs=40, batch_size=48, lr=0.08)
LAPLACE = pb.Laplace(training=TRAINING)


def task(index, classes=2, rows=96):
    """The class is the largest of a few features, which differ by task."""
    x = torch.randn(rows, 6, generator=torch.Generator().manual_seed(index), dtype=torch.float64)
    return x, x[:, 2 * index : 2 * index + classes].argmax(1)


def model(classes=2, prior=None, hidden=(7, 5)):
    with seeded(0):
        net = pb.MLP(6, classes, hidden=hidden, activation="tanh").double()
    return pb.BNN(net, prior or pb.Isotropic(1.0), likelihood=pb.Categorical())


class Convolutional(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 3, 2), nn.ReLU(inplace=True), nn.Conv2d(3, 4, (1, 2), padding=(0, 1))
        )
        self.head = nn.Linear(12, classes)

    def forward(self, x):
        return self.head(self.body(x.reshape(-1, 1, 2, 3)).tanh().flatten(1))


@pytest.fixture(scope="module")
def posts():
    found = [None]
    for index, classes in enumerate((2, 3, 2)):
        data = task(index, classes)
        found.append(fit_progressive(model(classes), data, LAPLACE, earlier=found[-1]))
    return found[1:]


def test_under_torchrun_each_rank_fits_its_column_alone(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(
        "pyrobnn.distributed._group", lambda: pytest.fail("It turned to other ranks.")
    )
    assert fit_progressive(model(), task(0), pb.MAP(epochs=1)).was_fitted_on(task(0))


def test_every_task_is_learned_and_earlier_ones_do_not_change_at_all(posts):
    for index, (then, now) in enumerate(zip(posts, posts[-1].tasks, strict=True)):
        x, y = task(index, 3 if index == 1 else 2)
        assert pb.diagnostics.evaluate(now, (x, y), num_samples=20)["accuracy"] > 0.85
        drawn = then.sample_functions(x, 5, seed=3)
        assert torch.equal(drawn, now.sample_functions(x, 5, seed=3)) and drawn.std(0).min() > 0
        assert now.was_fitted_on((x, y))
    alone, later = posts[0].sample(40), posts[-1].sample(40)
    assert all(torch.equal(value, later[name]) for name, value in alone.items())


def test_the_forward_pass_is_the_formula(posts):
    x = task(0, rows=7)[0]
    drawn = posts[-1].predictive_draws(x, num_samples=2).outputs[0]
    for weights, output in zip(posts[-1].weights(2), drawn, strict=True):

        def dense(name, h, weights=weights):
            return functional.linear(h, weights[f"{name}.weight"], weights[f"{name}.bias"])

        h = [dense(f"columns.{k}.net.hidden.0", x).tanh() for k in range(3)]
        z = dense("columns.2.net.hidden.1", h[2])
        z = z + sum(dense(f"columns.2.laterals.{j}.hidden-1", h[j]) for j in range(2))
        torch.testing.assert_close(output, dense("columns.2.net.output", (z / 3).tanh()))


def test_a_lateral_has_its_layers_posterior_as_prior_before_any_temperature():
    cold, plain = (
        fit_progressive(model(), task(0), method)
        for method in (pb.Laplace(training=TRAINING, temperature=1e-3), LAPLACE)
    )
    warm = pb.fit(model(), task(0), pb.Laplace(structure="kron", training=TRAINING))
    expected = warm.as_prior(1)["hidden.1.weight"]
    assert cold.record.settings["temperature"] == 1e-3
    assert plain.record.settings["temperature"] == warm.record.fitting_temperature < 1
    second = fit_progressive(model(), task(1), pb.MAP(epochs=1), earlier=cold)
    (prior,) = (p for block, p in second.model.plan.items() if "laterals" in block.weight)
    torch.testing.assert_close(prior.mean, expected.mean)
    assert prior._spread == pytest.approx(expected._spread, rel=1e-4)


def test_earlier_columns_are_redrawn_for_each_batch(posts):
    rows = posts[0].model.rows(task(1, rows=4))
    loader = progressive._with_laterals(rows, posts[0], 4, seed=0)
    heard = torch.stack([next(iter(loader))[0][1] for _ in range(300)])
    x, weights = task(1, rows=4)[0], posts[0].sample(2000, seed=1)
    weight, bias = (weights[f"columns.0.net.hidden.0.{name}"] for name in ("weight", "bias"))
    expected = (x @ weight.mT + bias[:, None]).tanh()
    assert ((heard.mean(0) - expected.mean(0)) / expected.std(0)).abs().max() < 5 / math.sqrt(300)
    assert (heard.std(0) / expected.std(0)).median() == pytest.approx(1, abs=0.15)


def test_a_saved_network_predicts_the_same_and_can_go_on(posts, tmp_path):
    posts[1].save(tmp_path / "two")
    resumed = fit_progressive(model(), task(2), LAPLACE, earlier=pb.load(tmp_path / "two"))
    x = task(0, rows=7)[0]
    for whole, again in zip(posts[2].tasks, resumed.tasks, strict=True):
        torch.testing.assert_close(whole.sample_functions(x, 3), again.sample_functions(x, 3))


@pytest.mark.parametrize("method", [TRAINING, LAPLACE, pb.VI(epochs=40, batch_size=48, lr=0.08)])
def test_a_conv_net_of_ones_own_with_heads_of_two_sizes(method, tmp_path):
    with seeded(0):
        nets = nn.ModuleList([Convolutional(2), Convolutional(3)])
    post = None
    for index, net in enumerate(nets):
        column = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Categorical())
        data = task(index, index + 2)
        post = fit_progressive(column, data, method, earlier=post, valid=task(index, index + 2, 9))
    assert pb.diagnostics.evaluate(post, data, num_samples=10)["accuracy"] > 0.7
    post.save(tmp_path / "post")
    loaded, x = pb.load(tmp_path / "post", nets), data[0]
    for saved, opened in zip(post.tasks, loaded.tasks, strict=True):
        assert torch.equal(saved.sample_functions(x, 3), opened.sample_functions(x, 3))
    for wrong, message in [
        (None, "Convolutional"),
        (nets[0], "another network"),
        (nets[:1], "2 t"),
    ]:
        with pytest.raises(pb.FormatError, match=message):
            pb.load(tmp_path / "post", wrong)


def test_regression_columns_from_a_source_prior_keep_their_own_noise():
    x = task(0)[0]
    with seeded(0):
        net = pb.MLP(6, 1, hidden=(6,)).double()
    gaussian = pb.BNN(net, likelihood=pb.Gaussian())
    source = pb.fit(gaussian, (x, x[:, 0]), pb.Laplace(structure="kron", training=TRAINING))
    column = pb.BNN(net, source.as_prior(1, fresh_head=True), likelihood=pb.Gaussian())
    post = fit_progressive(column, (x, x[:, 0] + 0.1 * x.roll(1, 0)[:, 1]), LAPLACE)
    post = fit_progressive(column, (x, x[:, 0] + x.roll(1, 0)[:, 1]), LAPLACE, earlier=post)
    quiet, noisy = (each.predict(x, num_samples=8).aleatoric_std.mean() for each in post.tasks)
    assert quiet < 0.4 and 0.7 < noisy < 1.3


def test_mistakes_are_named(posts):
    plain = pb.fit(model(), task(0), pb.Laplace(structure="full", training=pb.MAP(epochs=1)))
    for arguments, message in [
        ({"earlier": plain}, "must come from fit_progressive"),
        ({"laterals": "hidden.1"}, "must list names"),
        ({"laterals": ["hiden.1"]}, "Did you mean 'hidden.1'"),
        ({"laterals": ["output"], "earlier": posts[0]}, "first task set"),
        ({"model": model(hidden=(7, 4)), "earlier": posts[0]}, r"\(4,\) in the new column"),
        ({"model": model(prior=plain.as_prior(1))}, "full Laplace"),
        ({"method": pb.Ensemble()}, "one network"),
        ({"method": pb.Laplace(structure="full")}, "'kron' or 'diag'"),
    ]:
        with pytest.raises(pb.PyroBNNError, match=message):
            fit_progressive(**{"model": model(), "data": task(1), "method": LAPLACE} | arguments)
