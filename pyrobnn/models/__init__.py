"""Models: a network, priors on its weights and a likelihood."""

from pyrobnn.models.bnn import BNN
from pyrobnn.models.likelihoods import (
    Bernoulli,
    Categorical,
    Censored,
    Gaussian,
    Heteroscedastic,
    Likelihood,
    LogNormal,
    MixtureDensity,
    NegativeBinomial,
    NextToken,
    Ordinal,
    Poisson,
    StudentT,
)
from pyrobnn.models.plan import LastLayer
from pyrobnn.models.priors import (
    IID,
    Expanded,
    Frozen,
    Hierarchical,
    Isotropic,
    LogScale,
    LowRank,
    MatrixNormal,
    Point,
    Prior,
    RankOne,
    ScaleMixture,
)
from pyrobnn.models.random_network import RandomNetwork
from pyrobnn.models.sites import Site

__all__ = [
    "BNN",
    "IID",
    "Bernoulli",
    "Categorical",
    "Censored",
    "Expanded",
    "Frozen",
    "Gaussian",
    "Heteroscedastic",
    "Hierarchical",
    "Isotropic",
    "LastLayer",
    "Likelihood",
    "LogNormal",
    "LogScale",
    "LowRank",
    "MatrixNormal",
    "MixtureDensity",
    "NegativeBinomial",
    "NextToken",
    "Ordinal",
    "Point",
    "Poisson",
    "Prior",
    "RandomNetwork",
    "RankOne",
    "ScaleMixture",
    "Site",
    "StudentT",
]
