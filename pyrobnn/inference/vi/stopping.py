"""Stopping VI by how well its posterior predicts held-out rows."""

from collections.abc import Callable

from torch import Tensor

from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.calibration.held_out import row_scores
from pyrobnn.inference.training.stopping import EarlyStopping
from pyrobnn.posterior import Posterior


class PredictiveStopping(EarlyStopping):
    """Scores `num_samples` draws on `valid`, with the same random numbers at every look."""

    def __init__(self, valid: Rows, *, num_samples: int, patience: float, **steps: int) -> None:
        super().__init__(patience, **steps)
        self._valid, self.num_samples = valid, num_samples

    def predict(self, step: int, tensors: list[Tensor], posterior: Callable[[], Posterior]) -> bool:
        """Do as `look`, with the posterior's mean negative log score as the loss."""

        def loss() -> float:
            present, total = posterior(), 0.0
            for x, y in self._valid.batches(self._valid.pass_size()):
                prediction = present.predict(x, num_samples=self.num_samples)
                total -= float(row_scores(present.model.likelihood, prediction, y).sum())
            return total / len(self._valid)

        return self.look(step, tensors, loss)
