"""Making the average of sampled networks as confident on the training rows as the mode is.

Spread flattens an average of softmaxes, and widens a regression's intervals. On rows like the
training rows the mode was already right about that, so the samples' spread should show only where
it is larger than there.
"""

import copy
import math

import torch

from pyrobnn.inference.calibration.stage import best_mean
from pyrobnn.inference.problem import Problem
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.posterior import DrawsPosterior, Posterior
from pyrobnn.posterior.base import Scales
from pyrobnn.posterior.networks import run_networks

_ROWS, _LOGITS = 1000, 2**17
_LEAST_LEFT = 0.5  # of the noise's variance


def matched_to_mode(posterior: Posterior, problem: Problem) -> Posterior:
    """Return a classifier with a factor on its logits, or a regression with less noise."""
    assert isinstance(posterior, DrawsPosterior)
    model, count = posterior.model, posterior.draw_shape(None)[1]
    limit = min(_ROWS, max(1, _LOGITS // problem.probe.output[0].numel()))
    batches = [x for x, _ in problem.rows.some_batches(limit, problem.pass_size())]
    with torch.no_grad():
        outputs = [
            run_networks(model, posterior.sample_chunks(count, 0), x, problem.probe)[0]
            for x in batches
        ]
        at_mode = [model.network({}, x) for x in batches]
    if posterior.task == "regression":
        noise = posterior.draws[NOISE]
        spreads = (part.var(0, correction=0).reshape(-1, noise.shape[-1]) for part in outputs)
        left = (1 - torch.cat(list(spreads)).mean(0).cpu() / noise**2).clamp_min(_LEAST_LEFT)
        other = copy.copy(posterior)
        other.draws = posterior.draws | {NOISE: noise * left.sqrt()}
        other.record = posterior.record.noting(**{NOISE: other.draws[NOISE][0, 0].tolist()})
        return other
    logits = model.likelihood.logits
    drawn = torch.cat([logits(part).flatten(1, -2) for part in outputs], 1)
    wanted = torch.cat([logits(part).flatten(0, -2) for part in at_mode]).softmax(-1)

    def loss(scales: Scales) -> float:
        average = (scales.mean * drawn).log_softmax(-1).logsumexp(0) - math.log(count)
        return -float((wanted * average).where(wanted > 0, 0).sum())

    return posterior.calibrated(best_mean(loss))
