"""The base of samplers that follow minibatch gradients."""

import math
import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.inference.chains.driver import Sample, Sampling, run_chains
from pyrobnn.inference.chains.remedies import chain_remedy
from pyrobnn.inference.mcmc import rounds
from pyrobnn.inference.mcmc.approach import BACKED_OFF, approach
from pyrobnn.inference.mcmc.chains import Chains, State
from pyrobnn.inference.method import Fault, Method, scaled_call
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.workers import processes
from pyrobnn.inference.targets import DirectTarget, Target
from pyrobnn.inference.training.rules import default_lr
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Posterior, Record
from pyrobnn.settings import Count, Positive, Whole

APPROACH_STEPS = 500
_CHEAP_STEP = 8_000_000  # multiplications in a batch's forward pass
_VECTORIZED_ACTIVATIONS = 300_000  # per chain; larger steps gain nothing from sharing overhead


@dataclass(frozen=True, kw_only=True)
class Sampler(Method):
    """A stochastic-gradient sampler. A subclass defines `update`, and gets all the rest.

    That is warm-up, workers, checkpoints, Ctrl-C and a report with convergence checks. Small
    networks run their chains as one vectorised computation, and large ones in turn. Sizes that are
    left out take the first value below where a step is cheap, and else the second.

    Attributes:
        num_samples: Draws kept per chain: 100, or 30.
        num_chains: 4, or 2.
        warmup_steps: Draws discarded per chain first: as many as are kept, within 20 to 100.
        steps_per_sample: Gradient steps between draws: 50, or 100.
        batch_size: Left out, the loader's, or all rows if that is cheap, or 128.
        time_budget: Seconds for which to go on past these sizes, unless the chains converge first.
            As many draws are kept, further apart. The result then depends on the clock.
    """

    num_samples: Count | None = None
    num_chains: Count | None = None
    warmup_steps: Whole | None = None
    steps_per_sample: Count | None = None
    batch_size: Count | None = None
    time_budget: Positive | None = None
    memory_budget_gb = 2.0

    def init(self, position: Tensor) -> State:
        """Return the first `state`: any tensors and numbers that `update` keeps between steps."""
        return {}

    @abstractmethod
    def update(self, position: Tensor, gradient: Tensor, noise: Tensor, state: State) -> None:
        """Take one step, in place. The result must depend on the arguments alone.

        Args:
            position: The unconstrained sites, (chains, size).
            gradient: That of the negative log posterior there, estimated from a batch.
            noise: Fresh standard normal numbers of the same shape.
            state: From `init`.
        """

    def chains(self, target: Target, position: Tensor, chain_seeds: Sequence[int]) -> Chains:
        """Put chains at `position`, (chains, size). A sampler that adapts adds its `Adaptation`."""
        assert self.steps_per_sample and self.warmup_steps is not None
        return Chains(
            self.update,
            self.init(position),
            target,
            position,
            chain_seeds,
            batch_size=self.batch_size,
            steps_per_sample=self.steps_per_sample,
            warmup_steps=self.warmup_steps,
        )

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        if fault == "unmixed":
            return scaled_call(settings, steps_per_sample=4)
        if fault in ("broken", "stuck") and "step_size" in settings:
            change = "smaller" if fault == "broken" else "larger"
            return f"a {change} `{settings['type']}(step_size=...)`"
        return chain_remedy(fault, settings)

    def infer(self, problem: Problem) -> Posterior:
        method, started = self._resolve(problem), time.monotonic()
        sample, spacing = method._sample(problem), method.steps_per_sample
        if self.time_budget is not None:
            assert spacing and method.warmup_steps is not None
            first, warmup = method, method.warmup_steps * spacing

            def go_on(sample: Sample, draws: int, wider: int) -> Sample:
                sizes = {"num_samples": draws, "warmup_steps": math.ceil(warmup / wider)}
                later = replace(first, steps_per_sample=wider, **sizes)
                return later._sample(problem, sample.outcomes)

            clock = started, self.time_budget
            sample, spacing = rounds.extend(sample, spacing, warmup, go_on, problem, *clock)
            sizes = {"steps_per_sample": spacing, "warmup_steps": math.ceil(warmup / spacing)}
            method = replace(method, **sizes)
        ends = sample.outcomes
        record = method.record(
            gradient_steps=sum(int(end.steps.sum()) for end in ends),
            notes=(*sample.notes, *[BACKED_OFF] * any(end.backed_off for end in ends)),
            warnings=sample.warnings,
        )
        posterior = sample.posterior(problem.model, problem)
        posterior.record = method._amend(record, sample.stats, [end.outcome for end in ends])
        return posterior

    def _sample(self, problem: Problem, ends: Sequence["_End"] = ()) -> Sample:
        """Run the chains, from the start or from the `ends` of earlier ones."""
        assert self.num_chains and self.num_samples and self.batch_size
        small = self.batch_size * problem.probe.activations <= _VECTORIZED_ACTIVATIONS
        small &= problem.model.num_random <= 100_000 and problem.rows.in_memory
        together = math.ceil(self.num_chains / processes(problem.workers)) if small else 1
        parts = [
            (range(at, min(at + together, self.num_chains)), range(self.num_samples))
            for at in range(0, self.num_chains, together)
        ]
        start, warmup = partial(_Run, self, problem, ends), self.warmup_steps or 0
        return run_chains(problem, Sampling(start, parts, warmup, None, self.memory_budget_gb))

    def _amend(self, record: Record, stats: Values, outcomes: list[Any]) -> Record:
        """Add to the record what the draws' statistics and the adaptations' outcomes show."""
        return record

    def _approach_steps(self, target: DirectTarget) -> int:
        """Return how many Adam steps a chain from fresh weights takes before its warm-up."""
        return APPROACH_STEPS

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


class _End(NamedTuple):
    """Of chains that ran together: where they are, and each one's gradient steps so far."""

    position: Tensor
    steps: Tensor
    backed_off: bool
    outcome: Any


class _Run:
    """Some of a sampler's chains, as the driver runs them."""

    def __init__(
        self, sampler: Sampler, problem: Problem, ends: Sequence[_End], numbers: range
    ) -> None:
        self._model, target = problem.model, problem.target()
        chain_seeds = [seeds.derive(problem.seed, "chain", at) for at in numbers]
        if ends:
            mine = slice(numbers.start, numbers.stop)
            starts = list(torch.cat([end.position for end in ends])[mine])
            self._lead = int(torch.cat([end.steps for end in ends])[numbers.start])
            self._backed_off = [end.backed_off for end in ends]
            chain_seeds = [seeds.derive(seed, "after", self._lead) for seed in chain_seeds]
        else:
            starts = [target.initial(problem.start(at), problem.pass_size()) for at in numbers]
            warm = problem.pretrained or problem.init is not None or not sampler.warmup_steps
            self._lead = 0 if warm else sampler._approach_steps(target)
            lr = 4 * default_lr(len(starts[0]))  # a log rate may have far to go
            self._backed_off = [
                approach(target, start, sampler.batch_size, seed, steps=self._lead, lr=lr)
                for start, seed in (zip(starts, chain_seeds, strict=True) if self._lead else ())
            ]
        self._chains = sampler.chains(target, torch.stack(starts), chain_seeds)
        self.state = {"chains": self._chains}

    def advance(self, draw: int) -> tuple[Values, Values]:
        chains = self._chains
        stats = chains.advance()
        return self._model.stored(chains.target.constrain(chains.position)), stats

    def outcome(self) -> _End:
        chains = self._chains
        position = chains.position[:, : chains.target.layout.size]
        steps = torch.full((len(position),), chains.steps + self._lead)
        return _End(position, steps, any(self._backed_off), chains.adaptation.outcome(chains))
