"""Chains on one flat buffer: the loop around a sampler's update, and the hooks for adaptation."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.targets import Target
from pyrobnn.models.sites import Values

_NOISE_BLOCK = 2**15  # numbers drawn per call; small networks draw for many steps at once

State: TypeAlias = dict[str, Any]
Update: TypeAlias = Callable[[Tensor, Tensor, Tensor, State], None]


class Chains:
    """Chains that move together, each with random streams of its own.

    Args:
        update: Moves the position in place, given its gradient, normal noise and the `state`.
        state: What else the update reads and changes.
        position: Where the chains start, (chains, size).

    Attributes:
        steps: The gradient steps that each chain has taken.
        first: The position at the end of the warm-up.
        adaptation: What tunes and watches the chains between updates.
    """

    resumable = ("position", "first", "steps", "state", "gradients", "_noise", "adaptation")

    def __init__(
        self,
        update: Update,
        state: State,
        target: Target,
        position: Tensor,
        chain_seeds: Sequence[int],
        *,
        batch_size: int | None,
        steps_per_sample: int,
        warmup_steps: int,
    ) -> None:
        self._update, self.state, self.target, self.seeds = update, state, target, chain_seeds
        self.position, self.first, self.steps = position.clone(), position.clone(), 0
        self.batch_size, self.steps_per_sample = batch_size, steps_per_sample
        self.warmup = warmup_steps * steps_per_sample
        batches = [seeds.generator(seed, "batches") for seed in chain_seeds]
        self.gradients = target.gradients(self.position, batch_size, batches)
        noise = [seeds.generator(seed, "noise", device=position.device) for seed in chain_seeds]
        self._noise = Noise(position, noise)
        self.adaptation = Adaptation(self)

    def advance(self) -> Values:
        """Take the steps up to the next draw, which is then `position`; return its statistics."""
        if self.steps == self.warmup:
            self.first.copy_(self.position)
        for _ in range(self.steps_per_sample):
            gradient = self.adaptation.gradient(self.steps)
            self._update(self.position, gradient, next(self._noise), self.state)
            self.steps += 1
        return self.adaptation.end_draw(self.steps)


class Adaptation:
    """Stands between the updates of some chains. This one changes nothing, and stops a blow-up."""

    resumable: tuple[str, ...] = ()

    def __init__(self, chains: Chains) -> None:
        # It keeps their parts, since a cycle would hold a large network's buffers after the run.
        self._position, self._state, self._gradients = (
            chains.position,
            chains.state,
            chains.gradients,
        )

    def gradient(self, steps: int) -> Tensor:
        """Get ready for the next update, after so many; return the gradient for it."""
        return self._gradients()

    def end_draw(self, steps: int) -> Values:
        """Check the chains at a draw; return its statistics, each of shape (chains,)."""
        potential = self._gradients.potential()
        if not (potential + self._position.sum(1)).isfinite().all():
            raise DivergenceError(f"A chain diverged by step {steps}. Give it a shorter step.")
        return {"lp": -potential}

    def outcome(self, chains: Chains) -> Any:
        """Return what the record should know of a finished run."""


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
