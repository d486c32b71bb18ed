"""The diagnostics of low-rank weights, against NumPy and closed forms."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.diagnostics import (
    gaussian_complexity,
    pac_bayes_complexity,
    rank_error,
    singular_values,
)
from tests.diagnostics.pages import Page


def data(seed):
    x = torch.randn(40, 6, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return x, x[:, :5].tanh()


def capped(net, prior=None):
    return pb.BNN(net, prior or pb.LowRank(2, max_norm=1.5), likelihood=pb.Gaussian(1.0))


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    net = nn.Linear(6, 5).double()
    model = pb.BNN(net, pb.LowRank(2), likelihood=pb.Gaussian(0.5))
    method = pb.VI(guide="singular", epochs=10, kl_weight=0.25)
    return net, pb.fit(model, data(0), method, pretrained=True)


def test_singular_values_are_numpys(fitted):
    net = nn.ModuleDict({"conv": nn.Conv1d(2, 3, 4), "attention": nn.MultiheadAttention(4, 2)})
    found = singular_values(net)
    key = net.attention.in_proj_weight[4:8]
    for name, matrix in (
        ("conv", net.conv.weight.flatten(1)),
        ("attention.in_proj_weight[key]", key),
    ):
        expected = np.linalg.svd(matrix.detach().numpy(), compute_uv=False)
        np.testing.assert_allclose(found[name], expected, rtol=1e-5)
    assert len(found) == 5
    loc = fitted[1].loc
    mean = (loc["weight:a"] @ loc["weight:b"].T).numpy()
    np.testing.assert_allclose(singular_values(fitted[1])["weight"], np.linalg.svd(mean)[1][:2])


def test_the_split_bounds_the_change_of_a_lipschitz_loss(fitted):
    net, post = fitted
    row, own, best = rank_error(post, net).loc["weight"], post.start(0)["weight"], net.weight.data
    left, values, right = np.linalg.svd(best.numpy(), full_matrices=False)
    truncated = torch.from_numpy(left[:, :2] * values[:2] @ right[:2])
    assert row["rank_bias"] == pytest.approx(np.linalg.norm(values[2:]))
    assert row["learning_error"] == pytest.approx((own - truncated).norm().item())
    assert row["rank_bias"] < row["distance"] < row["bound"]
    x, labels = torch.randn(500, 6).double(), torch.randint(5, (500,))

    def gap(weight):
        losses = [
            nn.functional.cross_entropy(x @ w.T, labels, reduction="none") for w in (weight, best)
        ]
        return ((losses[0] - losses[1]).abs() / (math.sqrt(2) * x.norm(dim=1))).max()

    assert gap(truncated) <= row["rank_bias"] and gap(own) <= row["bound"]
    with pytest.raises(pb.IncompatibleError, match="another network"):
        rank_error(post, nn.Linear(6, 4))


def test_the_complexity_is_measured_at_the_fitted_rank_and_scaled_elsewhere(fitted):
    post = fitted[1]
    table = pac_bayes_complexity(post, confidence=0.9)

    def kl(name, prior):
        loc, scale = post.loc[name], post.scale[name]
        return float(((prior / scale).log() + (scale**2 + loc**2) / (2 * prior**2) - 0.5).sum())

    bias = kl("bias", (8 / 6) ** 0.5)
    factors = sum(kl(name, (8 / 6 / 2) ** 0.25) for name in ("weight:a", "weight:b"))
    assert table.index.tolist() == [1, 2, 4] and table["fitted"].tolist() == [False, True, False]
    assert table["kl"].tolist() == pytest.approx([bias + factors * r / 2 for r in (1, 2, 4)])
    expected = math.sqrt((bias + factors + math.log(2 * math.sqrt(40) / 0.1)) / 80)
    assert table.loc[2, "complexity"] == pytest.approx(expected)
    assert table.loc[2, "ratio"] == pytest.approx(math.sqrt(22 / 30))
    assert (table["worst_case"] > table["complexity"]).all()


def test_the_gaussian_bound_is_above_the_exact_complexity_of_one_layer():
    x = data(0)[0]
    found = gaussian_complexity(capped(nn.Linear(6, 5, bias=False)), x)
    noise = torch.randn(500, 40, 5, dtype=torch.float64)
    exact = 1.5 / 40 * torch.linalg.svdvals(noise.mT @ x)[:, :2].sum(1).mean()
    assert exact < found < 15 * exact
    deep = nn.Sequential(nn.Linear(6, 9, bias=False), nn.ReLU(), nn.Linear(9, 1, bias=False))
    size = 2 * (6 + 9) + 1 * (9 + 1)
    expected = x.norm() * 1.5**2 / 40 * (1 + math.sqrt(2 * size * math.log(12 * math.sqrt(40))))
    assert gaussian_complexity(capped(deep), x) == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("net", "prior", "message"),
    [
        (nn.Linear(6, 5), None, "no biases"),
        (nn.Linear(6, 5), {"bias": pb.Frozen(), "*": pb.LowRank(2, max_norm=1)}, "no biases"),
        (nn.Linear(6, 5, bias=False), pb.LowRank(2), "max_norm"),
        (nn.Sequential(nn.Linear(6, 5, bias=False), nn.SiLU()), None, "ReLU or Tanh"),
        (nn.LSTM(6, 5, bias=False), None, "covers only"),
    ],
)
def test_the_gaussian_bound_refuses_what_it_does_not_cover(net, prior, message):
    with pytest.raises(pb.IncompatibleError, match=message):
        gaussian_complexity(capped(net, prior), data(0)[0])


def test_the_table_and_the_page_show_sizes_and_the_kl_weight(fitted, tmp_path):
    net, post = fitted
    model = pb.BNN(net, likelihood=pb.Gaussian(0.5))
    members = pb.Ensemble(method=pb.VI(epochs=1, kl_weight=2), size=2)
    posts = {
        "thin": post,
        "map": pb.fit(model, data(0), pb.MAP(epochs=1)),
        "members": pb.fit(model, data(0), members),
    }
    written = pb.diagnostics.report(posts, data(1), tmp_path / "page.html")
    table = written.table.loc[list(posts)]
    assert table["parameters"].tolist() == [2 * (22 + 5), 35, 2 * 2 * 35]
    np.testing.assert_equal(table["kl_weight"].tolist(), [0.25, math.nan, 2])
    page = Page(written.path)
    assert "thin had a KL weight of 0.25" in page.text
    assert f"{post.kl_divergence():,.1f}" in page.text
    assert {"The singular values of thin", "The complexity of thin against rank"} < {*page.pictures}
    with pytest.raises(pb.IncompatibleError, match="no KL"):
        pac_bayes_complexity(posts["map"])
    with pytest.raises(pb.IncompatibleError, match="LowRank prior"):
        rank_error(posts["map"], net)
