"""Training rows set aside for a while, where a fit needs unseen rows and was given none."""

import math
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import named_parts
from pyrobnn.data.rows.provenance import row_hashes
from pyrobnn.data.rows.rows import Rows
from pyrobnn.data.tables.partition import at_random, latest
from pyrobnn.data.tables.repeats import observations
from pyrobnn.inference.problem import Problem
from pyrobnn.models.pyro_model.model import PyroModel

MIN_ROWS = 16
_SHARE, _MOST = 0.15, 2000
_WIDEST = 200  # rows with more entries are never equal by chance
_TARGETS_PER_WEIGHT = 10  # with more than this, a fit to the mode does not overfit


def may_overfit(problem: Problem) -> bool:
    """Tell whether the weights are many for the data, and the rows enough to spare some."""
    targets = len(problem.rows) * math.prod(problem.target_shape)
    target = problem.target(points=True)
    size = target.layout.size
    if isinstance(problem.model, PyroModel):  # only its networks can
        size -= int(problem.model.program.entries("parameter", "scale").sum())
    return targets < _TARGETS_PER_WEIGHT * size and len(problem.rows) >= MIN_ROWS


def hold_out(problem: Problem, seed: int | None = None) -> tuple[Rows, Rows]:
    """Return the rows to train on, and about 15% (4 to 2000) to hold out.

    Those are the latest rows of a table that has a time, and otherwise whole `units`, chosen by
    the problem's own seed unless another is given. A checkpoint keeps them: if a later rule or
    torch drew others, rows that its weights have seen would pass for unseen.
    """
    checkpoint = problem.checkpoint.next("held-out")
    if saved := checkpoint.read("state", needed=problem.checkpoint.has_begun("adam")):
        parts = saved[1]
    else:
        parts = _draw(problem, problem.seed if seed is None else seed)
        checkpoint.write("state", {}, parts)
    return problem.rows.subset(parts["train"]), problem.rows.subset(parts["held_out"])


def units(problem: Problem) -> Tensor:
    """Number the rows from zero, so that those which no split may part share a number: (rows,).

    They are a table's groups, or else the copies of a row.
    """
    import pandas as pd

    rows = problem.rows
    if problem.groups is not None:
        return torch.tensor(pd.factorize(problem.groups)[0])
    with seeds.seeded(0, "units"):
        numbers = pd.factorize(row_hashes(rows.batches(rows.pass_size()))[1].numpy())[0]
    if numbers.max() + 1 < len(rows) and rows.in_memory:
        x, y = rows.tensors()
        parts = [part.reshape(len(rows), -1) for part in (*named_parts(x).values(), y)]
        if sum(part.shape[1] for part in parts) <= _WIDEST:
            cells = np.concatenate([part.cpu().double().numpy() for part in parts], 1)
            numbers = observations(pd.DataFrame(cells))
    return torch.tensor(numbers)


def _draw(problem: Problem, seed: int) -> dict[str, Tensor]:
    rows = len(problem.rows)
    order = torch.randperm(rows, generator=seeds.generator(seed, "held out"))
    count = min(max(round(_SHARE * rows), 4), _MOST)
    times = problem.times
    held = np.zeros(rows, dtype=bool) if times is None else latest(times, count)
    if not 0 < held.sum() <= rows / 2:
        unit, held = units(problem).numpy(), np.zeros(rows, dtype=bool)
        if 0 < unit.max() < rows - 1:
            held = at_random(unit, count, np.random.default_rng(seeds.derive(seed, "held out")))
    if not held.any():
        return {"train": order[count:], "held_out": order[:count]}
    chosen = torch.from_numpy(held)[order]
    return {"train": order[~chosen], "held_out": order[chosen]}


def reading_alike(problem: Problem) -> AbstractContextManager[None]:
    """Give every member of an ensemble the same augmentation of the rows that a block reads."""
    seed = problem.ensemble_seed
    return nullcontext() if seed is None else seeds.seeded(seed, "held out")
