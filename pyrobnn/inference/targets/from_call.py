"""The target behind a call `model(*args, **kwargs)`, as Pyro's drivers hand it to a kernel."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import DataError
from pyrobnn.inference.checks import bind
from pyrobnn.inference.targets.base import Target
from pyrobnn.inference.targets.direct import DirectTarget
from pyrobnn.inference.targets.point_scores import score_weights
from pyrobnn.inference.targets.traced import TracedTarget
from pyrobnn.models import BNN
from pyrobnn.network.initialization import fresh_weights

_TOLERANCE, _MOST_HALVINGS = 0.1, 16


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
    apart: bool = False,
) -> tuple[Target, Tensor]:
    """Return the target and a start: for a `BNN`, its network's weights, or some `apart`."""
    if not isinstance(model, BNN):
        traced = TracedTarget(model, args, kwargs, init_strategy)
        return traced, traced.initial
    rows, num_data = rows_of_call(model, args, kwargs)
    bound, probe, _ = bind(model.with_stored_points(), rows)
    target = DirectTarget(bound, rows, probe.output, num_data=num_data)
    weights = _weights_apart(bound, rows, probe.batch_size) if apart else bound.network.weights
    return target, target.initial(weights, probe.batch_size)


def _weights_apart(model: BNN, rows: Rows, batch_size: int) -> dict[str, Tensor]:
    """Move the random weights towards fresh ones, as far as the network still fits as it did.

    So the chains of an untrained network start far apart, and those of a trained one keep what it
    has learned. It fits if its log likelihood falls by at most `_TOLERANCE` nats a row.
    """
    trained, fresh = model.network.weights, fresh_weights(model.network)
    names = [name for block in model.random_blocks() for name in block.shapes]
    limit = score_weights(model, trained, rows, rows.pass_size(batch_size))[0] + _TOLERANCE
    for halvings in range(_MOST_HALVINGS):
        weights = trained | {name: trained[name].lerp(fresh[name], 0.5**halvings) for name in names}
        if score_weights(model, weights, rows, rows.pass_size(batch_size))[0] <= limit:
            break
    return weights
