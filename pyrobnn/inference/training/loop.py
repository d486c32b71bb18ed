"""The training loop, over any optimiser rule, and a last polish by L-BFGS."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.errors import DivergenceError
from pyrobnn.inference.runtime.checkpoints.folder import Checkpoint, Loop
from pyrobnn.inference.runtime.progress import progress_bar
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.training.rules import OptimizerRule
from pyrobnn.models import BNN, Frozen

_CHECKS = 60  # how often a run stops to look at its state


def default_epochs(steps_per_epoch: int, steps: int) -> int:
    """Return the epochs that make about `steps` steps, but at least 10."""
    return max(10, round(steps / steps_per_epoch))


def train(
    parameters: Tensor,
    gradient: Callable[[int], Tensor],
    rule: OptimizerRule,
    *,
    steps: int,
    lr: float,
    look: Callable[[int], bool] | None = None,
    constant_for: int | None = None,
    label: str | None = None,
    checkpoint: Checkpoint | None = None,
    state: Mapping[str, Any] | None = None,
) -> int:
    """Minimise in place; return the steps taken.

    Args:
        gradient: Returns the gradient at `parameters` for a step, which counts from 1.
        lr: The first rate, which falls along a cosine.
        look: Is told the steps taken, about 60 times in all, and says whether to stop.
        constant_for: Keep the rate constant, and look and save after each run of so many steps.
        state: Whatever else `gradient` and `look` change, for the `checkpoint` to keep.
    """
    moments = rule.init(parameters)
    round_steps, interval = constant_for or 1, constant_for or max(1, steps // _CHECKS)
    # A rule may replace its tensors, so the checkpoint gets a view of the dict.
    loop = Loop(checkpoint, ChainMap(moments, {"parameters": parameters, **(state or {})}))
    if loop.finished:
        return loop.done * round_steps
    with progress_bar(label, steps) as advance:
        advance(loop.done * round_steps)
        for step in range(loop.done * round_steps + 1, steps + 1):
            share = 1 if constant_for else (1 + math.cos(math.pi * (step - 1) / steps)) / 2
            rule.update(parameters, gradient(step), moments, step, lr * share)
            stops = step == steps
            if step % interval == 0 or stops:
                if not sum(t.abs().max() for t in (parameters, *moments.values())) < math.inf:
                    raise DivergenceError(
                        f"Training diverged by step {step} of {steps}, at lr={lr:g}. Lower lr, or "
                        f"leave it out."
                    )
                advance(interval)
                stops |= look is not None and look(step)
            if step % round_steps == 0:
                loop.reached(step // round_steps, finished=stops)
            if stops:
                break
    return step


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
