"""How far a sampler's draws travel, and what more of them are worth."""

import math

import numpy as np
import torch
from torch import Tensor

from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.scores.metrics import as_array
from pyrobnn.posterior import DrawsPosterior, Posterior

_MAX_GRAM_COST = 2**28  # multiplications for one layer and draw; larger layers get no spectrum


def weight_stats(post: Posterior) -> dict[str, Array]:
    """Measure the stored networks of Markov chains, on merged weights. Others give nothing.

    Returns:
        Arrays of shape (chain, draw). "distance" is ‖w - w_before‖ over all random weights, and
        "relative_distance" that over ‖w_before‖; both are NaN at a chain's first draw.
        "largest_singular_value.<layer>" and "smallest_singular_value.<layer>" are those of each
        dense or conv weight, a kernel being read as (out, in · taps).
    """
    if not (isinstance(post, DrawsPosterior) and post.has_chains):
        return {}
    chains, length = next(iter(post.draws.values())).shape[:2]
    layers = [
        block
        for block in post.model.random_blocks()
        if block.kind in ("linear", "conv")
        and min(block.matrix_shape) * block.size <= _MAX_GRAM_COST
    ]
    distance, norm = np.full((2, chains, length), np.nan)
    spectra = np.empty((len(layers), 2, chains, length))
    for chain in range(chains):
        before = None
        for draw in range(length):  # one network at a time, since the draws may be on disk
            weights = post.model.weights({n: v[chain, draw] for n, v in post.draws.items()})
            flat = torch.cat([weight.flatten() for weight in weights.values()]).double()
            if before is not None:
                distance[chain, draw] = float((flat - before).norm())
                norm[chain, draw] = float(before.norm())
            before = flat
            for index, block in enumerate(layers):
                spectra[index, :, chain, draw] = _extremes(weights[block.weight].flatten(1))
    stats = {"distance": distance, "relative_distance": distance / norm}
    for block, (largest, smallest) in zip(layers, spectra, strict=True):
        stats[f"largest_singular_value.{block.name}"] = largest
        stats[f"smallest_singular_value.{block.name}"] = smallest
    return stats


def running_nll(log_likelihood: Array) -> Array:
    """Return the NLL of the first 1, 2, ... draws together: (..., draw, row) -> (..., draw)."""
    counts = np.arange(1, log_likelihood.shape[-2] + 1)
    return np.log(counts) - np.logaddexp.accumulate(log_likelihood, axis=-2).mean(axis=-1)


def draw_ambiguity(outputs: Tensor, task: str) -> Array:
    """Return how far each draw is from the consensus, (chain, draw), summed over the rows.

    For logits, (chain, draw, rows, ..., classes), that is KL(softmax(mean logits) ‖ the draw's
    prediction); for regression means, the squared gap to their average. Either way, its mean over
    draws is the members' mean loss less the loss of their averaged output.
    """
    if task == "regression":
        gaps = (outputs - outputs.mean((0, 1))).square()
    else:
        log_probs = outputs.log_softmax(-1)
        consensus = log_probs.mean((0, 1)).log_softmax(-1)
        gaps = (consensus.exp() * (consensus - log_probs)).where(consensus > -math.inf, 0).sum(-1)
    return as_array(gaps.reshape(*gaps.shape[:3], -1).mean(-1).sum(-1))


def _extremes(matrix: Tensor) -> tuple[float, float]:
    if not matrix.isfinite().all():
        return math.nan, math.nan
    wide = matrix.double() if len(matrix) <= matrix.shape[1] else matrix.double().T
    values = torch.linalg.eigvalsh(wide @ wide.T).clamp_min(0).sqrt()
    return float(values[-1]), float(values[0])
