"""The Fisher information of any distribution of targets, by quadrature over them."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from torch import Tensor
from torch.distributions import transform_to, transforms

from pyrobnn.models.likelihoods.summaries import enumerated, is_enumerable, moments

_NODES, _REACH = 64, 4.0  # out to sinh(4) = 27 scales, in steps of an eighth of one at the centre


def fisher(distribution: Callable[[Tensor], Any], output: Tensor, *, diagonal: bool) -> Tensor:
    """Return E[s sᵀ], where s is the gradient of log p(y) in a row's K outputs and y ~ p.

    Args:
        distribution: Maps an output, with any leading axes, to independent target entries.
        output: (N, *O).
        diagonal: Whether each entry depends on its own output alone.

    Returns:
        The diagonal, shaped like `output`, or else (N, K, K); in float64.
    """
    with torch.inference_mode(False), torch.enable_grad(), pyro.validation_enabled(False):
        precise = output.detach().double()
        nodes, weights = quadrature(distribution(precise))
        copies = precise.expand(len(nodes), *output.shape).clone().requires_grad_()
        log_probs = distribution(copies).log_prob(nodes).where(weights > 0, 0)
        if diagonal:
            (scores,) = torch.autograd.grad(log_probs.sum(), copies)
            return (weights * scores.square()).where(weights > 0, 0).sum(0)
        size = math.prod(output.shape[1:])
        total = precise.new_zeros(len(output), size, size)
        flat = (part.reshape(*copies.shape[:2], -1).unbind(-1) for part in (log_probs, weights))
        for entry, weight in zip(*flat, strict=True):
            (scores,) = torch.autograd.grad(entry.sum(), copies, retain_graph=True)
            scores = scores.reshape(*weight.shape, size).where(weight[..., None] > 0, 0)
            total += torch.einsum("jn,jnk,jnl->nkl", weight, scores, scores)
        return total


@torch.no_grad()
def quadrature(distribution: Any) -> tuple[Tensor, Tensor]:
    """Return values of each entry and their probabilities, both (nodes, N, ...)."""
    if is_enumerable(distribution):
        outcomes, probs = enumerated(distribution)
        return outcomes.expand_as(probs), probs
    mean, variance = moments(distribution)
    scale = variance.sqrt().nan_to_num(nan=1.0, posinf=1.0)
    steps = torch.linspace(-_REACH, _REACH, _NODES + 1).to(mean).reshape(-1, *[1] * mean.ndim)
    if distribution.support.is_discrete:
        low = getattr(distribution.support, "lower_bound", -math.inf)
        scale = scale.clamp_min(1)
        first = ((low - mean) / scale).asinh().clamp_min(-_REACH)
        steps = torch.lerp(first, steps[-1], (steps / _REACH + 1) / 2)
        edges = (mean + scale * steps.sinh()).round()
        widths = edges.diff(dim=0)  # runs of whole numbers, each scored at its middle
        nodes, log_widths = edges[:-1] + (widths - 1).clamp_min(0) / 2, widths.log()
    else:
        support = getattr(distribution, "component_distribution", distribution).support
        move, middles = transform_to(support), (steps[1:] + steps[:-1]) / 2
        center = move.inv(mean)
        scale = scale * (-move.log_abs_det_jacobian(center, mean)).exp()
        if move != transforms.identity_transform:
            scale = scale.clamp_max(2)  # a log's spread grows far more slowly than its value's
        free = center + scale * middles.sinh()
        nodes = move(free)
        log_widths = middles.cosh().log() + move.log_abs_det_jacobian(free, nodes)
    log_weights = (distribution.log_prob(nodes) + log_widths).nan_to_num(-math.inf, -math.inf)
    return nodes, log_weights.softmax(0)
