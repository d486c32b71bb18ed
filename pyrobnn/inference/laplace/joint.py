"""The Laplace approximation over all latent sites of a Pyro model."""

import dataclasses
from typing import Any

import torch

from pyrobnn.curvature.autodiff.linearization import Linearization
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training.stages import run
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.pyro_model.program import LATENTS
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.forms.joint import JointGaussianPosterior

_MOST_LATENTS = 5000
_SETTINGS = ("temperature", "predictive", "training")


def check(model: PyroModel, method: Any) -> None:
    """Raise unless `method`, a `Laplace`, can treat this model."""
    for field in dataclasses.fields(method):
        if field.name not in _SETTINGS and getattr(method, field.name) not in (
            field.default,
            "full",
            "mc",
        ):
            raise IncompatibleError(f"Laplace({field.name}=...) needs a BNN; leave it out.")
    for network in model.program.networks.values():
        for block in network.random_blocks():
            if network.plan[block].gaussian_scale(block) is None:
                raise IncompatibleError(
                    f"Laplace needs Gaussian priors on weights, but {block.name!r} of "
                    f"{network.name!r} has {network.plan[block].describe(block)}. Use Isotropic() "
                    f"there, or MCLMC() or VI()."
                )
    if model.num_random > _MOST_LATENTS:
        raise IncompatibleError(
            f"Laplace on a Pyro model takes up to {_MOST_LATENTS:,} latent numbers, and this has "
            f"{model.num_random:,}. Give its networks the prior LastLayer(), or use VI()."
        )


def approximate(problem: Problem, method: Any) -> Posterior:
    """Return N(mode, temperature · (G + H)⁻¹), with G the Gauss-Newton matrix and H the prior's.

    H is the Hessian of the negative log prior, less what its expectation lacks: terms between a
    scale and other sites, and negative eigenvalues. It takes P passes over the rows, and O(P³).
    """
    mode = run(method.training, problem)
    model = problem.model.with_weights(mode.start(0))
    assert isinstance(model, PyroModel)
    weights, blocks = model.network.weights, model.random_blocks()
    linearization = Linearization(model.network, weights, blocks)
    latents, hessian = weights[LATENTS], model.likelihood.hessian({})
    identity = torch.eye(len(latents), dtype=latents.dtype, device=latents.device)
    precision = torch.zeros_like(identity, dtype=torch.float64)
    for x, _ in problem.rows.batches(problem.pass_size()):
        precision += linearization.sandwich(x, identity, lambda f, v: hessian.multiply(f, v.to(f)))

    program, (x, y) = model.program, next(problem.rows.batches(1))
    prior = torch.autograd.functional.hessian(
        lambda u: -program.log_densities(model.conditioned.free({LATENTS: u}), x, y)[0], latents
    ).double()
    is_scale = program.entries("scale").to(latents.device)
    values, vectors = torch.linalg.eigh(prior * (is_scale[:, None] == is_scale))
    precision += vectors * values.abs() @ vectors.T
    root, failed = torch.linalg.cholesky_ex((precision + precision.T) / (2 * method.temperature))
    if failed or not root.isfinite().all():
        raise IncompatibleError(
            "At the mode, neither the data nor the prior bound some direction, so there is no "
            "Gaussian. Give every site a smooth, proper prior, or use MCLMC()."
        )
    factor = torch.linalg.solve_triangular(root, identity.double(), upper=False).to(latents)
    linearized = method.predictive == "linearized"
    posterior = JointGaussianPosterior(model, problem.target_shape, factor, linearized)
    record = method.record(gradient_steps=mode.record.gradient_steps, notes=mode.record.notes)
    posterior.record = record.with_settings(structure="full", training=mode.record.settings)
    return posterior
