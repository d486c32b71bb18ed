"""The Adam steps that bring a chain near the posterior before it samples."""

from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.training.loop import train
from pyrobnn.inference.training.rules import Adam

_ATTEMPTS, _BACK_OFF = 12, 0.25

BACKED_OFF = (
    "The Adam steps before a chain overflowed, and were taken again from smaller weights at a "
    "lower rate."
)


def approach(
    target: DirectTarget,
    position: Tensor,
    batch_size: int | None,
    seed: int,
    *,
    steps: int,
    lr: float,
) -> bool:
    """Move `position`, (size,), towards the mode in place; tell whether that had to back off.

    Large inputs overflow an exponential link, at the start or after a step, so each new attempt
    has a quarter of the weights and of the rate.
    """
    start = position.clone()
    for attempt in range(_ATTEMPTS):
        share, batches = _BACK_OFF**attempt, seeds.generator(seed, "approach")
        position.copy_(share * start)
        gradients = target.gradients(position[None], batch_size, [batches]).hold_scales()
        try:
            train(position, gradients.of_one, Adam(), steps=steps, lr=share * lr)
        except DivergenceError:
            continue
        return attempt > 0
    raise DivergenceError(
        "The log posterior or its gradient is not finite, even at weights near zero. Look for a "
        "logarithm, root or division in the network or the likelihood that meets zero."
    )
