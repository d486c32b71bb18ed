"""The geometry of a hand-written Pyro model, by dense algebra on its trace."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrobnn.curvature.solvers.spectrum import Eigenpairs, Spectrum, positive_part
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.targets import TracedTarget
from pyrobnn.inference.targets.divergence import site_divergence

_NORMALS = (
    torch.distributions.Normal,
    torch.distributions.MultivariateNormal,
    torch.distributions.LowRankMultivariateNormal,
)


class TracedGeometry:
    """The `Geometry` of any model whose unconstrained latents are normal.

    Those are the ones that move. Constrained latents, such as scales, stay at the mode. G is the
    Hessian of KL(p(y | z) ‖ p(y | ·)) at z, which is the GGN.
    """

    def __init__(self, target: TracedTarget, mode: Tensor) -> None:
        self._target, self._mode = target, mode
        with torch.no_grad():
            self._at_mode = target.trace(mode)[0]
        self._moving = moving_sites(target)
        positions = torch.arange(len(mode), device=mode.device)
        self._where = torch.cat([positions[target.layout.slices[name]] for name in self._moving])
        self.origin = mode.new_zeros(len(self._where))
        observed = (site["value"] for site in target.observed(self._at_mode))
        self.num_data = float(max((len(y) if y.ndim else 1 for y in observed), default=1))
        precision = torch.autograd.functional.hessian(self._prior_potential, self.origin)
        root, failed = torch.linalg.cholesky_ex(precision.double())
        if failed:
            raise IncompatibleError(
                "The joint prior is not normal, so it cannot whiten a walk. Write hierarchical "
                "priors in non-centred form, or use SGHMCKernel."
            )
        self._colour = torch.linalg.inv(root).T.to(mode)

    def spectrum(self, offset: Tensor, rank: int, generator: torch.Generator) -> Spectrum:
        with torch.no_grad():
            here = self._trace(self._colour @ offset)
        matrix = torch.autograd.functional.hessian(
            lambda z: self._divergence(here, self._trace(self._colour @ z)), offset
        )
        return _graded_eigenpairs(matrix)

    @torch.no_grad()
    def drift(self, offset: Tensor) -> float:
        return (
            float(self._divergence(self._at_mode, self._trace(self._colour @ offset)))
            / self.num_data
        )

    def values(self, offset: Tensor) -> dict[str, Tensor]:
        return self._target.constrain(self._mode.index_add(0, self._where, self._colour @ offset))

    def _trace(self, change: Tensor) -> Any:
        return self._target.trace(self._mode.index_add(0, self._where, change))[0]

    def _prior_potential(self, change: Tensor) -> Tensor:
        return -self._trace(change).log_prob_sum(lambda name, _: name in self._moving)

    def _divergence(self, old: Any, new: Any) -> Tensor:
        """Sum KL(old ‖ new) over the observed sites."""
        terms = []
        for site in self._target.observed(new):
            term = site_divergence(old.nodes[site["name"]]["fn"], site)
            if term is None:
                raise IncompatibleError(
                    f"The site {site['name']!r} is a factor or cannot be drawn from, so it has no "
                    f"Gauss-Newton matrix. Use a BNN, AutoLaplace or SGHMCKernel."
                )
            terms.append(term)
        if not terms:
            raise IncompatibleError("The model has no observed site; pass the targets in.")
        return torch.stack(terms).sum()


def _graded_eigenpairs(matrix: Tensor) -> Eigenpairs:
    """Return the eigenpairs that are more than rounding, however the latents' scales differ.

    An entry's error goes with the two diagonal entries beside it, so the rank is judged at a unit
    diagonal. The pairs are then the singular ones of the root that is left.
    """
    scales = matrix.diagonal().double().clamp_min(0).sqrt()
    inverse = scales.reciprocal().where(scales > 0, 0)
    unit = positive_part(inverse[:, None] * matrix * inverse, 16 * torch.finfo(matrix.dtype).eps)
    root = unit.values.sqrt()[:, None] * unit.vectors * scales
    _, lengths, vectors = torch.linalg.svd(root, full_matrices=False)
    return Eigenpairs(lengths.square(), vectors)


def moving_sites(target: TracedTarget) -> list[str]:
    """List the latents on the real line; raise unless there are some and all are normal."""
    with torch.no_grad():
        trace, names = target.trace(target.initial)[0], []
    for name in target.layout.shapes:
        prior = trace.nodes[name]["fn"]
        while isinstance(prior, torch.distributions.Independent | dist.ExpandedDistribution):
            prior = prior.base_dist
        if isinstance(prior, _NORMALS):
            names.append(name)
        elif prior.support in (constraints.real, constraints.real_vector):
            raise IncompatibleError(
                f"Laplace diffusion needs normal priors, but the site {name!r} is "
                f"{type(prior).__name__}. Use a Normal there, or SGHMCKernel."
            )
    if not names:
        raise IncompatibleError("No latent site has a normal prior, so nothing can move.")
    return names


def find_mode(target: TracedTarget) -> Tensor:
    """Minimise the potential by L-BFGS, from the target's initial position.

    It stalls where the latents' curvatures differ widely, so a second run scales each to 1.
    """
    rough = _minimize(target, target.initial, torch.ones_like(target.initial))
    curvature = torch.autograd.functional.hessian(target.potential, rough).diagonal().abs()
    return _minimize(target, rough, curvature.rsqrt().nan_to_num(1.0, 1.0).clamp_max(1))


def _minimize(target: TracedTarget, start: Tensor, scales: Tensor) -> Tensor:
    offset = torch.zeros_like(start, requires_grad=True)
    optimizer = torch.optim.LBFGS([offset], max_iter=1000, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        potential = target.potential(start + scales * offset)
        (offset.grad,) = torch.autograd.grad(potential, offset)
        return potential.detach()

    optimizer.step(closure)
    return start + scales * offset.detach()
