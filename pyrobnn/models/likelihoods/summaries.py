"""Moments and cumulative probabilities of torch's distributions, also where torch has none."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions

_MOST_TERMS = 16


def moments(distribution: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and the variance of every entry."""
    if not distribution.has_enumerate_support:
        return distribution.mean, distribution.variance
    outcomes, probs = enumerated(distribution)
    mean = (probs * outcomes).sum(0)
    return mean, (probs * (outcomes - mean).square()).sum(0)


def enumerated(distribution: Any) -> tuple[Tensor, Tensor]:
    """Return the outcomes of a finite distribution, along a first axis, and their probabilities."""
    outcomes = distribution.enumerate_support(expand=False)
    return outcomes, distribution.log_prob(outcomes).exp()


def cumulative(distribution: Any, y: Tensor) -> Tensor:
    """Return P(Y ≤ y) for any real `y`. Validation must be off.

    Raises:
        NotImplementedError: If neither torch nor this function knows the distribution.
    """
    if distribution.has_enumerate_support:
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
        return _student(distribution.df, (y - distribution.loc) / distribution.scale)
    if isinstance(distribution, distributions.Poisson):
        return torch.special.gammaincc(y.clamp_min(0) + 1, distribution.rate.detach())
    if isinstance(distribution, distributions.NegativeBinomial):
        failure = (-distribution.logits).sigmoid()
        return _by_scipy(special.betainc, distribution.total_count, y + 1, failure)
    if isinstance(distribution, distributions.Beta):
        shapes = distribution.concentration1, distribution.concentration0
        return _by_scipy(special.betainc, *shapes, y)
    return distribution.cdf(y)


def _student(df: Tensor, z: Tensor) -> Tensor:
    """An even df has a short series, many times faster than the general function."""
    from scipy import special

    least, most = map(float, df.detach().aminmax())
    if least == most and least % 2 == 0 and least <= 2 * _MOST_TERMS and not df.requires_grad:
        z = z.clamp(-1e100, 1e100)
        inverse, series = (least + z.square()).reciprocal(), torch.ones_like(z)
        for term in range(int(least) // 2 - 1, 0, -1):
            series = 1 + series * inverse * (least * (2 * term - 1) / (2 * term))
        return (0.5 + 0.5 * z * inverse.sqrt() * series).clamp(0, 1)
    probs = _by_scipy(special.stdtr, df, z)
    if not z.requires_grad:
        return probs
    density = distributions.StudentT(df.detach()).log_prob(z.detach()).exp()
    return probs + density * (z - z.detach())


def _by_scipy(function: Callable[..., Any], *arguments: Tensor) -> Tensor:
    result = function(*(argument.numpy(force=True) for argument in arguments))
    return torch.as_tensor(result).to(arguments[-1])
