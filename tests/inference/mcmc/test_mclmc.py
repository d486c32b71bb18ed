"""MCLMC: its dynamics against BlackJAX's, its draws against closed forms, and its time budget."""

import importlib.util
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.inference import MCLMCKernel
from pyrobnn.inference.mcmc import rounds
from pyrobnn.inference.mcmc.chains import Chains
from pyrobnn.inference.mcmc.mclmc import dynamics
from tests.problems import X, Y, linear_model, regression, small_net

SHORT = {"num_samples": 20, "warmup_steps": 20, "steps_per_sample": 5}


def banana(z):
    return 0.5 * (
        z[..., 0] ** 2 + 4 * (z[..., 1] - 0.5 * z[..., 0] ** 2) ** 2 + (z[..., 2] / 3) ** 2
    )


def walk(step_size, steps):
    """Return the positions, and each step's kinetic energy, of a chain that is never refreshed."""
    position = torch.tensor([[0.5, -0.3, 1.0]], dtype=torch.float64)
    state = dynamics.start(position) | {"measures": True}
    state["velocity"] = position.new_tensor([[0.6, 0.0, -0.8]])
    state["scales"] = position.new_tensor([[1.0, 0.5, 3.0]])
    state["step_size"].fill_(step_size)
    path, kinetic = [position.clone()], []
    for _ in range(steps + 1):
        gradient = torch.func.grad(lambda z: banana(z).sum())(position)
        dynamics.update(position, gradient, 0 * position, state)
        assert state["velocity"].norm() == pytest.approx(1)
        path.append(position.clone())
        kinetic.append(state["gained"].item())
    return torch.cat(path[:-1]), position.new_tensor(kinetic[1:])


def test_blackjax_takes_the_same_steps_and_finds_the_same_moments():
    if importlib.util.find_spec("blackjax") is None:
        pytest.skip("needs blackjax, from the extra 'peers'")
    script = Path(__file__).with_name("blackjax_oracle.py")
    printed = subprocess.run([sys.executable, script], capture_output=True, check=True).stdout
    peer = {
        name: torch.tensor(value, dtype=torch.float64)
        for name, value in json.loads(printed).items()
    }
    path, kinetic = walk(0.4, 6)
    assert path[1:].allclose(peer["path"], atol=1e-10)
    assert kinetic.allclose(peer["kinetic"], atol=1e-10)

    def model(x, y=None):
        z = pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1).mask(False))
        pyro.factor("banana", -banana(z))
        pyro.sample("y", dist.Normal(0 * x[:, 0], 1.0), obs=y)

    method = pb.MCLMC(num_chains=32, num_samples=250, steps_per_sample=10)
    draws = pb.fit(model, (X.float(), Y.float()), method).sample(8000)["z"].double()
    assert ((draws.mean(0) - peer["mean"]).abs() < 0.06 * peer["std"]).all()
    assert draws.std(0).allclose(peer["std"], rtol=0.07)


def test_the_energy_error_goes_as_the_cube_of_the_step():
    errors = []
    for step_size in (0.02, 0.01):
        path, kinetic = walk(step_size, 1)
        errors.append(float(kinetic[0] + banana(path).diff()))
    assert errors[0] / errors[1] == pytest.approx(8, rel=0.05)


@pytest.mark.parametrize(
    ("size", "correlation", "widest"), [(1, 0, 1), (3, 0.9, 1), (30, 0.3, 100)]
)
def test_a_conjugate_regression_is_matched_with_no_step_given(size, correlation, widest):
    x = torch.randn(80, size) * (1 - correlation) ** 0.5 + correlation**0.5 * torch.randn(80, 1)
    x = (x * torch.linspace(1, widest, size)).double()
    y = x @ torch.randn(size).double() + 0.3 * torch.randn(80)
    covariance = torch.linalg.inv(x.T @ x / 0.09 + torch.eye(size))
    mean, std = covariance @ x.T @ y / 0.09, covariance.diagonal().sqrt()
    net = nn.Linear(size, 1, bias=False).double()
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Gaussian(0.3))
    post = pb.fit(model, (x, y), pb.MCLMC(num_chains=24, steps_per_sample=10, warmup_steps=150))
    draws = post.draws["weight"].reshape(-1, size)
    assert draws.std(0).allclose(std, rtol=0.05, atol=0)
    assert ((draws.mean(0) - mean).abs() < 0.1 * std).all()
    assert 0.2 < post.sample_stats["energy_error"].var() / (1e-3 * max(size, 2)) < 3


def test_the_kernel_runs_under_pyros_driver_on_one_constrained_site():
    def model(counts):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        pyro.sample("counts", dist.Poisson(rate).expand([3]).to_event(1), obs=counts)

    kernel = MCLMCKernel(model, steps_per_sample=3)
    mcmc = pyro.infer.MCMC(kernel, num_samples=700, warmup_steps=100, disable_progbar=True)
    mcmc.run(torch.tensor([4.0, 7.0, 3.0]))
    rate = mcmc.get_samples()["rate"]
    assert rate.mean() == pytest.approx(4, abs=0.15) and rate.std() == pytest.approx(1, abs=0.12)


def test_what_is_given_is_kept():
    post = pb.fit(linear_model(), (X, Y), pb.MCLMC(step_size=0.125, decoherence_length=2, **SHORT))
    assert post.record.learned == {"step_size": [0.125] * 4, "decoherence_length": [2] * 4}


def test_minibatches_and_a_missing_warm_up_are_refused():
    with pytest.raises(pb.IncompatibleError, match="all rows"):
        pb.fit(linear_model(), (X, Y), pb.MCLMC(batch_size=2))
    with pytest.raises(pb.SettingError, match="warm-up"):
        pb.fit(linear_model(), (X, Y), pb.MCLMC(warmup_steps=0))


def test_a_chain_that_leaves_the_domain_goes_back():
    def model(x, y=None):
        w = pyro.sample("w", dist.Normal(torch.ones(2), 1.0).to_event(1))
        pyro.sample("y", dist.Normal(0.01 * (w + 1).sqrt().sum() * x[:, 0], 1.0), obs=y)

    post = pb.fit(model, (X.float(), Y.float()), pb.MCLMC(**SHORT | {"num_samples": 100}))
    assert post.sample_stats["diverging"].any() and (post.sample(400)["w"] > -1).all()


def test_a_budget_stops_once_the_chains_converge():
    method = pb.MCLMC(steps_per_sample=1, warmup_steps=200)
    post = pb.fit(linear_model(), (X, Y), method, time_budget=1000)
    assert "converged within" in post.record.notes[-1]
    assert 1 < post.record.settings["steps_per_sample"] < 100
    assert post.draws["weight"].shape[:2] == (4, 250) == post.sample_stats["lp"].shape
    assert post.record.gradient_steps > 4 * 250 * post.record.settings["steps_per_sample"]


@pytest.fixture
def step_clock(monkeypatch):
    """Make a draw take a second for each of its steps, and nothing else take any."""
    now, advance = [0.0], Chains.advance

    def timed(chains):
        now[0] += chains.steps_per_sample
        return advance(chains)

    clock = type("Clock", (), {"monotonic": staticmethod(lambda: now[0])})
    monkeypatch.setattr(Chains, "advance", timed)
    monkeypatch.setattr(rounds, "time", clock)
    monkeypatch.setattr("pyrobnn.inference.mcmc.sampler.time", clock)
    return now


@pytest.mark.parametrize("kind", [pb.MCLMC, pb.SGHMC])
def test_a_budget_is_used_and_not_passed(step_clock, kind):
    model = pb.BNN(small_net(), likelihood=pb.Gaussian())
    post = pb.fit(model, regression(), kind(**SHORT), time_budget=2000)
    assert 1600 < step_clock[0] <= 2000
    assert any("budget ended with an R-hat" in note for note in post.record.notes)


def test_a_resumed_budget_repeats_its_rounds(step_clock, tmp_path, monkeypatch):
    model, data = pb.BNN(small_net(), likelihood=pb.Gaussian()), regression()
    whole = pb.fit(model, data, pb.MCLMC(**SHORT), time_budget=2000)
    calls, advance = itertools.count(), Chains.advance

    def stopping(chains):
        if next(calls) == 85:
            raise KeyboardInterrupt
        return advance(chains)

    monkeypatch.setattr(Chains, "advance", stopping)
    options = {"time_budget": 2000, "checkpoint": tmp_path}
    with pytest.warns(pb.PyroBNNWarning, match="interrupted"):
        partial = pb.fit(model, data, pb.MCLMC(**SHORT), **options)
    assert partial.draws["0.weight"].shape[:2] == (4, 20)
    resumed = pb.fit(model, data, pb.MCLMC(**SHORT), **options)
    assert resumed.draws["0.weight"].equal(whole.draws["0.weight"])
