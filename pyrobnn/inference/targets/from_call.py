"""The target behind a call `model(*args, **kwargs)`, as Pyro's drivers hand it to a kernel."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pyrobnn.data.rows import Rows
from pyrobnn.errors import DataError
from pyrobnn.inference.checks import bind
from pyrobnn.inference.targets.base import Target
from pyrobnn.inference.targets.direct import DirectTarget
from pyrobnn.inference.targets.traced import TracedTarget
from pyrobnn.models import BNN
from pyrobnn.network.initialization import fresh_weights


def rows_of_call(
    model: BNN, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Rows, int | None]:
    """Return the rows and `num_data` of a call to a `BNN`."""
    given = inspect.signature(model).bind(*args, **kwargs).arguments
    if given.get("y") is None:
        raise DataError("Inference needs the targets: pass (x, y), not x alone.")
    return model.rows((given["x"], given["y"])), given.get("num_data")


def target_of_call(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    init_strategy: Callable[..., Any] | None = None,
    fresh: bool = False,
) -> tuple[Target, Tensor]:
    """Return the target and a start: for a `BNN`, its network's weights, or `fresh` ones."""
    if not isinstance(model, BNN):
        traced = TracedTarget(model, args, kwargs, init_strategy)
        return traced, traced.initial
    rows, num_data = rows_of_call(model, args, kwargs)
    bound, found, _ = bind(model.with_stored_points(), rows)
    target = DirectTarget(bound, rows, found.output, num_data=num_data)
    weights = fresh_weights(bound.network) if fresh else bound.network.weights
    return target, target.initial(weights, found.batch_size)
