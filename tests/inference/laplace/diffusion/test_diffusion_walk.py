"""The walk and its kernel, against closed forms and dense algebra."""

import math
from typing import get_args

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, Predictive
from torch import nn

import pyrobnn as pb
from pyrobnn.curvature.solvers.spectrum import Eigenpairs
from pyrobnn.inference import LaplaceDiffusionKernel
from pyrobnn.inference.laplace.diffusion import plan
from pyrobnn.inference.laplace.diffusion.walk import Walk, increment, kernel_share, take_walk
from tests import problems, zoo
from tests.curvature.dense import close, problem

X = torch.randn(4, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y, EYE, NOISE, SCALE = X[:, 0], torch.eye(7, dtype=torch.float64), 2.0, 0.6


def linear(scale=SCALE):
    net = nn.Linear(7, 1, bias=False).double()
    return pb.BNN(net, pb.Isotropic(scale), likelihood=pb.Gaussian(NOISE))


def written(x, y=None):
    weight = pyro.sample("weight", dist.Normal(x.new_zeros(7), SCALE).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ weight, NOISE), obs=y)


def ready(model, *data, **options):
    kernel = LaplaceDiffusionKernel(model, **options)
    kernel.setup(0, *data)
    return kernel


def step_covariance(kernel, scale=SCALE):
    root = scale * increment(kernel.spectrum, EYE, kernel.kept_rank, kernel.walk)
    return root.T @ root


def covariance(walk):
    full = torch.linalg.inv(X.T @ X / NOISE**2 + EYE / SCALE**2)
    outside = (EYE - X.pinverse() @ X) * SCALE**2
    return {"full": full, "kernel": outside, "image": full - outside}[walk]


@pytest.mark.parametrize("walk", get_args(Walk))
@pytest.mark.parametrize("solver", ["sketch", "lanczos", "auto"])
def test_a_linear_models_step_has_the_closed_form_covariance(solver, walk):
    kernel = ready(written if solver == "auto" else linear(), X, Y, solver=solver, walk=walk)
    close(step_covariance(kernel), covariance(walk))
    share = float(covariance("kernel").trace() / covariance("full").trace())
    assert kernel_share(kernel.spectrum.values, 7) == pytest.approx(share)


@pytest.mark.parametrize(("walk", "num_steps"), [("image", 2), ("kernel", 3), ("full", 1)])
def test_steps_refine_a_walk_without_lengthening_it(walk, num_steps):
    model = linear()
    method = pb.LaplaceDiffusion(walk=walk, num_steps=num_steps, num_samples=200)
    post = pb.fit(model, (X, Y), method, pretrained=True)
    offsets = post.draws["weight"][0, :, 0] - model.network.weights["weight"]
    whitened = offsets @ covariance(walk).pinverse(1e-9)
    dimensions = {"image": 4, "kernel": 3, "full": 7}[walk]
    assert float((whitened * offsets).sum(1).mean()) == pytest.approx(dimensions, rel=0.15)
    drift = (offsets @ X.T / NOISE).square().mean(1) / 2
    torch.testing.assert_close(post.sample_stats["drift"][0], drift)
    assert (drift.max() < 1e-20) == (walk == "kernel")


def test_the_full_walk_under_pyros_driver_is_the_exact_posterior():
    mcmc = MCMC(
        LaplaceDiffusionKernel(written, walk="full", num_steps=1), 600, disable_progbar=True
    )
    mcmc.run(X, Y)
    draws, exact = mcmc.get_samples()["weight"], covariance("full")
    torch.testing.assert_close(draws.mean(0), exact @ X.T @ Y / NOISE**2, atol=0.08, rtol=0)
    close(draws.T.cov(), exact, 0.15)


def test_only_a_flat_prior_or_a_rotation_leaves_predictions_invariant():
    def spread(change, scale):
        x = X @ change
        return x @ step_covariance(ready(linear(scale), x, Y), scale) @ x.T

    general = EYE + torch.randn(7, 7, dtype=torch.float64)
    close(spread(general, 1e5), spread(EYE, 1e5), 1e-6)
    close(spread(torch.linalg.qr(general).Q, 1.0), spread(EYE, 1.0))
    assert (spread(general, 1.0) - spread(EYE, 1.0)).abs().max() > 0.1


def product(y):
    a, b = (pyro.sample(name, dist.Normal(y.new_zeros(()), 1.0)) for name in "ab")
    pyro.sample("y", dist.Normal(a * b, 1.0), obs=y)


class Product:
    """The geometry of f = ab around (2, 2), worked out by hand."""

    origin, num_data = torch.zeros(2, dtype=torch.float64), 1

    def spectrum(self, offset, rank, generator):
        slope = (2 + offset).flip(0)
        return Eigenpairs(slope.square().sum()[None], (slope / slope.norm())[None])

    def drift(self, offset):
        return 0.0


@pytest.mark.parametrize(
    ("walk", "num_steps", "count", "mean", "std"),
    [
        ("image", 1, 4000, 4 + 1 / 18, math.sqrt(0.895)),
        ("kernel", 1, 4000, 3.5, math.sqrt(0.5)),
        ("kernel", 1000, 12, 3.547, 0.044),  # a G that is never updated would leave 0.71
    ],
)
def test_a_product_of_two_weights(walk, num_steps, count, mean, std):
    geometry, generator = Product(), torch.Generator().manual_seed(0)
    first = geometry.spectrum(geometry.origin, 1, generator)
    options = {"rank": 1, "num_steps": num_steps, "walk": walk, "generator": generator}
    ends = torch.stack([take_walk(geometry, first, **options)[0] for _ in range(count)])
    outputs = (2 + ends).prod(1)
    assert float(outputs.mean()) == pytest.approx(mean, abs=3 * std / math.sqrt(count))
    assert float(outputs.std()) == pytest.approx(std, rel=4 / math.sqrt(count) / 2 + 0.03)


@pytest.mark.parametrize("solver", ["sketch", "lanczos", "auto"])
def test_every_solver_takes_the_products_own_walk(solver):
    two = torch.full((1, 1), 2.0, dtype=torch.float64)
    net = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in "ab")).double()
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Gaussian(1.0))
    kernel = LaplaceDiffusionKernel(product if solver == "auto" else model, solver=solver)
    if solver == "auto":
        kernel.initial_params = dict.fromkeys("ab", two[0, 0])
        kernel.setup(0, two[0, 0])
    else:
        kernel.initial_params = dict.fromkeys(("0.weight", "1.weight"), two)
        kernel.setup(0, two / 2, two)
    offset, eye = torch.tensor([0.7, -1.1], dtype=torch.float64), EYE[:2, :2]
    found, exact = (g.spectrum(offset, 1, torch.Generator()) for g in (kernel.geometry, Product()))
    close(increment(found, eye, 1, "full"), increment(exact, eye, 1, "full"))
    assert kernel.geometry.drift(offset) == pytest.approx((2.7 * 0.9 - 4) ** 2 / 2)


@pytest.mark.parametrize("solver", ["sketch", "lanczos"])
@pytest.mark.parametrize("name", ["conv", "lstm", "transformer", "embedding"])
def test_the_whitened_spectrum_of_real_layers(name, solver):
    case = problem(name)
    model = pb.BNN(case.net, likelihood=pb.Categorical())
    kernel = ready(model, case.x, torch.arange(7) % 3, solver=solver, rank=14, num_steps=2)
    scales = [model.plan[block].gaussian_scale(block) for block in model.random_blocks()]
    spread = case.lin.layout.spread(torch.tensor(scales, dtype=torch.float64))
    expected = torch.linalg.eigvalsh(spread[:, None] * case.ggn * spread).flip(0)
    close(kernel.spectrum.values, expected[:14], 1e-6)
    values, stats = kernel.draw(0)
    p, q = (zoo.call(case.net, case.x).detach(), model.network(model.weights(values), case.x))
    exact = torch.distributions.kl_divergence(*(dist.Categorical(logits=f) for f in (p, q))).mean()
    assert 0 < float(stats["drift"]) == pytest.approx(float(exact))


def test_pools_of_rows_stand_for_all_of_them(monkeypatch):
    x, y = problems.classification(400)
    net = nn.Linear(3, 3)
    net.weight.data = 4 * torch.eye(3)
    model = pb.BNN(net, pb.Isotropic(1.0), likelihood=pb.Categorical())
    moved = torch.randn(12)

    def matrix(kernel, seed):
        found = kernel.geometry.spectrum(moved, 12, torch.Generator().manual_seed(seed))
        return found.filter(torch.eye(12), found.values)

    exact = matrix(ready(model, x, y, solver="lanczos"), 0)
    monkeypatch.setattr(plan, "_SKETCH_SIZE", 12)
    kernel = ready(model, x, y, solver="sketch")
    draws = torch.stack([matrix(kernel, seed) for seed in range(200)])
    assert (draws.mean(0) - exact).norm() < 0.08 * exact.norm() < (draws[0] - exact).norm()


def test_num_data_scales_the_curvature():
    close(ready(linear(), X, Y, 12).spectrum.values, 3 * ready(linear(), X, Y).spectrum.values)


def test_a_bnn_under_pyros_driver_keeps_its_noise_and_predicts():
    net, likelihood, (x, y) = problems.task("gaussian")
    model = pb.BNN(net, likelihood=likelihood)
    mcmc = MCMC(LaplaceDiffusionKernel(model, num_steps=2), 5, 2, disable_progbar=True)
    mcmc.run(x, y)
    draws = mcmc.get_samples()
    residual = (net(x)[:, 0] - y).square().mean().sqrt().detach()
    torch.testing.assert_close(draws["noise_scale"], residual.expand(5, 1))
    assert len(draws["0.weight"].unique(dim=0)) == 5
    assert Predictive(model, draws)(x)["obs"].shape[:2] == (5, 30)


def test_a_correlated_prior_whitens_and_a_scale_stays():
    prior = 0.5 * EYE + 0.3

    def model(x, y):
        weight = pyro.sample("weight", dist.MultivariateNormal(x.new_zeros(7), prior))
        noise = pyro.sample("noise", dist.LogNormal(x.new_zeros(()), 0.5))
        pyro.sample("y", dist.Normal(x @ weight, noise).to_event(1), obs=y)

    kernel = ready(model, X, Y, walk="full")
    at_mode = kernel.geometry.values(kernel.geometry.origin)
    ends = [kernel.geometry.values(z) for z in increment(kernel.spectrum, EYE, 7, "full")]
    root = torch.stack([end["weight"] - at_mode["weight"] for end in ends])
    close(root.T @ root, torch.linalg.inv(X.T @ X / at_mode["noise"] ** 2 + prior.inverse()))
    assert all(end["noise"] == at_mode["noise"] for end in ends)


def test_models_that_have_no_such_geometry_are_refused():
    def model(prior, likelihood, size=None):
        def run():
            weight = pyro.sample("weight", prior)
            with pyro.plate("rows", 4, subsample_size=size) as rows:
                pyro.sample("y", likelihood(weight), obs=Y[rows].float())

        return run

    normal = lambda mean: dist.Normal(mean, 1.0)  # noqa: E731
    for broken, message in [
        (model(dist.Laplace(0.0, 1.0), normal), "'weight' is Laplace"),
        (model(dist.Gamma(2.0, 1.0), normal), "nothing can move"),
        (lambda: pyro.factor("f", pyro.sample("weight", normal(0.0)).cos()), "'f' is a factor"),
        (model(normal(0.0), normal, 2), "subsampled"),
    ]:
        with pytest.raises(pb.IncompatibleError, match=message):
            ready(broken)
    with pytest.raises(pb.IncompatibleError, match="memory_budget_gb"):
        ready(written, X, Y, memory_budget_gb=1e-9)
    with pytest.raises(pb.SettingError, match="needs a BNN"):
        LaplaceDiffusionKernel(written, solver="sketch")


def test_an_excursion_completes_a_linear_models_posterior():
    model, method = linear(), pb.LaplaceDiffusion(num_steps=1, num_samples=600)
    post = pb.fit(model, (X, Y), method, pretrained=True)
    offsets = post.draws["weight"][0, :, 0] - model.network.weights["weight"]
    root = torch.linalg.cholesky(covariance("full"))
    whitened = torch.linalg.solve_triangular(root, offsets.T, upper=False)
    assert post.record.settings["kernel_length"] == 1
    torch.testing.assert_close(whitened @ whitened.T / 600, EYE, atol=0.15, rtol=0)
