"""Likelihoods: how targets are distributed around a network's output."""

from pyrobnn.models.likelihoods.base import Likelihood
from pyrobnn.models.likelihoods.censored import Censored
from pyrobnn.models.likelihoods.classes import Bernoulli, Categorical
from pyrobnn.models.likelihoods.gaussian import Gaussian
from pyrobnn.models.likelihoods.heteroscedastic import Heteroscedastic
from pyrobnn.models.likelihoods.lognormal import LogNormal
from pyrobnn.models.likelihoods.mixture import MixtureDensity
from pyrobnn.models.likelihoods.negative_binomial import NegativeBinomial
from pyrobnn.models.likelihoods.next_token import NextToken
from pyrobnn.models.likelihoods.ordinal import Ordinal
from pyrobnn.models.likelihoods.poisson import Poisson
from pyrobnn.models.likelihoods.student import StudentT

__all__ = [
    "LIKELIHOODS",
    "Bernoulli",
    "Categorical",
    "Censored",
    "Gaussian",
    "Heteroscedastic",
    "Likelihood",
    "LogNormal",
    "MixtureDensity",
    "NegativeBinomial",
    "NextToken",
    "Ordinal",
    "Poisson",
    "StudentT",
]

LIKELIHOODS: dict[str, type[Likelihood]] = {
    likelihood.__name__: likelihood
    for likelihood in (
        Gaussian,
        Heteroscedastic,
        StudentT,
        MixtureDensity,
        LogNormal,
        NegativeBinomial,
        Ordinal,
        Poisson,
        Censored,
        Categorical,
        Bernoulli,
        NextToken,
    )
}
