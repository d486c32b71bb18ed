"""SGHMC behind `fit`."""

import math
import statistics
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch

from pyrobnn import seeds
from pyrobnn.inference.kernels.sghmc import SGHMCKernel, check_dynamics
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.optimize import approach, default_lr
from pyrobnn.inference.parallel import processes
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.inference.sampling import Share, collect
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import Values
from pyrobnn.settings import check_count, check_fields, check_positive

_APPROACH_STEPS = 500
_CHEAP_STEP = 8_000_000  # multiplications in a batch's forward pass
_VECTORIZED_ACTIVATIONS = 300_000  # per chain; larger steps gain nothing from sharing overhead


class _Outcome(NamedTuple):
    """Of chains that ran together."""

    frictions: list[float]
    gradient_steps: int
    stuck: bool


@dataclass(frozen=True, kw_only=True)
class SGHMC(Method):
    """Stochastic-gradient Hamiltonian Monte Carlo, with `SGHMCKernel`.

    Small networks run their chains as one vectorised computation, and large ones in turn. Sizes
    that are left out take the first value below where a step is cheap, and else the second.

    Attributes:
        num_samples: Draws kept per chain: 100, or 30.
        num_chains: 4, or 2.
        warmup_steps: Draws discarded per chain first: as many as are kept, within 20 to 100.
        steps_per_sample: Gradient steps between draws: 50, or 100.
        batch_size: Left out, the loader's, or all rows if that is cheap, or 128.
        step_size: The time step ε. Left out, it is found from the curvature, for each chain.
        friction: γ; a step loses the share εγ of the momentum. Left out, 0.5% or 5%.
        temperature: Of the whole posterior; below 1 it is sharpened.
        schedule: "constant", or "cyclical": ε falls to nearly 0 before each draw.
        sgld: Drop the momentum, which gives SGLD with step ε².
        memory_budget_gb: Draws that would take more than this are kept on disk.
    """

    num_samples: int | None = None
    num_chains: int | None = None
    warmup_steps: int | None = None
    steps_per_sample: int | None = None
    batch_size: int | None = None
    step_size: float | None = None
    friction: float | None = None
    temperature: float = 1.0
    schedule: str = "constant"
    sgld: bool = False
    memory_budget_gb: float = 2.0
    name = "sghmc"

    def __post_init__(self) -> None:
        check_fields(
            self, check_count, "num_samples", "num_chains", "steps_per_sample", "batch_size"
        )
        check_fields(self, check_count, "warmup_steps", minimum=0)
        check_fields(self, check_positive, "memory_budget_gb")
        check_dynamics(self.step_size, self.friction, self.temperature, self.schedule, self.sgld)

    def _kernel(self, problem: Problem) -> SGHMCKernel:
        return SGHMCKernel(problem.model, **self._kernel_options())

    def _kernel_options(self) -> dict[str, Any]:
        names = (
            "step_size",
            "friction",
            "temperature",
            "steps_per_sample",
            "batch_size",
            "schedule",
            "sgld",
        )
        return {name: getattr(self, name) for name in names}

    def _resolve(self, problem: Problem) -> Self:
        batch_size = problem.batch_size(self.batch_size)
        cheap = batch_size * problem.probe.multiplications <= _CHEAP_STEP
        num_samples = self.num_samples or (100 if cheap else 30)
        warmup = min(max(num_samples, 20), 100) if self.warmup_steps is None else self.warmup_steps
        return replace(
            self,
            num_samples=num_samples,
            num_chains=self.num_chains or (4 if cheap else 2),
            warmup_steps=warmup,
            steps_per_sample=self.steps_per_sample or (50 if cheap else 100),
            batch_size=batch_size,
        )

    def _infer(self, problem: Problem) -> Posterior:
        method = self._resolve(problem)
        assert method.num_chains and method.num_samples and method.batch_size
        small = method.batch_size * problem.probe.activations <= _VECTORIZED_ACTIVATIONS
        small &= problem.model.num_random <= 100_000
        together = 1
        if small and problem.rows.in_memory:
            together = math.ceil(method.num_chains / processes(problem.workers))
        parts = [
            (range(at, min(at + together, method.num_chains)), range(method.num_samples))
            for at in range(0, method.num_chains, together)
        ]
        job = partial(method._run_chains, problem)
        sample = collect(problem, job, parts, self.memory_budget_gb)

        posterior = sample.posterior(problem.model, problem)
        step_sizes = sample.stats["step_size"][:, -1].tolist()
        frictions = [friction for outcome in sample.outcomes for friction in outcome.frictions]
        found = replace(method, step_size=self.step_size or statistics.median(step_sizes))
        if frictions and not self.sgld:
            assert found.step_size
            # Where chains differ widely, the two medians need not make a sampler together.
            friction = min(statistics.median(frictions), 0.999 / found.step_size)
            found = replace(found, friction=self.friction or friction)
        stuck = any(outcome.stuck for outcome in sample.outcomes)
        posterior.record = found._record(
            learned={} if self.step_size else {"step_size": step_sizes, "friction": frictions},
            gradient_steps=sum(outcome.gradient_steps for outcome in sample.outcomes),
            notes=sample.notes,
            warnings=(
                *sample.warnings,
                *found._warnings(sample.stats, stuck, bool(self.step_size)),
            ),
        )
        return posterior

    def _run_chains(self, problem: Problem, share: Share) -> _Outcome:
        """Run some chains together."""
        assert self.num_samples and self.warmup_steps is not None
        target, kernel = problem.target(), self._kernel(problem)
        with (
            seeds.seeded(problem.seed, "chain", share.chains.start),
            progress_bar(share.label, self.warmup_steps + self.num_samples) as advance,
        ):
            starts = [target.initial(problem.start(at), problem.pass_size()) for at in share.chains]
            chain_seeds = [seeds.derive(problem.seed, "chain", at) for at in share.chains]
            cold = not problem.pretrained and problem.init is None and self.warmup_steps > 0
            # Under a steep likelihood, a chain that fell to the mode would overshoot into a wall.
            lead = _APPROACH_STEPS if cold and problem.model.likelihood.steep else 0
            for start, seed in zip(starts, chain_seeds, strict=True) if lead else ():
                lr = 4 * default_lr(len(start))  # a log rate may have far to go
                batches = seeds.generator(seed, "approach")
                approach(target, start, self.batch_size, batches, steps=lead, lr=lr)
            kernel.start(target, torch.stack(starts), chain_seeds, self.warmup_steps)
            first = kernel.position.clone()
            rounds = share.resume({"kernel": kernel, "first": first}, self.warmup_steps)
            advance(self.warmup_steps + rounds.start)
            for draw in rounds:
                if draw == 0:
                    first.copy_(kernel.position)
                kernel.advance()
                if draw >= 0:
                    share.add(problem.model.stored(target.constrain(kernel.position)), kernel.stats)
                share.reached(draw)
                advance(1)
            stuck = self.temperature > 0 and _is_stuck(kernel, first, self.num_samples)
        steps = (kernel.steps + lead) * len(starts) + sum(
            finder.evaluations for finder in kernel.finders
        )
        return _Outcome(kernel.frictions, steps, stuck)

    def _warnings(self, stats: Values, stuck: bool, given: bool) -> list[str]:
        warnings = []
        if stuck:
            warnings.append(
                f"A chain hardly moved at step_size={self.step_size:.3g}, so its draws understate "
                f"the uncertainty. Raise step_size or leave it out, or raise steps_per_sample."
            )
        diverged = int(stats["diverging"].sum())
        if diverged and given:
            warnings.append(
                f"Chains were thrown far out {diverged} times at step_size={self.step_size:.3g}, "
                f"so some draws are wild. Lower step_size, or leave it out."
            )
        elif diverged:
            warnings.append(
                f"Chains blew up {diverged} times after the warm-up and went on from their last "
                f"state with half the step. Raise warmup_steps."
            )
        kinetic = float(stats["kinetic_temperature"].mean())
        if stats["kinetic_temperature"].numel() >= 20 and kinetic > 2 * max(self.temperature, 0.1):
            warnings.append(
                f"The chains ran at a kinetic temperature of {kinetic:.3g}, not "
                f"{self.temperature:g}, so the draws are too spread out. Lower step_size, or raise "
                f"friction or batch_size."
            )
        return warnings


def _is_stuck(kernel: SGHMCKernel, first: torch.Tensor, draws: int) -> bool:
    """Tell whether some chain had too little time to cross even its stiffest direction."""
    for chain, (start, end) in enumerate(zip(first, kernel.position, strict=True)):
        if (end - start).norm() < 0.05 * end.norm():
            top = kernel.finders[chain].top_eigenvalue(end)
            time = kernel.step_sizes[chain] * draws * kernel.steps_per_sample
            # The relaxation time is 1 / sqrt(λ) with little friction, and γ / λ with much.
            if time < 3 * max(1 / math.sqrt(top), kernel.frictions[chain] / top):
                return True
    return False
