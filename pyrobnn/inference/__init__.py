"""Inference: `fit`, its methods, and the Pyro kernels and guides that they run."""

from pyrobnn.curvature.kronecker_sums import nearest_product
from pyrobnn.inference.adopting import from_draws
from pyrobnn.inference.fitting import fit
from pyrobnn.inference.guides.laplace import AutoLaplace
from pyrobnn.inference.guides.singular import AutoSingular
from pyrobnn.inference.kernels.diffusion import LaplaceDiffusionKernel
from pyrobnn.inference.kernels.px_sghmc import PXSGHMCKernel
from pyrobnn.inference.kernels.sghmc import SGHMCKernel
from pyrobnn.inference.progressive import fit_progressive

__all__ = [
    "AutoLaplace",
    "AutoSingular",
    "LaplaceDiffusionKernel",
    "PXSGHMCKernel",
    "SGHMCKernel",
    "fit",
    "fit_progressive",
    "from_draws",
    "nearest_product",
]
