import copy

import pytest
import torch
from torch import nn

from pyrobnn.errors import IncompatibleError
from pyrobnn.network import Network
from tests import zoo


def moved(net):
    """Return a copy of `net` with other parameters, and those parameters."""
    other = copy.deepcopy(net)
    with torch.no_grad():
        for parameter in other.parameters():
            parameter += torch.randn_like(parameter) / 4
    return other, {name: parameter.detach() for name, parameter in other.named_parameters()}


@pytest.mark.parametrize("name", zoo.ZOO)
def test_weights_are_swapped_in_and_out_again(name):
    net, x = zoo.build(name)
    network, (other, weights) = Network(net), moved(net)
    torch.testing.assert_close(network(weights, x), zoo.call(other, x))
    torch.testing.assert_close(network({}, x), zoo.call(net, x))


@pytest.mark.parametrize("name", ["conv", "lstm", "transformer", "tied", "reused", "bag"])
def test_map_agrees_with_separate_networks(name):
    net, x = zoo.build(name)
    others, weights = zip(moved(net), moved(net), strict=True)
    stacked = {key: torch.stack([one[key] for one in weights]) for key in weights[0]}
    expected = torch.stack([zoo.call(other, x) for other in others])
    torch.testing.assert_close(Network(net).map(stacked, x), expected)


@pytest.mark.parametrize("name", ["conv", "lstm", "tied", "reused"])
def test_a_state_dict_loads_into_the_users_net(name):
    net, x = zoo.build(name)
    other, weights = moved(net)
    net.load_state_dict(Network(net).state_dict(weights))
    torch.testing.assert_close(net(x), other(x))


def test_the_users_net_and_the_copy_do_not_affect_each_other():
    net, x = zoo.build("conv")
    expected, state = net(x), copy.deepcopy(net.state_dict())
    network = Network(net.train())
    network(moved(net)[1], x)
    assert net.training and all(parameter.requires_grad for parameter in net.parameters())
    torch.testing.assert_close(net.state_dict(), state, rtol=0, atol=0)
    nn.init.zeros_(net[0].weight)
    torch.testing.assert_close(network({}, x), expected)


def test_a_failed_call_puts_the_weights_back():
    net, x = zoo.build("lstm")
    network = Network(net)
    with pytest.raises(RuntimeError):
        network(moved(net)[1], x[..., :2])
    torch.testing.assert_close(network({}, x), net(x))


def test_unusable_networks_are_refused():
    with pytest.raises(IncompatibleError, match="no parameters"):
        Network(nn.Tanh())
    with pytest.raises(IncompatibleError, match="lazy"):
        Network(nn.LazyLinear(2))
    with pytest.raises(IncompatibleError, match="dict"):
        Network(zoo.Wired(lambda m, x: {"a": m.a(x)}, a=nn.Linear(2, 2)))({}, torch.zeros(3, 2))


def test_a_tuple_stands_for_its_first_entry():
    net, x = nn.LSTM(2, 2, batch_first=True), torch.randn(3, 1, 2)
    torch.testing.assert_close(Network(net)({}, x), net(x)[0])
