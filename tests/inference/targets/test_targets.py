"""The hot loops against the traced model, which is the definition."""

import pyro
import pytest
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoNormal
from torch import nn

import pyrobnn as pb
from pyrobnn.inference.checks import bind
from pyrobnn.inference.targets import DirectTarget, TracedTarget
from pyrobnn.inference.vi.elbo import MeanFieldELBO
from tests.problems import TASKS, task

PRIORS = {
    "default": pb.Isotropic(),
    "mixed": {"0.bias": pb.Frozen(), "0": pb.Isotropic(2.0), "*": pb.Isotropic()},
    "head": {"0": pb.Frozen(), "*": pb.Isotropic()},
}


def targets(name, prior=None, activation=nn.Tanh, num_data=None):
    net, likelihood, (x, y) = task(name, rows=12)
    net[1] = activation()
    model = pb.BNN(net.double(), prior or pb.Isotropic(), likelihood=likelihood)
    rows = model.rows((x, y))
    bound, found, _ = bind(model, rows)
    direct = DirectTarget(bound, rows, found.output, num_data=num_data)
    return direct, TracedTarget(model, (x, y, num_data), {})


def value_and_gradient(target, position):
    leaf = position.clone().requires_grad_()
    value = target.potential(leaf)
    return value.detach(), torch.autograd.grad(value, leaf)[0]


def generators(count):
    return [torch.Generator().manual_seed(index) for index in range(count)]


# Softplus has no backward pass by hand, so it takes the route through autograd.
@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU, nn.SiLU, nn.Softplus])
@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize("name", TASKS)
def test_the_direct_target_is_the_traced_one(name, prior, activation):
    direct, traced = targets(name, PRIORS[prior], activation, num_data=30)
    assert direct.layout.shapes == traced.layout.shapes
    position = torch.randn(3, direct.layout.size, dtype=torch.float64)
    values, gradients = map(
        torch.stack, zip(*(value_and_gradient(traced, p) for p in position), strict=True)
    )
    assert torch.allclose(direct.potential(position[0], direct.rows.tensors()), values[0])
    for chains in (1, 3):
        stream = direct.gradients(position[:chains].clone(), None, generators(chains))
        assert (stream._stack is None) == (activation is nn.Softplus)
        assert torch.allclose(stream(), gradients[:chains])
        assert torch.allclose(stream.potential(), values[:chains])


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus])
@pytest.mark.parametrize("chains", [1, 2])
@pytest.mark.parametrize("name", ["two outputs", "categorical"])
def test_minibatch_gradients_average_to_the_full_gradient(name, chains, activation):
    direct, traced = targets(name, activation=activation)
    position = torch.randn(chains, direct.layout.size, dtype=torch.float64)
    stream = direct.gradients(position, 4, generators(chains))
    parts = torch.stack([stream().clone() for _ in range(3)])
    assert not torch.allclose(parts[0], parts[1])
    assert torch.allclose(
        parts.mean(0), torch.stack([value_and_gradient(traced, p)[1] for p in position])
    )


@pytest.mark.parametrize("name", ["gaussian", "categorical"])
def test_the_mean_field_loss_is_pyros_elbo_with_an_exact_kl(name):
    direct, _ = targets(name)
    model, batch, size = direct.model, direct.rows.tensors(), direct.layout.size
    elbo = MeanFieldELBO(direct, torch.randn(size).double(), torch.rand(size).double(), 12, seed=0)
    slope = elbo.gradient(0.3).clone()

    parameters = elbo.parameters.clone().requires_grad_()
    loc, scale = parameters[:size], parameters[size:].exp()
    draw = direct.constrain(loc + scale * elbo.noise)
    with pyro.get_param_store().scope():
        assert set(AutoNormal(model)(*batch)) == set(draw)
    trace = poutine.trace(poutine.condition(model, draw)).get_trace(*batch)
    prior = torch.distributions.Normal(direct.center, direct.precision.rsqrt())
    divergence = torch.distributions.kl_divergence(torch.distributions.Normal(loc, scale), prior)
    loss = 0.3 * divergence.sum() - trace.log_prob_sum(lambda site, _: site == "obs")
    assert elbo.loss() == pytest.approx(loss.item())
    assert torch.allclose(slope, torch.autograd.grad(loss, parameters)[0])


def test_a_hooked_network_does_not_take_the_route_by_hand():
    net, likelihood, data = task("gaussian")
    net[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    model = pb.BNN(net, likelihood=likelihood)
    rows = model.rows(data)
    bound, found, _ = bind(model, rows)
    position = torch.randn(1, 27)
    expected = value_and_gradient(TracedTarget(model, data, {}), position[0])[1]
    stream = DirectTarget(bound, rows, found.output).gradients(position, None, generators(1))
    assert torch.allclose(stream()[0], expected, rtol=1e-3)
