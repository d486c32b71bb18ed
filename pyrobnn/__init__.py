"""Turn any PyTorch network into a Bayesian one.

Names load on first use, so that the command line can start without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from pyrobnn.errors import (
    DataError,
    DivergenceError,
    FormatError,
    IncompatibleError,
    PyroBNNError,
    PyroBNNWarning,
    SettingError,
    WorkerError,
)

if TYPE_CHECKING:
    from pyrobnn import diagnostics, inference, optim
    from pyrobnn.data.tables.preprocessing import Preprocessing
    from pyrobnn.inference import fit, fit_progressive, table_model
    from pyrobnn.inference.ensemble.method import Ensemble
    from pyrobnn.inference.ensemble.table import TableEnsemble
    from pyrobnn.inference.ivon.method import IVON
    from pyrobnn.inference.laplace.diffusion.method import LaplaceDiffusion
    from pyrobnn.inference.laplace.method import Laplace
    from pyrobnn.inference.mcmc.any_kernel import MCMC
    from pyrobnn.inference.mcmc.mclmc.method import MCLMC
    from pyrobnn.inference.mcmc.nuts import NUTS
    from pyrobnn.inference.mcmc.sampler import Sampler
    from pyrobnn.inference.mcmc.sghmc.expanded import PXSGHMC
    from pyrobnn.inference.mcmc.sghmc.method import SGHMC
    from pyrobnn.inference.method import Method
    from pyrobnn.inference.swag.method import SWAG
    from pyrobnn.inference.training.map import MAP
    from pyrobnn.inference.training.rules import OptimizerRule
    from pyrobnn.inference.vi.method import VI
    from pyrobnn.models import (
        BNN,
        IID,
        Bernoulli,
        Categorical,
        Censored,
        Expanded,
        Frozen,
        Gaussian,
        Heteroscedastic,
        Hierarchical,
        Isotropic,
        LastLayer,
        Likelihood,
        LogNormal,
        LogScale,
        LowRank,
        MatrixNormal,
        MixtureDensity,
        NegativeBinomial,
        NextToken,
        Ordinal,
        Point,
        Poisson,
        Prior,
        RandomNetwork,
        RankOne,
        ScaleMixture,
        Site,
        StudentT,
    )
    from pyrobnn.models.nets import (
        FRN,
        MLP,
        LeNet,
        LSTMForecaster,
        ResNet18,
        ResNet20,
        SmallResNet,
        TableNet,
        TransformerClassifier,
        WideLeNet,
    )
    from pyrobnn.posterior import Posterior, centered_prior, load

__all__ = [
    "BNN",
    "FRN",
    "IID",
    "IVON",
    "MAP",
    "MCLMC",
    "MCMC",
    "MLP",
    "NUTS",
    "PXSGHMC",
    "SGHMC",
    "SWAG",
    "VI",
    "Bernoulli",
    "Categorical",
    "Censored",
    "DataError",
    "DivergenceError",
    "Ensemble",
    "Expanded",
    "FormatError",
    "Frozen",
    "Gaussian",
    "Heteroscedastic",
    "Hierarchical",
    "IncompatibleError",
    "Isotropic",
    "LSTMForecaster",
    "Laplace",
    "LaplaceDiffusion",
    "LastLayer",
    "LeNet",
    "Likelihood",
    "LogNormal",
    "LogScale",
    "LowRank",
    "MatrixNormal",
    "Method",
    "MixtureDensity",
    "NegativeBinomial",
    "NextToken",
    "OptimizerRule",
    "Ordinal",
    "Point",
    "Poisson",
    "Posterior",
    "Preprocessing",
    "Prior",
    "PyroBNNError",
    "PyroBNNWarning",
    "RandomNetwork",
    "RankOne",
    "ResNet18",
    "ResNet20",
    "Sampler",
    "ScaleMixture",
    "SettingError",
    "Site",
    "SmallResNet",
    "StudentT",
    "TableEnsemble",
    "TableNet",
    "TransformerClassifier",
    "WideLeNet",
    "WorkerError",
    "centered_prior",
    "diagnostics",
    "fit",
    "fit_progressive",
    "inference",
    "load",
    "optim",
    "table_model",
]

_SUBPACKAGES = ("diagnostics", "inference", "optim")
_HOMES = (
    "data.tables.preprocessing",
    "models",
    "models.nets",
    "posterior",
    "inference.methods",
    "inference",
)


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return importlib.import_module(f"pyrobnn.{name}")
    if name == "__version__":
        from importlib.metadata import version

        return version("pyrobnn")
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"pyrobnn.{home}")
            if name in getattr(module, "__all__", vars(module)):
                return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module 'pyrobnn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
