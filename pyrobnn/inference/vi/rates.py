"""A rate of their own for a guide's standard deviations.

Adam moves a number by at most its rate a step. At a rate that suits the means of a large network,
a log scale travels about two nats in a whole run, and so ends near wherever it started.
At a faster rate, noise would drown the signal before the means had learned anything, and low-rank
factors would stay at zero for good. So a run also starts cold, and warms up to its temperature.
"""

from dataclasses import dataclass

from torch import Tensor

from pyrobnn.inference.training.rules import Adam
from pyrobnn.inference.vi.elbo import MeanFieldELBO
from pyrobnn.models.sites import Values

_TRAVEL, _FASTEST = 200.0, 0.1  # the rate times the steps; minibatch noise wastes most of it
COLDEST, _WARMING = 0.02, 0.4  # shares of the temperature, and of the steps


def scale_speedup(lr: float, steps: int) -> float:
    """Return the factor on `lr` at which log scales forget their start within `steps`."""
    return max(1.0, min(_TRAVEL / steps, _FASTEST) / lr)


def warmth(coldest: float, progress: float) -> float:
    """Return the factor on the temperature, which rises geometrically from `coldest` to 1."""
    return coldest ** max(0.0, 1 - progress / _WARMING)


@dataclass(frozen=True)
class ScalesFaster(Adam):
    """Adam on a loss's `parameters`, with its log scales at `speedup` times the rate."""

    elbo: MeanFieldELBO

    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        start = len(self.elbo.loc)
        factors = 1, self.elbo.speedup, 1
        ends = 0, start, start + len(self.elbo.log_scale), len(parameters)
        for part, factor in zip(map(slice, ends, ends[1:]), factors, strict=True):
            if part.stop > part.start:
                moments = {name: moment[part] for name, moment in state.items()}
                super().update(parameters[part], gradient[part], moments, step, lr * factor)
