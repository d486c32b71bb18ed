"""One step of stochastic-gradient Hamiltonian dynamics (Chen, Fox and Guestrin, 2014)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_NOISE_BLOCK = 2**15  # numbers drawn per call; small networks draw for many steps at once


class Coefficients(NamedTuple):
    """ε, εγ and sqrt(2εγT), each broadcastable to (chains, size)."""

    step_size: Tensor
    decay: Tensor
    noise_scale: Tensor

    @classmethod
    def of(cls, step_size: Tensor, decay: Tensor, temperature: float) -> "Coefficients":
        """Complete ε and εγ with the noise that holds the chain at `temperature`."""
        return cls(step_size, decay, (2 * temperature * decay).sqrt())


def update(
    position: Tensor,
    momentum: Tensor,
    gradient: Tensor,
    noise: Tensor,
    coefficients: Coefficients,
    step_factor: float = 1.0,
    decay_factor: float = 1.0,
) -> None:
    """Advance (position, momentum) in place. The result depends on the arguments alone.

        r ← (1 - εγ) r - ε ∇U(θ) + sqrt(2εγT) ξ
        θ ← θ + ε r                                 (with the new r)

    The mass is 1, and the stationary density is about exp(-U / T). A schedule multiplies ε and εγ
    by the two factors. At εγ = 1 this is SGLD with step ε².
    """
    step_size, decay, noise_scale = coefficients
    momentum.addcmul_(momentum, decay, value=-decay_factor)
    momentum.addcmul_(gradient, step_size, value=-step_factor)
    momentum.addcmul_(noise, noise_scale, value=math.sqrt(decay_factor))
    position.addcmul_(momentum, step_size, value=step_factor)


class Noise:
    """Standard normal tensors shaped as `like`, (chains, size), a chain to a generator.

    Each is valid until the next is taken.
    """

    resumable = ("_generators", "_block", "_used")

    def __init__(self, like: Tensor, generators: Sequence[torch.Generator]) -> None:
        chains, size = like.shape
        self._generators = list(generators)
        self._block = like.new_zeros(chains, max(1, min(_NOISE_BLOCK // size, 256)), size)
        self._steps = self._block.unbind(1)
        self._used = len(self._steps)

    def __next__(self) -> Tensor:
        if self._used == len(self._steps):
            for chain, generator in zip(self._block, self._generators, strict=True):
                chain.normal_(generator=generator)
            self._used = 0
        self._used += 1
        return self._steps[self._used - 1]
