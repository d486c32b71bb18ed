"""Independent normals over the factors of low-rank weights, as a Pyro guide."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoNormal, init_to_median, init_to_sample
from pyro.infer.autoguide.utils import deep_setattr
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.targets.from_call import rows_of_call
from pyrobnn.models import BNN, Site
from pyrobnn.models.priors.low_rank import LowRank
from pyrobnn.settings import Positive, check

_serial = itertools.count()


class AutoSingular(AutoNormal):
    """A normal for each entry of A and B, so that every draw of W = A Bᵀ has a low rank.

        model = BNN(net, LowRank(8), likelihood=Categorical())
        guide = AutoSingular(model)
        svi = SVI(model, guide, Adam({"lr": 1e-3}), TraceMeanField_ELBO())
        svi.step(x, y, num_data)

    It is the guide of `VI(guide="singular")`, which evaluates it without tracing. It differs from
    `AutoNormal` in its start, since A = B = 0 is a saddle point, and in sampling at the model's own
    sites, which gives `TraceMeanField_ELBO` an analytic KL.

    Args:
        model: A `BNN` with a `LowRank` prior, or a Pyro model that multiplies its own factors.
        init_loc_fn: The first means. Left out, they are the `LowRank` start, or in a hand-written
            model a draw from the prior.
        init_scale: The first standard deviations. Left out, see `first_scale`; a hand-written
            model's real-valued sites all count as factors.
        create_plates: As in Pyro.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        init_loc_fn: Callable[..., Any] | None = None,
        init_scale: float | None = None,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        check("AutoSingular(init_scale=...)", init_scale, Positive | None)
        if isinstance(model, BNN):
            check_low_rank(model)
        super().__init__(
            model, init_loc_fn=init_loc_fn or _default_start(model), create_plates=create_plates
        )
        self._pyro_name = f"AutoSingular{next(_serial)}"  # or two guides would share parameters
        self._source, self._given_scale = (model,), init_scale
        self._points: set[str] = set()

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        (model,) = self._source
        if isinstance(model, BNN):
            rows_of_call(model, args, kwargs)  # raises without y, which would become a latent
        super()._setup_prototype(*args, **kwargs)
        sites = {site.name: site for site in model.sites()} if isinstance(model, BNN) else {}
        for name, node in self.prototype_trace.iter_stochastic_nodes():
            loc = self._get_loc_and_scale(name)[0].detach()
            real = _is_real(node["fn"].support)
            site = sites.get(name) or Site(name, (), node["fn"], "factor" if real else "scale")
            scale = torch.full_like(loc, self._given_scale or first_scale(site, loc))
            deep_setattr(self.scales, name, scale)
            if site.point:
                self._points.add(name)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if self.prototype_trace is None:
            self._setup_prototype(*args, **kwargs)
        plates, values = self._create_plates(*args, **kwargs), {}
        for name, node in self.prototype_trace.iter_stochastic_nodes():
            with ExitStack() as stack:
                for frame in node["cond_indep_stack"]:
                    stack.enter_context(plates[frame.name])
                loc, scale = self._get_loc_and_scale(name)
                entries = dist.Delta(loc) if name in self._points else dist.Normal(loc, scale)
                guide, support = entries.to_event(self._event_dims[name]), node["fn"].support
                if not _is_real(support):
                    guide = dist.TransformedDistribution(guide, biject_to(support).with_cache())
                values[name] = pyro.sample(name, guide)
        return values

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Return each site's quantiles, (len(quantiles), ...). A point site's are its value."""
        by_site, medians = super().quantiles(quantiles), self.median()
        return by_site | {
            name: medians[name].expand_as(by_site[name]).clone() for name in self._points
        }


def first_scale(site: Site, loc: Tensor) -> float:
    """Return the standard deviation at which VI starts a site, given its first means.

    A factor gets a tenth of their root mean square. Another site gets 1% of its prior's scale,
    or 0.001 if that is no normal. A learned prior is a posterior already, so its share is 1.
    """
    if site.role == "factor":
        return 0.1 * (float(loc.square().mean().sqrt()) or 0.25)
    share = 1.0 if site.role == "white" else 0.01
    return 0.001 if site.normal is None else share * float(site.normal.scale.mean())


def check_low_rank(model: BNN) -> None:
    """Raise unless some layer has a `LowRank` prior."""
    if not any(isinstance(prior, LowRank) for prior in model.plan.values()):
        raise IncompatibleError(
            "The singular guide needs a LowRank prior, and no layer has one. Use "
            "BNN(net, LowRank(rank), ...), or VI(). A low-rank covariance is VI(guide='low_rank')."
        )


def _is_real(support: constraints.Constraint) -> bool:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support is constraints.real


def _default_start(model: Callable[..., Any]) -> Callable[[dict[str, Any]], Tensor]:
    values: dict[str, Tensor] = {}

    def start(site: dict[str, Any]) -> Tensor:
        if not isinstance(model, BNN):
            return (init_to_sample if _is_real(site["fn"].support) else init_to_median)(site)
        if not values:  # not before the first call, which settles what LastLayer means
            values.update(model.initialize(model.network.weights))
        return values[site["name"]].clone() if site["name"] in values else init_to_median(site)

    return start
