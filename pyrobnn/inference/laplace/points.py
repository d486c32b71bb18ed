"""The noise of a regression whose `Point()` weights were fitted to the same rows."""

import math

from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training import optimism
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.posterior import GaussianPosterior


def allowing_for_points(
    posterior: GaussianPosterior, problem: Problem, *, seen: bool
) -> GaussianPosterior:
    """Raise the noise to what the whole network's errors will be on new rows.

    The evidence allows for the noise that the random weights have fitted, but not for the others'.
    `seen` says that this fit trained those on the rows, and stopped before they overfitted badly.
    """
    model, record = posterior.model, posterior.record
    rows, output = problem.rows, problem.probe.output
    if not optimism.is_affordable(model, rows, output):
        if not seen and optimism.may_have_collapsed(model, rows, posterior.values):
            posterior.record = record.noting(warnings=[optimism.COLLAPSE])
        return posterior
    factor = optimism.optimism(model, rows, output, posterior.values, seen=seen)
    if factor is None:
        return posterior
    # The random weights' own spread adds γ / targets of the noise's variance.
    factor /= math.sqrt(1 + posterior.determined() / rows.tensors()[1].numel())
    if factor <= 1:
        return posterior
    wider, noise = posterior.with_predictive(), posterior.values[NOISE] * factor
    wider.values, wider.curvature_scale = {NOISE: noise}, posterior.curvature_scale / factor**2
    wider.record = record.noting(optimism.note_on(factor), noise_scale=noise.tolist())
    return wider
