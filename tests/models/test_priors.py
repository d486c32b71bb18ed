"""`IID` and `Hierarchical`, and what every prior must do under every method."""

import math

import pyro.distributions as dist
import pytest
import torch
from torch import nn

import pyrobnn as pb
from pyrobnn.models.declared import build_priors
from pyrobnn.settings import declare
from tests.inference.targets.test_targets import generators, targets, value_and_gradient
from tests.problems import (
    QUICK,
    X,
    Y,
    fit_save_load_and_go_on,
    regression,
    small_net,
)

MIXTURE = dist.MixtureSameFamily(
    dist.Categorical(torch.tensor([0.3, 0.7])), dist.Normal(torch.zeros(2), torch.tensor([1, 0.1]))
)
SHIFTED = dist.TransformedDistribution(
    dist.Laplace(0.0, 1.0), [dist.transforms.AffineTransform(torch.tensor(0.1), torch.tensor(0.5))]
)
PRIORS = {
    "expanded": pb.Expanded(),
    "deep low-rank": pb.Expanded(2, 2, rank=2),
    "diagonal": pb.Expanded(rank=0),
    "hierarchical": pb.Hierarchical(),
    "student": pb.IID(dist.StudentT(3.0, 0.0, 0.5)),
    "positive": pb.IID(dist.Gamma(2.0, 3.0)),
    "bounded": pb.IID(dist.Uniform(-0.2, 0.3)),
    "mixture": pb.IID(MIXTURE),
    "mixed": {"0.bias": pb.Frozen(), "0": pb.Expanded(), "*": pb.IID(dist.LogNormal(0.0, 1.0))},
}


@pytest.mark.parametrize("activation", [nn.Tanh, nn.Softplus], ids=["by hand", "autograd"])
@pytest.mark.parametrize("prior", [*PRIORS, "transformed"])
@pytest.mark.parametrize("name", ["two outputs", "categorical"])
def test_the_direct_target_is_the_traced_one(name, prior, activation):
    direct, traced = targets(name, PRIORS.get(prior, pb.IID(SHIFTED)), activation, num_data=30)
    assert direct.layout.shapes == traced.layout.shapes
    position = 0.7 * torch.randn(3, direct.layout.size, dtype=torch.float64)
    pairs = [value_and_gradient(traced, one) for one in position]
    values, gradients = (torch.stack(part) for part in zip(*pairs, strict=True))
    torch.testing.assert_close(direct.potential(position[0], direct.rows.tensors()), values[0])
    for chains in (1, 3):
        buffer = torch.zeros_like(position[:chains])
        stream = direct.gradients(buffer, None, generators(chains))
        assert (stream._stack is None) == (activation is nn.Softplus)
        stream()
        buffer.copy_(position[:chains])  # samplers move the buffer in place
        torch.testing.assert_close(stream(), gradients[:chains])
        torch.testing.assert_close(stream.potential(), values[:chains])


@pytest.mark.parametrize("method", ["map", "vi", "nuts", "sghmc"])
@pytest.mark.parametrize("prior", ["expanded", "hierarchical", "positive", "mixture"])
def test_fit_save_load_and_go_on(prior, method, tmp_path, monkeypatch):
    monkeypatch.setattr("pyrobnn.inference.mcmc.nuts._APPROACH_STEPS", 5)
    _, loaded = fit_save_load_and_go_on(PRIORS[prior], QUICK[method], tmp_path / "post")
    small_net().load_state_dict(loaded.weights(1)[0])


@pytest.mark.cuda
@pytest.mark.parametrize("prior", PRIORS)
def test_on_cuda(prior):
    model = pb.BNN(small_net(), PRIORS[prior], likelihood=pb.Gaussian())
    post = pb.fit(model, regression(), QUICK["sghmc"], device="cuda")
    assert post.predict(regression()[0]).std.isfinite().all()
    assert "distance" in pb.diagnostics.to_arviz(post, regression()).sample_stats


@pytest.mark.parametrize("prior", ["expanded", "hierarchical", "student"])
def test_laplace_refuses(prior):
    with pytest.raises(pb.IncompatibleError, match=type(PRIORS[prior]).__name__):
        pb.Laplace().check(pb.BNN(small_net(), PRIORS[prior], likelihood=pb.Gaussian()))


@pytest.mark.parametrize(
    "entry",
    [
        dist.HalfCauchy(1.0),
        dist.Uniform(-0.1, 0.1),
        dist.Beta(2.0, 3.0),
        dist.Pareto(2.0, 3.0),
        dist.AsymmetricLaplace(0.0, 1.0, 0.5),
        dist.FoldedDistribution(dist.Normal(1.0, 2.0)),
        torch.distributions.Laplace(0.0, 0.3),
        MIXTURE,
    ],
    ids=lambda entry: type(entry).__name__,
)
def test_iid_starts_inside_the_support_and_survives_its_table(entry):
    net = small_net().double()
    nn.init.zeros_(net[0].bias)
    prior = build_priors(declare(pb.IID(entry)), "a test")
    model = pb.BNN(net, prior, likelihood=pb.Gaussian())
    start = model.initialize(model.network.weights)
    for site in model.sites():
        value = start[site.name]
        assert site.transform.inv(value).isfinite().all()
        assert site.entry.sample().dtype == torch.float64
        torch.testing.assert_close(
            site.entry.log_prob(value).float(), entry.log_prob(value.float())
        )
    assert len(start["0.weight"].unique()) == 15


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (dist.Poisson(1.0), "continuous"),
        (dist.Normal(torch.zeros(3), 1.0), r"shape \(3,\)"),
        (dist.Normal, "takes a distribution"),
        ({"family": "Student", "df": 3}, "StudentT"),
        ({"family": "os.system"}, "family"),
        ({"family": "Normal", "loc": 0, "sclae": 1}, "'scale'"),
        ({"family": "Normal", "loc": 0, "scale": -1}, "cannot take"),
        ({"family": "Normal", "loc": "a", "scale": 1}, "cannot take"),
        ({"family": "Normal"}, "cannot take"),
    ],
)
def test_iid_refuses(given, message):
    with pytest.raises(pb.SettingError, match=message):
        pb.IID(given)


def test_a_distribution_that_is_code_is_not_saved(tmp_path):
    model = pb.BNN(small_net(), pb.IID(SHIFTED), likelihood=pb.Gaussian())
    with pytest.raises(pb.FormatError, match="TransformedDistribution"):
        pb.fit(model, regression(), QUICK["map"]).save(tmp_path / "post.safetensors")
    assert not list(tmp_path.iterdir())


def test_the_learned_scale_matches_quadrature():
    model = pb.BNN(nn.Linear(1, 1).double(), pb.Hierarchical(0.5), likelihood=pb.Gaussian(0.5))
    method = pb.SGHMC(num_samples=50, num_chains=32, warmup_steps=10, step_size=0.008, friction=3.0)
    found = pb.fit(model, (X, Y), method).draws["weight:scale"].log()
    grid = torch.linspace(-4, 4, 400, dtype=torch.float64)
    covariance = (2 * grid).exp()[:, None, None] * (X @ X.T + 1) + 0.25 * torch.eye(4)
    evidence = dist.MultivariateNormal(torch.zeros_like(Y), covariance).log_prob(Y)
    weights = (evidence + dist.Normal(math.log(0.5), 1.0).log_prob(grid)).softmax(0)
    mean = weights @ grid
    assert abs(found.mean() - mean) < 0.1
    assert abs(found.std() / (weights @ (grid - mean) ** 2).sqrt() - 1) < 0.15


def test_map_holds_the_scale_where_the_prior_centres_it():
    net, data = nn.Linear(3, 1).double(), regression(100)
    fits = [
        pb.fit(pb.BNN(net, prior, likelihood=pb.Gaussian(1.0)), data, pb.MAP())
        for prior in (pb.Hierarchical(0.1), pb.Isotropic(0.1))
    ]
    assert fits[0].draws["weight:scale"].item() == pytest.approx(0.1)
    torch.testing.assert_close(fits[0].start(0), fits[1].start(0), atol=1e-5, rtol=0)
