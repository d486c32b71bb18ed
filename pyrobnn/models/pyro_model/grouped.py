"""A Pyro model that takes a table's group as a second argument."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.tables.copula import spans
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.errors import IncompatibleError


@dataclass(frozen=True)
class Grouped:
    """Calls `model(features, group, y=y)` on a table's features.

    The group's indicators, which lie from `start` to `stop`, become its number.
    """

    model: Callable[..., Any]
    start: int
    stop: int

    def __call__(self, x: Tensor, y: Tensor | None = None) -> Any:
        others = torch.cat([x[:, : self.start], x[:, self.stop :]], 1)
        return self.model(others, x[:, self.start : self.stop].argmax(1), y=y)

    @property
    def __name__(self) -> str:
        return getattr(self.model, "__name__", type(self.model).__name__)


def arguments_of(model: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters of a function or a class, or of a module's `forward`."""
    return inspect.signature(model.forward if isinstance(model, nn.Module) else model).parameters


def group_span(table: Preprocessing) -> list[int]:
    """Return the positions of the group's indicators among a table's features."""
    named = (span for column, span in spans(table.columns) if column.name == table.group)
    return [int(at) for at in next(named, ())]


def for_table(model: Callable[..., Any], table: Preprocessing | None) -> Callable[..., Any]:
    """Return the model as a function of a table's features alone."""
    if table is None or "group" not in arguments_of(model):
        return model
    if not (span := group_span(table)):
        raise IncompatibleError(
            "The model takes a group, but the table has no column of up to 1,000 groups. Name one, "
            "with group= or --group."
        )
    return Grouped(model, span[0], span[-1] + 1)
