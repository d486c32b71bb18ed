"""The driver of every sampler: it runs chains here or in workers, and keeps and resumes draws."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from pyrobnn import seeds
from pyrobnn.inference.chains.draw_store import DrawStore
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.checkpoints.folder import Checkpoint, Loop
from pyrobnn.inference.runtime.progress import progress_bar
from pyrobnn.inference.runtime.workers import processes, run_jobs
from pyrobnn.models import BNN
from pyrobnn.models.sites import Values
from pyrobnn.posterior import DrawsPosterior

_DRAWS, _STATS = "draws/", "stats/"


class Run(Protocol):
    """Chains that advance together, a draw at a time."""

    @property
    def state(self) -> Mapping[str, Any]:
        """All that changes from draw to draw, which a checkpoint restores in checkpoint."""

    def advance(self, draw: int) -> tuple[Values, Values]:
        """Make this draw, negative in the warm-up; return sites and statistics, (chains, ...)."""

    def outcome(self) -> Any:
        """Return what the record should know, after the last draw."""


@dataclass(frozen=True)
class Sampling:
    """What to run.

    Attributes:
        start: Starts the chains with these numbers.
        parts: Each job's chains, and its draws of them.
        warmup: The draws to discard first.
        saved_warmup: How many of those, from the last, a checkpoint can be taken at. `None` is all.
        memory_budget_gb: Draws that would take more than this are kept on disk.
    """

    start: Callable[[range], Run]
    parts: Sequence[tuple[range, range]]
    warmup: int = 0
    saved_warmup: int | None = None
    memory_budget_gb: float = 2.0


class Job:
    """One job's part of the (chain, draw) grid, which it fills a draw at a time.

    Attributes:
        chains: The chains, which run together.
        draws: The draws of each that this job makes.
        checkpoint: Where the job keeps its state and draws.
        count: How many of those draws are in.
        label: What its progress bar says, if it has one.
    """

    def __init__(self, chains: range, draws: range, checkpoint: Checkpoint) -> None:
        self.chains, self.draws, self.checkpoint = chains, draws, checkpoint
        self.count = self._saved = 0
        self.label: str | None = None
        self._store, self._origin = DrawStore(0, 0), (0, 0)

    def fill(self, store: DrawStore, whole_grid: bool) -> None:
        """Put the draws in `store`, which is the whole grid or just this part of it."""
        self._store = store
        self._origin = (self.chains.start, self.draws.start) if whole_grid else (0, 0)

    def run(self, sampling: Sampling, seed: int) -> Any:
        """Make the draws that the checkpoint lacks; return the chains' outcome."""
        warmup, count = sampling.warmup, len(self.draws)
        saved = warmup if sampling.saved_warmup is None else sampling.saved_warmup
        with (
            seeds.seeded(seed, "chain", self.chains.start),
            progress_bar(self.label, warmup + count) as tick,
        ):
            chains = sampling.start(self.chains)
            loop = Loop(self.checkpoint, chains.state)
            first = loop.done - saved if loop.done else -warmup
            self.read_back(first)
            tick(warmup + first)
            for at in range(first, count):
                made = chains.advance(self.draws.start + at)
                if at >= 0:
                    parts = zip((_DRAWS, _STATS), made, strict=True)
                    self.extend(
                        {kind + n: v[:, None] for kind, part in parts for n, v in part.items()}
                    )
                if at >= -saved and loop.is_due(finished := at + 1 == count):
                    self._save_draws()  # first, so that no state is ahead of them
                    loop.save(saved + at + 1, finished)
                tick(1)
            return chains.outcome()

    def extend(self, block: Values) -> None:
        """Take the next draws, as `taken` returns them."""
        length = next(iter(block.values())).shape[1]
        self._store.put(*self._region(self.count, self.count + length), block)
        self.count += length

    def taken(self, start: int = 0) -> Values:
        """Return the draws and statistics from `start` on, each of shape (chains, draws, ...)."""
        region = self._region(start, self.count)
        return {name: value[region] for name, value in self._store.draws.items()}

    def read_back(self, count: int | None = None) -> None:
        """Load the first `count` draws from the checkpoint, or all that it has."""
        while self.count < (len(self.draws) if count is None else count):
            saved = self.checkpoint.read(f"draws-{self.count}", needed=count is not None)
            if saved is None:
                break
            self.extend(saved[1])
        self._saved = self.count

    def _save_draws(self) -> None:
        if self.count > self._saved:
            self.checkpoint.write(f"draws-{self._saved}", {}, self.taken(self._saved))
            self._saved = self.count

    def _region(self, start: int, stop: int) -> tuple[slice, slice]:
        chain, draw = self._origin
        return slice(chain, chain + len(self.chains)), slice(draw + start, draw + stop)


@dataclass(frozen=True)
class Sample:
    """What a sampler's jobs made.

    Attributes:
        draws: By site, of shape (chain, draw, ...).
        stats: The sampler's statistics, likewise.
        outcomes: What each job returned; nothing after an interruption.
        in_chains: False if chains of unequal length had to be pooled into one.
        notes: For the record.
        warnings: Likewise.
    """

    draws: Values
    stats: Values
    outcomes: list[Any]
    in_chains: bool
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    def posterior(self, model: BNN, problem: Problem, markov: bool = True) -> DrawsPosterior:
        """Return the draws as a posterior of `model`."""
        posterior = DrawsPosterior(model, problem.target_shape, self.draws)
        posterior.has_chains, posterior.sample_stats = markov and self.in_chains, self.stats
        return posterior


def run_chains(problem: Problem, sampling: Sampling) -> Sample:
    """Fill a (chain, draw) grid, here or in other processes.

    On Ctrl-C, the draws so far are returned if the problem allows that and there are any.
    """
    parts = sampling.parts
    checkpoint, (last_chains, last_draws) = problem.checkpoint.next("sampler"), parts[-1]
    store = DrawStore(last_chains.stop, last_draws.stop, sampling.memory_budget_gb)

    def job_of(chains: range, draws: range) -> Job:
        name = f"chains-{chains.start}-{chains.stop}-from-{draws.start}-{draws.stop}"
        return Job(chains, draws, checkpoint.named(name))

    jobs = [job_of(*part) for part in parts]
    for job in jobs:
        job.fill(store, whole_grid=True)
    here = len(parts) == 1 or processes(problem.workers) == 1  # ranks share a lone job's batches
    outcomes, warnings = [], []
    try:
        if here:
            for at, job in enumerate(jobs, 1):
                part = f", part {at} of {len(jobs)}" if len(jobs) > 1 else ""
                job.label = problem.label and problem.label + part
            outcomes = [job.run(sampling, problem.seed) for job in jobs]
        else:
            calls = [partial(_apart, job_of(*part), sampling, problem.seed) for part in parts]
            results = run_jobs(calls, problem.workers, problem.model.network.device)
            for job in jobs:
                block, outcome = results.pop(0)
                job.extend(block)
                outcomes.append(outcome)
    except KeyboardInterrupt:
        for job in jobs if problem.keeps_partial and not here else ():
            job.read_back()
        made, wanted = sum(len(job.chains) * job.count for job in jobs), math.prod(store.shape)
        if not problem.keeps_partial or not made:
            raise
        outcomes = []
        warnings.append(f"The fit was interrupted, and has {made:,} of its {wanted:,} draws.")
    named, in_chains = _filled(store, jobs)
    draws, stats = (
        {name.removeprefix(kind): value for name, value in named.items() if name.startswith(kind)}
        for kind in (_DRAWS, _STATS)
    )
    notes = ("The draws passed memory_budget_gb and are kept on disk.",) * store.on_disk
    return Sample(draws, stats, outcomes, in_chains, notes, tuple(warnings))


def _apart(job: Job, sampling: Sampling, seed: int) -> tuple[Values, Any]:
    store = DrawStore(len(job.chains), len(job.draws), sampling.memory_budget_gb)
    job.fill(store, whole_grid=False)
    outcome = job.run(sampling, seed)
    return job.taken(), outcome


def _filled(store: DrawStore, jobs: list[Job]) -> tuple[Values, bool]:
    """Return the draws that were made: as chains if those are equally long, or else pooled."""
    made = torch.zeros(store.shape, dtype=torch.bool)
    for job in jobs:
        start = job.draws.start
        made[job.chains.start : job.chains.stop, start : start + job.count] = True
    chains, length = int(made.any(1).sum()), int(made.sum(1).max())
    if made[:chains, :length].all():
        return {name: value[:chains, :length] for name, value in store.draws.items()}, True
    return {name: value[made][None] for name, value in store.draws.items()}, False
