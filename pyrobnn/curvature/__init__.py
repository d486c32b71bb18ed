"""The generalised Gauss-Newton matrix of a network, its approximations and their inverses."""

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian, OutputHessian, SoftmaxHessian
from pyrobnn.curvature.autodiff.linearization import Linearization
from pyrobnn.curvature.compute import compute_curvature, memory_needed
from pyrobnn.curvature.solvers.ggn import GGN
from pyrobnn.curvature.solvers.lanczos import lanczos
from pyrobnn.curvature.structures.base import Covariance, Curvature, Projection
from pyrobnn.curvature.structures.restore import restore_curvature

__all__ = [
    "GGN",
    "Covariance",
    "Curvature",
    "DiagonalHessian",
    "Linearization",
    "OutputHessian",
    "Projection",
    "SoftmaxHessian",
    "compute_curvature",
    "lanczos",
    "memory_needed",
    "restore_curvature",
]
