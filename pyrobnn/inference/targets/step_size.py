"""A step size from the curvature of the potential and the noise in its gradient."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.inference.targets import Target
from pyrobnn.network.switches import unfused

_STIFFNESS = 1.0  # ε²λ in the stiffest direction; the dynamics are unstable from about 4
_EXCESS = 0.02  # the tolerated error in temperature, averaged over directions


class StepSizeFinder:
    """Finds the largest ε at which one chain is both stable and accurate.

    Let λ be the top eigenvalue of the Hessian H of the potential, and V the covariance of a
    batch's gradient. Stability needs ε²λ < 4 - 2εγ; we keep ε²λ ≤ 1. A direction of curvature h
    and gradient variance v runs hot by ε²(h / 4 + v / (2εγT)), so we also keep the average of that,
    from tr H and tr V, within 2%. The first rule binds for networks on full batches, and the
    second for minibatches and for models with few weights.
    """

    resumable = ("_batches", "_generator", "_direction", "_exact", "noisy", "evaluations")

    def __init__(self, target: Target, batch_size: int | None, seed: int, like: Tensor) -> None:
        self._target = target
        self._batches = target.batches(batch_size, seeds.generator(seed, "curvature batches"))
        self._generator = seeds.generator(seed, "curvature probes", device=like.device)
        self._direction: Tensor | None = None
        self._exact = self.noisy = True
        self._minibatches = batch_size is not None and batch_size < target.num_data
        self.evaluations = 0

    def top_eigenvalue(self, position: Tensor) -> float:
        """Return |λ| at `position`, (size,)."""
        return self._power_iteration(self._hessian(position)[2], position)

    def find(
        self,
        position: Tensor,
        decay: float | None,
        friction: float | None,
        temperature: float,
        falling: bool,
    ) -> float:
        """Return ε at `position`, for a fixed εγ (`decay`) or else a fixed γ (`friction`).

        While a chain is still `falling` towards the posterior, its gradients are large and noisy
        and accuracy is pointless, so heat of a tenth of the potential is let through as well.
        """
        potential, gradient, multiply = self._hessian(position)
        top = self._power_iteration(multiply, position)
        signs = torch.empty_like(position).bernoulli_(generator=self._generator) * 2 - 1
        trace = max(float(signs @ multiply(signs)), top)
        others = [
            self._gradient(position, next(self._batches)) for _ in range(3 if self.noisy else 0)
        ]
        variance = float(torch.stack([gradient, *others]).var(0).sum()) if others else 0.0
        self.noisy = self._minibatches or variance > 1e-8 * float(gradient.square().sum())
        # Beyond one direction a row, the data leave weights to the prior, where nothing heats up.
        allowed = _EXCESS * min(len(position), max(self._target.num_data, 100))
        if falling:
            allowed += 0.2 * abs(potential)
        # A cold chain would need tiny steps to stay cold; it is held to the error at T = 0.1.
        heat = variance / (2 * max(temperature, 0.1))
        if decay is not None:
            accurate = math.sqrt(allowed / (trace / 4 + heat / decay))
        else:
            assert friction is not None
            linear = heat / friction
            accurate = min(
                2 * allowed / (linear + math.sqrt(linear**2 + trace * allowed)), 0.5 / friction
            )
        return min(math.sqrt(_STIFFNESS / top), accurate)

    def gradient_variances(self, position: Tensor) -> Tensor:
        """Estimate the variance of each entry of a batch's gradient, from two batches."""
        first, second = (self._gradient(position, next(self._batches)) for _ in range(2))
        return (first - second).square() / 2

    def _power_iteration(self, multiply: Callable[[Tensor], Tensor], position: Tensor) -> float:
        fresh = torch.empty_like(position).normal_(generator=self._generator)
        direction = fresh / fresh.norm()
        if self._direction is not None:
            direction = self._direction + 0.1 * direction
        value = 0.0
        for iteration in range(12):
            direction = direction / direction.norm()
            image = multiply(direction)
            previous, value = value, _norm(image)
            if not 0 < value < math.inf:
                return 1e-12 if value == 0 else math.inf
            direction = image / value
            if iteration >= 2 and abs(value - previous) < 0.03 * value:
                break
        self._direction = direction
        return value

    def _gradient(self, position: Tensor, batch: object) -> Tensor:
        leaf = position.detach().clone().requires_grad_()
        self.evaluations += 1
        with torch.enable_grad():
            return torch.autograd.grad(self._target.potential(leaf, batch), leaf)[0]

    def _hessian(self, position: Tensor) -> tuple[float, Tensor, Callable[[Tensor], Tensor]]:
        """Return the next batch's potential, its gradient, and the product with its Hessian."""
        batch, leaf = next(self._batches), position.detach().clone().requires_grad_()
        with torch.enable_grad(), unfused(recurrent=False, transforms=True):
            potential = self._target.potential(leaf, batch)
            (gradient,) = torch.autograd.grad(potential, leaf, create_graph=True)

        def multiply(vector: Tensor) -> Tensor:
            if self._exact:
                try:
                    self.evaluations += 1
                    return torch.autograd.grad(gradient, leaf, vector, retain_graph=True)[0]
                except RuntimeError:  # some layer has no second derivative
                    self._exact = False
            step = 1e-3 * (1 + float(position.norm())) / float(vector.norm())
            return (self._gradient(position + step * vector, batch) - gradient.detach()) / step

        return potential.item(), gradient.detach(), multiply


def _norm(vector: Tensor) -> float:
    """Return the length of a vector whose squares may overflow."""
    length = float(vector.norm())
    if length < math.inf:
        return length
    largest = vector.abs().max()
    return float(largest) * float((vector / largest).norm())
