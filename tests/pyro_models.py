"""Hand-written Pyro models, with data."""

from contextlib import contextmanager
from unittest import mock

import pyro
import pyro.distributions as dist
import torch

import pyrobnn as pb

NOISE, GROUPS = 0.5, 8


def linear(x, y=None):
    w = pyro.sample("w", dist.Normal(x.new_zeros(x.shape[1]), 1.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Normal(x @ w, NOISE), obs=y)


def linear_data(rows=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 3, generator=generator, dtype=torch.float64)
    x[:, 1] += x[:, 0]
    noise = torch.randn(rows, generator=generator, dtype=x.dtype)
    return x, x @ x.new_tensor([1.0, -2.0, 0.5]) + NOISE * noise


def conjugate(x, y):
    covariance = torch.linalg.inv(x.T @ x / NOISE**2 + torch.eye(x.shape[1]))
    return covariance @ x.T @ y / NOISE**2, covariance


def levels(centered=True, effect=None):
    def model(x, group, y=None):
        spread = pyro.sample("spread", dist.HalfNormal(2.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("group", GROUPS):
            if centered:
                level = pyro.sample("level", dist.Normal(0.0, spread))
            else:
                level = pyro.deterministic(
                    "level", spread * pyro.sample("z", dist.Normal(0.0, 1.0)), 0
                )
        slope = None if effect else pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            mean = effect(x).squeeze(-1) if effect else slope * x[:, 0]
            pyro.sample("y", dist.Normal(mean + level[group], noise), obs=y)

    return model


def with_network(prior=pb.Isotropic(), seed=0):  # noqa: B008
    torch.manual_seed(seed)
    return levels(effect=pb.RandomNetwork(pb.MLP(1, 1, hidden=[8], activation="tanh"), prior))


def grouped_data(rows=120, seed=0, curve=lambda x: 0.8 * x):
    level = 0.7 * torch.randn(GROUPS, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    x, group = torch.randn(rows, 1, generator=generator), torch.arange(rows) % GROUPS
    return (x, group), curve(x[:, 0]) + level[group] + 0.3 * torch.randn(rows, generator=generator)


@contextmanager
def unrecorded():
    """Run Pyro models through Pyro, as recording one takes longer than a fit of a few steps."""
    with mock.patch(
        "pyrobnn.inference.targets.recorded.record_operations", side_effect=RuntimeError
    ):
        yield
