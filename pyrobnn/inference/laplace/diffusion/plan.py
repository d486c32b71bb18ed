"""The solver and the sizes of a walk, decided before anything large is allocated."""

import bisect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from pyrobnn.curvature.solvers.lanczos import lanczos_numbers
from pyrobnn.curvature.solvers.sketch import sketch_bytes
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.models import BNN
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.latents import Latents

Solver: TypeAlias = Literal["auto", "sketch", "lanczos"]
LANCZOS_STEPS = 4

_SKETCH_SIZE, _LANCZOS_RANK = 1000, 100
_POOL = 8  # data rows that a step looks at, for each row that its sketch keeps
_EXACT_OUTPUTS = 32  # the root of a row's Hessian has about the square of this many entries

# Costs are in multiplications of a forward pass. These are a step's fixed overhead, a step that
# counts as cheap, and all steps of all walks where the sizes are left out.
_OVERHEAD, _CHEAP, _TOTAL = 1e8, 1e9, 8e10


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How each step finds its eigenpairs.

    Attributes:
        solver: "sketch" or "lanczos".
        rank: The most eigenpairs that it can give.
        sketch_size: The rows of G's root that a sketch keeps.
        total_size: The rows that the root has.
        mc_samples: The random columns that stand for each row's Hessian in a sketch, or 0.
        batch_size: For passes over the data.
        cost: Roughly, the multiplications of one step.
    """

    solver: Solver
    rank: int
    sketch_size: int
    total_size: int
    mc_samples: int
    batch_size: int
    cost: float

    @property
    def pool_size(self) -> int:
        """The most data rows that one step's sketch chooses from."""
        return _POOL * self.sketch_size

    def sizes(self, moves_on: bool = False) -> tuple[int, int]:
        """Return the default number of walks, and of steps in each.

        Where an excursion follows, it adds far more than further steps would, and gets their time.
        """
        steps = _TOTAL / self.cost
        count = int(min(max(steps / 4, 10), 20 if moves_on else 50))
        low, high = (1, 4) if moves_on else (4, 16)
        return count, int(min(max(steps / count / (2 if moves_on else 1), low), high))


def make_plan(
    model: BNN,
    rows: Rows,
    probe: Probe,
    *,
    rank: int | None,
    solver: Solver,
    memory_budget_gb: float,
) -> Plan:
    """Fill in what was left out; raise if what was given cannot fit in the budget.

    The sketch is the default. Lanczos takes over where the sketch would drop rows, and reading
    them all is cheap or costs no more.
    """
    network, count = model.network, len(rows)
    lin = Latents(model).linearization()
    size, outputs = lin.layout.size, probe.output[0].numel()
    # Outputs with positions may change their length from one batch of a loader to the next.
    regular = outputs <= _EXACT_OUTPUTS and (rows.in_memory or probe.output.ndim <= 2)
    mc_samples = 0 if regular else -(-max(rank or 0, _SKETCH_SIZE) // count)
    values = model.likelihood.typical_values(probe.output)
    columns = mc_samples or len(model.likelihood.hessian(values).root(probe.output))
    total, budget = count * columns, memory_budget_gb * 2**30
    most = min(size, count * (outputs if mc_samples else columns))
    wanted = None if rank is None else min(rank, most)

    # The mode's spectrum serves every walk, and stays in memory beside the present one.
    one_sketch = sketch_bytes(lin, next(rows.batches(2))[0])
    needs: dict[str, Callable[[int], int]] = {
        "sketch": lambda k: 2 * one_sketch(k),
        "lanczos": lambda k: network.dtype.itemsize * (lanczos_numbers(size, k) + k * size),
    }
    room = {
        name: bisect.bisect_right(range(1, total + size), budget, key=need)
        for name, need in needs.items()
    }
    # With fewer weights than rows, the small matrix is P × P, and further rows cost little.
    plenty = int(2 * _CHEAP / size**2) if size < _SKETCH_SIZE else 0
    sketch_size = min(total, room["sketch"], max(wanted or 0, _SKETCH_SIZE, plenty))
    ranks = {
        "sketch": min(sketch_size, most),
        "lanczos": min(room["lanczos"], wanted or min(most, _LANCZOS_RANK)),
    }
    side, forward = min(sketch_size, size), probe.multiplications
    passes = min(count, _POOL * sketch_size) + 4 * sketch_size
    costs = {
        "sketch": passes * forward + side**2 * (sketch_size + 4 * side),
        "lanczos": 4 * (LANCZOS_STEPS + 1) * (ranks["lanczos"] + 4) * count * forward,
    }
    fitting = [name for name in ranks if ranks[name] >= (wanted or 1)]
    if solver == "auto":
        complete = rank is not None or ranks["lanczos"] >= ranks["sketch"]
        cheap = complete and costs["lanczos"] <= max(_CHEAP, costs["sketch"])
        solver = "lanczos" if fitting == ["lanczos"] else "sketch"
        if sketch_size < total and cheap and "lanczos" in fitting:
            solver = "lanczos"
    if solver not in fitting:
        remedies = [f"rank={ranks[solver]} or less"] * bool(ranks[solver])
        remedies += [f"solver={name!r}" for name in fitting]
        raise IncompatibleError(
            f"solver={solver!r} at rank {wanted or 1:,} over {size:,} weights needs about "
            f"{needs[solver](wanted or 1) / 2**30:,.3g} GB, but memory_budget_gb is "
            f"{memory_budget_gb:g}. Raise that, or use {''.join(f'{r}, or ' for r in remedies)}"
            f"a LastLayer prior."
        )
    return Plan(
        solver=solver,
        rank=ranks[solver],
        sketch_size=sketch_size,
        total_size=total,
        mc_samples=mc_samples,
        batch_size=rows.pass_size(probe.batch_size),
        cost=_OVERHEAD + costs[solver],
    )
