import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC
from torch import nn
from torch.utils.data import DataLoader, Dataset

import pyrobnn as pb
from pyrobnn.inference import SGHMCKernel
from pyrobnn.inference.mcmc.chains import Chains
from pyrobnn.inference.mcmc.sghmc.dynamics import coefficients, update
from tests.problems import COVARIANCE, MEAN, X, Y, linear_model, task, weight_and_bias


def test_the_stationary_variances_are_those_of_the_discrete_recursion():
    position, momentum = torch.zeros(2, 1, 20_000, dtype=torch.float64)
    state = {"momentum": momentum, "step_factor": 1, "decay_factor": 1}
    state |= coefficients(torch.tensor(0.1), torch.tensor(0.2), 1.0)
    squares = []
    for step in range(150):
        update(position, 25 * position, torch.randn_like(position), state)
        if step >= 50:
            squares.append(torch.stack([position.square().mean(), momentum.square().mean()]))
    assert torch.stack(squares).mean(0).tolist() == pytest.approx([0.042985, 1.19403], rel=0.01)


@pytest.mark.parametrize("schedule", ["constant", "cyclical"])
def test_at_temperature_zero_it_is_momentum_sgd(schedule):
    model, step_size = linear_model(), 0.05
    settings = {"step_size": step_size, "friction": 4.0, "temperature": 0.0, "schedule": schedule}
    method = pb.SGHMC(num_samples=1, num_chains=1, warmup_steps=0, steps_per_sample=9, **settings)
    reached = weight_and_bias(pb.fit(model, (X, Y), method).draws)[0]

    def potential(w):
        return 2 * (w[0] * X[:, 0] + w[1] - Y).square().sum() + w.square().sum() / 2

    w = weight_and_bias(model.network.weights)[0].requires_grad_()
    if schedule == "constant":
        optimizer = torch.optim.SGD([w], lr=step_size**2, momentum=1 - step_size * 4)
        for _ in range(9):
            optimizer.zero_grad()
            potential(w).backward()
            optimizer.step()
    else:
        r = 0
        for size in step_size * (1 + torch.cos(torch.pi * torch.arange(9).double() / 9)) / 2:
            r = (1 - size * 4) * r - size * torch.autograd.grad(potential(w), w)[0]
            w = w + size * r
    assert torch.allclose(reached, w, atol=1e-12)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"batch_size": 2, "steps_per_sample": 60},
        {"sgld": True},
        {"temperature": 0.25},
        {"schedule": "cyclical"},
    ],
    ids=lambda settings: next(iter(settings), "default"),
)
def test_draws_match_the_conjugate_posterior(settings):
    sizes = {"num_chains": 16, "num_samples": 70, "warmup_steps": 10, "steps_per_sample": 40}
    post = pb.fit(linear_model(), (X, Y), pb.SGHMC(**sizes | settings))
    draws, temperature = weight_and_bias(post.draws), settings.get("temperature", 1)
    # Whitened, about 800 effective draws give standard errors of 0.035 and 0.05.
    white = torch.linalg.solve(torch.linalg.cholesky(temperature * COVARIANCE), (draws - MEAN).T)
    assert white.mean(1).abs().max() < 0.14
    assert (white.cov() - torch.eye(2)).abs().max() < 0.2
    assert post.sample_stats["kinetic_temperature"].mean() == pytest.approx(temperature, rel=0.2)


def test_the_kernel_runs_under_pyro_on_a_hand_written_model():
    counts = torch.tensor([3.0, 5.0, 4.0, 6.0])

    def model(counts):
        rate = pyro.sample("rate", dist.Gamma(2.0, 1.0))
        with pyro.plate("rows", 4):
            pyro.sample("counts", dist.Poisson(rate), obs=counts)

    kernel = SGHMCKernel(model, steps_per_sample=5, friction=3.0)
    mcmc = MCMC(kernel, 300, 20, disable_progbar=True)
    mcmc.run(counts)
    rates = mcmc.get_samples()["rate"]  # the posterior is Gamma(20, 5)
    assert float(rates.mean()) == pytest.approx(4.0, abs=0.25)
    assert float(rates.std()) == pytest.approx(0.894, rel=0.2)
    assert "r_hat" in mcmc.diagnostics()["rate"]
    with pytest.raises(pb.IncompatibleError, match="subsample_size"):
        MCMC(SGHMCKernel(model, batch_size=2), 1, disable_progbar=True).run(counts)


def test_a_chain_does_not_depend_on_the_chains_beside_it():
    net, likelihood, data = task("gaussian")
    model = pb.BNN(net.double(), likelihood=likelihood)
    sizes = {"num_samples": 2, "warmup_steps": 2, "steps_per_sample": 10, "batch_size": 8}
    one, three = (
        pb.fit(model, data, pb.SGHMC(num_chains=n, **sizes)).draws["0.weight"] for n in (1, 3)
    )
    assert torch.allclose(one[0], three[0], atol=1e-9)
    assert all((a[-1] - b[-1]).abs().max() > 0.1 for a, b in itertools.combinations(three, 2))


def test_four_chains_of_a_local_class_finish_in_two_workers():
    class Local(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(3, 1).double()

        def forward(self, x):
            return self.layer(x)

    model, data = pb.BNN(Local(), likelihood=pb.Gaussian()), task("gaussian")[2]
    method = pb.SGHMC(num_samples=2, num_chains=4, warmup_steps=1, steps_per_sample=5)
    spread, alone = (pb.fit(model, data, method, workers=n).draws["layer.weight"] for n in (2, 1))
    assert torch.allclose(spread, alone, atol=1e-9)
    assert len(spread[:, -1, 0, 0].unique()) == 4


@pytest.mark.parametrize("name", ["gaussian", "fixed noise", "categorical"])
def test_a_step_far_too_large_raises(name):
    net, likelihood, data = task(name)
    with pytest.raises(pb.DivergenceError, match=r"by step \d+, at step_size=10"):
        pb.fit(pb.BNN(net, likelihood=likelihood), data, pb.SGHMC(step_size=10.0))


def test_a_chain_that_does_not_move_warns():
    with pytest.warns(pb.PyroBNNWarning, match="hardly moved"):
        post = pb.fit(
            linear_model(), (X, Y), pb.SGHMC(step_size=1e-9, num_samples=5, warmup_steps=0)
        )
    assert post.record.settings["step_size"] == 1e-9


def test_friction_that_reverses_the_momentum_is_refused():
    with pytest.raises(pb.SettingError, match="step_size × friction"):
        pb.SGHMC(step_size=0.1, friction=15.0)


def test_a_loader_is_read_afresh_at_every_step():
    reads = []

    class Augmented(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, row):
            reads.append(row)
            return X[row] + 0.01 * torch.randn(1), Y[row]

    method = pb.SGHMC(
        num_samples=5, num_chains=1, warmup_steps=0, steps_per_sample=10, step_size=0.02
    )
    model = linear_model()
    first, second = (pb.fit(model, DataLoader(Augmented(), 2), method) for _ in range(2))
    assert len(reads) >= 2 * 50 * 2
    assert first.record.settings["batch_size"] == 2
    assert first.draws["weight"].equal(second.draws["weight"])


def test_draws_past_the_budget_go_to_disk_unchanged(tmp_path):
    sizes = {"num_samples": 3, "warmup_steps": 2, "steps_per_sample": 10}
    model = linear_model()
    held = pb.fit(model, (X, Y), pb.SGHMC(**sizes))
    spilled = pb.fit(model, (X, Y), pb.SGHMC(memory_budget_gb=1e-9, **sizes))
    assert "on disk" in spilled.record.notes[0]
    spilled.save(tmp_path / "post.safetensors")
    assert (
        pb.load(tmp_path / "post.safetensors", nn.Linear(1, 1))
        .predict(X)
        .std.equal(held.predict(X).std)
    )


def test_warm_starts_put_every_chain_at_the_given_weights():
    method = pb.SGHMC(
        num_samples=1, warmup_steps=0, steps_per_sample=1, step_size=1e-7, temperature=0
    )
    model = linear_model()
    started = pb.fit(model, (X, Y), method, init=pb.fit(model, (X, Y), pb.Laplace()))
    assert torch.allclose(weight_and_bias(started.draws), MEAN, atol=1e-5)
    kept = pb.fit(model, (X, Y), method, pretrained=True)
    assert torch.allclose(
        weight_and_bias(kept.draws), weight_and_bias(model.network.weights), atol=1e-5
    )


@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("step_size", [None, 0.02])
def test_a_chain_that_is_thrown_out_leaves_no_wild_draw_in_silence(
    batch_size, step_size, monkeypatch
):
    advance = Chains.advance

    def kicked(chains):
        if chains.steps == 300:
            chains.state["momentum"][0] += 18
        return advance(chains)

    monkeypatch.setattr(Chains, "advance", kicked)
    sizes = {"num_chains": 2, "num_samples": 60, "warmup_steps": 100, "steps_per_sample": 2}
    method = pb.SGHMC(step_size=step_size, batch_size=batch_size, **sizes)
    if step_size is None:
        post = pb.fit(linear_model(), (X, Y), method)
        assert "1 of 2 chains became unstable" in post.record.notes[0]
        assert (weight_and_bias(post.draws) - MEAN).abs().max() < 1.5
    else:
        with pytest.warns(pb.PyroBNNWarning) as caught:
            post = pb.fit(linear_model(), (X, Y), method)
        assert any("far from the posterior" in str(one.message) for one in caught)
    assert post.sample_stats["diverging"].nonzero().tolist() == [[0, 50]]
