"""Models: a network, priors on its weights and a likelihood."""

from pyrobnn.models.bnn import BNN
from pyrobnn.models.likelihoods import (
    Bernoulli,
    Categorical,
    Gaussian,
    Heteroscedastic,
    Likelihood,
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
    LowRank,
    MatrixNormal,
    Point,
    Prior,
    RankOne,
    ScaleMixture,
)
from pyrobnn.models.sites import Site

__all__ = [
    "BNN",
    "IID",
    "Bernoulli",
    "Categorical",
    "Expanded",
    "Frozen",
    "Gaussian",
    "Heteroscedastic",
    "Hierarchical",
    "Isotropic",
    "LastLayer",
    "Likelihood",
    "LowRank",
    "MatrixNormal",
    "Point",
    "Poisson",
    "Prior",
    "RankOne",
    "ScaleMixture",
    "Site",
    "StudentT",
]
