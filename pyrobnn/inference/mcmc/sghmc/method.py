"""SGHMC behind `fit`."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrobnn.errors import SettingError
from pyrobnn.inference.mcmc.chains import Adaptation, Chains, State
from pyrobnn.inference.mcmc.sampler import APPROACH_STEPS, Sampler
from pyrobnn.inference.mcmc.sghmc import dynamics
from pyrobnn.inference.mcmc.sghmc.adaptation import Outcome, StepSizeAdaptation
from pyrobnn.inference.mcmc.sghmc.noise_scale import NoiseScale
from pyrobnn.inference.targets import DirectTarget, Target
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Record
from pyrobnn.settings import NonNegative, Positive


@dataclass(frozen=True, kw_only=True)
class SGHMC(Sampler):
    """Stochastic-gradient Hamiltonian Monte Carlo, with unit mass and no Metropolis test.

    It takes the sizes of every `Sampler`.

    Attributes:
        step_size: The time step ε. Left out, it is found from the curvature, for each chain.
        friction: γ; a step loses the share εγ of the momentum. Left out, 0.5% or 5%.
        temperature: Of the whole posterior; below 1 it is sharpened.
        schedule: "constant", or "cyclical": ε falls to nearly 0 before each draw.
        sgld: Drop the momentum, which gives SGLD with step ε².
        memory_budget_gb: Draws that would take more than this are kept on disk.
    """

    step_size: Positive | None = None
    friction: Positive | None = None
    temperature: NonNegative = 1.0
    schedule: dynamics.Schedule = "constant"
    sgld: bool = False
    memory_budget_gb: Positive = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_friction("friction", self.friction)

    def init(self, position: Tensor) -> State:
        return {"momentum": torch.zeros_like(position), "step_factor": 1.0, "decay_factor": 1.0}

    def update(self, position: Tensor, gradient: Tensor, noise: Tensor, state: State) -> None:
        dynamics.update(position, gradient, noise, state)

    def chains(self, target: Target, position: Tensor, chain_seeds: Sequence[int]) -> Chains:
        chains = super().chains(target, position, chain_seeds)
        given = self.step_size, self.friction, self.temperature, self.schedule, self.sgld
        chains.adaptation = self._adaptation(chains, dynamics.Dynamics(*given))
        return chains

    def _adaptation(self, chains: Chains, given: dynamics.Dynamics) -> Adaptation:
        return StepSizeAdaptation(chains, given)

    def _check_friction(self, name: str, friction: float | None) -> None:
        if friction is not None and self.sgld:
            raise SettingError(f"SGLD has no momentum, so it takes no {name}; leave {name} out.")
        if friction is not None and (decay := friction * (self.step_size or 0)) > 1:
            raise SettingError(
                f"step_size × {name} is {decay:g}, but it is the share of the momentum that a step "
                f"loses, so it can be at most 1. Lower either."
            )

    def _approach_steps(self, target: DirectTarget) -> int:
        assert self.warmup_steps and self.steps_per_sample
        if target.model.likelihood.steep:  # a chain that fell would overshoot into a wall
            return APPROACH_STEPS
        if self.step_size or self.batch_size == len(target.rows) or not NoiseScale.of(target):
            return 0
        # At the short steps of minibatches, a noise scale would take most of the run to fall.
        # A warm-up shorter than the approach could not spread a chain out from the mode again.
        return APPROACH_STEPS * (self.warmup_steps * self.steps_per_sample >= APPROACH_STEPS)

    def _amend(self, record: Record, stats: Values, outcomes: list[Outcome]) -> Record:
        step_sizes = stats["step_size"][:, -1].tolist()
        step_size = self.step_size or statistics.median(step_sizes)
        frictions = [friction for outcome in outcomes for friction in outcome.frictions]
        steps = record.gradient_steps + sum(outcome.evaluations for outcome in outcomes)
        record = replace(record, gradient_steps=steps).with_settings(step_size=step_size)
        if frictions and not self.sgld and self.friction is None:
            # Where chains differ widely, the two medians need not make a sampler together.
            friction = min(statistics.median(frictions), 0.999 / step_size)
            record = record.with_settings(friction=friction)
        if self.step_size is None:
            record = record.noting(step_size=step_sizes, friction=frictions)
        if backed_off := sum(outcome.backed_off for outcome in outcomes):
            record = record.noting(
                f"{backed_off} of {len(step_sizes)} chains became unstable, and went on from a "
                f"good state with a shorter step. After the warm-up, "
                f"{int(stats['diverging'].sum())} draws did so."
            )
        stuck = any(outcome.stuck for outcome in outcomes)
        return record.noting(warnings=self._warnings(stats, stuck, step_size))

    def _warnings(self, stats: Values, stuck: bool, step_size: float) -> list[str]:
        warnings, given = [], self.step_size is not None
        if stuck:
            remedy = "Raise step_size or leave it out, or raise" if given else "Raise"
            warnings.append(
                f"A chain hardly moved at step_size={step_size:.3g}, so its draws understate "
                f"the uncertainty. {remedy} steps_per_sample."
            )
        if given and (diverged := int(stats["diverging"].sum())):
            warnings.append(
                f"Chains became unstable {diverged} times at step_size={step_size:.3g}, "
                f"so some draws are far from the posterior. Lower step_size, or leave it out."
            )
        kinetic = float(stats["kinetic_temperature"].mean())
        if stats["kinetic_temperature"].numel() >= 20 and kinetic > 2 * max(self.temperature, 0.1):
            # A step that was found allows for minibatch noise, so heat is then left from the start.
            remedy = "Lower step_size, or raise friction or batch_size."
            warnings.append(
                f"The chains ran at a kinetic temperature of {kinetic:.3g}, not "
                f"{self.temperature:g}, so the draws are too spread out. "
                f"{remedy if given else 'Raise warmup_steps.'}"
            )
        return warnings
