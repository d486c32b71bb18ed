"""Cross-validation for few rows, and truthful words for the rows that a fit tuned on."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from pyrobnn import seeds
from pyrobnn.data.rows.provenance import row_hashes
from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training.holding_out import units

_FOLDS = 5
_ENOUGH_TARGETS = 200  # held out, these fix a noise scale to about 5%


def folds(problem: Problem) -> Iterator[tuple[Rows, Rows]]:
    """Yield rows to train on and a fifth to hold out, in turn, until enough have been held out.

    No fold parts a unit of `holding_out.units`. Rows with a time are cut into runs.
    """
    rows, unit, held = problem.rows, units(problem), 0
    count = int(unit.max()) + 1
    turns = torch.randperm(count, generator=seeds.generator(problem.seed, "folds"))[unit] % _FOLDS
    if problem.times is not None and count >= _FOLDS:
        latest_first = torch.tensor(np.argsort(problem.times, kind="stable")).flip(0)
        turns = latest_first.argsort() * _FOLDS // len(rows)
    for fold in range(min(_FOLDS, count) if count > 1 else 0):
        inside = turns == fold
        yield rows.subset((~inside).nonzero()[:, 0]), rows.subset(inside.nonzero()[:, 0])
        held += int(inside.sum()) * math.prod(problem.target_shape)
        if held >= _ENOUGH_TARGETS:
            return


def is_untrained(problem: Problem) -> bool:
    """Tell whether no earlier stage can have seen the training rows, so that some can be unseen."""
    return problem.init is None and not problem.points_trained


def unseen_rows(problem: Problem, count: int) -> str:
    """Name `count` of the rows that a fit tuned on, as "held-out" only if they were."""
    number, rows = f"{count:,}", problem.valid
    if rows is None:
        if is_untrained(problem):
            return f"{number} held-out rows"
        return f"{number} rows that this stage set aside, though an earlier one may have seen them"
    if not (rows.in_memory and problem.rows.in_memory):
        return f"{number} validation rows"
    unseen, trained = (
        row_hashes(some.batches(some.pass_size()))[1] for some in (rows, problem.rows)
    )
    if seen := int(torch.isin(unseen, trained).sum()):
        return f"{number} validation rows, though {seen:,} of those given equal a training row"
    return f"{number} held-out rows"
