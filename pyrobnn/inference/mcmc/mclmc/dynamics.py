"""Microcanonical Langevin dynamics (Robnik, De Luca, Silverstein and Seljak, 2023).

A chain moves at unit speed, and the gradient only turns it. With e the unit vector down the
potential U in d dimensions, its velocity obeys du/dt = ‖∇U‖ (e - (e·u) u) / (d - 1), which leaves
exp(-U) stationary. Tensors are (chains, d), or (chains, 1) for a number per chain.
"""

import math

import torch
from torch import Tensor

from pyrobnn.inference.mcmc.chains import State


def start(position: Tensor) -> State:
    """Return the state of chains that have yet to take a step.

    Adaptation sets `step_size`, `length`, `scales` and `measures`. The rest is `update`'s.
    """
    one = position.new_ones(len(position), 1)
    return {
        "step_size": one.clone(),
        "length": one.clone(),
        "scales": torch.ones_like(position),
        "measures": False,
        "velocity": torch.zeros_like(position),
        "taken": 0 * one,
        "kinetic": 0 * one.double(),
        "gained": 0 * one.double(),
    }


def update(position: Tensor, gradient: Tensor, noise: Tensor, state: State) -> None:
    """Take a step in place. In the coordinates position / `scales`, it is

        kick(ε/2)  drift(ε/2)  refresh(ε)  drift(ε/2)  kick(ε/2)

    That is the order BAOAB of Leimkuhler and Matthews (2013), whose positions are nearly free of
    bias up to the limit of stability. A network's step is set by that limit, which for each
    gradient is higher than that of the authors' two-stage integrator.

    The last kick needs the next gradient, so it joins the next call's first. While `measures` is
    set, `gained` is then the kinetic energy that the finished step gained.
    """
    velocity, scaled, size = state["velocity"], gradient * state["scales"], state["step_size"]
    slope = torch.linalg.vector_norm(scaled, dim=1, keepdim=True).clamp_min_(1e-30)
    downhill, rate = scaled.div_(-slope), slope.div_(2 * (position.shape[1] - 1))
    cosine, delta = (velocity * downhill).sum(1, keepdim=True), rate * (state["taken"] + size)
    if state["measures"]:
        deltas = torch.stack([rate * state["taken"], delta])
        closing, both = kinetic_energy(cosine, deltas, position.shape[1])
        state["gained"], state["kinetic"] = state["kinetic"] + closing, both - closing
    kick(velocity, downhill, cosine, delta)
    before = velocity.clone()
    refresh(velocity, noise, size / state["length"])
    position.addcmul_(before.add_(velocity).mul_(size), state["scales"], value=0.5)
    state["taken"] = size


def kick(velocity: Tensor, downhill: Tensor, cosine: Tensor, delta: Tensor) -> None:
    """Turn `velocity` in place, for δ = time · ‖∇U‖ / (d - 1).

    With c = e·u and ζ = exp(-δ), the exact solution is u ∝ 2ζ u + (1 - ζ)(1 + ζ + c(1 - ζ)) e.
    """
    lost = torch.expm1(-delta)  # ζ - 1
    along = torch.addcmul(lost, cosine, lost, value=-1).add_(2).mul_(lost)
    velocity.addcmul_(velocity, lost).addcmul_(downhill, along, value=-0.5)
    _normalize(velocity)


def kinetic_energy(cosine: Tensor, delta: Tensor, size: int) -> Tensor:
    """Return what a `kick` gains, (d - 1) log(cosh δ + c sinh δ), in float64."""
    delta, cosine = delta.double(), cosine.double().clamp(-1, 1)
    return (size - 1) * (delta + ((1 - cosine) / 2 * (-2 * delta).expm1()).log1p())


def refresh(velocity: Tensor, noise: Tensor, share: Tensor) -> None:
    """Blur `velocity` in place, so that it keeps a correlation of about exp(-share)."""
    size = (2 * share).clamp_max_(40).expm1_().sqrt_()
    velocity.addcmul_(noise, size, value=1 / math.sqrt(velocity.shape[1]))
    _normalize(velocity)


def _normalize(velocity: Tensor) -> None:
    velocity.div_(torch.linalg.vector_norm(velocity, dim=1, keepdim=True).clamp_min_(1e-30))
