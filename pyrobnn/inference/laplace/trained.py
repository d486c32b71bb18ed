"""The default for a classifier that was trained elsewhere: cheap, and no worse on ordinary rows.

The logits get a temperature for each row, from their variance under the Gaussian, and one factor
for all rows. So the predicted class never changes.
"""

import math

import torch
from torch import Tensor

from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.calibration.held_out import class_counts
from pyrobnn.inference.calibration.search import minimize_on_grid
from pyrobnn.inference.calibration.stage import widest_harmless
from pyrobnn.inference.problem import Problem
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.predictions.links import pooled

_FEWEST_ROWS, _MOST_ROWS, _VALID_ROWS = 2000, 2000, 10_000
# The shares in a stand-in for the labels of unseen rows. docs/laplace.md has the reasons.
_OF_LABELS, _OF_LABELS_FOR_HEAD, _OF_GAUSSIAN = 0.75, 0.3, 0.12
_HEAD_SPREAD = 0.4  # a last layer's variance also grows with its inputs' size, on the easiest rows
_ENOUGH_FREEDOM = 30
_GRID = [-1.5, -0.5, 0.5, 1.5, 2.5]


def curvature_rows(problem: Problem) -> Rows:
    """Return a quarter of the rows, and 2,000 or more."""
    return problem.rows.sample(max(len(problem.rows) // 4, _FEWEST_ROWS), seed=1)


def curvature_columns(rows: Rows) -> int:
    """Return the random columns of each row's curvature that make at least 2,000 in all."""
    return -(-_FEWEST_ROWS // len(rows))


def calibrated(posterior: GaussianPosterior, problem: Problem) -> GaussianPosterior:
    """Set the link's two factors, on `valid` if there is one and else on training rows."""
    rows = problem.valid or problem.rows
    limit = _VALID_ROWS if problem.valid else min(max(len(rows) // 8, _MOST_ROWS // 2), _MOST_ROWS)
    limit = limit if problem.valid else max(problem.probe.affordable(limit), 256)
    plain = posterior.with_predictive(temperature=1.0, prior_scaling=1.0, curvature_scaling=1.0)
    likelihood, parts = problem.model.likelihood, []
    for x, y in rows.some_batches(limit, problem.pass_size()):
        mean, variance = plain.passes.pooled_moments(x, problem.probe)
        logits, counts = likelihood.logits(mean), class_counts(likelihood, mean, y)
        parts.append((logits.flatten(0, -2), variance.flatten(), counts.flatten(0, -2)))
    logits, variance, counts = (torch.cat(part).double() for part in zip(*parts, strict=True))
    is_head = problem.model.only_head_is_random(problem.probe)
    if problem.valid is None:
        share = _OF_LABELS_FOR_HEAD if is_head else _OF_LABELS
        own = (1 - share - _OF_GAUSSIAN) * logits.softmax(-1)
        doubt = _OF_GAUSSIAN * pooled(logits, variance)[0].exp()
        counts = share * counts + counts.sum(-1, keepdim=True) * (own + doubt)

    def best(spread: float) -> tuple[float, float]:
        def loss(at: float) -> float:
            log_probs = pooled(math.exp(at) * logits, variance * spread**2)[0]
            return (at - usual) ** 2 - _total(counts, log_probs)

        # A few easy rows must not pull the factor far from the one that undoes the link.
        usual = float(pooled(logits, variance * spread**2)[1].log().median())
        at = minimize_on_grid(loss, _GRID, 0.002, extend=True)
        return loss(at), math.exp(at)

    # A variance from few directions and classes is noisy, so it is shrunk towards its median.
    trust = min(1.0, plain.passes.degrees_of_freedom(problem.probe) / _ENOUGH_FREEDOM)
    typical = float(pooled(logits, variance)[1].median()) ** 2 - 1
    spread = math.sqrt(trust / (1 + (1 - trust) * typical)) * (_HEAD_SPREAD if is_head else 1)
    if problem.valid is not None:
        spread *= widest_harmless(lambda f: best(f * spread)[0], float(counts.sum()))
    factors = {"link_mean": best(spread)[1], "link_spread": spread}
    posterior = posterior.with_predictive(**factors)
    basis = "the validation rows" if problem.valid else "the training rows; valid= is more reliable"
    note = f"The overall confidence was set on {basis}."
    posterior.record = posterior.record.noting(note, warnings=(), **factors)
    return posterior


def _total(counts: Tensor, log_probs: Tensor) -> float:
    return float((counts * log_probs).where(counts > 0, 0).sum())
