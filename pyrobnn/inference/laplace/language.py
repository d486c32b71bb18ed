"""Laplace for a causal language model, whose predictions average a few real networks.

A covariance over the vocabulary is out of reach. So the Gaussian is narrowed until drawn networks
stay fluent, much as Shi et al. (2024) set their noise, but in the shape that the curvature gives.
"""

import math

import torch

from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.calibration.search import minimize_on_grid
from pyrobnn.inference.problem import Problem
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.predictions.classification import pick

_DRIFT = 0.02  # nats a token, from the mode's prediction to a drawn network's
_CURVATURE_TOKENS, _DRIFT_ROWS, _VALID_ROWS = 20_000, 16, 64
_FACTORS = (0.7, 0.85, 1.0, 1.15, 1.3)


def curvature_rows(problem: Problem) -> Rows:
    """Return rows with about 20,000 tokens, each of which is a sample of the curvature."""
    return problem.rows.sample(max(64, _CURVATURE_TOKENS // problem.probe.output.shape[1]), seed=1)


def calibrated(posterior: GaussianPosterior, problem: Problem) -> GaussianPosterior:
    """Set the spread by the drift and, with `valid`, a factor on the logits by its score."""
    rows, spread = problem.valid or problem.rows, 0.1
    for _ in range(5):
        drift = _drift(posterior.with_predictive(spread_scale=spread, temperature=1.0), rows)
        last, spread = spread, min(1.0, spread * min(math.sqrt(_DRIFT / max(drift, 1e-12)), 4))
        if abs(math.log(spread / last)) < 0.15:
            break
    factors = {"spread_scale": spread}
    if problem.valid is not None:
        factors["link_mean"] = _best_factor(posterior, problem.valid)
    posterior = posterior.with_predictive(**factors)
    note = f"The spread keeps drawn networks within about {_DRIFT} nats a token of the mode."
    posterior.record = posterior.record.noting(note, warnings=(), **factors)
    return posterior


def _drift(posterior: GaussianPosterior, rows: Rows) -> float:
    model, total, tokens = posterior.model, 0.0, 0
    batches, draws = rows.some_batches(_DRIFT_ROWS, 2), posterior.networks(4, 0)
    for at, (x, y) in enumerate(batches):
        counted, weights = model.likelihood.counted(y), draws[at % len(draws)].weights
        old, new = (model.network(some, x)[counted].log_softmax(-1) for some in ({}, weights))
        total += float((old.exp() * (old - new)).nan_to_num(0, 1e3).sum())
        tokens += len(old)
    return total / max(tokens, 1)


def _best_factor(posterior: GaussianPosterior, rows: Rows) -> float:
    """Score a grid of factors a batch at a time, and interpolate: the loss is smooth and convex."""
    from scipy.interpolate import CubicSpline

    model, losses = posterior.model, torch.zeros(len(_FACTORS), dtype=torch.float64)
    for x, y in rows.some_batches(_VALID_ROWS, 4):
        counted = model.likelihood.counted(y)
        logits = model.network({}, x)[counted]
        for at, factor in enumerate(_FACTORS):
            losses[at] -= float(
                pick((factor * logits).log_softmax(-1), y[counted].long(), None).sum()
            )
    curve = CubicSpline(_FACTORS, losses.numpy())
    return minimize_on_grid(lambda factor: float(curve(factor)), list(_FACTORS), 0.005)
