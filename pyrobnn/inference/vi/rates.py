"""A rate of their own for a guide's standard deviations.

Adam moves a number by at most its rate a step. At a rate that suits the means of a large network,
a log scale travels about two nats in a whole run, and so ends near wherever it started.
The faster rate waits until the means have learned something. Noise that grows before then drowns
their signal, and low-rank factors stay at zero for good.
"""

from dataclasses import dataclass

from torch import Tensor

from pyrobnn.inference.training.rules import Adam
from pyrobnn.inference.vi.elbo import MeanFieldELBO
from pyrobnn.models.sites import Values

_TRAVEL, _FASTEST = 200.0, 0.1  # the rate times the steps; minibatch noise wastes most of it
_WAIT = 0.3  # of the steps


def scale_speedup(lr: float, steps: int) -> float:
    """Return the factor on `lr` at which log scales forget their start within `steps`."""
    return max(1.0, min(_TRAVEL / steps, _FASTEST) / lr)


@dataclass(frozen=True)
class ScalesFaster(Adam):
    """Adam on a loss's `parameters`, with its log scales at `speedup` times the rate."""

    elbo: MeanFieldELBO
    steps: int

    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        start = len(self.elbo.loc)
        factors = 1, self.elbo.speedup if step > _WAIT * self.steps else 1, 1
        ends = 0, start, start + len(self.elbo.log_scale), len(parameters)
        for part, factor in zip(map(slice, ends, ends[1:]), factors, strict=True):
            if part.stop > part.start:
                moments = {name: moment[part] for name, moment in state.items()}
                super().update(parameters[part], gradient[part], moments, step, lr * factor)
