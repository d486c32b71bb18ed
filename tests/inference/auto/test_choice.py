"""What `fit` picks when it is given no method."""

import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.auto import choice, costs
from pyrobnn.inference.method import Method
from tests.problems import classification, regression, small_net, summary


class Picked(Exception):
    pass


@pytest.fixture
def picked(monkeypatch):
    """Return the method that a call would run, on a machine of exactly nominal speed."""

    def stop(problem, time_budget):
        raise Picked(choice.choose(problem, time_budget)[0], problem)

    monkeypatch.setattr("pyrobnn.inference.fitting.choose", stop)
    monkeypatch.setattr(choice, "slowness", lambda problem: 1.0)

    def call(rows, hidden=(50,), prior=None, net=None, classify=False, **options):
        net = net or pb.MLP(3, 1, hidden=hidden)
        likelihood = pb.Bernoulli() if classify else pb.Gaussian()
        model = pb.BNN(net, prior or pb.Isotropic(), likelihood=likelihood)
        with pytest.raises(Picked) as caught:
            pb.fit(model, classification(rows, 2) if classify else regression(rows), **options)
        method, call.problem = caught.value.args
        assert isinstance(method, Method)
        method.check(call.problem.model)
        return method

    return call


def steps_of(sampler):
    return (sampler.num_samples + sampler.warmup_steps) * sampler.steps_per_sample


def test_the_size_decides(picked):
    tiny, small = picked(100), picked(1500)
    assert type(tiny) is type(small) is pb.MCLMC
    assert steps_of(tiny) > steps_of(small)
    assert (tiny.batch_size, small.batch_size) == (100, 1500)
    assert isinstance(picked(30_000).method, pb.Laplace)
    assert type(picked(2000, (512, 512), classify=True)) is pb.Laplace
    assert picked(2000, (512, 512)).method == pb.MAP()


def test_the_priors_and_the_start_decide(picked):
    assert type(picked(100, prior=pb.Point())) is pb.MAP
    assert type(picked(100, pretrained=True)) is pb.Laplace
    assert type(picked(100, prior=pb.Expanded())) is pb.PXSGHMC
    assert type(picked(20_000, prior=pb.Hierarchical())) is pb.SGHMC
    assert picked(20_000, (200, 200), pb.LowRank(4)).guide == "singular"
    assert type(picked(20_000, prior={"output": pb.Isotropic(), "*": pb.Frozen()})) is pb.Laplace
    assert isinstance(picked(100, classify=True).method, pb.Laplace)
    assert type(picked(100, prior=pb.Isotropic(1.0), classify=True)) is pb.MCLMC
    normed = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))
    assert not isinstance(picked(100, net=normed), pb.Sampler)


@pytest.mark.parametrize("seconds", [10, 60, 3600])
def test_chains_get_the_budget_and_a_first_round_that_leaves_half_of_it(seconds, picked):
    method = picked(300, time_budget=seconds)
    step = costs.nominal_seconds(picked.problem, 300, method.num_chains)
    assert method.time_budget == seconds
    assert steps_of(method) * step == pytest.approx(min(seconds / 2, 14_000 * step), rel=0.05)


def test_a_budget_buys_epochs_and_then_members(picked):
    short, usual, long = (
        picked(20_000, (512, 512), classify=True, time_budget=s) for s in (10, None, 1000)
    )
    assert short.training.epochs < usual.training.epochs <= long.method.training.epochs
    assert long.size > 5


def test_a_large_convolutional_network_gets_members_trained_by_muon(picked, monkeypatch):
    def convolutional(channels):
        layers = nn.Linear(3, 256), nn.Unflatten(1, (4, 64)), nn.Conv1d(4, channels, 5)
        layers += nn.Conv1d(channels, channels, 5), nn.AdaptiveAvgPool1d(1), nn.Flatten()
        return nn.Sequential(*layers, nn.Linear(channels, 1))

    method = picked(20_000, net=convolutional(64), classify=True)
    assert (method.size, method.method.training) == (3, pb.MAP(epochs=6, optimizer="muon"))
    timed = picked(20_000, net=convolutional(64), classify=True, time_budget=10_000)
    assert timed.size > 3 and timed.method.training == pb.MAP(epochs=18, optimizer="muon")
    # Its cost, a small network and time to spare each rule it out.
    assert picked(20_000, (512, 512), classify=True).training.optimizer == "adam"
    assert picked(20_000, net=convolutional(16), classify=True).training.optimizer == "adam"
    monkeypatch.setattr(choice, "_SECONDS", 1e5)
    assert picked(20_000, net=convolutional(64), classify=True).method.training.optimizer == "adam"


def test_a_short_budget_still_trains_and_says_what_it_cut(picked):
    method = picked(300, time_budget=0.5)
    assert method.training.epochs > 10
    assert f"cuts training to {method.training.epochs} of" in choice.choose(picked.problem, 0.5)[1]


def test_a_timed_choice_fits_and_is_remembered_by_its_checkpoint(tmp_path, monkeypatch):
    model, data = pb.BNN(small_net(), likelihood=pb.Gaussian()), regression()
    first = pb.fit(model, data, time_budget=0.2, checkpoint=tmp_path, progress=False)
    monkeypatch.setattr(choice, "_Planner", None)  # a later rule must not change the fit either
    again = pb.fit(model, data, time_budget=0.2, checkpoint=tmp_path, progress=False)
    assert torch.equal(summary(first.predict(data[0])), summary(again.predict(data[0])))
    with pytest.raises(pb.SettingError, match="leave method out"):
        pb.fit(model, data, pb.MAP(), time_budget=1)
