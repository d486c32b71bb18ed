"""The generalised Gauss-Newton matrix of a network, its approximations and their inverses."""

from pyrobnn.curvature.hessians import DiagonalHessian, OutputHessian, SoftmaxHessian

__all__ = ["DiagonalHessian", "OutputHessian", "SoftmaxHessian"]
