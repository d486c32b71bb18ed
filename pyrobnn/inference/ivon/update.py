"""IVON's step on a flat vector, which the method and the optimiser share.

It fits N(m, σ²) with σ² = T / (N (h + δ)). With ĝ the gradient of the mean loss at a draw θ:

    ĥ = ĝ (θ - m) / σ²
    g ← β₁ g + (1 - β₁) ĝ
    h ← β₂ h + (1 - β₂) ĥ + ½ (1 - β₂)² (h - ĥ)² / (h + δ)
    m ← m - lr (h₀ + δ) (g / (1 - β₁ᵗ) + δ (m - m₀)) / (h + δ)

Where the rate is left out, each weight has its own, such that its step is as long as under Adam.
That has the same fixed point. docs/ivon.md gives the reasons, and the other defaults.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.inference.training.rules import default_lr
from pyrobnn.models.sites import Values

_MOMENTUM, _MEMORY = 0.9, 0.99
_FIRST_STEPS, _USUAL_BATCH = 10, 32
_FIRST_SPREAD = 0.1  # at most, as a share of the weights' own size


@dataclass(frozen=True, kw_only=True)
class Update:
    """The settings of a run. Those at `None` are taken from the first gradients or its length.

    Attributes:
        decay: δ, the prior's precision over N; a number, or one for each entry.
        center: The prior's mean m₀.
        size: How many weights the whole run has, of which this vector may be a part.
        hessian: h₀.
    """

    num_data: float
    num_steps: int
    temperature: float
    decay: Tensor | float
    size: int
    seed: int
    center: Tensor | None = None
    hessian: float | None = None
    beta2: float | None = None

    def init(self, mean: Tensor) -> Values:
        """Return the first state, which takes `mean` over. Its first draw is the mean itself."""
        state = {
            name: torch.zeros_like(mean) for name in ("momentum", "hessian", "noise", "square")
        }
        weights = self.num_data / self.temperature * (mean.square().mean() + 1e-4)
        floor = 1 / (weights * _FIRST_SPREAD**2)
        state["hessian"] += floor if self.hessian is None else self.hessian
        return state | {"mean": mean, "floor": floor, "first": mean.new_zeros(())}

    def scale(self, state: Values) -> Tensor:
        """Return σ."""
        return (state["hessian"] + self.decay).mul_(self.num_data / self.temperature).rsqrt_()

    def draw(self, state: Values, step: int) -> Tensor:
        """Return θ for the step after `step`. Every rank draws the same."""
        generator = seeds.generator(self.seed, "noise", step, device=state["mean"].device)
        noise = state["noise"].normal_(generator=generator)
        return self.scale(state).mul_(noise).add_(state["mean"])

    def step(self, state: Values, gradient: Tensor, step: int, lr: float, own_lr: bool) -> None:
        """Take step number `step`, from 1. With `own_lr`, `lr` multiplies a rate set here."""
        mean, hessian = state["mean"], state["hessian"]
        first: Tensor | float = self.hessian or state["first"]
        if self.hessian is None and step <= _FIRST_STEPS:
            estimate = (_USUAL_BATCH * gradient.square().mean()).maximum(state["floor"])
            hessian.fill_(state["first"].lerp_(estimate, 1 / step))
        else:
            self._learn_hessian(state, gradient)
        state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        pull = (mean if self.center is None else mean - self.center) * self.decay
        move = pull.add(state["momentum"], alpha=1 / (1 - _MOMENTUM**step))
        if own_lr:
            state["square"].lerp_(pull.add_(gradient).square_(), max(1 / step, 1 - _MEMORY))
            mean.addcdiv_(
                move, state["square"].sqrt().add_(1e-12), value=-lr * default_lr(self.size)
            )
        else:
            mean.addcdiv_(move.mul_(first + self.decay), hessian + self.decay, value=-lr)

    def _learn_hessian(self, state: Values, gradient: Tensor) -> None:
        """Use that the new h + δ is (h + δ)(1 + r + r² / 2), with r = (1 - β₂)(ĥ - h) / (h + δ)."""
        epochs = self.num_steps * _USUAL_BATCH / self.num_data
        forgotten = min(max(2 * math.sqrt(epochs), 3), 20) / self.num_steps
        share = 1 - self.beta2 if self.beta2 else min(forgotten, 0.05)
        hessian = state["hessian"]
        total = hessian + self.decay
        estimate = (total * (self.num_data / self.temperature)).sqrt_().mul_(state["noise"])
        change = estimate.mul_(gradient).sub_(hessian).mul_(share)
        hessian.add_(change).addcdiv_(change.square_(), total, value=0.5)
