"""The KL divergence at an observed site, whose Hessian is the Gauss-Newton matrix."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution, MaskedDistribution
from pyro.distributions.util import scale_and_mask, sum_rightmost
from torch import Tensor
from torch.distributions import kl_divergence

from pyrobnn import seeds
from pyrobnn.models.likelihoods.fisher import quadrature

_ENTRIES, _FEWEST_DRAWS = 2**16, 16  # drawn for a site in all, and for each of its entries
_MOST_OUTCOMES, _NEGLIGIBLE = 1024, 1e-12
# torch's formulas for these overflow at large logits, or have a kink where the two agree.
_UNSOUND = (
    torch.distributions.Binomial,
    torch.distributions.Geometric,
    torch.distributions.Laplace,
)


def site_divergence(old: Any, site: Any) -> Tensor | None:
    """Return KL(old ‖ the site's distribution) over its entries, with its scale and mask.

    It is a sum over the outcomes if they are few, or else a closed form, or else a weighted sum
    over fixed values. A factor, or a distribution that cannot be drawn from, gives `None`.
    """
    new = site["fn"]
    if isinstance(new, dist.Unit):
        return None
    shape = new.log_prob(site["value"]).shape
    try:
        terms = _divergence(old, new).expand(shape)
    except NotImplementedError:
        return None
    return scale_and_mask(terms, site["scale"], site["mask"]).sum()


def _divergence(old: Any, new: Any) -> Tensor:
    if isinstance(new, torch.distributions.Independent):
        terms = _divergence(old.base_dist, new.base_dist)
        return sum_rightmost(terms, new.reinterpreted_batch_ndims)
    if isinstance(new, ExpandedDistribution | MaskedDistribution):
        terms = _divergence(old.base_dist, new.base_dist).expand(new.batch_shape)
        return scale_and_mask(terms, mask=new._mask if type(new) is MaskedDistribution else None)
    with contextlib.suppress(NotImplementedError):
        if new.has_enumerate_support:
            outcomes = new.enumerate_support(expand=False)
            if len(outcomes) <= _MOST_OUTCOMES:
                return _summed(old.log_prob(outcomes), new.log_prob(outcomes))
        if not isinstance(new, _UNSOUND):
            return kl_divergence(old, new)
    # With r = q / p, E_p[r - 1 - log r] is the KL, and its Hessian at r = 1 is E_p[s sᵀ] for the
    # score s: positive semi-definite at any nodes, and blind to kinks.
    nodes, weights = _nodes(old)
    log_ratio = _log_prob(new, nodes) - _log_prob(old, nodes)
    return (weights * (log_ratio.expm1() - log_ratio)).sum(0)


def _nodes(distribution: Any) -> tuple[Tensor, Tensor | float]:
    """Return values along a first axis, and their weights: a quadrature, or else fixed draws."""
    if not distribution.event_shape and not distribution.has_enumerate_support:
        with contextlib.suppress(NotImplementedError), _unchecked(distribution):
            nodes, weights = quadrature(distribution)
            if weights.isfinite().all():
                central = nodes.gather(0, weights.argmax(0, keepdim=True))
                return nodes.where(weights > _NEGLIGIBLE, central), weights
    entries = (distribution.batch_shape + distribution.event_shape).numel()
    count = max(_ENTRIES // entries, _FEWEST_DRAWS)
    with seeds.seeded(0, "divergence"):
        return distribution.sample((count,)), 1 / count


def _log_prob(distribution: Any, nodes: Tensor) -> Tensor:
    with _unchecked(distribution):
        return distribution.log_prob(nodes)


@contextlib.contextmanager
def _unchecked(distribution: Any) -> Iterator[None]:
    """Allow nodes between whole numbers, which stand for runs of counts."""
    before, distribution._validate_args = distribution._validate_args, False
    try:
        yield
    finally:
        distribution._validate_args = before


def _summed(log_p: Tensor, log_q: Tensor) -> Tensor:
    """Return Σ q - p + p log(p / q) over the first axis, from logarithms, which cannot saturate."""
    p = log_p.exp()
    return (log_q.exp() - p + p * (log_p - log_q).where(p > 0, 0)).sum(0)
