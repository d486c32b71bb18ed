"""Tuning MCLMC in its warm-up: a scale for each coordinate, the step and the path's length."""

import math

import torch
from torch import Tensor

from pyrobnn.errors import DivergenceError
from pyrobnn.inference.mcmc.chains import Adaptation, Chains
from pyrobnn.models.sites import Values

_SCALING = 0.6  # of the warm-up
_FIRST_WINDOW, _GROWTH = 20, 1.3  # steps between changes of the scales
_MOST_CHANGE = _MOST_POOLING = 100.0  # factors on a variance
_MEMORY, _WORST = 150, 100.0  # steps, and the most that one counts, in wanted variances
_LEAST_STEP, _LEAST_CAUTION = 0.02, 1e-8
_DIVERGING = 1000.0  # an energy error, as in Stan


class WarmUp(Adaptation):
    """Keeps the settings of `dynamics.update` in the chains' state. Each chain has its own.

    - A coordinate's scale is 1 / rms(∂U), which for a normal is its conditional deviation.
    - The step ε makes the energy error's variance `energy_variance` · d. That goes as ε⁶. After the
      warm-up, ε only shrinks, at an error of over ten times that size.
    - The length is 2√d times the positions' deviation, with the wide coordinates counting most.

    A chain that is no longer finite goes back to its last draw, with half its step.
    """

    resumable = (
        "_window",
        "_sums",
        "_errors",
        "_before",
        "_change",
        "_error",
        "_safe",
        "_caution",
        "_next",
    )

    def __init__(
        self, chains: Chains, step_size: float | None, length: float | None, energy_variance: float
    ) -> None:
        super().__init__(chains)
        position, self._slices = chains.position, chains.target.hidden_units
        self._warmup, self._cycle = chains.warmup, chains.steps_per_sample
        self._step_size, self._length = step_size, length
        self._wanted, zero = energy_variance * position.shape[1], 0 * self._state["kinetic"]
        self._sums = position.new_zeros(4, *position.shape)  # a first position; of g², θ and θ²
        self._errors = torch.stack([zero, zero])
        self._before, self._change, self._error = (zero.clone() for _ in range(3))
        self._safe, self._caution = position.clone(), zero + 1
        self._window, self._next = 0, _FIRST_WINDOW
        self._ahead: Tensor | None = None
        self._state["step_size"].fill_(step_size or 1e-3)
        self._state["length"].fill_(length or 1e-2)

    def gradient(self, steps: int) -> Tensor:
        state, tunes = self._state, self._step_size is None
        # A step's error is known two calls later. After the warm-up, one in each draw is measured.
        if steps > 1 and (steps <= self._warmup or (steps - 2) % self._cycle == 0):
            self._error = self._change + state["gained"]
            if tunes and steps <= self._warmup:
                self._find_step(steps)
            elif tunes:
                self._shorten()
        if self._window >= _FIRST_WINDOW and steps in (self._next, self._warmup):
            self._end_window(steps)
        gradient, self._ahead = self._gradients() if self._ahead is None else self._ahead, None
        state["measures"] = steps < self._warmup or steps % self._cycle <= 1
        if state["measures"]:
            potential = self._gradients.potential(torch.float64)[:, None]
            self._change, self._before = potential - self._before, potential
        if steps < self._warmup:
            self._collect(gradient)
        return gradient

    def end_draw(self, steps: int) -> Values:
        self._ahead = self._gradients()  # the next step's, which proves this draw sound
        potential = self._gradients.potential()
        failed = ~(potential + (self._position + 0 * self._ahead).sum(1)).isfinite()
        if failed.any():
            self._restart(failed, steps)
            self._ahead = self._gradients()
            potential = self._gradients.potential()
        self._safe.copy_(self._position)
        error = self._error[:, 0].nan_to_num(_DIVERGING, _DIVERGING, -_DIVERGING)
        return {
            "lp": -potential,
            "step_size": self._state["step_size"][:, 0],
            "energy_error": error.to(potential),
            "diverging": (failed | (error.abs() >= _DIVERGING)).cpu(),
        }

    def outcome(self, chains: Chains) -> list[float]:
        """Return each chain's length."""
        return self._state["length"].flatten().tolist()

    def _collect(self, gradient: Tensor) -> None:
        first, gradients, moves, squares = self._sums
        if not self._window:
            self._sums.zero_()
            first.copy_(self._position)
        gradients.addcmul_(gradient, gradient)
        moves.add_(move := self._position - first)
        squares.addcmul_(move, move)
        self._window += 1

    def _find_step(self, steps: int) -> None:
        """Average error² / ε⁶, trusting most the steps whose error was near the wanted one."""
        state, is_late = self._state, steps > _SCALING * self._warmup
        ratio = (self._error.square() / self._wanted).nan_to_num(_WORST).clamp(1e-8, _WORST)
        trust, size = (-0.5 * (ratio.log() / 9).square()).exp(), state["step_size"].double()
        memory = max(_MEMORY, self._warmup / 8) if is_late else _FIRST_WINDOW
        self._errors = (1 - 1 / memory) * self._errors + torch.stack(
            [trust * ratio / size**6, trust]
        )
        best = (self._errors[1] / self._errors[0]) ** (1 / 6)
        if is_late:  # rounding errors do not shrink with the step
            best = best.maximum(_LEAST_STEP * self._caution)
        state["step_size"] = best.clamp(size / 1.5, 1.5 * size).to(state["step_size"])
        if self._length is None:
            state["length"] = state["length"].maximum(state["step_size"])

    def _shorten(self) -> None:
        """Follow a target that grows stiffer, as it does while a noise scale falls."""
        size = self._state["step_size"]
        excess = (self._error.square() / (_WORST * self._wanted)).nan_to_num(1e9)
        share = (excess ** (-1 / 12)).clamp(0.5, 1).to(size)
        least = (_LEAST_STEP * self._caution).to(size).minimum(size)
        self._state["step_size"] = (size * share).maximum(least)

    def _end_window(self, steps: int) -> None:
        if self._step_size is None and steps < self._warmup:
            self._rescale()
        self._set_length()
        following = steps + math.ceil(_GROWTH * self._window)
        self._next = following if following <= _SCALING * self._warmup else self._warmup
        self._window = 0

    def _rescale(self) -> None:
        """Set the scales from the window's gradients, and keep the step as stable as it was."""
        state, variances = self._state, self._sums[1] / self._window
        for where in self._slices:
            # Hidden units trade roles, so one that is idle now must not get a long step.
            own = variances[:, where]
            own.copy_(own.mean(1, keepdim=True).clamp(own, _MOST_POOLING * own))
        old = state["scales"].square()
        stiffness = (variances * old).mean(1, keepdim=True)
        new = (1 / variances).minimum(_MOST_CHANGE * old / stiffness)
        sound = ((new > 0) & new.isfinite()).all(1, keepdim=True)
        factor = (stiffness / (variances * new).mean(1, keepdim=True)).sqrt().where(sound, 1)
        state["scales"] = new.where(sound, old).sqrt()
        for name in ("step_size", "taken"):
            state[name] = state[name] * factor
        self._errors = torch.zeros_like(self._errors)

    def _set_length(self) -> None:
        if self._length is None:
            means, squares = self._sums[2:] / self._window
            variances = ((squares - means.square()) / self._state["scales"].square()).double()
            typical = variances.square().sum(1, keepdim=True) / variances.sum(1, keepdim=True)
            length = (variances.shape[1] * typical).sqrt().nan_to_num(0, 0)
            self._state["length"] = (2 * length).to(means).maximum(self._state["step_size"])

    def _restart(self, failed: Tensor, steps: int) -> None:
        if self._step_size is not None:
            raise DivergenceError(
                f"MCLMC diverged by step {steps}, at step_size={self._step_size:.3g}. Lower "
                f"it, or leave it out to have it found."
            )
        if self._caution.min() < _LEAST_CAUTION:
            raise DivergenceError(
                "The log posterior or its gradient is not finite, however short the step. Look for "
                "an exponential that overflows, or a logarithm, root or division that meets zero."
            )
        state, share = self._state, 1 - 0.5 * failed[:, None].to(self._position)
        self._position[failed], state["velocity"][failed] = self._safe[failed], 0
        state["step_size"], state["taken"] = state["step_size"] * share, 0 * state["taken"]
        self._caution, self._errors = self._caution * share, self._errors * ~failed[:, None]
