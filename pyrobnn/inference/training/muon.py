"""Muon's steps for hidden weight matrices (Jordan et al., 2024): the momentum, orthogonalised.

A gradient is dominated by a few directions. Setting all its singular values near 1 moves the others
as fast, so a network needs several times fewer epochs than under Adam. `torch.optim.Muon` takes no
convolutions or flat buffer, and computes in bfloat16, which is slow on most CPUs.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import torch
from torch import Tensor

from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.training.rules import BETAS, Adam
from pyrobnn.models.sites import Values

_ADAM_SHARE = 0.2  # of the rate, for the weights that Adam keeps
_ROUNDS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)

Matrix: TypeAlias = tuple[slice, tuple[int, int]]  # where it lies in a flat vector, and its shape


@dataclass(frozen=True)
class Muon(Adam):
    """Muon's steps, from Adam's momentum, for `matrices`; the rest keep Adam at a lower rate."""

    matrices: Sequence[Matrix] = ()

    def first_lr(self, size: int) -> float:
        return 0.02

    def for_target(self, target: DirectTarget, last_layer: str | None) -> Self:
        return replace(self, matrices=hidden_matrices(target, last_layer))

    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        before = [parameters[where].clone() for where, _ in self.matrices]
        super().update(parameters, gradient, state, step, _ADAM_SHARE * lr)
        for (where, shape), old in zip(self.matrices, before, strict=True):
            ahead = gradient[where].lerp(state["mean"][where], BETAS[0])  # as in Nesterov's method
            move = direction(ahead.view(shape)).flatten()
            torch.sub(old, move, alpha=lr, out=parameters[where])


def hidden_matrices(target: DirectTarget, last_layer: str | None) -> list[Matrix]:
    """List the weights that Muon moves: linear maps that are optimised as they are, but the last.

    A kernel counts as (outputs, channels · taps). A table that is looked up has no fan-in, and is
    no such map.
    """
    matrices = []
    for block in target.model.plan:
        plain = block.weight in target.layout.slices and block.weight not in target.transforms
        if plain and block.kind != "vector" and block.fan_in > 1 and block.module != last_layer:
            shape = block.shape[0], math.prod(block.shape[1:])
            matrices.append((target.layout.slices[block.weight], shape))
    return matrices


def direction(momentum: Tensor) -> Tensor:
    """Return about U Vᵀ for momentum U S Vᵀ, times √(rows / columns) if that is above 1.

    Five Newton-Schulz rounds take every singular value above 0.2% of the Frobenius norm to between
    0.68 and 1.21, which is near enough.
    """
    rows, columns = momentum.shape
    x = momentum.T if rows > columns else momentum
    x, (a, b, c) = x / x.norm().clamp_min(1e-30), _COEFFICIENTS
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T * math.sqrt(rows / columns) if rows > columns else x


def multiplications(matrices: Iterable[Matrix]) -> int:
    """Count those of one `direction` for each matrix."""
    sides = (sorted(shape) for _, shape in matrices)
    return _ROUNDS * sum(short**2 * (2 * long + short) for short, long in sides)
