"""Bayes' rule on new rows, with a posterior as the prior."""

from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.curvature import Curvature, compute_curvature
from pyrobnn.curvature.structures.adding import add_curvatures, rank_of
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError

_BATCH, _EXACT_OUTPUTS = 256, 20
_MOST_STEPS, _TOLERANCE = 60, 1e-7  # the latter in nats
_FEWEST_EFFECTIVE = 50


def bayes_step(post: Any, rows: Rows, seed: int) -> tuple[Curvature, Tensor]:
    """Return a `GaussianPosterior`'s curvature and shift, once it has seen `rows` too.

    The network stays linearised where it was, so the loss of the shift s is convex:
    ½ (s - s₀)ᵀ Σ₀⁻¹ (s - s₀) - log p(y | f + J s). Conjugate gradients minimise it, with the new
    covariance as their preconditioner. So a full covariance under normal noise takes one step.
    """
    lin, likelihood, values = post.linearization, post.model.likelihood, post.values
    batches, (prior, weight) = list(rows.batches(rows.pass_size(_BATCH))), post.precision_terms()
    outputs = torch.cat([lin.output(x) for x, _ in batches])
    targets = torch.cat([likelihood.align(outputs, y) for _, y in batches])
    added = compute_curvature(
        post.curvature.structure,
        lin,
        lambda: (x for x, _ in batches),
        likelihood.hessian(values),
        mc_samples=None if outputs[0].numel() <= _EXACT_OUTPUTS else _EXACT_OUTPUTS,
        rank=rank_of(post.curvature),
        generator=seeds.generator(seed, "update", device=outputs.device),
    )
    curvature = add_curvatures(post.curvature, added, 1 / weight)
    covariance, scale = curvature.covariance(prior, weight), post.logit_scale

    def push(vector: Tensor) -> Tensor:
        return torch.cat([lin.jvp(x, vector[None].to(outputs))[0] for x, _ in batches])

    def slope_at(mean: Tensor) -> Tensor:
        return likelihood.gradient(mean * scale, targets, values, scale)[0]

    def pull(cotangents: Tensor) -> Tensor:
        parts = cotangents.split([len(y) for _, y in batches])
        each = (lin.vjp(x, part).double() for (x, _), part in zip(batches, parts, strict=True))
        return sum(each, next(each))

    shift = torch.zeros_like(lin.mode).double() if post.shift is None else post.shift.double()
    mean = outputs if post.shift is None else outputs + push(shift)
    anchor, direction, last = torch.zeros_like(shift), torch.zeros_like(shift), None
    for _ in range(_MOST_STEPS):
        gradient = anchor + pull(slope_at(mean))
        newton = covariance.multiply(gradient[None])[0].double()
        if (decrement := float(gradient @ newton)) < _TOLERANCE * len(rows):
            break
        carried = 0.0 if last is None else max(0.0, (decrement - float(last[0] @ newton)) / last[1])
        direction, last = carried * direction - newton, (gradient, decrement)
        moves, stiff = push(direction), _precision_times(post.covariance, direction)

        def along(step: float, mean: Tensor = mean, moves: Tensor = moves) -> float:
            return float((slope_at(mean + step * moves).double() * moves).sum())

        step = _root(along, float(anchor @ direction), float(stiff @ direction))
        shift, anchor, mean = shift + step * direction, anchor + step * stiff, mean + step * moves
    return curvature, shift.to(outputs)


def _precision_times(covariance: Any, vector: Tensor) -> Tensor:
    with torch.enable_grad():
        leaf = vector[None].clone().requires_grad_()
        return torch.autograd.grad(covariance.mahalanobis(leaf).sum() / 2, leaf)[0][0]


def _root(of_data: Any, offset: float, stiffness: float) -> float:
    """Find the step at which a convex loss is level. The prior's slope alone brackets it."""
    from scipy.optimize import brentq

    def slope(step: float) -> float:
        value = of_data(step) + offset + step * stiffness
        return value if abs(value) < 1e300 else 1e300  # an exponential may overflow

    high = 2.0
    if slope(0.0) >= 0:
        return 0.0
    while slope(high) < 0 and high < 1e9:
        high *= 4
    return brentq(slope, 0.0, high, xtol=1e-12, rtol=1e-9) if high < 1e9 else high


def resampled(log_likelihoods: Tensor, seed: int) -> Tensor:
    """Pick as many draws as the new rows leave effective, by systematic importance resampling."""
    shares = log_likelihoods.double().cpu().softmax(0)
    effective = round(float(1 / shares.square().sum()))
    if effective < _FEWEST_EFFECTIVE:
        raise IncompatibleError(
            f"Weighted by the new rows, the {len(shares):,} draws are worth {effective}, and "
            f"update needs {_FEWEST_EFFECTIVE}. Fit all rows with init=post, or use Laplace(), "
            f"whose posterior takes any number of new rows."
        )
    offset = torch.rand((), generator=seeds.generator(seed, "update"), dtype=shares.dtype)
    return torch.bucketize((torch.arange(effective) + offset) / effective, shares.cumsum(0)[:-1])
