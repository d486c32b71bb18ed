"""Finding the row whose token id, or other index, is too large for the table that it looks up."""

import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pyrobnn.data.inputs.arguments import Inputs, map_inputs, named_parts, num_rows, take
from pyrobnn.data.inputs.collated import Collated
from pyrobnn.errors import DataError
from pyrobnn.network.derivatives import FAILURES
from pyrobnn.network.functional import Network


def check_indices(network: Network, x: Inputs, first_row: int = 0) -> None:
    """Raise `DataError` naming the first row, counted from `first_row`, with an id out of range.

    Only the network knows which inputs are ids. It is run on two made-up rows, of each column's
    least and greatest value, so the cost is that of two rows however many there are.
    """
    tables = (isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in network.module.modules())
    whole = (part.dtype in (torch.int32, torch.int64) for part in named_parts(x).values())
    if not (any(whole) or any(tables)):
        return

    def fault_within(rows: int) -> bool:
        if isinstance(x, Collated):
            return _fault(network, x[:rows]) is not None
        ends = map_inputs(lambda part: torch.stack(part[:rows].detach().aminmax(dim=0)), x)
        return _fault(network, ends) is not None

    count = num_rows(x)
    if not fault_within(count):
        return
    for row in range(bisect.bisect_left(range(1, count), True, key=fault_within), count):
        error = _fault(network, take(x, slice(row, row + 1)))
        if error is None:  # the made-up rows joined values that no real row has together
            continue
        if not isinstance(error, _OutOfRangeError) and first_row + row == 0:
            return  # more likely a wrong shape, which the probe explains
        raise DataError(
            f"x has an index out of range in row {first_row + row} (counting from 0): {error}"
        )


@contextmanager
def checking_indices(network: Network, x: Inputs, first_row: int) -> Iterator[None]:
    """Do `check_indices` for a block that runs `x`. On a CPU, that waits until the block fails."""
    if network.device.type != "cpu":
        check_indices(network, x, first_row)
    try:
        yield
    except (DataError, *FAILURES):
        check_indices(network, x, first_row)
        raise


def _fault(network: Network, x: Inputs) -> IndexError | None:
    try:
        with torch.no_grad(), _Lookups():
            network({}, x)
    except IndexError as error:
        return error
    except (*FAILURES, KeyError):
        return None  # other faults are for the probe to explain
    return None


class _OutOfRangeError(IndexError):
    """An id that `_Lookups` stopped."""


class _Lookups(TorchFunctionMode):
    """Checks ids before they are used, since on a GPU a bad one would end the process's work."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, size = kwargs or {}, -1
        if func in (functional.embedding, functional.embedding_bag):
            size = len(args[1])
        elif func is functional.one_hot:
            size = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        if size >= 0 and args:
            ids: Tensor = args[0]
            if len(bad := ids[(ids < 0) | (ids >= size)]):
                raise _OutOfRangeError(
                    f"the network looks up the id {int(bad[0])} in a table of the ids 0 to "
                    f"{size - 1}. Check that the vocabulary is the network's own."
                )
        return func(*args, **kwargs)
