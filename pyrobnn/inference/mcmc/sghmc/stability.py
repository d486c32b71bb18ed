"""Telling from their energy when Hamiltonian chains have become unstable."""

import math
from typing import Any

import torch
from torch import Tensor

from pyrobnn.inference.mcmc.chains import Chains


class Stability:
    """Watches the chains' energy from check to check, and keeps their last good states.

    Args:
        recovers: Whether a chain that fails goes on, which allows stricter checks.

    Attributes:
        safe_position: Where each chain last passed a check.
        safe_potential: Its potential there, or `None` before the first gradient.
    """

    resumable = ("safe_position", "safe_potential", "energies")

    def __init__(self, chains: Chains, temperature: float, recovers: bool) -> None:
        self._position, self._state = chains.position, chains.state
        self._num_data, self._warmup = chains.target.num_data, chains.warmup
        self._temperature, self._recovers = temperature, recovers
        self.safe_position = chains.position.clone()
        self.safe_potential: Any = None
        self.energies = chains.position.new_full((2, len(chains.position)), math.inf)

    def check(self, potential: Tensor, steps: int, noisy: bool) -> tuple[Tensor, Tensor]:
        """Mark the chains that have failed, and those that gained too much energy."""
        position, safe = self._position, self.safe_potential
        room = (position.shape[1] + self._num_data + 10) * max(self._temperature, 1)
        limit = safe + (10 if self._recovers else 100) * (room + safe.abs())
        failed = ~((potential <= limit) & position.sum(1).isfinite())
        gained = self.gained_energy(potential, steps, noisy)
        if self._recovers:
            failed |= gained
            # The potential is that of the position before the last step, so only that is safe.
            stride = self._state["step_factor"] * self._state["step_size"]
            tried = position - stride * self._state["momentum"]
            self.safe_position = self.safe_position.where(failed[:, None], tried)
            self.safe_potential = safe.where(failed, potential)
        return failed, gained

    def remember(self, potential: Tensor) -> None:
        """Note the energies that the next check compares with."""
        self.energies = torch.stack([potential, self._kinetic()])

    def reset(self, chain: int) -> None:
        """Put a chain at rest at its last good state."""
        self._position[chain], self._state["momentum"][chain] = self.safe_position[chain], 0

    def gained_energy(self, potential: Tensor, steps: int, noisy: bool) -> Tensor:
        """Mark the chains that gained more energy since the last check than heat can give.

        A chain that strays where ε is unstable is thrown out, and friction brings it back in time.
        Its draws until then are finite but wild. A `noisy` potential hides that, but not the
        momentum. Early on, a chain is still falling, and may gain as much again as its potential.
        """
        early = steps < max(self._warmup / 2, 200)
        if early and not self._recovers:
            return torch.zeros_like(potential, dtype=torch.bool)
        size, (before, moving) = self._position.shape[1], self.energies
        heat: Any = (size + 10 * math.sqrt(size) + 25) * max(self._temperature, 0.1)
        if early:
            heat = heat + self.safe_potential.abs() + self._num_data
            before, moving = self.safe_potential, moving.nan_to_num(posinf=0)
        if noisy:
            return ~(self._kinetic() <= 3 * moving + heat)
        return ~(potential + self._kinetic() <= before + moving + heat)

    def _kinetic(self) -> Tensor:
        return self._state["momentum"].square().sum(1) / 2
