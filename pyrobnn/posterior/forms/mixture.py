"""Mixtures of posteriors, and the equal one of an ensemble."""

import copy
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.data.rows.rows import Rows
from pyrobnn.models.sites import Values
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.base import DEFAULT_DRAWS, Posterior
from pyrobnn.posterior.io.packing import Saved
from pyrobnn.posterior.predictions.blend import deal
from pyrobnn.posterior.predictions.readout import Prediction
from pyrobnn.posterior.serving.members import Member
from pyrobnn.posterior.tokens import DRAWS, Drawn
from pyrobnn.settings import Count, check

Turns: TypeAlias = tuple[list[tuple[Posterior, int, int]], Tensor]


class Mixture(Posterior):
    """A posterior each of whose draws comes from one of its `parts`."""

    def weights(self, n: int, *, seed: int = 0) -> list[Values]:
        check("n", n, Count)
        turns, owners = self._turns(n, seed)
        drawn = [
            iter(member.weights(count, seed=member_seed)) for member, count, member_seed in turns
        ]
        return [next(drawn[owner]) for owner in owners.tolist()]

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        turns, owners = self._turns(count, seed)
        drawn = [member.sample(n, seed=member_seed) for member, n, member_seed in turns]
        yield {name: deal([values[name] for values in drawn], owners) for name in drawn[0]}

    def networks(self, count: int | None, seed: int) -> list[Drawn]:
        turns = self._turns(count := max(count or DRAWS, len(self.parts)), seed)[0]
        even = isinstance(self, MixturePosterior)
        return [
            draw._replace(share=draw.share * (1 / len(turns) if even else some / count))
            for member, some, member_seed in turns
            for draw in member.networks(some, member_seed)
        ]

    def count_parameters(self) -> int:
        return sum(part.count_parameters() for part in self.parts)

    @abstractmethod
    def _turns(self, count: int, seed: int) -> Turns:
        """Share out draws: each member that gets any, with its count and seed, and their order."""


class MixturePosterior(Mixture):
    """The average of an ensemble's members. Draws go round the members in turn.

    Attributes:
        members: Posteriors of one form, each with its own buffers and `Point()` weights. They
            work in the network's units, without `preprocessing`.
    """

    form = "mixture"

    def __init__(self, members: Sequence[Posterior]) -> None:
        super().__init__(members[0].model, members[0].target_shape)
        self.members = list(members)

    @property
    def parts(self) -> Sequence[Posterior]:
        return self.members

    @classmethod
    def restore(cls, saved: Saved) -> Posterior:
        return cls([saved.part(at, saved.one_net()) for at in range(len(saved.header["members"]))])

    def start(self, index: int) -> Values:
        return self.members[index % len(self.members)].start(index // len(self.members))

    def draw_shape(self, num_samples: int | None) -> tuple[int, int]:
        size = len(self.members)
        chains, draws = self.members[0].draw_shape(-(-(num_samples or DEFAULT_DRAWS) // size))
        return 1, chains * draws * size

    def _served(self, count: int | None, seed: int) -> list[tuple[float, Member]]:
        size, served = len(self.members), []
        for index, member in enumerate(self.members):
            each = count and -(-count // size)
            for share, part in member._served(each, seeds.derive(seed, "member", index)):
                part.in_units_of(self)
                served.append((share / size, part))
        return served

    def _taking_in(self, rows: Rows, seed: int) -> Self:
        other = copy.copy(self)
        other.members = [member._taking_in(rows, seed) for member in self.members]
        return other

    def _predict(self, x: Inputs, probe: Probe, num_samples: int | None, seed: int) -> Prediction:
        share = None if num_samples is None else -(-num_samples // len(self.members))
        parts: list[Any] = [
            member._predict(x, probe, share, seeds.derive(seed, "member", index))
            for index, member in enumerate(self.members)
        ]
        return type(parts[0]).mix(parts)

    def _outputs(self, x: Inputs, probe: Probe, count: int, seed: int) -> tuple[Tensor, Values]:
        turns, owners = self._turns(count, seed)
        parts = [member._outputs(x, probe, n, drawn) for member, n, drawn in turns]
        values = {name: deal([drawn[name] for _, drawn in parts], owners) for name in parts[0][1]}
        return deal([outputs for outputs, _ in parts], owners), values

    def _turns(self, count: int, seed: int) -> Turns:
        size, turns = len(self.members), []
        for turn in range(min(count, size)):
            index, share = (seed + turn) % size, len(range(turn, count, size))
            turns.append((self.members[index], share, seeds.derive(seed, "member", index)))
        return turns, torch.arange(count) % size
