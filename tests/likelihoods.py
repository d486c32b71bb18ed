"""Likelihoods as a user would write them, and a small problem for every likelihood."""

from dataclasses import dataclass

import pyro.distributions as dist
import torch
from torch.nn import functional as F

import pyrobnn as pb
from tests.problems import classification, regression, small_net


@dataclass(frozen=True)
class NegativeBinomial(pb.Likelihood):
    """Counts with the mean exp(output) and a learned dispersion; the manual's example."""

    def sites(self, output):
        prior = dist.LogNormal(output.new_tensor(1.0), output.new_tensor(2.0))
        return [pb.Site("dispersion", (1,), prior, "likelihood")]

    def distribution(self, output, values):
        dispersion = values["dispersion"]
        return dist.NegativeBinomial(dispersion, logits=output - dispersion.log())


@dataclass(frozen=True)
class Gamma(pb.Likelihood):
    """Two outputs for one target, whose information matrix is not diagonal."""

    def target_shape(self, output):
        return (1,)

    def distribution(self, output, values):
        return dist.Gamma(F.softplus(output[..., :1]) + 0.1, output[..., 1:].exp())


@dataclass(frozen=True)
class Ordinal(pb.Likelihood):
    cuts: tuple[float, ...] = (-1.0, 0.0, 1.0)

    def distribution(self, output, values):
        return dist.OrderedLogistic(output, output.new_tensor(self.cuts))


def counts(rows=30):
    x, y = regression(rows)
    return x, torch.poisson((1 + y).exp(), torch.Generator().manual_seed(0)).long()


def labels(rows=30):
    x, _ = classification(rows)
    return x, x > 0.5


def partly_labelled(rows=30):
    x, y = classification(rows)
    return x, y.masked_fill(torch.arange(rows) % 4 == 1, -100)


def positive(rows=30):
    x, y = regression(rows)
    return x, y.exp()


# The network's outputs, the likelihood and the data.
CASES = {
    "Gaussian()": (1, pb.Gaussian(), regression),
    "Heteroscedastic()": (2, pb.Heteroscedastic(), regression),
    "StudentT()": (1, pb.StudentT(), regression),
    "MixtureDensity()": (6, pb.MixtureDensity(2), regression),
    "LogNormal()": (1, pb.LogNormal(), positive),
    "Poisson()": (1, pb.Poisson(), counts),
    "NegativeBinomial()": (1, pb.NegativeBinomial(), counts),
    "Ordinal()": (1, pb.Ordinal(0, 40), counts),
    "Categorical()": (3, pb.Categorical(), classification),
    "Categorical(class_weights=...)": (3, pb.Categorical(class_weights="balanced"), classification),
    "Categorical(ignore_index=...)": (3, pb.Categorical(ignore_index=-100), partly_labelled),
    "Bernoulli()": (1, pb.Bernoulli(), lambda rows=30: classification(rows, 2)),
    "Bernoulli(class_weights=...), multi-label": (
        3,
        pb.Bernoulli(class_weights="balanced"),
        labels,
    ),
    "Your own, with a learned parameter": (1, NegativeBinomial(), counts),
    "Your own, with two outputs a target": (2, Gamma(), positive),
}


def case(name, rows=30):
    """Return a network, a likelihood and data."""
    outputs, likelihood, data = CASES[name]
    return small_net(outputs), likelihood, data(rows)
