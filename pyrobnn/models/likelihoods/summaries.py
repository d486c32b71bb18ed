"""Moments and cumulative probabilities of torch's distributions, also where torch has none."""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor, distributions

_MOST_DF = 32


def moments(distribution: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of every entry."""
    if isinstance(distribution, distributions.StudentT) and (_compact(distribution.df) > 2).all():
        df, scale = _compact(distribution.df), _compact(distribution.scale)  # torch's is far slower
        return distribution.loc, (scale.square() * df / (df - 2)).expand_as(distribution.loc)
    if not is_enumerable(distribution):
        return distribution.mean, distribution.variance
    outcomes, probs = enumerated(distribution)
    mean = (probs * outcomes).sum(0)
    return mean, (probs * (outcomes - mean).square()).sum(0)


def is_enumerable(distribution: Any) -> bool:
    """Tell whether all entries have the same few outcomes, unlike binomials of several sizes."""
    trials = torch.as_tensor(getattr(distribution, "total_count", 1))
    return distribution.has_enumerate_support and bool(trials.min() == trials.max())


def enumerated(distribution: Any) -> tuple[Tensor, Tensor]:
    """Return the outcomes of a finite distribution, along a first axis, and their probabilities."""
    outcomes = distribution.enumerate_support(expand=False)
    return outcomes, distribution.log_prob(outcomes).exp()


def cumulative(distribution: Any, y: Tensor) -> Tensor:
    """Return P(Y ≤ y) for any real `y`. Validation must be off.

    Raises:
        NotImplementedError: If neither torch nor this function knows the distribution.
    """
    if is_enumerable(distribution):
        outcomes, probs = enumerated(distribution)
        return (probs * (outcomes <= y)).sum(0)
    support = distribution.support
    y = y.floor() if support.is_discrete else y
    probs = _within_support(distribution, y)
    if hasattr(support, "lower_bound"):
        low = support.lower_bound
        probs = probs.where(y >= low if support.is_discrete else y > low, 0)
    return probs.where(y < support.upper_bound, 1) if hasattr(support, "upper_bound") else probs


def _within_support(distribution: Any, y: Tensor) -> Tensor:
    from scipy import special

    if isinstance(distribution, distributions.StudentT):
        return _student(_compact(distribution.df), (y - distribution.loc) / distribution.scale)
    if isinstance(distribution, distributions.Poisson):
        return torch.special.gammaincc(y.clamp_min(0) + 1, distribution.rate.detach())
    if isinstance(distribution, distributions.NegativeBinomial):
        failure = (-distribution.logits).sigmoid()
        return _by_scipy(special.betainc, distribution.total_count, y + 1, failure)
    if isinstance(distribution, dist.GammaPoisson):
        failure = distribution.rate / (1 + distribution.rate)
        return _by_scipy(special.betainc, distribution.concentration, y + 1, failure)
    if isinstance(distribution, distributions.Binomial):
        failures = distribution.total_count - y
        return _by_scipy(special.betainc, failures, y + 1, (-distribution.logits).sigmoid())
    if isinstance(distribution, dist.ZeroInflatedDistribution):
        return distribution.gate + (1 - distribution.gate) * cumulative(distribution.base_dist, y)
    if isinstance(distribution, distributions.Beta):
        shapes = distribution.concentration1, distribution.concentration0
        return _by_scipy(special.betainc, *shapes, y)
    return distribution.cdf(y)


def _student(df: Tensor, z: Tensor) -> Tensor:
    """A whole df has a short series, many times faster than the general function.

    It is that of Abramowitz and Stegun, 26.7.3 and 26.7.4.
    """
    from scipy import special

    least, most = map(float, df.detach().aminmax())
    if least == most and least % 1 == 0 and 2 <= least <= _MOST_DF and not df.requires_grad:
        t = z.clamp(-1e100, 1e100) / math.sqrt(least)
        squared_cosine, series = t.square().add_(1).reciprocal(), t.new_ones(())
        for term in range(int(least) - 2, 1, -2):
            series = (series * ((term - 1) / term) * squared_cosine).add_(1)
        if least % 2:
            half = t.atan().addcmul_(t * squared_cosine, series).div_(math.pi)
        else:
            half = (t * squared_cosine.sqrt() * series).div_(2)
        return half.add_(0.5).clamp(0, 1)
    probs = _by_scipy(special.stdtr, df, z)
    if not z.requires_grad:
        return probs
    density = distributions.StudentT(df.detach()).log_prob(z.detach()).exp()
    return probs + density * (z - z.detach())


def _compact(tensor: Tensor) -> Tensor:
    """Return a view with one entry along each axis that was only expanded."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _by_scipy(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    result = function(*(argument.numpy(force=True) for argument in arguments))
    return torch.as_tensor(result).to(arguments[-1])
