"""A network with priors inside a hand-written Pyro model, under Pyro's own tools."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn

import pyrobnn as pb
from tests.problems import regression, small_net

PRIORS = [
    pb.Isotropic(),
    pb.Hierarchical(),
    pb.Expanded(),
    pb.LowRank(1),
    pb.ScaleMixture(),
    pb.LastLayer(),
]


def regressor(network):
    def model(x, y=None):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x).squeeze(-1), 0.5), obs=y)

    return model


@pytest.mark.parametrize("prior", PRIORS, ids=lambda prior: type(prior).__name__)
def test_inside_a_plate_it_has_the_density_of_a_bnn(prior):
    net, (x, y) = small_net(), regression()
    with pyro.get_param_store().scope():
        trace = poutine.trace(regressor(pb.RandomNetwork(net, prior, name="f"))).get_trace(
            x, y.flatten()
        )
        values = {
            n.removeprefix("f."): s["value"]
            for n, s in trace.iter_stochastic_nodes()
            if n != "rows"
        }
        bnn = poutine.condition(pb.BNN(net, prior, likelihood=pb.Gaussian(0.5)), data=values)
        assert poutine.trace(bnn).get_trace(x, y).log_prob_sum().allclose(trace.log_prob_sum())


def test_it_returns_the_networks_own_output():
    net, x = nn.Bilinear(2, 3, 4), (torch.randn(5, 2), torch.randn(5, 3))
    weights = {f"net.{name}": weight.detach() for name, weight in net.named_parameters()}
    network = poutine.condition(pb.RandomNetwork(net), data=weights)
    assert network(*x).equal(net(*x)) and network(input1=x[0], input2=x[1]).equal(net(*x))


def test_a_subsampled_plate_does_not_scale_the_prior():
    network, x = pb.RandomNetwork(small_net()), torch.randn(20, 3)

    def model():
        with pyro.plate("rows", 20, subsample_size=5) as rows:
            network(x[rows])

    site = poutine.trace(model).get_trace().nodes["net.0.weight"]
    assert site["scale"] == 1 and site["value"].shape == (5, 3)


@pytest.mark.parametrize("draws", [3, 7])
def test_parallel_draws_are_those_made_in_turn(draws):
    network, x = pb.RandomNetwork(small_net()), torch.randn(7, 3)

    def model(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(network(x).squeeze(-1), 1e-6))

    sites = pyro.infer.Predictive(model, num_samples=draws)(x)
    weights = {name: value for name, value in sites.items() if name != "y"}
    again = pyro.infer.Predictive(model, weights, parallel=True)(x)["y"]
    assert again.allclose(sites["y"], atol=1e-4)


def test_one_draw_serves_several_calls():
    function, x = pb.RandomNetwork(small_net()).sample(), torch.randn(4, 3)
    assert function(x)[:2].allclose(function(x[:2]), atol=1e-5)


def test_a_gradient_that_is_not_the_networks_is_refused():
    class Cut(nn.Linear):
        def forward(self, x):
            return x @ self.weight.detach().T + self.bias

    with pytest.raises(pb.IncompatibleError, match="gradient of 'weight'"):
        pb.RandomNetwork(Cut(3, 1))(torch.randn(4, 3))
