"""Optimisers over a target's flat vector."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.errors import DivergenceError
from pyrobnn.inference import muon
from pyrobnn.inference.checkpoints.folder import Checkpoint, Loop
from pyrobnn.inference.progress import progress_bar
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models import BNN, Frozen

_CHECKS = 60  # how often a run stops to look at its state
_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.0}
_ADAM |= {"amsgrad": False, "maximize": False}


def default_lr(size: int) -> float:
    """Return Adam's rate for `size` weights. Each moves by about the rate, so more need less."""
    return float(f"{min(max(0.25 / math.sqrt(size), 1e-3), 0.02):.2g}")


def default_epochs(steps_per_epoch: int, steps: int) -> int:
    """Return the epochs that make about `steps` steps, but at least 10."""
    return max(10, round(steps / steps_per_epoch))


def adam(
    parameters: Tensor,
    gradient: Callable[[int], Tensor],
    *,
    steps: int,
    lr: float,
    matrices: Sequence[muon.Matrix] | None = None,
    label: str | None = None,
    stop: Callable[[int], bool] | None = None,
    checkpoint: Checkpoint | None = None,
    carried: Mapping[str, Any] | None = None,
) -> int:
    """Minimise in place with Adam (β = 0.9, 0.99) under a cosine decay; return the steps taken.

    `gradient(step)` is evaluated at `parameters`. `stop(steps_taken)` is asked now and then.
    `carried` holds whatever else those two change, for the `checkpoint` to keep. Given `matrices`,
    those take Muon's steps from Adam's momentum, and the rest get `muon.ADAM_SHARE` of the rate.
    The kernel is `torch.optim.Adam`'s, whose bookkeeping costs as much as a small network's step.
    """
    mean, square = torch.zeros_like(parameters), torch.zeros_like(parameters)
    count, interval = parameters.new_zeros((), dtype=torch.float32), max(1, steps // _CHECKS)
    share, matrices = (1.0, ()) if matrices is None else (muon.ADAM_SHARE, matrices)
    own = {"parameters": parameters, "mean": mean, "square": square}
    loop = Loop(checkpoint and checkpoint.next("adam"), {**own, **(carried or {})})
    if loop.finished:
        return loop.done
    with progress_bar(label, steps) as advance:
        advance(loop.done)
        for step in range(loop.done + 1, steps + 1):
            slope, before = gradient(step), [parameters[where].clone() for where, _ in matrices]
            tensors: Any = [parameters], [slope], [mean], [square], [], [count.fill_(step)]
            rate = lr * (1 + math.cos(math.pi * (step - 1) / steps)) / 2
            torch._fused_adam_(*tensors, lr=share * rate, **_ADAM)
            for (where, shape), old in zip(matrices, before, strict=True):
                ahead = slope[where].lerp(mean[where], _ADAM["beta1"])  # as in Nesterov's method
                move = muon.direction(ahead.view(shape)).flatten()
                torch.sub(old, move, alpha=rate, out=parameters[where])
            if step % 32 == 0:  # keep what has no gradient out of the slow subnormal numbers
                square.clamp_min_(1e-20)
                for state in (parameters, mean):
                    state.masked_fill_(state.abs() < 1e-15, 0)
            if step % interval == 0 or step == steps:
                if not (parameters.sum() + square.max()).isfinite():
                    raise DivergenceError(
                        f"Training diverged by step {step} of {steps}, at lr={lr:g}. Lower lr, and "
                        f"check that inputs and targets are near unit scale."
                    )
                advance(interval)
                if stop is not None and stop(step):
                    loop.reached(step, finished=True)
                    return step
            loop.reached(step, finished=step == steps)
    return steps


def approach(
    target: DirectTarget,
    position: Tensor,
    batch_size: int | None,
    generator: torch.Generator,
    *,
    steps: int,
    lr: float,
) -> int:
    """Move a chain's start, (size,), towards the mode in place; return the steps taken."""
    gradients = target.gradients(position[None], batch_size, [generator]).hold_scales()
    return adam(position, lambda _: gradients()[0], steps=steps, lr=lr)


def polish(target: DirectTarget, position: Tensor, iterations: int) -> int:
    """Move `position`, (size,), to the mode by full-batch L-BFGS; return the gradients taken."""
    from scipy.optimize import minimize

    gradients = target.gradients(position[None], None, [torch.Generator()]).hold_scales()

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        position.copy_(torch.from_numpy(point))
        slope = gradients()[0].double().cpu().numpy().copy()
        value = float(gradients.potential())
        return (
            (value, slope) if math.isfinite(value + slope.sum()) else (1e300, np.zeros_like(slope))
        )

    start = position.double().cpu().numpy().copy()
    options = {"maxiter": iterations, "maxfun": 2 * iterations, "ftol": 0, "gtol": 1e-10}
    result = minimize(objective, start, jac=True, method="L-BFGS-B", options=options)
    position.copy_(torch.from_numpy(result.x))
    return int(result.nfev)


@contextmanager
def training_mode(model: BNN, on: bool = True) -> Iterator[None]:
    """Switch dropout and batch statistics on or off for a block. Frozen layers stay off."""
    modules = dict(model.network.module.named_modules())
    before = {name: module.training for name, module in modules.items()}
    frozen = model.frozen_modules()
    frozen -= {block.module for block, prior in model.plan.items() if not isinstance(prior, Frozen)}
    for name, module in modules.items():
        module.training = on and name not in frozen
    try:
        yield
    finally:
        for name, module in modules.items():
            module.training = before[name]
