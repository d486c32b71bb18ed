"""The methods that come with pyrobnn, gathered from their folders."""

from pyrobnn.inference.ensemble.method import Ensemble
from pyrobnn.inference.ensemble.table import TableEnsemble
from pyrobnn.inference.ivon.method import IVON
from pyrobnn.inference.laplace.diffusion.method import LaplaceDiffusion
from pyrobnn.inference.laplace.method import Laplace
from pyrobnn.inference.mcmc.any_kernel import KERNELS, MCMC
from pyrobnn.inference.mcmc.mclmc.kernel import MCLMCKernel
from pyrobnn.inference.mcmc.mclmc.method import MCLMC
from pyrobnn.inference.mcmc.nuts import NUTS
from pyrobnn.inference.mcmc.sampler import Sampler
from pyrobnn.inference.mcmc.sghmc.expanded import PXSGHMC
from pyrobnn.inference.mcmc.sghmc.kernels import PXSGHMCKernel, SGHMCKernel
from pyrobnn.inference.mcmc.sghmc.method import SGHMC
from pyrobnn.inference.method import METHODS, Method
from pyrobnn.inference.swag.method import SWAG
from pyrobnn.inference.training.map import MAP
from pyrobnn.inference.training.rules import OptimizerRule
from pyrobnn.inference.vi.method import VI

__all__ = [
    "IVON",
    "MAP",
    "MCLMC",
    "MCMC",
    "METHODS",
    "NAMED_METHODS",
    "NUTS",
    "PXSGHMC",
    "SGHMC",
    "SWAG",
    "VI",
    "Ensemble",
    "Laplace",
    "LaplaceDiffusion",
    "Method",
    "OptimizerRule",
    "Sampler",
    "TableEnsemble",
]

KERNELS.update({kind.__name__: kind for kind in (MCLMCKernel, SGHMCKernel, PXSGHMCKernel)})
_BUILT_IN = (MAP, Laplace, LaplaceDiffusion, SGHMC, PXSGHMC, MCLMC, NUTS, VI, IVON, SWAG, Ensemble)

NAMED_METHODS: dict[str, Method] = {
    method.name: method for method in (*(kind() for kind in _BUILT_IN), VI(guide="singular"))
}
"""Each method with its defaults, by its name on the command line."""
