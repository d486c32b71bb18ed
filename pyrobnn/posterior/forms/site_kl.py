"""KL(q ‖ p) from independent normals q to the prior of a site, in float64."""

import math

import torch
from torch import Tensor
from torch.distributions import Normal, constraints, kl_divergence

from pyrobnn.errors import IncompatibleError
from pyrobnn.models import Site
from pyrobnn.models.priors.scale_mixture import NormalMixture


def site_kl(site: Site, loc: Tensor, scale: Tensor | None) -> Tensor:
    """Return each entry's KL, or for a `ScaleMixture` the bound -log Σₖ πₖ exp(-KL(q ‖ pₖ)).

    q is N(loc, scale²) before the site's transform, which changes no KL.
    """
    if scale is None:
        raise IncompatibleError(
            f"The posterior of {site.name!r} is a single value, so its KL from the prior is "
            f"infinite. Use a prior that is random throughout, such as LowRank or Isotropic."
        )
    guide = Normal(loc.double(), scale.double(), validate_args=False)
    if site.normal is not None:
        return kl_divergence(guide, Normal(site.normal.loc.double(), site.normal.scale.double()))
    if isinstance(site.entry, NormalMixture):
        zero = guide.loc.new_zeros(())
        terms = [
            math.log(share) - kl_divergence(guide, Normal(zero, zero + width))
            for share, width in site.entry.components
        ]
        return -torch.logaddexp(*terms)
    try:
        if site.entry.support is constraints.real:
            return kl_divergence(guide, site.entry)
    except NotImplementedError:
        pass
    raise IncompatibleError(
        f"The KL from a normal to the {type(site.entry).__name__} prior of {site.name!r} has no "
        f"closed form and no safe bound. Use Isotropic(), ScaleMixture() or LowRank() there."
    )
