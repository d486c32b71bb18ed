"""The posterior of a Bayesian progressive network: independent columns, one for each task."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.data.rows.provenance import Provenance
from pyrobnn.models import BNN, Frozen
from pyrobnn.models.sites import Values
from pyrobnn.network import Block
from pyrobnn.network.columns import Columns
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.io import architecture
from pyrobnn.posterior.io.packing import Saved
from pyrobnn.posterior.predictions.readout import Prediction
from pyrobnn.posterior.serving.members import Member

_DRAWS_AT_ONCE = 32


class ProgressivePosterior(Posterior):
    """What `fit_progressive` returns. It predicts the latest task, and `tasks[k]` any other.

    A prediction averages sampled networks in which every column is drawn from its own posterior.
    `sample` and `weights` name the parameters `columns.K.net.NAME` and `columns.K.laterals...`.

    Attributes:
        columns: Each task's posterior over its own `Column`, lateral connections included.
    """

    form = "progressive"

    def __init__(self, columns: Sequence[Posterior]) -> None:
        self.columns, last = tuple(columns), columns[-1]
        modules: list[Any] = [column.model.network.module for column in columns]
        plan = {
            renamed(block, "", f"columns.{index}."): prior
            for index, column in enumerate(columns)
            for block, prior in column.model.plan.items()
        }
        whole = BNN(Columns(modules), Frozen(), likelihood=last.model.likelihood)
        super().__init__(whole.replace(plan=plan), last.target_shape)
        self.model.labels, self.logit_scale = last.model.labels, last.logit_scale
        known = [
            provenance for column in columns if (provenance := column.model.provenance) is not None
        ]
        if len(known) == len(columns):
            self.model.provenance = Provenance(
                tuple(exposure for provenance in known for exposure in provenance.prior),
                tuple(exposure for provenance in known for exposure in provenance.posterior),
            )
        size = sum(column.record.num_parameters for column in columns)
        self.record = replace(last.record, num_parameters=size, head=None)

    @cached_property
    def tasks(self) -> tuple["ProgressivePosterior", ...]:
        """The posterior of each task so far. Later tasks change nothing in it."""
        earlier = (ProgressivePosterior(self.columns[:n]) for n in range(1, len(self.columns)))
        return (*earlier, self)

    def draws(self, seed: int) -> Iterator[Values]:
        """Yield the random weights of one network after another, for ever.

        Each column has a stream of its own, so its draws do not depend on the columns after it.
        """
        streams = [_draws(c, seeds.derive(seed, "column", at)) for at, c in enumerate(self.columns)]
        for parts in zip(*streams, strict=True):
            values = dict(parts[-1][1])
            for index, (weights, _) in enumerate(parts):
                values |= {f"columns.{index}.{name}": weight for name, weight in weights.items()}
            yield values

    @classmethod
    def restore(cls, saved: Saved) -> Posterior:
        described = [member["network"] for member in saved.header["members"]]
        columns = architecture.columns(described, saved.one_net())
        return cls([saved.part(at, column) for at, column in enumerate(columns)])

    @property
    def parts(self) -> Sequence[Posterior]:
        return self.columns

    def count_parameters(self) -> int:
        return sum(column.count_parameters() for column in self.columns)

    def start(self, index: int) -> Values:
        return {
            f"columns.{at}.{name}": value
            for at, column in enumerate(self.columns)
            for name, value in column.start(index).items()
        }

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        draws = itertools.islice(self.draws(seed), count)
        while some := list(itertools.islice(draws, self._chunk_size())):
            yield {name: torch.stack([values[name] for values in some]) for name in some[0]}

    def draw_shape(self, num_samples: int | None) -> tuple[int, int]:
        return (1, 1) if self._is_one_network() else super().draw_shape(num_samples)

    def _predict(self, x: Inputs, probe: Probe, num_samples: int | None, seed: int) -> Prediction:
        return super()._predict(x, probe, 1 if self._is_one_network() else num_samples, seed)

    def _served(self, count: int | None, seed: int) -> list[tuple[float, Member]]:
        return super()._served(1 if self._is_one_network() else count, seed)

    def _is_one_network(self) -> bool:
        return all(column.draw_shape(None) == (1, 1) for column in self.columns)


def renamed(block: Block, old: str, new: str) -> Block:
    """Return the block as it is known once the prefix `old` of its names has become `new`."""

    def move(name: str) -> str:
        return new + name.removeprefix(old)

    return replace(
        block,
        weight=move(block.weight),
        bias=block.bias and move(block.bias),
        module=move(f"{block.module}." if block.module else "").removesuffix("."),
        aliases=tuple(map(move, block.aliases)),
    )


def _draws(column: Posterior, seed: int) -> Iterator[tuple[Values, Values]]:
    """Yield a column's weights, and the sites of its likelihood, one draw at a time."""
    of_priors = {site.name for site in column.model.sites()}
    for turn in itertools.count():
        values = column.sample(_DRAWS_AT_ONCE, seed=seeds.derive(seed, turn))
        weights = column.model.weights(values)
        noise = {n: value for n, value in values.items() if n not in of_priors and n not in weights}
        for at in range(_DRAWS_AT_ONCE):
            yield {n: w[at] for n, w in weights.items()}, {n: v[at] for n, v in noise.items()}
