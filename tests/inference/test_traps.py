"""Set-ups that would give a wrong number in silence."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import pyrobnn as pb
from tests.problems import QUICK, regression, small_net
from tests.zoo import Wired


def fit(net, data, method, prior=None, likelihood=None, **options):
    model = pb.BNN(net, prior or pb.Isotropic(), likelihood=likelihood or pb.Gaussian())
    return pb.fit(model, data, method, **options)


def test_a_containers_own_matrix_is_not_the_last_layer():
    layers = {"token": nn.Parameter(torch.randn(1, 3)), "head": nn.Linear(3, 1)}
    net = Wired(lambda m, x: m.head(x + m.token), **layers)
    post = fit(net, regression(), pb.Laplace(), pb.LastLayer(), pretrained=True)
    assert [block.name for block in post.model.random_blocks()] == ["head"]


def test_a_noise_that_may_have_collapsed_warns():
    with pytest.warns(pb.PyroBNNWarning, match="far too narrow"):
        fit(pb.MLP(3, 1), regression(), pb.MAP(epochs=500))


def test_a_given_noise_is_in_the_targets_units():
    x, y = regression()
    x, y = pd.DataFrame(x.numpy(), columns=list("abc")), pd.Series(100 * y.numpy(), name="y")
    columns = pb.Preprocessing.learn(x, y, "regression")
    post = fit(small_net(), (x, y), QUICK["map"], None, pb.Gaussian(5.0), preprocessing=columns)
    assert post.predict(x).aleatoric_std[0].item() == pytest.approx(5.0)


def test_plain_tensor_attributes_are_saved_and_layer_options_compared(tmp_path):
    def make(beta=1.0):
        layers = {"waves": torch.randn(3, 4), "soft": nn.Softplus(beta), "head": nn.Linear(4, 1)}
        return Wired(lambda m, x: m.head(m.soft(x @ m.waves)), **layers)

    (x, y), path = regression(), tmp_path / "post.safetensors"
    post = fit(make(), (x, y), pb.Laplace(likelihood_temperature=np.float32(2)), pretrained=True)
    post.save(path)
    assert pb.load(path, make()).predict(x).mean.equal(post.predict(x).mean)
    with pytest.raises(pb.FormatError, match="beta"):
        pb.load(path, make(3.0))


@pytest.mark.parametrize("method", ["sghmc", "ensemble"])
def test_the_seed_chooses_among_stored_networks(method):
    x, y = regression()
    post = fit(small_net(), (x, y), QUICK[method])
    assert len({post.sample_functions(x[:1], 1, seed=seed).item() for seed in range(8)}) > 1
    assert len({post.weights(1, seed=seed)[0]["2.bias"].item() for seed in range(8)}) > 1


def test_a_network_that_works_in_place_leaves_the_data_alone():
    with torch.inference_mode():
        cached = regression()
    for x, y in (regression(), cached):
        net = Wired(lambda m, x: m.head(x.sub_(1)), head=nn.Linear(3, 1))
        fit(net, (x, y), QUICK["sghmc"]).predict(x)
        assert x.equal(regression()[0])


@pytest.mark.parametrize(
    "wiring",
    [lambda m, x: m.head(m.lstm(x)[0]), lambda m, x: m.head(nn.functional.dropout(x))],
    ids=["along the rows", "random"],
)
def test_rows_must_be_independent(wiring):
    with pytest.raises(pb.IncompatibleError, match="rows beside it"):
        fit(Wired(wiring, lstm=nn.LSTM(3, 3), head=nn.Linear(3, 1)), regression(), pb.VI())


def test_each_column_of_a_network_gets_its_own_noise():
    x = torch.randn(150, 2)
    y = x.sin() + torch.tensor([0.1, 0.4]) * torch.randn(150, 2)
    post = fit(pb.MLP(2, 2, hidden=[20], activation="tanh"), (x, y), pb.Laplace())
    assert post.record.learned["noise_scale"] == pytest.approx([0.1, 0.4], rel=0.25)


def test_an_ensemble_of_one_mode_warns():
    with pytest.warns(pb.PyroBNNWarning, match="ended as one network"):
        fit(nn.Linear(3, 1), regression(100), pb.Ensemble(method=pb.MAP(epochs=600), size=2))


def test_members_keep_their_own_batch_statistics_through_init():
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    first = fit(net, regression(), QUICK["ensemble"])
    second = fit(net, regression(), QUICK["ensemble"], init=first)
    before, after = ([w["1.running_mean"] for w in post.weights(2)] for post in (first, second))
    assert not before[0].equal(before[1])
    assert torch.stack(after).equal(torch.stack(before))
