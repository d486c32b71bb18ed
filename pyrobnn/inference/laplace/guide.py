"""The Laplace approximation as a Pyro guide."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import pyro.distributions as dist
import torch
from pyro.distributions.util import scale_and_mask
from pyro.infer.autoguide import AutoContinuous, init_to_median
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.checks import bind
from pyrobnn.inference.laplace.expansion import Expansion, expand
from pyrobnn.inference.laplace.structure import (
    Structure,
    check_gaussian_priors,
    choose_mc_samples,
    choose_structure,
)
from pyrobnn.inference.targets import TracedTarget
from pyrobnn.inference.targets.divergence import site_divergence
from pyrobnn.inference.targets.from_call import rows_of_call
from pyrobnn.models import BNN
from pyrobnn.models.sites import Values
from pyrobnn.network import Layout
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.latents import Latents, prior_precision
from pyrobnn.settings import check

_serial = itertools.count()


class AutoLaplace(AutoContinuous):
    """A point mass while `SVI` finds the mode, and a Gaussian after `laplace_approximation`.

        guide = AutoLaplace(model)
        svi = SVI(model, guide, Adam({"lr": 0.01}), Trace_ELBO())   # then call svi.step(x, y)
        guide = guide.laplace_approximation(x, y)
        Predictive(model, guide=guide, num_samples=100)(x_new)

    The precision is the generalised Gauss-Newton matrix plus the prior's. Unlike the Hessian that
    Pyro's `AutoLaplaceApproximation` inverts, it is positive definite away from an exact mode too.
    On a `BNN`, any structure works, and a learned noise scale stays at its mode. On a hand-written
    model the structure is "full" or "diag", over all latents in unconstrained space. The guide
    tunes nothing; `fit` does.

    Args:
        model: A `BNN` or any Pyro model with continuous latents.
        init_loc_fn: Where the search starts: by default a `BNN`'s own weights, else prior medians.
        structure: As in `Laplace`.
        rank: As in `Laplace`.
        mc_samples: As in `Laplace`.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        init_loc_fn: Callable[..., Any] | None = None,
        *,
        structure: Structure = "auto",
        rank: int | None = None,
        mc_samples: int | None = None,
    ) -> None:
        check("structure", structure, Structure)
        if isinstance(model, BNN):
            check_gaussian_priors(model)
        elif structure in ("kron", "lowrank"):
            raise IncompatibleError(f"structure={structure!r} needs a BNN; use 'full' or 'diag'.")
        super().__init__(model, init_loc_fn=init_loc_fn or _init_to_network(model))
        self._pyro_name = f"AutoLaplace{next(_serial)}"  # or two guides would share one mode
        self._source = (model,)  # `self.model` is wrapped, and a bare module would be registered
        self._options = (structure, rank, mc_samples)
        self._gaussian: dist.Distribution | None = None

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.loc = torch.nn.Parameter(self._init_loc().detach().clone())

    def get_posterior(self, *args: Any, **kwargs: Any) -> dist.Distribution:
        return self._gaussian or dist.Delta(self.loc).to_event(1)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self._gaussian is None:
            return self.loc, torch.zeros_like(self.loc)
        return self._gaussian.mean, self._gaussian.variance.sqrt()

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Return each site's quantiles, (len(quantiles), ...). A fixed entry's are its value."""
        loc, scale = self._loc_scale()
        deviates = torch.special.ndtri(torch.as_tensor(quantiles).to(loc))
        latents = loc + (deviates[:, None] * scale).where(scale > 0, 0)
        rows = [
            {s["name"]: biject_to(s["fn"].support)(free) for s, free in self._unpack_latent(latent)}
            for latent in latents
        ]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def laplace_approximation(self, *args: Any, **kwargs: Any) -> Self:
        """Become the Gaussian at the present mode, given the model's arguments on ALL the data."""
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        (model,), mode = self._source, self.loc.detach().clone()
        if not isinstance(model, BNN):
            precision = _gauss_newton(TracedTarget(model, args, kwargs), mode)
            self._gaussian = _dense_gaussian(mode, precision, diagonal=self._options[0] == "diag")
            return self
        values = {name: value.detach() for name, value in self.median().items()}
        rows, num_data = rows_of_call(model, args, kwargs)
        bound, probe, _ = bind(model.with_stored_points(), rows)
        bound = bound.with_weights(bound.weights(values))
        noise = {site.name: values[site.name] for site in bound.likelihood.sites(probe.output)}
        curvature = self.expand(bound, rows, noise, probe).curvature
        covariance = curvature.covariance(
            prior_precision(bound), (num_data or len(rows)) / len(rows)
        )
        slices = Layout(self._unconstrained_shapes).slices
        where = torch.cat(
            [torch.arange(len(mode))[slices[name]] for name in Latents(bound).sites.shapes]
        )
        self._gaussian = _StructuredNormal(mode, covariance, where.to(mode.device))
        return self

    def expand(
        self,
        model: BNN,
        rows: Rows,
        values: Values,
        probe: Probe,
        generator: torch.Generator | None = None,
    ) -> Expansion:
        """Return the curvature of a `BNN` that holds the mode, in this guide's structure."""
        structure, rank, mc_samples = self._options
        # Backward passes cut large batches into even runs of their own.
        size = probe.batch_size if model.only_head_is_random(probe) else max(probe.batch_size, 1024)
        return expand(
            model,
            rows,
            values,
            structure=choose_structure(model, probe, len(rows), structure, rank),
            rank=rank,
            mc_samples=choose_mc_samples(model, probe, len(rows), mc_samples),
            batch_size=rows.pass_size(size),
            generator=generator,
        )


class _StructuredNormal(dist.TorchDistribution):
    """A normal whose covariance is never formed. Entries outside `where` are point masses."""

    arg_constraints: ClassVar[dict[str, Any]] = {}  # type: ignore[misc]
    support = constraints.real_vector  # type: ignore[assignment]
    has_rsample = True

    def __init__(self, loc: Tensor, covariance: Any, where: Tensor) -> None:
        self._loc, self._covariance, self._where = loc, covariance, where
        super().__init__(event_shape=loc.shape, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self._loc

    @property
    def variance(self) -> Tensor:
        return torch.zeros_like(self._loc).index_copy(0, self._where, self._covariance.variances())

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        count = torch.Size(sample_shape).numel()
        draws = self._loc.expand(count, -1).index_add(
            1, self._where, self._covariance.sample(count)
        )
        return draws.reshape(*sample_shape, -1)

    def log_prob(self, value: Tensor) -> Tensor:
        offsets = (value.double() - self._loc).reshape(-1, len(self._loc))
        squares = self._covariance.mahalanobis(offsets[:, self._where])
        density = 0.5 * (len(self._where) - squares) - self._entropy()
        elsewhere = offsets.index_fill(1, self._where, 0).any(1)
        return density.masked_fill(elsewhere, -math.inf).reshape(value.shape[:-1]).to(self._loc)

    def entropy(self) -> Tensor:
        return self._entropy().to(self._loc)

    def _entropy(self) -> Tensor:
        constant = len(self._where) * (1 + math.log(math.tau))
        return 0.5 * (constant - self._covariance.logdet_precision)


def _init_to_network(model: Callable[..., Any]) -> Callable[[dict[str, Any]], Tensor]:
    values = model.initialize(model.network.weights) if isinstance(model, BNN) else {}
    return lambda site: (
        values[site["name"]].clone() if site["name"] in values else init_to_median(site)
    )


def _gauss_newton(target: TracedTarget, mode: Tensor) -> Tensor:
    """Return the GGN plus the prior's Hessian.

    The GGN is the Hessian of KL(p(y | mode) ‖ p(y | z)) at z = mode. A factor contributes the
    Hessian of its own log density instead.
    """
    at_mode, _ = target.trace(mode)

    def objective(position: Tensor) -> Tensor:
        trace, jacobian = target.trace(position)
        total = -jacobian - trace.log_prob_sum(lambda name, _: name in target.layout.shapes)
        for site in target.observed(trace):
            term = site_divergence(at_mode.nodes[site["name"]]["fn"], site)
            if term is None:
                log_prob = site["fn"].log_prob(site["value"])
                term = -scale_and_mask(log_prob, site["scale"], site["mask"]).sum()
            total = total + term
        return total

    return torch.autograd.functional.hessian(objective, mode)


def _dense_gaussian(mode: Tensor, precision: Tensor, diagonal: bool) -> dist.Distribution:
    precision = precision.diagonal().diag() if diagonal else (precision + precision.T) / 2
    root, failed = torch.linalg.cholesky_ex(precision.double())
    if failed:
        raise IncompatibleError(
            "The precision is not positive definite, so a prior is not log-concave here. Train "
            "longer, write hierarchical priors in non-centred form, or use a sampler."
        )
    scale_tril = torch.linalg.cholesky(torch.cholesky_inverse(root))
    return dist.MultivariateNormal(mode, scale_tril=scale_tril.to(mode.dtype))
