"""Running chains on, round after round, until they converge or their time is spent."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pyrobnn import distributed
from pyrobnn.inference.chains.convergence import NUM_PROBES, Convergence, convergence, thin
from pyrobnn.inference.chains.driver import Sample
from pyrobnn.inference.problem import Problem

_BURN_IN = 1 / 8  # of the draws so far, which each round drops
_SPARE = 0.9  # of the time that is left, since the next round's speed is an estimate
_MARGIN = 1.5  # new rows mix more slowly than the training rows that are checked


def extend(
    sample: Sample,
    spacing: int,
    warmup: int,
    go_on: Callable[[Sample, int, int], Sample],
    problem: Problem,
    started: float,
    seconds: float,
) -> tuple[Sample, int]:
    """Double the chains' length as often as needed; return as many draws, and their new spacing.

    A checkpoint keeps the size of each round, so that a resumed fit repeats it.

    Args:
        sample: The first round, with `spacing` steps between draws, after `warmup` steps.
        go_on: Continues a sample's chains for so many draws at a spacing, after a new warm-up.
        started: When the first round did, by `time.monotonic`.
        seconds: The time for all rounds.
    """
    count = next(iter(sample.draws.values())).shape[1]
    steps, working = warmup + count * spacing, time.monotonic() - started
    pace = working / steps
    while sample.outcomes:  # else it was interrupted
        checkpoint = problem.checkpoint.next("round")
        if saved := distributed.broadcast(checkpoint.read("state")):
            plan = saved[0]
            started, pace = time.monotonic() - plan["spent"], plan["pace"]
        else:
            chains, spent = _judge(sample, problem), time.monotonic() - started
            affordable = _SPARE * (seconds - spent) / pace - warmup
            plan = _plan(chains, count * spacing, affordable) | {"spent": spent, "pace": pace}
            checkpoint.write("state", plan := distributed.broadcast(plan), {})
        if not plan["steps"]:
            return replace(sample, notes=(*sample.notes, plan["note"])), spacing
        kept = count - int(_BURN_IN * count)
        wider = math.ceil((kept * spacing + plan["steps"]) / count)
        fresh, before = max(1, min(plan["steps"] // wider, count)), time.monotonic()
        try:
            more = go_on(sample, fresh, wider)
        except KeyboardInterrupt:
            if not problem.keeps_partial:
                raise
            more = None
        if more is None or not more.outcomes:
            warning = f"The fit was interrupted, and has its first {steps:,} steps a chain."
            return replace(sample, warnings=(*sample.warnings, warning)), spacing
        if not saved:  # a round that was replayed took no time
            pace = (time.monotonic() - before) / (warmup + fresh * wider)
        old = count - 1 - torch.arange(count - fresh).flip(0) * kept // max(1, count - fresh)
        draws, stats = (
            {name: torch.cat([earlier[name][:, old], later[name]], 1) for name in later}
            for earlier, later in ((sample.draws, more.draws), (sample.stats, more.stats))
        )
        sample, spacing = replace(more, draws=draws, stats=stats), wider
        steps += warmup + fresh * wider
    return sample, spacing


def _plan(chains: Convergence, length: int, affordable: float) -> dict[str, Any]:
    """Return the steps of the next round, or none and a note on why."""
    if (
        chains.status == "converged"
        and min(chains.ess, chains.ess_tail) > _MARGIN * chains.needed_ess
    ):
        return {"steps": 0, "note": "The chains converged within the time budget."}
    if affordable >= length / 5:
        return {"steps": int(affordable if affordable < 4 * length else 1.25 * length)}
    note = f"The time budget ended with the chains {chains.status}"
    if math.isfinite(chains.rhat):
        note = (
            f"The time budget ended with an R-hat of {chains.rhat:.3f} and an ESS of "
            f"{chains.ess:.0f} on the training rows"
        )
    return {"steps": 0, "note": f"{note}."}


def _judge(sample: Sample, problem: Problem) -> Convergence:
    """Check the predictions on some rows, and the named parameters."""
    rows = problem.valid or problem.rows
    rows = rows.subset(torch.from_numpy(thin(len(rows), NUM_PROBES)))
    draws = sample.posterior(problem.model, problem).predictive_draws(rows)
    outputs = draws.outputs.log_softmax(-1) if draws.noise is None else draws.outputs
    named = {n: value for n, value in draws.values.items() if problem.model.is_identified(n)}
    named |= {"prediction": outputs.flatten(2)}
    return convergence({name: value.double().numpy(force=True) for name, value in named.items()})
