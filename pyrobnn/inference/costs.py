"""How long a gradient step takes: by a formula, or by the clock."""

import time

import torch

from pyrobnn import seeds
from pyrobnn.inference import muon
from pyrobnn.inference.problem import Problem

# Seconds on one slow core. Only their proportions matter once a step has been timed.
_PER_TENSOR, _PER_CHAIN, _PER_WEIGHT, _PER_OPERATION = 1.5e-4, 4e-5, 1e-8, 3e-10
_ACTIVATION = 4  # operations
_TRIAL_SECONDS, _TRIAL_STEPS = 0.2, 50


def nominal_seconds(problem: Problem, rows: int, chains: int = 1) -> float:
    """Return a step's time from the sizes alone, so that it is the same on every machine."""
    weights, found = problem.model.network.weights.values(), problem.probe
    operations = rows * (found.multiplications + _ACTIVATION * found.activations)
    size = sum(weight.numel() for weight in weights)
    chain = _PER_CHAIN + _PER_WEIGHT * size + _PER_OPERATION * operations
    return _PER_TENSOR * len(weights) + chains * chain


def muon_seconds(problem: Problem) -> float:
    """Return what Muon adds to a step. An operation above includes its backward pass."""
    matrices = muon.hidden_matrices(problem.target(points=True), problem.probe.last_layer)
    return _PER_TENSOR * len(matrices) + _PER_OPERATION / 3 * muon.multiplications(matrices)


def slowness(problem: Problem) -> float:
    """Time a few steps, and return how many times longer than `nominal_seconds` they take."""
    target, rows = problem.target(points=True), problem.batch_size(None)
    with seeds.seeded(problem.seed, "trial"):
        position = target.initial(problem.start(0), problem.pass_size())
        gradients = target.gradients(position[None], rows, [torch.Generator()])
        float(gradients().sum())
        started, steps = time.perf_counter(), 0
        while steps < 2 or (
            steps < _TRIAL_STEPS and time.perf_counter() - started < _TRIAL_SECONDS
        ):
            # Stands in for the update, which draws or divides once for each weight.
            float(torch.randn_like(position).addcmul_(position, gradients()[0]).sum())
            steps += 1
    return (time.perf_counter() - started) / steps / nominal_seconds(problem, rows)
