"""Inference: `fit`, its methods, and the Pyro kernels and guides that they run."""

from pyrobnn.curvature.structures.kronecker_sums import nearest_product
from pyrobnn.inference.auto.table_model import table_model
from pyrobnn.inference.fitting import fit
from pyrobnn.inference.laplace.diffusion.kernel import LaplaceDiffusionKernel
from pyrobnn.inference.laplace.guide import AutoLaplace
from pyrobnn.inference.mcmc.from_draws import from_draws
from pyrobnn.inference.mcmc.mclmc.kernel import MCLMCKernel
from pyrobnn.inference.mcmc.sghmc.kernels import PXSGHMCKernel, SGHMCKernel
from pyrobnn.inference.transfer.progressive import fit_progressive
from pyrobnn.inference.vi.guide import AutoSingular

__all__ = [
    "AutoLaplace",
    "AutoSingular",
    "LaplaceDiffusionKernel",
    "MCLMCKernel",
    "PXSGHMCKernel",
    "SGHMCKernel",
    "fit",
    "fit_progressive",
    "from_draws",
    "nearest_product",
    "table_model",
]
