"""An equal mixture of posteriors."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs import Inputs
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.base import DEFAULT_DRAWS, Posterior, Prediction, Values


class MixturePosterior(Posterior):
    """The average of an ensemble's members. Draws go round the members in turn.

    Attributes:
        members: Posteriors of one form, each with its own buffers and `Point()` weights. They
            work in the network's units, without `preprocessing`.
    """

    form = "mixture"

    def __init__(self, members: Sequence[Posterior]) -> None:
        super().__init__(members[0].model, members[0].target_shape)
        self.members = list(members)

    def weights(self, n: int, *, seed: int = 0) -> list[Values]:
        drawn = [member.weights(share, seed=own) for member, share, own in self._shares(n, seed)]
        return [drawn[at % len(self.members)][at // len(self.members)] for at in range(n)]

    def state(self) -> tuple[dict[str, Any], Values]:
        return {}, {}

    def start(self, index: int) -> Values:
        return self.members[index % len(self.members)].start(index // len(self.members))

    def _chunks(self, count: int, seed: int) -> Iterator[Values]:
        drawn = [member.sample(share, seed=own) for member, share, own in self._shares(count, seed)]
        yield {name: _interleave([values[name] for values in drawn]) for name in drawn[0]}

    def _draw_shape(self, num_samples: int | None) -> tuple[int, int]:
        size = len(self.members)
        chains, draws = self.members[0]._draw_shape(-(-(num_samples or DEFAULT_DRAWS) // size))
        return 1, chains * draws * size

    def _predict(self, x: Inputs, found: Probe, num_samples: int | None, seed: int) -> Prediction:
        share = None if num_samples is None else -(-num_samples // len(self.members))
        parts: list[Any] = [
            member._predict(x, found, share, seeds.derive(seed, "member", index))
            for index, member in enumerate(self.members)
        ]
        return type(parts[0]).mix(parts)

    def _outputs(self, x: Inputs, found: Probe, count: int, seed: int) -> tuple[Tensor, Values]:
        parts = [member._outputs(x, found, n, own) for member, n, own in self._shares(count, seed)]
        values = {name: _interleave([own[name] for _, own in parts]) for name in parts[0][1]}
        return _interleave([outputs for outputs, _ in parts]), values

    def _shares(self, count: int, seed: int) -> Iterator[tuple[Posterior, int, int]]:
        """Yield the members that get any of `count` draws, with their share and their seed."""
        size = len(self.members)
        for turn in range(min(count, size)):
            index, share = (seed + turn) % size, len(range(turn, count, size))
            yield self.members[index], share, seeds.derive(seed, "member", index)


def _interleave(parts: list[Tensor]) -> Tensor:
    joined = torch.cat(parts)
    merged, start = torch.empty_like(joined), 0
    for index, part in enumerate(parts):
        merged[index :: len(parts)] = joined[start : start + len(part)]
        start += len(part)
    return merged
