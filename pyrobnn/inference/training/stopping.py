"""Early stopping on held-out rows."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pyrobnn.errors import DivergenceError


class EarlyStopping:
    """Keeps the best values of some tensors, and says when to give up on better ones.

    Args:
        patience: How many steps without a better loss end the run.
        first: The step of the first look.
        last: The last step, which is always looked at.
        spacing: The least number of steps between other looks.

    Attributes:
        best_step: When the best values were seen.
    """

    resumable = ("_best", "_best_loss", "best_step", "_next_step")

    def __init__(self, patience: float, *, first: int = 0, last: int = 0, spacing: int = 0) -> None:
        self._patience, self._last, self._spacing = patience, last, spacing
        self._best: list[Tensor] = []
        self._best_loss, self.best_step, self._next_step = math.inf, 0, first

    def look(self, step: int, tensors: Iterable[Tensor], loss: Callable[[], float]) -> bool:
        """Take the held-out `loss` if a look is due, and tell whether to stop."""
        if step < min(self._next_step, self._last):
            return False
        self._next_step = step + self._spacing
        if (value := loss()) < self._best_loss:
            self._best_loss, self.best_step = value, step
            self._best = [tensor.detach().clone() for tensor in tensors]
        return step - self.best_step >= self._patience

    @torch.no_grad()
    def restore(self, tensors: Iterable[Tensor]) -> None:
        """Put the best values back."""
        if not self._best:
            raise DivergenceError("The held-out loss was never finite. Lower lr.")
        for tensor, best in zip(tensors, self._best, strict=True):
            tensor.copy_(best)
