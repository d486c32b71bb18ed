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
    from pyrobnn import diagnostics, inference
    from pyrobnn.data.preprocessing import Preprocessing
    from pyrobnn.inference import fit, fit_progressive
    from pyrobnn.inference.methods import (
        MAP,
        NUTS,
        PXSGHMC,
        SGHMC,
        SWAG,
        VI,
        Ensemble,
        Laplace,
        LaplaceDiffusion,
    )
    from pyrobnn.models import (
        BNN,
        IID,
        Bernoulli,
        Categorical,
        Expanded,
        Frozen,
        Gaussian,
        Heteroscedastic,
        Hierarchical,
        Isotropic,
        LastLayer,
        Likelihood,
        LowRank,
        MatrixNormal,
        Point,
        Poisson,
        Prior,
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
        TransformerClassifier,
        WideLeNet,
    )
    from pyrobnn.posterior import Posterior, centered_prior, load

__all__ = [
    "BNN",
    "FRN",
    "IID",
    "MAP",
    "MLP",
    "NUTS",
    "PXSGHMC",
    "SGHMC",
    "SWAG",
    "VI",
    "Bernoulli",
    "Categorical",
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
    "LowRank",
    "MatrixNormal",
    "Point",
    "Poisson",
    "Posterior",
    "Preprocessing",
    "Prior",
    "PyroBNNError",
    "PyroBNNWarning",
    "RankOne",
    "ResNet18",
    "ResNet20",
    "ScaleMixture",
    "SettingError",
    "Site",
    "SmallResNet",
    "StudentT",
    "TransformerClassifier",
    "WideLeNet",
    "WorkerError",
    "centered_prior",
    "diagnostics",
    "fit",
    "fit_progressive",
    "inference",
    "load",
]

_SUBPACKAGES = ("diagnostics", "inference")
_HOMES = (
    "data.preprocessing",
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
