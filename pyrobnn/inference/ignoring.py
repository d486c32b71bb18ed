"""Keeping positions with an ignored label out of the curvature, which never sees the labels."""

from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor

from pyrobnn.data.inputs import Inputs
from pyrobnn.data.rows import Batch, Rows
from pyrobnn.models import BNN, Categorical
from pyrobnn.models.likelihoods.base import is_counted
from pyrobnn.network import Network

_LABELS = "ignored labels"  # no keyword argument can have this name
_CERTAIN = 1e4


def hide_ignored(model: BNN, rows: Rows) -> tuple[BNN, Rows]:
    """Return a model and rows whose outputs are constant and certain at ignored positions.

    Both the Jacobian and the output Hessian are zero there. The labels travel as one more input.
    The rows offer only `len`, `batches`, `subset` and `shard`.
    """
    if not isinstance(model.likelihood, Categorical) or model.likelihood.ignore_index is None:
        return model, rows
    network = _Hiding(model.network, model.likelihood)
    return model.replace(network=network), cast(Rows, _WithLabels(rows))


class _Hiding(Network):
    def __init__(self, network: Network, likelihood: Categorical) -> None:
        vars(self).update(vars(network))
        self._likelihood = likelihood

    def __call__(self, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
        own: Inputs
        if isinstance(x, dict):
            own, y = {key: part for key, part in x.items() if key != _LABELS}, x[_LABELS]
        else:
            own, y = x[:-1], x[-1]
        output, likelihood = super().__call__(weights, own), self._likelihood
        logits = likelihood.logits(output)
        certain = torch.arange(logits.shape[-1], device=logits.device).ne(0) * -_CERTAIN
        counted = is_counted(likelihood.align(output, y), likelihood.ignore_index)
        hidden = logits.where(counted.unsqueeze(-1), certain.to(logits))
        return hidden.movedim(-1, likelihood.class_dim or -1)


class _WithLabels:
    def __init__(self, rows: Rows) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def batches(self, size: int) -> Iterator[Batch]:
        for x, y in self._rows.batches(size):
            if isinstance(x, dict):
                yield x | {_LABELS: y}, y
            else:
                yield (*x, y) if isinstance(x, tuple) else (x, y), y

    def subset(self, rows: Tensor) -> "_WithLabels":
        return _WithLabels(self._rows.subset(rows))

    def shard(self, index: int, count: int) -> "_WithLabels":
        return _WithLabels(self._rows.shard(index, count))
