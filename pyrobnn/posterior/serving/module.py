"""What `Posterior.to_module` returns."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.posterior.serving.members import Member


class ServedPosterior(nn.Module):
    """A posterior's summaries as a function of the network's own arguments.

    `forward` returns a dict of "mean", "std" and "epistemic_std", or of "probs", "entropy" and
    "mutual_information", shaped as in `predict`. It changes no state, so threads may share it.

    Attributes:
        passes: How many times the network runs.
        error: The relative standard error that fixed draws leave in the epistemic spread. It is 0
            if the module computes what `predict` does.
        gaps: If `to_module` got inputs, each result's largest difference from `predict` there.
    """

    def __init__(self, members: Sequence[tuple[float, Member]], class_dim: int) -> None:
        super().__init__()
        self._shares, self._class_dim = [share for share, _ in members], class_dim
        self.members = nn.ModuleList(member for _, member in members)
        self._dtype = members[0][1].nodes.dtype
        self.passes = sum(len(member.networks) for _, member in members)
        self.error = math.hypot(*(share * member.error for share, member in members))
        self.gaps: dict[str, float] | None = None
        self.eval()

    def train(self, mode: bool = True) -> "ServedPosterior":
        """Stay in evaluation mode, in which the posterior is defined."""
        return super().train(False)

    def forward(self, *args: Tensor, **kwargs: Tensor) -> dict[str, Tensor]:
        if args and kwargs:
            raise TypeError("Pass the inputs as the fit had them: all by position, or all by name.")
        x: Any = {name: self._cast(part) for name, part in kwargs.items()} or tuple(
            map(self._cast, args)
        )
        parts = [member(x[0] if len(args) == 1 else x) for member in self.members]
        first, second, *rest = (
            parts[0] if len(parts) == 1 else map(self._average, zip(*parts, strict=True))
        )
        if not rest:
            total = -torch.special.xlogy(first, first).sum(-1)
            information, probs = (total - second).clamp_min(0), first.movedim(-1, self._class_dim)
            return {"probs": probs, "entropy": total, "mutual_information": information}
        if len(parts) > 1:
            second = second + self._average([(part[0] - first).square() for part in parts])
        return {"mean": first, "std": (second + rest[0]).sqrt(), "epistemic_std": second.sqrt()}

    def _cast(self, part: Tensor) -> Tensor:
        return part.to(self._dtype) if part.is_floating_point() else part

    def _average(self, values: Sequence[Tensor]) -> Any:
        return sum(share * value for share, value in zip(self._shares, values, strict=True))
