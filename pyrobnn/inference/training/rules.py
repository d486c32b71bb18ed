"""Optimiser rules: how one gradient changes a flat vector of parameters."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models.sites import Values
from pyrobnn.private_torch import adam_step
from pyrobnn.settings import Settings

BETAS = 0.9, 0.99


class OptimizerRule(Settings, ABC):
    """A step for `MAP(optimizer=...)`. A subclass is a frozen dataclass that defines `update`.

    The training loop gives it a cosine decay, early stopping, checkpoints, and a lower rate if a
    rate that was left out diverges.
    """

    def first_lr(self, size: int) -> float:
        """Return the rate for `size` weights, where the user gives none."""
        return default_lr(size)

    def init(self, parameters: Tensor) -> Values:
        """Return the first `state`: the tensors that `update` keeps between steps."""
        return {}

    @abstractmethod
    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        """Take step number `step`, from 1, in place. The gradient is of a sum over all rows."""

    def for_target(self, target: DirectTarget, last_layer: str | None) -> Self:
        """Return the rule for this target's vector, if it needs to know the layers in it."""
        return self


@dataclass(frozen=True)
class Adam(OptimizerRule):
    """Adam (Kingma and Ba, 2015), with β = 0.9 and 0.99."""

    def init(self, parameters: Tensor) -> Values:
        return {"mean": torch.zeros_like(parameters), "square": torch.zeros_like(parameters)}

    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        adam_step(parameters, gradient, state["mean"], state["square"], step, lr, BETAS)
        if step % 32 == 0:  # keep what has no gradient out of the slow subnormal numbers
            state["square"].clamp_min_(1e-20)
            for tensor in (parameters, state["mean"]):
                tensor.masked_fill_(tensor.abs() < 1e-15, 0)


@dataclass(frozen=True)
class Momentum(OptimizerRule):
    """SGD with momentum 0.9, on the mean over `num_data` rows."""

    num_data: float

    def init(self, parameters: Tensor) -> Values:
        return {"velocity": torch.zeros_like(parameters)}

    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        parameters.sub_(state["velocity"].mul_(0.9).add_(gradient), alpha=lr / self.num_data)


def default_lr(size: int) -> float:
    """Return Adam's rate for `size` weights. Each moves by about the rate, so more need less."""
    return float(f"{min(max(0.25 / math.sqrt(size), 1e-3), 0.02):.2g}")
