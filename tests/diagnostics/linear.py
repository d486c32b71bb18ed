"""Posteriors of linear models, built by hand, whose diagnostics have closed forms."""

import torch
from torch import nn

from pyrobnn.data.rows.rows import digest
from pyrobnn.models import BNN, Categorical, Gaussian, Isotropic
from pyrobnn.posterior import DrawsPosterior, Record

NOISE = 0.5


def regression_rows(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 2, generator=generator, dtype=torch.float64)
    noise = NOISE * torch.randn(count, generator=generator, dtype=torch.float64)
    return x, 1.5 * x[:, 0] - x[:, 1] + 0.3 + noise


def conjugate(x, y):
    """The mean and covariance of (w, b) under N(0, 1) priors."""
    design = torch.cat([x, torch.ones(len(x), 1, dtype=x.dtype)], 1)
    covariance = torch.linalg.inv(design.T @ design / NOISE**2 + torch.eye(3, dtype=x.dtype))
    return covariance @ design.T @ y / NOISE**2, covariance


def exact_draws(data, chains=4, draws=100, seed=0):
    mean, covariance = conjugate(*data)
    generator = torch.Generator().manual_seed(seed)
    white = torch.randn(chains, draws, 3, generator=generator, dtype=torch.float64)
    return mean + white @ torch.linalg.cholesky(covariance).T


def regression_posterior(data, draws=None, *, noise=NOISE, method="sghmc", **record):
    """Wrap (chain, draw, 3) values of (w, b); by default, exact draws."""
    draws = exact_draws(data) if draws is None else draws
    model = BNN(nn.Linear(2, 1).double(), Isotropic(1.0), likelihood=Gaussian(noise))
    sites = {"weight": draws[..., None, :2], "bias": draws[..., 2:]}
    return _posterior(model, data, sites, method, record)


def point_posterior(data, **options):
    return regression_posterior(data, conjugate(*data)[0][None, None], method="map", **options)


def classification_rows(count, seed):
    """Three classes whose true logits are 2x."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 3, generator=generator)
    return x, torch.multinomial((2 * x).softmax(-1), 1, generator=generator)[:, 0]


def classification_posterior(data, *, sharpness=2.0, shape=(2, 100), method="sghmc", **record):
    generator = torch.Generator().manual_seed(0)
    sites = {
        "weight": sharpness * torch.eye(3) + 0.1 * torch.randn(*shape, 3, 3, generator=generator),
        "bias": 0.1 * torch.randn(*shape, 3, generator=generator),
    }
    model = BNN(nn.Linear(3, 3), Isotropic(1.0), likelihood=Categorical())
    return _posterior(model, data, sites, method, record)


def _posterior(model, data, sites, method, record):
    post = DrawsPosterior(model.bind(data[0][:2], data[1][:2])[0], (), sites)
    post.has_chains = method == "sghmc"
    settings = {"type": method.upper()}
    if post.has_chains:
        chains, draws = sites["bias"].shape[:2]
        settings |= {"num_chains": chains, "num_samples": draws, "warmup_steps": 50}
        settings |= {"steps_per_sample": 10, "step_size": 0.01, "temperature": 1.0}
    known = {"settings": settings, "num_data": len(data[1]), "data_digest": digest(data)}
    post.record = Record(method=method, **known | record)
    return post
