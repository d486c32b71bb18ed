"""Parameter-expanded SGHMC as a Pyro kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.kernels.sghmc import SGHMCKernel
from pyrobnn.inference.targets import Target
from pyrobnn.settings import check_positive

_LEAST_SHARE = 0.1  # of the weights' friction
_EXCESS = 0.02  # the tolerated error in the factors' temperature, as in `StepSizeFinder`
_MAX_DECAY = 0.5
_LEAST_CAUTION = 0.05  # heat alone never cuts the step to less than about this share


class PXSGHMCKernel(SGHMCKernel):
    """`SGHMCKernel`'s update, with a friction of their own for the factors (Kim et al., 2025).

    The factors are the sites whose role is "expansion". An `Expanded` prior declares them, and a
    hand-written model marks them with `pyro.sample(..., infer={"role": "expansion"})`.

    Low friction lets the factors travel, but minibatch noise of variance v heats an entry by
    εv / 2γ. Whichever of `step_size` and `expansion_friction` is left out is set so that this
    adds about 2% to the factors' temperature.

    Args:
        model: The Pyro model.
        expansion_friction: The factors' γ. Left out, it is a tenth of the other sites' `friction`,
            or as much more as the measured noise needs.
        **options: As for `SGHMCKernel`.
    """

    resumable = (*SGHMCKernel.resumable, "_heat", "_factor_decay")

    def __init__(
        self, model: Callable[..., Any], *, expansion_friction: float | None = None, **options: Any
    ) -> None:
        super().__init__(model, **options)
        check_expansion_friction(expansion_friction, self.step_size, self.sgld)
        self.expansion_friction = expansion_friction

    def start(
        self, target: Target, position: Tensor, chain_seeds: Sequence[int], warmup_steps: int
    ) -> None:
        self._factors = target.has_role("expansion").to(position.device)
        if not self._factors.any():
            raise IncompatibleError(
                "PXSGHMCKernel found no site with the role 'expansion'. Give the BNN an Expanded() "
                "prior, mark a hand-written model's factors with infer={'role': 'expansion'}, or "
                "use SGHMCKernel."
            )
        self._heat = [0.0] * len(position)  # each chain's least γ / ε
        self._factor_decay = position.new_zeros(0)
        super().start(target, position, chain_seeds, warmup_steps)

    def advance(self) -> None:
        super().advance()
        step_size = self._coefficients.step_size[:, 0]
        self.stats["expansion_friction"] = self._factor_decay[:, 0] / step_size
        self.stats["expansion_temperature"] = self._kinetic_temperature(self._factors)

    def _outgrown(self) -> bool:
        """Also cool any chain that runs far too hot under a found ε, and shorten its step.

        The Hessian does not see ReLU's kinks or the cliffs beside a saturated softmax. They heat
        the factors, whose growth makes the cliffs steeper, and low friction cannot stop that.
        """
        if self.step_size is None and self.temperature > 0 and self.steps > self._warmup / 8:
            chance = 6 * math.sqrt(2 / self.position.shape[1]) + 20 / self.position.shape[1]
            ratios = (self._kinetic_temperature() / max(self.temperature, 0.1)).tolist()
            for chain, ratio in enumerate(ratios):
                if 1.2 + chance < ratio < math.inf:
                    self.momentum[chain] /= math.sqrt(ratio)
                    if self._caution[chain] > _LEAST_CAUTION:
                        self._caution[chain] *= 0.7
                        self._step_sizes[chain] *= 0.7
                        self._set_coefficients()
        return super()._outgrown()

    def _tune(self) -> None:
        if not self.sgld and (self.expansion_friction is None or self.step_size is None):
            directions = min(int(self._factors.sum()), max(self.target.num_data, 100))
            allowed = 2 * max(self.temperature, 0.1) * _EXCESS * directions
            for chain, finder in enumerate(self.finders):
                variances = finder.gradient_variances(self.position[chain])
                heat, old = float(variances[self._factors].sum()) / allowed, self._heat[chain]
                if math.isfinite(heat):  # the estimate is noisy: trust it at once only if it rose
                    self._heat[chain] = max(heat, (heat + old) / 2)
        super()._tune()

    def _set_coefficients(self) -> None:
        friction = self.expansion_friction
        if self.step_size is None and friction is not None:
            self._step_sizes = [
                min(step_size, friction / max(heat, 1e-30), _MAX_DECAY / friction)
                for step_size, heat in zip(self._step_sizes, self._heat, strict=True)
            ]
        super()._set_coefficients()

    def _decays(self, step_size: Tensor, decay: Tensor) -> Tensor:
        if self.expansion_friction is not None:
            self._factor_decay = step_size * self.expansion_friction
        elif self.sgld or self.steps < self._warmup / 8:  # the first fall heats the factors too
            self._factor_decay = decay
        else:
            needed = step_size.square() * step_size.new_tensor(self._heat)[:, None]
            self._factor_decay = needed.clamp_max(_MAX_DECAY).maximum(_LEAST_SHARE * decay)
        return self._factor_decay.where(self._factors, decay)


def check_expansion_friction(friction: float | None, step_size: float | None, sgld: bool) -> None:
    """Raise `SettingError` on a friction for the factors that makes no sampler."""
    if friction is None:
        return
    check_positive("expansion_friction", friction)
    if sgld:
        raise SettingError("SGLD has no momentum, so it takes no expansion_friction.")
    if step_size is not None and step_size * friction > 1:
        raise SettingError(
            f"step_size × expansion_friction is {step_size * friction:.3g}, but it is the share of "
            f"the momentum that a step loses, so it can be at most 1. Lower either."
        )
