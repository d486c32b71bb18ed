"""`LowRank`, `RankOne` and `ScaleMixture` against closed forms, NumPy and stock layers."""

import copy
import math

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import pyrobnn as pb
from pyrobnn.models.declared import build_priors
from pyrobnn.settings import declare
from tests.inference.targets.test_targets import generators, targets, value_and_gradient
from tests.problems import QUICK, fit_save_load_and_go_on, regression, small_net

MIXTURE = pb.ScaleMixture(1.5, 0.3, spike_share=0.3)
PRIORS = {
    "low rank": {"0": pb.LowRank(2), "*": pb.LowRank(2)},
    "mixture": {"0.bias": pb.ScaleMixture(), "*": MIXTURE},
    "mixture factors": pb.LowRank(2, entries=MIXTURE, fallback=False),
    "student factors": pb.LowRank(1, entries=pb.IID(dist.StudentT(3.0, 0.0, 0.5))),
    "projected": {"0": pb.LowRank(2, max_norm=0.8), "*": pb.LowRank(3, max_norm=0.8)},
    "rank one": pb.RankOne(MIXTURE),
}


def bnn(net, prior):
    return pb.BNN(net, prior, likelihood=pb.Gaussian(1.0))


def start(model):
    return model.initialize(model.network.weights)


def prior_draw(model, *lead):
    return {site.name: site.distribution.sample(lead) for site in model.sites()}


class Text(nn.Module):
    """Every kind of matrix, a head tied to the embedding, and a weight that its parent reads."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8, padding_idx=0)
        self.conv = nn.Conv1d(8, 8, 3, padding=1)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.gru = nn.GRU(8, 8, batch_first=True)
        self.block = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.cross = nn.MultiheadAttention(8, 2, kdim=11, vdim=11, batch_first=True)
        self.read = nn.Linear(8, 8)
        self.head = nn.Linear(8, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.conv(self.embedding(tokens).mT).mT
        x = self.block(self.gru(self.lstm(x)[0])[0])
        keys = self.head(x)
        x = x + self.cross(x, keys, keys)[0]
        return self.head(self.read(x) @ self.read.weight + next(self.read.parameters()).sum())[
            :, -1
        ]


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus], ids=["by hand", "autograd"])
@pytest.mark.parametrize("prior", PRIORS)
def test_the_direct_target_is_the_traced_one(prior, activation):
    direct, traced = targets("two outputs", PRIORS[prior], activation, num_data=30)
    position = 0.7 * torch.randn(2, direct.layout.size, dtype=torch.float64)
    reordered = traced.layout.flatten(direct.layout.unflatten(position))
    pairs = [value_and_gradient(traced, one) for one in reordered]
    values, gradients = (torch.stack(part) for part in zip(*pairs, strict=True))
    gradients = direct.layout.flatten(traced.layout.unflatten(gradients))
    torch.testing.assert_close(direct.potential(position[0], direct.rows.tensors()), values[0])
    for chains in (1, 2):
        buffer = torch.zeros_like(position[:chains])
        stream = direct.gradients(buffer, None, generators(chains))
        buffer.copy_(position[:chains])
        torch.testing.assert_close(stream(), gradients[:chains])
        torch.testing.assert_close(stream.potential(), values[:chains])


@pytest.mark.parametrize("prior", [pb.LowRank(2), pb.LowRank(2, max_norm=3.0), pb.RankOne()])
def test_a_draw_in_the_stock_layers_gives_the_same_output(prior):
    net, tokens = Text().double().eval(), torch.randint(11, (3, 5))
    model = pb.BNN(net, prior, likelihood=pb.Categorical())
    values = prior_draw(model, 2)
    found = model.network.map(model.weights(values, factored=True), tokens)
    weights = {name: weight[1] for name, weight in model.weights(values).items()}
    net.load_state_dict(model.network.state_dict(weights))
    torch.testing.assert_close(found[1], net(tokens))
    assert not any("forward" in vars(module) for module in model.network.module.modules())


def test_every_matrix_has_the_rank_and_attention_has_it_per_projection():
    model = pb.BNN(Text().double(), pb.LowRank(2), likelihood=pb.Categorical())
    weights = model.weights(prior_draw(model))
    packed = {"block.self_attn.in_proj_weight": 3}
    for name, weight in weights.items():
        if weight.ndim > 1:
            for part in weight.flatten(1).chunk(packed.get(name, 1)):
                assert np.linalg.matrix_rank(part.numpy()) == 2, name
    assert np.linalg.matrix_rank(weights["block.self_attn.in_proj_weight"].numpy()) == 6


def test_one_draw_serves_a_sequence_and_a_repeated_token():
    model = pb.BNN(Text(), pb.LowRank(2), likelihood=pb.Categorical())
    values, y, log_priors = prior_draw(model), torch.zeros(2).long(), []
    for length in (1, 6):
        fixed = poutine.trace(poutine.condition(model, values))
        trace = fixed.get_trace(torch.ones(2, length).long(), y)
        log_priors.append(trace.log_prob_sum(lambda name, _: name in values))
    assert log_priors[0] == log_priors[1]
    table = bnn(nn.Embedding(20, 6), pb.LowRank(2))
    output = table.network(table.weights(prior_draw(table), factored=True), torch.tensor([3, 7, 3]))
    assert output[0].equal(output[2]) and not output[0].equal(output[1])


def test_linear_and_embedding_layers_never_form_their_weight():
    net = nn.Sequential(nn.Embedding(300, 100), nn.Linear(100, 200), nn.Flatten())
    tokens, y = torch.randint(300, (2, 1)), torch.zeros(2, 200)
    through, formed = 2 * 2 * 3 * (100 + 300), 2 * 3 * 100 * 200
    with FlopCounterMode(display=False) as counter:
        bnn(net, pb.LowRank(3))(tokens, y)
    assert counter.get_total_flops() == through
    post = pb.fit(bnn(net, pb.LowRank(3)), (tokens, y), pb.VI(epochs=1), progress=False)
    totals = []
    for count in (1, 1, 3):  # the first call also probes the network
        with FlopCounterMode(display=False) as counter:
            post.predict(tokens, num_samples=count)
        totals.append(counter.get_total_flops())
    assert totals[2] - totals[1] == 2 * through < formed


def test_small_layers_stay_dense_unless_they_are_named():
    net = nn.Sequential(nn.Linear(3, 40), nn.Linear(40, 40), nn.LayerNorm(40), nn.Linear(40, 2))
    model = bnn(net, pb.LowRank(4))
    assert [site.name for site in model.sites() if site.role == "factor"] == [
        "1.weight:a",
        "1.weight:b",
    ]
    lines = {line.split()[0]: line for line in str(model).splitlines()}
    assert "keeps it dense, as rank 4 would be no smaller" in lines["0.weight"]
    assert "LowRank(rank=4" in lines["1.weight"] and "LowRank" not in lines["1.bias"]
    for prior in ({"3": pb.LowRank(4), "*": pb.Point()}, pb.LastLayer(pb.LowRank(4))):
        named = bnn(net, prior)
        assert start(named)["3.weight:a"].shape == (2, 4)
        torch.testing.assert_close(named.weights(start(named))["3.weight"], net[3].weight)


def test_a_random_start_and_the_prior_have_the_variance_of_the_dense_layer():
    squares, starts = [], []
    for _ in range(20):
        layer = nn.Linear(60, 80, bias=False)
        nn.init.kaiming_normal_(layer.weight)
        model = bnn(layer, pb.LowRank(5))
        guide = pb.inference.AutoSingular(model)
        with poutine.block():
            drawn = guide(torch.zeros(1, 60), torch.zeros(1, 80))
        squares.append(model.weights(drawn)["weight"].square().mean())
        starts.append(start(model)["weight:a"][0, 0].item())
    assert torch.stack(squares).mean().item() == pytest.approx(2 / 60 * 1.01**2, rel=0.05)
    assert len(set(starts)) == 20
    assert model.weights(prior_draw(model, 50))["weight"].var() == pytest.approx(8 / 60, rel=0.05)


def test_the_svd_start_is_the_nearest_product_and_energy_picks_the_rank():
    layer = nn.Linear(9, 12).double()
    weight = layer.weight.detach()
    values = np.linalg.svd(weight.numpy(), compute_uv=False)
    model = bnn(layer, pb.LowRank(3, start="svd"))
    error = (model.weights(start(model))["weight"] - weight).norm()
    assert error.item() == pytest.approx(np.linalg.norm(values[3:]))
    held = np.cumsum(values**2) / np.sum(values**2)
    for energy, rank in ((held[1] - 1e-6, 2), (held[1] + 1e-6, 3), (1.0, 9)):
        model = bnn(layer, {"weight": pb.LowRank(energy=energy), "*": pb.Point()})
        assert start(model)["weight:a"].shape == (12, rank)
    torch.testing.assert_close(model.weights(start(model))["weight"], weight)


def test_a_pretrained_network_is_kept_and_a_zero_weight_is_no_saddle():
    net, (x, y) = small_net().double(), regression()
    truncated = copy.deepcopy(net)
    left, values, right = torch.linalg.svd(net[0].weight.detach(), full_matrices=False)
    truncated[0].weight.data = left[:, :1] * values[0] @ right[:1]
    method = pb.VI(guide="singular", epochs=1, lr=1e-12, init_scale=1e-12)
    for prior, expected in ((pb.LowRank(1), truncated), (pb.LowRank(3, fallback=False), net)):
        post = pb.fit(bnn(net, prior), (x, y), method, pretrained=True)
        torch.testing.assert_close(post.predict(x).mean, expected(x.double())[:, 0])
    nn.init.zeros_(net[0].weight)
    values = start(bnn(net, pb.LowRank(1)))
    assert not values["0.weight:a"].any() and values["0.weight:b"].all()


def test_every_draw_is_projected_and_small_ones_are_left_alone():
    net = nn.Sequential(nn.Linear(9, 12), nn.Linear(12, 2)).double()
    capped, free = (bnn(net, pb.LowRank(3, max_norm=cap)) for cap in (0.7, None))
    post = pb.fit(capped, (torch.randn(4, 9), torch.randn(4, 2)), pb.VI(epochs=2, init_scale=1.0))
    for name, lowest in (("0.weight", 0.3), ("1.weight", 0.699)):
        norms = [np.linalg.norm(weights[name].numpy(), 2) for weights in post.weights(20)]
        assert lowest < max(norms) <= 0.7 + 1e-12
    small = {name: 0.01 * value for name, value in prior_draw(capped).items()}
    expected = free.weights(small | {"1.weight": small["1.weight:base"]})
    torch.testing.assert_close(capped.weights(small), expected)


def test_rank_one_scales_rows_and_columns():
    model = bnn(nn.Conv1d(2, 3, 2), pb.RankOne())
    values = prior_draw(model)
    gains = torch.outer(1 + values["weight:rows"], 1 + values["weight:columns"])
    expected = values["weight:base"] * gains.reshape(3, 2, 2)
    torch.testing.assert_close(model.weights(values)["weight"], expected)
    torch.testing.assert_close(model.weights(start(model)), model.network.weights)


def test_the_mixture_is_pyros_and_stays_finite_far_from_the_spike():
    entry = bnn(nn.Linear(1, 1).double(), pb.ScaleMixture(spike_share=0.3)).sites()[0].entry
    scales = torch.tensor([1, math.exp(-6)], dtype=torch.float64)
    shares = dist.Categorical(torch.tensor([0.7, 0.3], dtype=torch.float64))
    expected = dist.MixtureSameFamily(shares, dist.Normal(0 * scales, scales))
    value = torch.tensor([0, 0.001, -0.008, 0.02, 1, -300], dtype=torch.float64)
    torch.testing.assert_close(entry.log_prob(value), expected.log_prob(value))
    curvature = torch.autograd.functional.hessian(lambda w: entry.log_prob(w).sum(), value)
    assert curvature[-1, -1] == pytest.approx(-1)
    draws = entry.sample((20_000,))
    assert (draws.abs() < 0.01).double().mean() == pytest.approx(0.3 + 0.7 * 0.008, abs=0.015)
    assert draws.var() == pytest.approx(entry.variance.item(), rel=0.05)


@pytest.mark.parametrize(
    ("prior", "method"),
    [
        *(("low rank", method) for method in ("map", "vi", "nuts", "sghmc")),
        *((prior, "sghmc") for prior in ("mixture factors", "projected", "rank one")),
        ("mixture factors", "vi"),
        ("rank one", "map"),
    ],
)
def test_fit_save_load_and_go_on(prior, method, tmp_path, monkeypatch):
    monkeypatch.setattr("pyrobnn.inference.mcmc.nuts._APPROACH_STEPS", 5)
    post, loaded = fit_save_load_and_go_on(PRIORS[prior], QUICK[method], tmp_path / "post")
    assert str(loaded.model) == str(post.model)


def test_a_file_holds_the_factors_without_their_product(tmp_path):
    net, path = nn.Linear(200, 200), tmp_path / "post.safetensors"
    post = pb.fit(bnn(net, pb.LowRank(2)), (torch.ones(2, 200),) * 2, pb.VI(epochs=1))
    post.save(path)
    assert path.stat().st_size < 200 * 200
    torch.testing.assert_close(pb.load(path, net).model.network.weights, post.start(0))


def test_map_takes_the_noise_from_the_truncated_network():
    net, x = nn.Linear(4, 4), torch.randn(50, 4)
    y = net(x).detach()
    model = pb.BNN(net, pb.LowRank(1), likelihood=pb.Gaussian())
    post = pb.fit(model, (x, y), pb.MAP(), pretrained=True)
    found = post.predict(x)
    error = (found.mean - y).square().mean(0).sqrt()
    torch.testing.assert_close(found.aleatoric_std[0], error, rtol=0.1, atol=0)
    assert "moved to fit the prior: weight." in repr(post)


@pytest.mark.parametrize("prior", ["low rank", "mixture", "rank one"])
def test_laplace_refuses(prior):
    with pytest.raises(pb.IncompatibleError, match=r"(LowRank|ScaleMixture|RankOne).*VI\(\)"):
        pb.Laplace().check(bnn(small_net(), PRIORS[prior]))


@pytest.mark.parametrize("prior", PRIORS)
def test_the_table_rebuilds_the_prior(prior):
    table = declare(PRIORS[prior])
    assert declare(build_priors(table, "a test")) == table


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pb.LowRank(0), "at least 1"),
        (lambda: pb.LowRank(0.9), "whole number"),
        (lambda: pb.LowRank(energy=90), "at most 1"),
        (lambda: pb.LowRank(2, energy=0.9), "not both"),
        (lambda: pb.LowRank(2, start="SVD"), "'svd'"),
        (lambda: pb.LowRank(2, fallback="no"), "true or false"),
        (lambda: pb.LowRank(2, entries=pb.Expanded()), "entries"),
        (lambda: pb.RankOne(0.1), "entries"),
        (lambda: pb.ScaleMixture(0.001), "must not pass"),
        (lambda: pb.ScaleMixture(spike_share=1), "below 1"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(pb.SettingError, match=message):
        make()
