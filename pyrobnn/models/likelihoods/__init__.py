"""Likelihoods: how targets are distributed around a network's output."""

from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.likelihoods.classes import Bernoulli, Categorical
from pyrobnn.models.likelihoods.gaussian import Gaussian

__all__ = ["LIKELIHOODS", "Bernoulli", "Categorical", "Gaussian", "Likelihood"]

LIKELIHOODS: dict[str, type[Likelihood]] = {
    likelihood.__name__: likelihood for likelihood in (Gaussian, Categorical, Bernoulli)
}
