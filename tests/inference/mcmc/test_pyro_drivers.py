"""Our kernels under Pyro's own drivers, with chains in turn and in processes."""

import multiprocessing
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC
from pyro.infer.mcmc.api import StreamingMCMC, _MultiSampler
from torch import nn

import pyrobnn as pb
from pyrobnn.inference import LaplaceDiffusionKernel, PXSGHMCKernel, SGHMCKernel
from tests.problems import regression, small_net

pytestmark = pytest.mark.filterwarnings("ignore:num_chains=. is more than available_cpu")
FORK = pytest.param(
    "fork",
    marks=pytest.mark.skipif(
        "fork" not in multiprocessing.get_all_start_methods(), reason="needs fork"
    ),
)
X = torch.randn(200, 2, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([2.0, -1.0]) + 0.1 * torch.randn(
    200, generator=torch.Generator().manual_seed(1)
)
STILL = {"step_size": 1e-7, "steps_per_sample": 1}  # so that a draw shows the chain's start


def trained(prior):
    net = nn.Linear(2, 1)
    net.weight.data, net.bias.data = torch.tensor([[2.0, -1.0]]), torch.zeros(1)
    return pb.BNN(net, prior, likelihood=pb.Gaussian())


def written(x, y):
    weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    noise = pyro.sample("noise_scale", dist.LogNormal(-1.0, 2.0))
    pyro.sample("y", dist.Normal(x @ weight, noise).to_event(1), obs=y)


KERNELS = {
    "sghmc": lambda: SGHMCKernel(trained(pb.Isotropic(1.0)), steps_per_sample=10),
    "px-sghmc": lambda: PXSGHMCKernel(trained(pb.Expanded()), steps_per_sample=10),
    "diffusion": lambda: LaplaceDiffusionKernel(trained(pb.Isotropic(1.0)), num_steps=1),
    "hand-written": lambda: LaplaceDiffusionKernel(written, num_steps=1),
}


@pytest.fixture
def chains(monkeypatch):
    """Make a driver of two chains: in processes of this kind, or for `None` in turn."""

    def make(kernel, context, draws=1, **options):
        monkeypatch.setattr(torch.multiprocessing, "cpu_count", lambda: 8 if context else 1)
        options |= {"num_chains": 2, "mp_context": context, "disable_progbar": True}
        mcmc = MCMC(kernel, draws, 0, **options)
        assert isinstance(mcmc.sampler, _MultiSampler) == bool(context)
        return mcmc

    return make


def run(mcmc, *data):
    mcmc.run(*(data or (X, Y)))
    return mcmc.get_samples(group_by_chain=True)


def check_draws(draws):
    assert draws.pop("noise_scale").flatten().tolist() == pytest.approx([0.1] * 12, rel=0.3)
    assert all(not torch.equal(*values) for values in draws.values())


@pytest.mark.parametrize("context", [None, FORK])
@pytest.mark.parametrize("name", KERNELS)
def test_chains_give_constrained_draws_of_their_own(name, context, chains):
    kernel = KERNELS[name]()
    mcmc = chains(kernel, context, draws=6)
    check_draws(run(mcmc))
    assert list(mcmc.diagnostics()["divergences"]) == ["chain 0", "chain 1"]
    assert pickle.loads(pickle.dumps(kernel)).transforms is None, "a used kernel can be spawned"


def test_spawned_chains_leave_the_parents_network_alone(chains):
    kernel = KERNELS["sghmc"]()
    check_draws(run(chains(kernel, "spawn", draws=6)))
    assert kernel.model.network.weights["weight"].tolist() == [[2.0, -1.0]]


@pytest.mark.parametrize("context", [None, FORK])
def test_a_trained_network_is_kept_in_every_chain_and_in_a_second_run(context, chains):
    mcmc = chains(SGHMCKernel(trained(pb.Isotropic(1.0)), **STILL), context)
    for _ in range(2):
        first, second = run(mcmc)["weight"][:, 0, 0] - torch.tensor([2.0, -1.0])
        assert first.abs().max() < 1e-5
        assert 0.005 < second.abs().max() < 0.06


@pytest.mark.parametrize("context", [None, FORK])
def test_the_chains_of_an_untrained_network_start_far_apart(context, chains):
    net = small_net()
    kernel = SGHMCKernel(pb.BNN(net, likelihood=pb.Gaussian()), batch_size=8, **STILL)
    first, second = run(chains(kernel, context), *regression())["0.weight"][:, 0] - net[0].weight
    assert first.abs().max() < 1e-5
    assert second.abs().max() > 0.1


@pytest.mark.parametrize("context", [None, FORK])
def test_each_chain_takes_its_own_initial_params(context, chains):
    starts = {"weight": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "noise_scale": torch.arange(2.0)}
    saved = ["weight", "noise_scale"]
    kernel = SGHMCKernel(written, **STILL)
    draws = run(chains(kernel, context, initial_params=starts, save_params=saved))
    torch.testing.assert_close(draws["weight"][:, 0], starts["weight"])
    torch.testing.assert_close(draws["noise_scale"][:, 0], starts["noise_scale"].exp())


def test_the_streaming_driver_gives_constrained_statistics():
    mcmc = StreamingMCMC(KERNELS["sghmc"](), 10, 2, disable_progbar=True)
    mcmc.run(X, Y)
    assert float(mcmc.get_statistics(False)["noise_scale"]["mean"]) == pytest.approx(0.1, rel=0.2)
