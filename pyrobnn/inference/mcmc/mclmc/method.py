"""MCLMC behind `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.mcmc.chains import Chains, State
from pyrobnn.inference.mcmc.mclmc import dynamics
from pyrobnn.inference.mcmc.mclmc.adaptation import WarmUp
from pyrobnn.inference.mcmc.mclmc.padding import Padded
from pyrobnn.inference.mcmc.sampler import Sampler
from pyrobnn.inference.method import Fault
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.targets import Target
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Posterior, Record
from pyrobnn.settings import Positive


@dataclass(frozen=True, kw_only=True)
class MCLMC(Sampler):
    """Microcanonical Langevin Monte Carlo, on all rows at every step, with no Metropolis test.

    Its chains move at a constant speed, and run as one vectorised computation. The warm-up gives
    each coordinate a scale, and sets whatever is left out.

    Attributes:
        num_samples: Draws kept per chain. Left out, 250.
        num_chains: Left out, 4.
        warmup_steps: Draws discarded per chain first. Left out, 100.
        steps_per_sample: Gradient steps between draws. Left out, 40.
        batch_size: All rows; any other is refused.
        step_size: The distance ε that a step covers. If it is given, no coordinate is scaled.
        decoherence_length: The distance L over which a chain forgets its direction.
        energy_variance: What ε is tuned to: the variance of a step's energy error, for each
            dimension. A larger one moves faster, and biases the draws more.
        memory_budget_gb: Draws that would take more than this are kept on disk.
    """

    step_size: Positive | None = None
    decoherence_length: Positive | None = None
    energy_variance: Positive = 1e-3
    memory_budget_gb: Positive = 2.0

    def check_problem(self, problem: Problem) -> None:
        if self.batch_size is not None and self.batch_size < len(problem.rows):
            raise IncompatibleError(
                "MCLMC takes all rows at every step, since a minibatch's noise would heat it. "
                "Leave batch_size out, or use SGHMC()."
            )
        problem.check_full_batch("MCLMC", 10 * problem.target().layout.size)

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        return None if fault == "apart" else super().remedy(fault, settings)

    def infer(self, problem: Problem) -> Posterior:
        return super().infer(problem.in_memory())

    def init(self, position: Tensor) -> State:
        return dynamics.start(position)

    def update(self, position: Tensor, gradient: Tensor, noise: Tensor, state: State) -> None:
        dynamics.update(position, gradient, noise, state)

    def chains(self, target: Target, position: Tensor, chain_seeds: Sequence[int]) -> Chains:
        if not self.warmup_steps and self.step_size is None:
            raise SettingError("MCLMC finds its step_size in the warm-up; give one or the other.")
        if position.shape[1] == 1:
            target, position = Padded(target), torch.cat([position, 0 * position], 1)
        chains = super().chains(target, position, chain_seeds)
        settings = self.step_size, self.decoherence_length, self.energy_variance
        chains.adaptation = WarmUp(chains, *settings)
        return chains

    def _amend(self, record: Record, stats: Values, outcomes: list[list[float]]) -> Record:
        lengths = [length for outcome in outcomes for length in outcome]
        record = record.noting(
            step_size=stats["step_size"][:, -1].tolist(), decoherence_length=lengths
        )
        if not (diverged := int(stats["diverging"].sum())):
            return record
        text = f"{diverged} of {stats['diverging'].numel()} draws came after a step that diverged."
        if self.step_size is None:
            return record.noting(text)
        return record.noting(warnings=[f"{text} Lower step_size, or leave it out."])

    def _resolve(self, problem: Problem) -> Self:
        return replace(
            self,
            num_samples=self.num_samples or 250,
            num_chains=self.num_chains or 4,
            warmup_steps=100 if self.warmup_steps is None else self.warmup_steps,
            steps_per_sample=self.steps_per_sample or 40,
            batch_size=len(problem.rows),
        )
