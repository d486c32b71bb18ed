"""Curvatures of hand-written models, and the guides' contracts, against dense algebra."""

import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive, Trace_ELBO
from torch import nn

import pyrobnn as pb
from pyrobnn.inference import AutoLaplace, AutoSingular, LaplaceDiffusionKernel
from pyrobnn.inference.laplace.diffusion.walk import increment
from tests.problems import regression, small_net

X = torch.randn(300, 3, generator=torch.Generator().manual_seed(0))
X[0, 0] = 30  # a logit that saturates float32
WEIGHT = torch.tensor([1.0, -1.0, 0.5])


def logistic(f):
    return f.sigmoid() * (-f).sigmoid()


def two_classes(f):
    return torch.stack([torch.zeros_like(f), f], -1)


# Each family, with its Fisher information in f.
FAMILIES = {
    "bernoulli": (lambda f: dist.Bernoulli(logits=f), logistic),
    "probs": (lambda f: dist.Bernoulli(f.sigmoid()), logistic),
    "masked": (lambda f: dist.Bernoulli(logits=f).mask(X[:, 1] > 0), None),
    "categorical": (lambda f: dist.Categorical(logits=two_classes(f)), logistic),
    "binomial": (lambda f: dist.Binomial(5, logits=f), lambda f: 5 * logistic(f)),
    "uneven binomial": (lambda f: dist.Binomial(1 + (X[:, 1] > 0).float(), logits=f), None),
    "multinomial": (
        lambda f: dist.Multinomial(5, logits=two_classes(f)),
        lambda f: 5 * logistic(f),
    ),
    "poisson": (lambda f: dist.Poisson((f / 10).exp()), lambda f: (f / 10).exp() / 100),
    "negative binomial": (
        lambda f: dist.NegativeBinomial(3.0, logits=f / 10),
        lambda f: 3 * (f / 10).sigmoid() / 100,
    ),
    "student": (lambda f: dist.StudentT(3.0, f, 0.5), lambda f: 4 / 6 / 0.25 + 0 * f),
    "laplace": (lambda f: dist.Laplace(f, 0.5), lambda f: 4 + 0 * f),
}
BY_ROW = {"masked": (X[:, 1] > 0).double(), "uneven binomial": 1 + (X[:, 1] > 0).double()}


@pytest.fixture(autouse=True)
def _store():
    with pyro.get_param_store().scope():
        yield


def regression_on(family):
    def model(x, y):
        weight = pyro.sample("weight", dist.Normal(0.0, 1.0).expand([x.shape[1]]).to_event(1))
        pyro.sample("y", family(x @ weight).to_event(1), obs=y)

    return model


def walk_covariance(kernel, size):
    root = increment(kernel.spectrum, torch.eye(size), kernel.kept_rank, "image").double()
    return root.T @ root


def assert_near(covariance, precision, tolerance):
    root = torch.linalg.cholesky(precision)
    assert (root.T @ covariance.double() @ root - torch.eye(len(root))).abs().max() < tolerance


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_has_its_fisher_information(name):
    family, fisher = FAMILIES[name]
    model, y = regression_on(family), family(X @ WEIGHT).sample()
    f = (X @ WEIGHT).double()
    rows = fisher(f) if fisher else BY_ROW[name] * logistic(f)
    precision = X.double().T * rows @ X.double() + torch.eye(3)

    guide = AutoLaplace(model, lambda site: WEIGHT.clone()).laplace_approximation(X, y)
    assert_near(guide.get_posterior().covariance_matrix, precision, 0.05)
    kernel = LaplaceDiffusionKernel(model)
    kernel.initial_params = {"weight": WEIGHT}
    kernel.setup(0, X, y)
    assert_near(walk_covariance(kernel, 3), precision, 0.05)
    assert kernel.sample({})["weight"].sub(WEIGHT).norm() < 3


def test_walks_on_a_logistic_regression_are_close_to_dense_laplace():
    wide = 5 * torch.randn(300, 3)  # some logits lie just where float32 saturates
    y = dist.Bernoulli(logits=wide @ WEIGHT).sample()
    kernel = LaplaceDiffusionKernel(regression_on(FAMILIES["bernoulli"][0]), num_steps=2)
    mcmc = pyro.infer.MCMC(kernel, 150, 0, disable_progbar=True)
    mcmc.run(wide, y)
    mode, x = kernel.initial_params["weight"].double(), wide.double()
    precision = x.T * logistic(x @ mode) @ x + torch.eye(3)
    assert (x.T @ (y - (x @ mode).sigmoid()) - mode).norm() < 0.05
    assert_near(mcmc.get_samples()["weight"].T.cov(), precision, 0.35)  # three standard errors


@pytest.mark.parametrize("solver", ["lanczos", "sketch", "hand-written"])
@pytest.mark.parametrize(("scale", "turned"), [(1e3, False), (1e4, False), (1e3, True)])
def test_one_large_feature_hides_no_other_in_float32(solver, scale, turned):
    x = torch.randn(100, 5) * torch.tensor([scale, 1, 1, 1, 1])
    x[:, 1] += turned * x[:, 0] / (1 if solver != "hand-written" else 100)
    y = x[:, 2] + torch.randn(100)
    if solver == "hand-written":
        kernel = LaplaceDiffusionKernel(regression_on(lambda f: dist.Normal(f, 1.0)))
    else:
        model = pb.BNN(nn.Linear(5, 1, bias=False), pb.Isotropic(1.0), likelihood=pb.Gaussian(1.0))
        kernel = LaplaceDiffusionKernel(model, solver=solver)
    kernel.setup(0, x, y)
    precision = x.double().T @ x.double() + torch.eye(5)
    assert_near(walk_covariance(kernel, 5), precision, 0.02)
    if solver == "hand-written":
        error = kernel.initial_params["weight"] - precision.inverse() @ (x.T @ y).double()
        assert error @ precision @ error < 0.01


@pytest.mark.parametrize("structure", ["full", "diag", "kron", "lowrank"])
@pytest.mark.parametrize("scales", [(1.0, 1.0), (0.5, 2.0)])
def test_a_structured_posterior_has_the_density_of_its_dense_normal(structure, scales):
    priors = {"0": pb.Isotropic(scales[0]), "*": pb.Isotropic(scales[1])}
    model, (x, y) = pb.BNN(small_net().double(), priors, likelihood=pb.Gaussian()), regression()
    guide = AutoLaplace(model, structure=structure, rank=4 if structure == "lowrank" else None)
    posterior = guide.laplace_approximation(x, y).get_posterior()
    root = posterior._covariance.root()
    dense = dist.MultivariateNormal(posterior.mean[:-1], root.T @ root)
    draws = posterior.rsample((2, 3))
    torch.testing.assert_close(posterior.log_prob(draws), dense.log_prob(draws[..., :-1]))
    torch.testing.assert_close(posterior.entropy(), dense.entropy())
    assert posterior.log_prob(posterior.mean + 1) == -math.inf  # the noise scale is held
    assert math.isfinite(Trace_ELBO().loss(model, guide, x, y))


@pytest.mark.parametrize("name", ["laplace", "singular"])
def test_quantiles_are_those_of_the_guides_draws(name):
    (x, y), levels = regression(), [0.1, 0.5, 0.9]
    if name == "laplace":
        model = pb.BNN(small_net(), likelihood=pb.Gaussian())
        guide = AutoLaplace(model)
        guide(x, y)
        assert all(guide.quantiles(levels)[n][0].equal(m) for n, m in guide.median().items())
        guide = guide.laplace_approximation(x, y)
    else:
        model = pb.BNN(small_net(4), pb.LowRank(2), likelihood=pb.Categorical())
        guide, y = AutoSingular(model, init_scale=0.3), (y > 0).long()
        guide(x, y)
    found = guide.quantiles(levels)
    draws = Predictive(model, guide=guide, num_samples=2000, parallel=True, return_sites=[*found])(
        x
    )
    for site, quantiles in found.items():
        own = draws[site].reshape(2000, *quantiles.shape[1:])
        error = own.quantile(torch.tensor(levels), dim=0) - quantiles
        assert (error.abs() <= 0.2 * own.std(0) + 1e-6).all(), site
