"""How long a gradient step takes: by a formula, or by the clock."""

import time

import torch

from pyrobnn import distributed, seeds
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training import muon

# Seconds on one slow core. Only their proportions matter once a step has been timed.
_PER_TENSOR, _PER_CHAIN, _PER_WEIGHT, _PER_OPERATION = 1.5e-4, 4e-5, 1e-8, 3e-10
_ACTIVATION, _RECURRENT = 4, 3  # operations, and a factor on the overhead
_TRIAL_SECONDS, _TRIAL_STEPS = 0.2, 50


def nominal_seconds(problem: Problem, rows: int, chains: int = 1) -> float:
    """Return a step's time from the sizes alone, so that it is the same on every machine."""
    weights, probe = problem.model.network.weights.values(), problem.probe
    operations = rows * (probe.multiplications + _ACTIVATION * probe.activations)
    size = sum(weight.numel() for weight in weights)
    chain = _PER_CHAIN + _PER_WEIGHT * size + _PER_OPERATION * operations
    # Chains that cannot be vectorised each pay the overhead, as each step of a recurrence does.
    network = problem.model.network
    passes = 1 if network.findings.vectorizes and not network.findings.general else chains
    return (
        _PER_TENSOR * len(weights) * passes * (_RECURRENT if network.recurrent else 1)
        + chains * chain
    )


def muon_seconds(problem: Problem) -> float:
    """Return what Muon adds to a step. An operation above includes its backward pass."""
    matrices = muon.hidden_matrices(problem.target(points=True), problem.probe.last_layer)
    return _PER_TENSOR * len(matrices) + _PER_OPERATION / 3 * muon.multiplications(matrices)


def slowness(problem: Problem) -> float:
    """Time a few steps, and return how many times longer than `nominal_seconds` they take."""
    target, rows = problem.target(points=True), problem.batch_size(None)
    with seeds.seeded(problem.seed, "trial"), distributed.sharing(False):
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
