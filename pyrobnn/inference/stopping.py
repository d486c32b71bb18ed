"""Early stopping on held-out rows: for VI by its predictions, and for MAP by its one network."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyrobnn.data.rows import Rows
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.one_network import score_weights
from pyrobnn.inference.optimize import training_mode
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import Values


class EarlyStopping:
    """Keeps the parameters whose posterior predicts `valid` best.

    Every look uses the same random numbers, so that looks differ by the parameters alone.

    Args:
        valid: The held-out rows.
        first: The step of the first look. Before it, the KL term does not have its full weight.
        last: The last step, which is always looked at.
        spacing: The least number of steps between other looks.
        patience: How many steps without a better score end the run.
        num_samples: The draws behind each score.

    Attributes:
        best: Copies of the best parameters so far.
        best_loss: Their mean negative log score.
        best_step: When they were seen.
        next_step: When the next look is due.
    """

    resumable = ("best", "best_loss", "best_step", "next_step")

    def __init__(
        self, valid: Rows, *, first: int, last: int, spacing: int, patience: float, num_samples: int
    ) -> None:
        self._valid, self._last, self._spacing = valid, last, spacing
        self._patience, self.num_samples = patience, num_samples
        self.best: list[Tensor] = []
        self.best_loss, self.best_step, self.next_step = math.inf, 0, first

    def look(
        self, step: int, parameters: Sequence[Tensor], posterior: Callable[[], Posterior]
    ) -> bool:
        """Score the present state if a look is due, and tell whether to stop."""
        if step < min(self.next_step, self._last):
            return False
        self.next_step = step + self._spacing
        found, total = posterior(), 0.0
        for x, y in self._valid.batches(self._valid.pass_size()):
            total -= float(found.predict(x, num_samples=self.num_samples).log_prob(y).sum())
        if (loss := total / len(self._valid)) < self.best_loss:
            self.best_loss, self.best_step = loss, step
            self.best = [parameter.detach().clone() for parameter in parameters]
        return step - self.best_step >= self._patience

    @torch.no_grad()
    def restore(self, parameters: Sequence[Tensor]) -> None:
        """Put the best state back into `parameters`."""
        if not self.best:
            raise DivergenceError("The held-out loss was never finite. Lower lr.")
        for parameter, best in zip(parameters, self.best, strict=True):
            parameter.copy_(best)


class BestNetwork:
    """Keeps the best state on held-out rows, and says when to give up on a better one."""

    resumable = ("_best", "best_step", "own", "_position", "_buffers")

    def __init__(self, target: DirectTarget, rows: Rows, batch_size: int, patient: bool) -> None:
        self._target, self._rows = target, rows
        self._batch_size, self._patient = batch_size, patient
        self._best, self.best_step = math.inf, 0
        self.own: Values = {}
        self._position, self._buffers = torch.empty(0), list[Tensor]()

    def look(self, position: Tensor, step: int, steps: int) -> bool:
        model = self._target.model
        with training_mode(model, False):
            weights = model.weights(self._target.constrain(position))
            loss, own = score_weights(model, weights, self._rows, self._batch_size)
        if loss < self._best:
            self._best, self.best_step, self.own = loss, step, own
            self._position = position.clone()
            self._buffers = [buffer.clone() for buffer in model.network.module.buffers()]
        return not self._patient and step - self.best_step > 0.4 * steps

    def restore(self) -> Values:
        if not self.best_step:
            raise DivergenceError("The held-out loss was never finite. Lower lr.")
        for buffer, best in zip(
            self._target.model.network.module.buffers(), self._buffers, strict=True
        ):
            buffer.copy_(best)
        return self._target.constrain(self._position)
