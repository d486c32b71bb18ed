"""Collecting a sampler's draws from its jobs, through checkpoints and interruptions."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pyrobnn.inference.checkpoints.folder import Checkpoint, Loop
from pyrobnn.inference.draw_store import DrawStore
from pyrobnn.inference.parallel import processes, run_jobs
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN
from pyrobnn.posterior import DrawsPosterior
from pyrobnn.posterior.base import Values

_DRAWS, _STATS = "draws/", "stats/"


class Share:
    """One job's part of the (chain, draw) grid, which it fills a draw at a time.

    Attributes:
        chains: The chains, which run together.
        draws: The draws of each that this job makes.
        place: The job's place in the checkpoint.
        count: How many of those draws are in.
        label: What its progress bar says, if it has one.
    """

    def __init__(self, chains: range, draws: range, place: Checkpoint) -> None:
        self.chains, self.draws, self.place = chains, draws, place
        self.count = self._saved = 0
        self.label: str | None = None
        self._store, self._origin = DrawStore(0, 0), (0, 0)

    def fill(self, store: DrawStore, whole_grid: bool) -> None:
        """Put the draws in `store`, which is the whole grid or just this part of it."""
        self._store = store
        self._origin = (self.chains.start, self.draws.start) if whole_grid else (0, 0)

    def resume(self, carried: Mapping[str, Any], warmup: int = 0) -> range:
        """Restore `carried` and the draws so far; return the rounds left, negative in a warm-up."""
        self._loop, self._warmup = Loop(self.place, carried), warmup
        self.read_back(self._loop.done - warmup)
        return range(self._loop.done - warmup, len(self.draws))

    def add(self, values: Values, stats: Values) -> None:
        """Take the next draw and its statistics, each of shape (chains, ...)."""
        named = {_DRAWS + n: v for n, v in values.items()} | {
            _STATS + n: v for n, v in stats.items()
        }
        self.extend({name: value[:, None] for name, value in named.items()})

    def extend(self, block: Values) -> None:
        """Take the next draws, as `taken` returns them."""
        length = next(iter(block.values())).shape[1]
        self._store.put(*self._region(self.count, self.count + length), block)
        self.count += length

    def taken(self, start: int = 0) -> Values:
        """Return the draws and statistics from `start` on, each of shape (chains, draws, ...)."""
        region = self._region(start, self.count)
        return {name: value[region] for name, value in self._store.draws.items()}

    def reached(self, round_: int) -> None:
        """Note the end of a round. When it is time, save the new draws and then the state."""
        finished = round_ + 1 == len(self.draws)
        if self._loop.is_due(finished):
            if self.count > self._saved:
                self.place.write(f"draws-{self._saved}", {}, self.taken(self._saved))
                self._saved = self.count
            self._loop.save(self._warmup + round_ + 1, finished)

    def read_back(self, count: int | None = None) -> None:
        """Load the first `count` draws from the checkpoint, or all that it has."""
        while self.count < (len(self.draws) if count is None else count):
            saved = self.place.read(f"draws-{self.count}", needed=count is not None)
            if saved is None:
                break
            self.extend(saved[1])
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


def collect(
    problem: Problem,
    job: Callable[[Share], Any],
    parts: Sequence[tuple[range, range]],
    memory_budget_gb: float = math.inf,
) -> Sample:
    """Run `job` on each (chains, draws) part of a grid, here or in other processes.

    On Ctrl-C, the draws so far are returned if the problem allows that and there are any.
    """
    place, (last_chains, last_draws) = problem.checkpoint.next("sampler"), parts[-1]
    store = DrawStore(last_chains.stop, last_draws.stop, memory_budget_gb)

    def share_of(chains: range, draws: range) -> Share:
        name = f"chains-{chains.start}-{chains.stop}-from-{draws.start}-{draws.stop}"
        return Share(chains, draws, place.named(name))

    shares = [share_of(*part) for part in parts]
    for share in shares:
        share.fill(store, whole_grid=True)
    # Ranks that all ran a lone job would each cut its saved draws at other places.
    here = processes(problem.workers if len(parts) > 1 else 1) == 1
    outcomes, warnings = [], []
    try:
        if here:
            for at, share in enumerate(shares, 1):
                part = f", part {at} of {len(shares)}" if len(shares) > 1 else ""
                share.label = problem.label and problem.label + part
            outcomes = [job(share) for share in shares]
        else:
            jobs = [partial(_apart, job, share_of(*part), memory_budget_gb) for part in parts]
            results = run_jobs(jobs, problem.workers, problem.model.network.device)
            for share in shares:
                block, outcome = results.pop(0)
                share.extend(block)
                outcomes.append(outcome)
    except KeyboardInterrupt:
        for share in shares if problem.keeps_partial and not here else ():
            share.read_back()
        made, wanted = sum(len(s.chains) * s.count for s in shares), math.prod(store.shape)
        if not problem.keeps_partial or not made:
            raise
        outcomes = []
        warnings.append(f"The fit was interrupted, and has {made:,} of its {wanted:,} draws.")
    named, in_chains = _filled(store, shares)
    draws, stats = (
        {name.removeprefix(kind): value for name, value in named.items() if name.startswith(kind)}
        for kind in (_DRAWS, _STATS)
    )
    notes = ("The draws passed memory_budget_gb and are kept on disk.",) * store.on_disk
    return Sample(draws, stats, outcomes, in_chains, notes, tuple(warnings))


def _apart(job: Callable[[Share], Any], share: Share, budget: float) -> tuple[Values, Any]:
    share.fill(DrawStore(len(share.chains), len(share.draws), budget), whole_grid=False)
    outcome = job(share)
    return share.taken(), outcome


def _filled(store: DrawStore, shares: list[Share]) -> tuple[Values, bool]:
    """Return the draws that were made: as chains if those are equally long, or else pooled."""
    made = torch.zeros(store.shape, dtype=torch.bool)
    for share in shares:
        start = share.draws.start
        made[share.chains.start : share.chains.stop, start : start + share.count] = True
    chains, length = int(made.any(1).sum()), int(made.sum(1).max())
    if made[:chains, :length].all():
        return {name: value[:chains, :length] for name, value in store.draws.items()}, True
    return {name: value[made][None] for name, value in store.draws.items()}, False
