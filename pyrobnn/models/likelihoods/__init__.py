"""Likelihoods: how targets are distributed around a network's output."""

from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.likelihoods.classes import Bernoulli, Categorical
from pyrobnn.models.likelihoods.gaussian import Gaussian
from pyrobnn.models.likelihoods.heteroscedastic import Heteroscedastic
from pyrobnn.models.likelihoods.poisson import Poisson
from pyrobnn.models.likelihoods.student import StudentT

__all__ = [
    "LIKELIHOODS",
    "Bernoulli",
    "Categorical",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "Poisson",
    "StudentT",
]

LIKELIHOODS: dict[str, type[Likelihood]] = {
    likelihood.__name__: likelihood
    for likelihood in (Gaussian, Heteroscedastic, StudentT, Poisson, Categorical, Bernoulli)
}
