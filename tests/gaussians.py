"""Priors and posteriors as dense float64 Gaussians over the weights, for oracles."""

import torch
from torch import nn
from torch.distributions import MultivariateNormal

from pyrobnn.network import Layout


class Wide(nn.Module):
    """A linear model in two blocks, which the data correlate."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return self.first(x[:, :2]) + self.second(x[:, 1:].tanh())


def linear_rows(rows):
    generator = torch.Generator().manual_seed(3)
    x, noise = torch.randn(2, rows, 3, generator=generator, dtype=torch.float64)
    return x, x[:, :2] - x[:, 1:] + 0.5 * noise[:, :2]


def _pushed(model, mean, covariance):
    """Map a Gaussian over the flat sites through the model's own, affine, assembly."""
    sites = Layout({site.name: site.shape for site in model.sites()})

    def weights(flat):
        return torch.cat([w.flatten() for w in model.weights(sites.unflatten(flat)).values()])

    center = weights(mean)
    root = torch.stack([weights(mean + unit) - center for unit in torch.eye(len(mean))], 1)
    return MultivariateNormal(center, root @ covariance @ root.T, validate_args=False)


def prior_of(model):
    scales = torch.cat([site.distribution.stddev.flatten() for site in model.sites()])
    return _pushed(model, torch.zeros_like(scales), scales.square().diag())


def posterior_of(post, temperature=1.0):
    sites = Layout({site.name: site.shape for site in post.model.sites()})
    if hasattr(post, "loc"):
        covariance = sites.flatten(post.scale).square().diag()
        return _pushed(post.model, sites.flatten(post.loc), temperature * covariance)
    mode = sites.flatten(post.model.initialize(post.model.network.weights))
    return _pushed(post.model, mode, temperature * post.covariance.multiply(torch.eye(len(mode))))


def conjugate(net, prior, x, y, noise=0.5):
    """Return the exact posterior and log evidence of a network that is linear in its weights."""
    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    parts = torch.func.jacrev(lambda w: torch.func.functional_call(net, w, x))(weights)
    design = torch.cat([part.reshape(y.numel(), -1) for part in parts.values()], 1)
    covariance = torch.linalg.inv(prior.precision_matrix + design.T @ design / noise**2)
    mean = covariance @ (prior.precision_matrix @ prior.mean + design.T @ y.flatten() / noise**2)
    spread = design @ prior.covariance_matrix @ design.T + noise**2 * torch.eye(y.numel())
    evidence = MultivariateNormal(design @ prior.mean, spread).log_prob(y.flatten())
    return MultivariateNormal(mean, covariance, validate_args=False), float(evidence)
