"""How far sampled networks stray from the mode, and the temperature at which they stay near it."""

import functools
import math

import torch
from torch import Tensor
from torch.distributions import kl_divergence

from pyrobnn import seeds
from pyrobnn.curvature.autodiff.pooling import QuickPooling
from pyrobnn.data.rows.rows import Rows
from pyrobnn.models import Likelihood
from pyrobnn.models.head import Head
from pyrobnn.models.sites import Values
from pyrobnn.network.probe import Probe
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.latents import Latents

_DRAWS, _LOG_COLD = 4, math.log(1e-4)
_MOST_LINEAR = {"classification": 0.1, "regression": 0.5}  # nats for each target


def divergence(likelihood: Likelihood, values: Values, old: Tensor, new: Tensor) -> Tensor:
    """Return KL(p(y | old) ‖ p(y | new)), summed over the rows of two outputs."""
    old, new = old.double(), new.double()
    if not new.sum().isfinite():
        return new.new_tensor(torch.inf)
    if likelihood.task == "classification":  # torch's formula overflows on saturated logits
        p, q = (likelihood.logits(output).log_softmax(-1) for output in (old, new))
        return (p.exp() * (p - q)).sum()
    try:
        pair = (likelihood.distribution(output, values) for output in (old, new))
        return kl_divergence(*pair).sum()
    except NotImplementedError:
        change = (new - old)[None]
        return (change * likelihood.hessian(values).multiply(old, change)).sum() / 2


def fitting_temperature(posterior: GaussianPosterior, rows: Rows, probe: Probe, seed: int) -> float:
    """Return the largest factor up to 1 on the covariance at which sampled networks fit.

    They fit if their predictions on 16 to 256 training rows drift from the mode's by no more than
    the same draws would to second order at a factor of 1, plus a quarter and 0.01 nats a target.
    So a linear-Gaussian model gets 1. Otherwise, second-order drift counts up to `_MOST_LINEAR`.
    """
    from scipy.optimize import brentq

    model, network, latents = posterior.model, posterior.model.network, Latents(posterior.model)
    limit = probe.affordable(min(max(len(rows) // 16, 64), 256))
    batches = rows.some_batches(limit, rows.pass_size(probe.batch_size))
    inputs, targets = [x for x, _ in batches], sum(y.numel() for _, y in batches)
    if model.only_head_is_random(probe):
        head = Head(model, probe)
        network, inputs = head.model.network, [head.features(x) for x in inputs]
    generator = seeds.generator(seed, "temperature", device=network.device)
    offsets = posterior.covariance.sample(_DRAWS, generator)
    offsets = offsets if latents.whitening is None else latents.whitening.push(offsets)
    mode = latents.blocks.flatten(network.weights)

    def outputs(flat: Tensor) -> list[Tensor]:
        with QuickPooling():
            return [network(latents.blocks.unflatten(flat), x) for x in inputs]

    at_mode = outputs(mode)

    @functools.cache
    def drift(log_factor: float) -> float:
        total = sum(
            float(divergence(model.likelihood, posterior.values, old, new))
            for drawn in mode + math.exp(log_factor / 2) * offsets
            for old, new in zip(at_mode, outputs(drawn), strict=True)
        )
        return min(max(total / (_DRAWS * targets), 1e-30), 1e30) if math.isfinite(total) else 1e30

    linear = drift(_LOG_COLD) / math.exp(_LOG_COLD)
    allowed = 1.25 * min(linear, _MOST_LINEAR[posterior.task]) + 0.01
    quadratic = posterior.task == "regression" and abs(drift(0.0) / linear - 1) < 0.05
    if quadratic or drift(0.0) <= allowed:
        return 1.0
    low = _LOG_COLD
    while drift(low) > allowed and low > 4 * _LOG_COLD:
        low += _LOG_COLD
    if drift(low) < allowed:
        low = brentq(lambda at: math.log(drift(at) / allowed), low, 0.0, xtol=0.2)
    return float(f"{math.exp(low):.2g}")
