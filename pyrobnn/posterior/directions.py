"""A linearised network's changes along fixed directions in weight space, by forward passes alone.

Both classes give sets of weights, and turn the outputs of those sets back into a mean and changes.
So they need no autograd, and whatever runs the sets can be exported.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pyrobnn.models import Categorical, Likelihood
from pyrobnn.models.sites import Values
from pyrobnn.network import Network

_SHORT = 7e-5  # of the weights' size


@dataclass(frozen=True)
class Nudged:
    """Finite differences: a forward pass at the network's weights, and one for each direction.

    Attributes:
        sets: The weights that differ in each pass; none in the first.
        step: The share of each direction that was taken.
    """

    sets: list[Values]
    step: float

    @classmethod
    def along(cls, network: Network, offsets: Values, short: bool = False) -> "Nudged":
        """Take `offsets` to the weights, stacked along a first axis.

        Where the changes are tiny, as on a regression's training rows, a step that crosses one
        ReLU's kink would swamp them. A `short` step seldom does, for more rounding error.
        """
        own, count = network.weights, len(next(iter(offsets.values())))
        size, reach = (
            sum(float(tensors[name].double().square().sum()) for name in offsets)
            for tensors in (own, offsets)
        )
        # This relative step balances rounding against the network's curvature.
        share = min(network.precision ** (1 / 3), _SHORT if short else 1)
        step = share * (count * (size or 1) / (reach or 1)) ** 0.5
        moved = (
            {n: own[n] + step * some[at] for n, some in offsets.items()} for at in range(count)
        )
        return cls([{}, *moved], step)

    def split(self, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the mean, (rows, ...), and the changes, (directions, rows, ...)."""
        return outputs[0], (torch.stack(list(outputs[1:])) - outputs[0]) / self.step

    def pooled(self, likelihood: Likelihood, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the mean outputs, and the mean variance of a difference of two logits."""
        mean, changes = self.split(outputs)
        logits = likelihood.logits(changes)
        centered = logits - logits.mean(-1, keepdim=True)
        return mean, centered.square().sum(-1).mean(0) * (2 / (logits.shape[-1] - 1))


@dataclass(frozen=True)
class Widened:
    """One pass, in which a final linear layer has more rows of weights below its own.

    Attributes:
        sets: That one set.
        outputs: How many of the rows are the layer's own.
    """

    sets: list[Values]
    outputs: int

    @classmethod
    def along(cls, network: Network, head: str, offsets: Values) -> "Widened":
        """Add a block of rows for each of `offsets`."""
        own, more = _matrices(network, head, offsets)
        return cls._of(network, head, own, more.flatten(0, 1))

    @classmethod
    def by_root(cls, network: Network, head: str, offsets: Values) -> "Widened":
        """Add rows whose outputs' squares sum to the variance that `Nudged.pooled` estimates."""
        own, more = _matrices(network, head, offsets)
        if (classes := len(own)) > 1:
            more = (more - more.mean(1, keepdim=True)) * (2 / (classes - 1)) ** 0.5
        root = torch.linalg.qr(more.flatten(0, 1).double() / len(more) ** 0.5, mode="r").R
        return cls._of(network, head, own, root.to(own))

    @staticmethod
    def has_root(likelihood: Likelihood, layer: nn.Module) -> bool:
        """Tell whether a layer's outputs are the logits of one label."""
        last = isinstance(likelihood, Categorical) and likelihood.class_dim == -1
        return last or bool(layer.out_features == 1)

    def split(self, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Do as `Nudged.split`, after `along`."""
        blocks = outputs[0].unflatten(-1, (-1, self.outputs)).movedim(-2, 0)
        return blocks[0], blocks[1:]

    def pooled(self, likelihood: Likelihood, outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Do as `Nudged.pooled`, after `by_root`."""
        mean, rest = outputs[0][..., : self.outputs], outputs[0][..., self.outputs :]
        return mean, rest.square().sum(-1, keepdim=self.outputs == 1)

    @classmethod
    def _of(cls, network: Network, head: str, own: Tensor, more: Tensor) -> "Widened":
        matrix, layer = torch.cat([own, more]), network.template.get_submodule(head)
        if layer.bias is None:
            return cls([{f"{head}.weight": matrix}], len(own))
        parts = matrix[:, :-1].contiguous(), matrix[:, -1].contiguous()
        return cls([dict(zip((f"{head}.weight", f"{head}.bias"), parts, strict=True))], len(own))


def _matrices(network: Network, head: str, offsets: Values) -> tuple[Tensor, Tensor]:
    """Return the layer's [W, b], and those of the offsets along a first axis."""
    own, count = network.weights, len(next(iter(offsets.values())))
    names = [name for name in (f"{head}.weight", f"{head}.bias") if name in own]
    rows = len(own[names[0]])
    more = [
        offsets.get(n, own[n].new_zeros(count, *own[n].shape)).reshape(count, rows, -1)
        for n in names
    ]
    return torch.cat([own[n].reshape(rows, -1) for n in names], 1), torch.cat(more, 2)
