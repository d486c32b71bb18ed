"""Training rows set aside for a while, where a fit needs unseen rows and was given none."""

import math
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.rows import Rows
from pyrobnn.inference.problem import Problem

MIN_ROWS = 16
_SHARE, _MOST = 0.15, 2000
_TARGETS_PER_WEIGHT = 10  # with more than this, a fit to the mode does not overfit


def may_overfit(problem: Problem) -> bool:
    """Tell whether the weights are many for the data, and the rows enough to spare some."""
    targets = len(problem.rows) * math.prod(problem.target_shape)
    size = problem.target(points=True).layout.size
    return targets < _TARGETS_PER_WEIGHT * size and len(problem.rows) >= MIN_ROWS


def hold_out(problem: Problem, seed: int | None = None) -> tuple[Rows, Rows]:
    """Return the rows to train on, and a random 15% (4 to 2000) to hold out.

    They are chosen by the problem's own seed, unless another is given. A checkpoint keeps them:
    if a later rule or torch drew others, rows that its weights have seen would pass for unseen.
    """
    place = problem.checkpoint.next("held-out")
    if saved := place.read("state", needed=problem.checkpoint.has_begun("adam")):
        parts = saved[1]
    else:
        parts = _draw(len(problem.rows), problem.seed if seed is None else seed)
        place.write("state", {}, parts)
    return problem.rows.subset(parts["train"]), problem.rows.subset(parts["held_out"])


def _draw(rows: int, seed: int) -> dict[str, Tensor]:
    order = torch.randperm(rows, generator=seeds.generator(seed, "held out"))
    count = min(max(round(_SHARE * rows), 4), _MOST)
    return {"train": order[count:], "held_out": order[:count]}


def reading_alike(problem: Problem) -> AbstractContextManager[None]:
    """Give every member of an ensemble the same augmentation of the rows that a block reads."""
    seed = problem.ensemble_seed
    return nullcontext() if seed is None else seeds.seeded(seed, "held out")
