"""The generalised Gauss-Newton matrix of a network, its approximations and their inverses."""

from pyrobnn.curvature.base import Covariance, Curvature, Projection
from pyrobnn.curvature.compute import compute_curvature, memory_needed
from pyrobnn.curvature.ggn import GGN
from pyrobnn.curvature.hessians import DiagonalHessian, OutputHessian, SoftmaxHessian
from pyrobnn.curvature.lanczos import lanczos
from pyrobnn.curvature.linearization import Linearization
from pyrobnn.curvature.restore import restore_curvature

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
