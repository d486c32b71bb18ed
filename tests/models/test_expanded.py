import math

import pytest
import torch
from pyro import poutine
from torch import nn
from torch.nn import functional as F

import pyrobnn as pb
from pyrobnn.network.initialization import fresh_weights
from tests import zoo


def expanded(net, *depths, **options):
    return pb.BNN(net.double(), pb.Expanded(*depths, **options), likelihood=pb.Categorical())


def random_values(model, *lead):
    return {s.name: torch.randn(*lead, *s.shape, dtype=torch.float64) for s in model.sites()}


def conv_net():
    return nn.Sequential(
        nn.Conv2d(2, 3, 3), pb.FRN(3), nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(4, 5)
    )


def test_a_merged_conv_is_its_factors_in_sequence():
    model = expanded(nn.Conv2d(3, 4, (3, 2), padding=1), 2, 2, outer=True)
    values, x = random_values(model), torch.randn(2, 3, 5, 6, dtype=torch.float64)
    y = x
    for name in ("right1", "right0"):
        y = F.conv2d(y, values[f"weight:{name}"][..., None, None])
    y = F.conv2d(y, values["weight:base"], values["bias:base"], padding=1)
    for name in ("left1", "left0"):
        y = F.conv2d(y, values[f"weight:{name}"][..., None, None])
    torch.testing.assert_close(model.network(model.weights(values), x), y)


@pytest.mark.parametrize("rank", [None, 0, 2])
def test_a_merged_dense_layer_is_the_product(rank):
    model = expanded(nn.Linear(3, 4), 2, 1, rank=rank, outer=True)
    values = random_values(model)

    def matrix(name):
        main = values[f"weight:{name}"]
        thin = values[f"weight:{name}_a"].T @ values[f"weight:{name}_b"] if rank else 0
        return main if rank is None else main.diag() + thin

    left, weights = matrix("left0") @ matrix("left1"), model.weights(values)
    torch.testing.assert_close(weights["weight"], left @ values["weight:base"] @ matrix("right0"))
    torch.testing.assert_close(weights["bias"], left @ values["bias:base"])


def test_the_three_vectors_of_frn_share_one_factor():
    model = expanded(pb.FRN(4))
    values, x = random_values(model), torch.randn(2, 4, 3, 3, dtype=torch.float64)
    assert list(values) == ["weight:base", "weight:left0"]
    scale, shift, threshold = (
        (values["weight:left0"] @ vector)[:, None, None] for vector in values["weight:base"].T
    )
    y = scale * x / (x.square().mean((2, 3), keepdim=True) + 1e-6).sqrt() + shift
    torch.testing.assert_close(model.network(model.weights(values), x), y.maximum(threshold))


def test_nothing_lies_on_the_image_side_or_the_class_side():
    model = expanded(conv_net())
    factors = {s.name: s.shape[0] for s in model.sites() if s.role == "expansion"}
    assert factors == {
        "0.weight:left0": 3,
        "1.weight:left0": 3,
        "2.weight:left0": 4,
        "2.weight:right0": 3,
        "4.weight:right0": 4,
    }
    values = random_values(model)
    assert model.weights(values)["4.bias"].equal(values["4.bias:base"])


@pytest.mark.parametrize("rank", [None, 0, 2])
@pytest.mark.parametrize("name", zoo.ZOO)
def test_the_start_is_the_network_itself(name, rank):
    model = expanded(zoo.build(name)[0], 2, 1, rank=rank)
    own = model.network.weights
    start = model.initialize(own)
    assert {s.name: s.shape for s in model.sites()} == {n: v.shape for n, v in start.items()}
    assert not any(a.startswith(f"{b}.") for a in start for b in start)
    torch.testing.assert_close(model.weights(start), own)


@pytest.mark.parametrize("rank", [None, 2])
def test_leading_axes_are_kept(rank):
    model = expanded(conv_net(), rank=rank)
    values = random_values(model, 2, 3)
    one = model.weights({name: value[1, 2] for name, value in values.items()})
    torch.testing.assert_close({n: w[1, 2] for n, w in model.weights(values).items()}, one)


@pytest.mark.parametrize(
    ("options", "variance"),
    [
        ({}, None),
        ({"rank": 0}, None),
        ({"rank": 3}, None),
        ({"scale": 0.02**0.5, "factor_scale": 0.5**0.5}, 0.02 * (8 / 2) ** 2 * (12 / 2)),
    ],
)
def test_the_implied_variance_and_heavy_tails(options, variance):
    model = expanded(nn.Linear(12, 8), 2, 1, outer=True, **options)
    draws = {s.name: s.distribution.sample((4000,)) for s in model.sites()}
    weight = model.weights(draws)["weight"]
    variance = variance or pb.Isotropic().gaussian_scale(next(iter(model.plan))) ** 2
    assert weight.var() == pytest.approx(variance, rel=0.06)
    assert weight.pow(4).mean() / weight.var() ** 2 > 4  # a normal has 3


def test_a_gradient_step_on_the_factors_is_preconditioned():
    model = expanded(nn.Linear(3, 4, bias=False), outer=True)
    values = {name: value.requires_grad_() for name, value in random_values(model).items()}
    weight = model.weights(values)["weight"]
    loss = weight.sin().sum()
    g, *slopes = torch.autograd.grad(loss, [weight, *values.values()])
    moved = {n: v - 1e-7 * s for (n, v), s in zip(values.items(), slopes, strict=True)}
    p, v, q = (values[f"weight:{name}"] for name in ("left0", "base", "right0"))
    expected = g @ q.T @ v.T @ v @ q + p @ p.T @ g @ q.T @ q + p @ v @ v.T @ p.T @ g
    found = (weight - model.weights(moved)["weight"]) / 1e-7
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_what_stays_plain_is_printed():
    net = nn.Sequential(nn.Embedding(9, 4), nn.LayerNorm(4), nn.Linear(4, 20), nn.Linear(20, 2))
    lines = {line.split()[0]: line for line in str(expanded(net, max_width=10)).splitlines()}
    assert all(
        "Isotropic" in lines[n] and "not expanded" in lines[n] for n in ("0.weight", "1.bias")
    )
    assert "left=0, right=1" in lines["2.weight"] and "max_width" in lines["2.weight"]
    assert "not expanded: the output side stays plain" in lines["3.weight"]
    assert "left=1, right=1" in str(expanded(net, max_width=10, rank=1))


def test_the_trace_carries_the_roles():
    trace = poutine.trace(expanded(conv_net())).get_trace(torch.randn(2, 2, 4, 4))
    assert trace.nodes["2.weight:right0"]["infer"]["role"] == "expansion"


@pytest.mark.parametrize(
    "options", [{"left": -1}, {"right": 1.5}, {"rank": -1}, {"factor_scale": 0}, {"outer": "yes"}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(pb.SettingError, match=next(iter(options))):
        pb.Expanded(**options)


def test_resnet20_has_the_published_counts():
    model = pb.BNN(pb.ResNet20(), pb.Expanded(), likelihood=pb.Categorical())
    assert sum(block.size for block in model.plan) == 274_042
    factors = [site for site in model.sites() if site.role == "expansion"]
    assert len(factors) == 63 and sum(math.prod(site.shape) for site in factors) == 109_056
    start = model.initialize(model.network.weights)
    assert sum(start[site.name].square().sum() for site in factors) / 2 == 1152


def test_resnet20_starts_each_chain_as_it_starts_itself():
    model = pb.BNN(pb.ResNet20(1, 3), likelihood=pb.Categorical())
    for weights in (model.network.weights, fresh_weights(model.network)):
        assert weights["blocks.8.conv2.weight"].var() == pytest.approx(2 / 576, rel=0.03)
        assert not weights["stem.bias"].any()
        assert weights["norm.weight"].equal(torch.tensor([[1.0, 0, 0]] * 16))
    for side in (8, 9):
        assert model.network({}, torch.randn(2, 1, side, 12)).shape == (2, 3)


def test_resnet20_pads_a_halving_conv_after_the_image():
    block, seen = pb.ResNet20().blocks[3], []
    block.conv1.register_forward_pre_hook(lambda _, given: seen.append(given[0][0, 0]))
    block(torch.ones(1, 16, 4, 4))
    assert seen[0].shape == (5, 5) and seen[0][:4, :4].all() and seen[0].sum() == 16
