"""Bringing weights, and ignored or missing targets, to the curvature, which sees no targets."""

from collections.abc import Callable, Iterator, Mapping
from typing import cast

from torch import Tensor

from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.data.inputs.collated import Collated
from pyrobnn.data.rows.rows import Batch, Rows
from pyrobnn.models import BNN, Likelihood
from pyrobnn.models.likelihoods.annotated import Annotated
from pyrobnn.network import Network

_LABELS = "ignored labels"  # no keyword argument can have this name


def hide_ignored(model: BNN, rows: Rows, values: Mapping[str, Tensor]) -> tuple[BNN, Rows]:
    """Return a model and rows whose Jacobian is zero where the targets do not count.

    Where they have a weight, it is multiplied by the root of that. The targets travel as one more
    input. The rows offer only `len`, `batches`, `subset` and `shard`.
    """
    likelihood = model.likelihood
    if (
        likelihood.ignore_index is None
        and not likelihood.ignore_nan
        and likelihood.plain is likelihood
    ):
        return model, rows

    def label(x: Inputs, y: Tensor) -> Tensor:
        if isinstance(likelihood, Annotated) and likelihood.has_bounds:
            return likelihood.informative(model.network({}, x).detach(), y, values)
        return y

    network = _Hiding(model.network, likelihood)
    return model.replace(network=network), cast(Rows, _WithLabels(rows, label))


class _Hiding(Network):
    def __init__(self, network: Network, likelihood: Likelihood) -> None:
        vars(self).update(vars(network))
        self._likelihood = likelihood

    def __call__(self, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
        inputs: Inputs
        if isinstance(x, Collated):
            inputs, y = x, cast(Tensor, x.targets)
        elif isinstance(x, dict):
            inputs, y = {key: part for key, part in x.items() if key != _LABELS}, x[_LABELS]
        else:
            inputs, y = x[0] if len(x) == 2 else x[:-1], x[-1]
        output = super().__call__(weights, inputs)
        return self._likelihood.hidden(output, self._likelihood.align(output, y))


class _WithLabels:
    def __init__(self, rows: Rows, label: Callable[[Inputs, Tensor], Tensor]) -> None:
        self._rows, self._label = rows, label

    def __len__(self) -> int:
        return len(self._rows)

    def batches(self, size: int) -> Iterator[Batch]:
        for x, y in self._rows.batches(size):
            labels = self._label(x, y)
            if isinstance(x, Collated):
                yield x.with_targets(labels), y
            elif isinstance(x, dict):
                yield x | {_LABELS: labels}, y
            else:
                yield (*x, labels) if isinstance(x, tuple) else (x, labels), y

    def subset(self, rows: Tensor) -> "_WithLabels":
        return _WithLabels(self._rows.subset(rows), self._label)

    def shard(self, index: int, count: int) -> "_WithLabels":
        return _WithLabels(self._rows.shard(index, count), self._label)
