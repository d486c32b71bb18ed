"""One step of stochastic-gradient Hamiltonian dynamics (Chen, Fox and Guestrin, 2014)."""

import math
from typing import Literal, NamedTuple, TypeAlias

from torch import Tensor

from pyrobnn.inference.mcmc.chains import State

Schedule: TypeAlias = Literal["constant", "cyclical"]


class Dynamics(NamedTuple):
    """The settings of `SGHMC` that shape a step."""

    step_size: float | None
    friction: float | None
    temperature: float
    schedule: Schedule
    sgld: bool


def coefficients(step_size: Tensor, decay: Tensor, temperature: float) -> State:
    """Complete ε and εγ, broadcastable to (chains, size), with the noise's scale sqrt(2εγT)."""
    return {"step_size": step_size, "decay": decay, "noise_scale": (2 * temperature * decay).sqrt()}


def update(position: Tensor, gradient: Tensor, noise: Tensor, state: State) -> None:
    """Advance the position and the state's momentum in place.

        r ← (1 - εγ) r - ε ∇U(θ) + sqrt(2εγT) ξ
        θ ← θ + ε r                                 (with the new r)

    The mass is 1, and the stationary density is about exp(-U / T). At εγ = 1 this is SGLD with
    step ε². The state has the `coefficients`, and a schedule's factors on ε and on εγ.
    """
    momentum, step_size = state["momentum"], state["step_size"]
    momentum.addcmul_(momentum, state["decay"], value=-state["decay_factor"])
    momentum.addcmul_(gradient, step_size, value=-state["step_factor"])
    momentum.addcmul_(noise, state["noise_scale"], value=math.sqrt(state["decay_factor"]))
    position.addcmul_(momentum, step_size, value=state["step_factor"])
