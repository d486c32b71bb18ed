"""Parameter-expanded SGHMC (Kim et al., 2025), whose factors have a friction of their own."""

import math
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.mcmc.chains import Adaptation, Chains
from pyrobnn.inference.mcmc.sghmc.adaptation import Outcome, StepSizeAdaptation
from pyrobnn.inference.mcmc.sghmc.dynamics import Dynamics
from pyrobnn.inference.mcmc.sghmc.method import SGHMC
from pyrobnn.models import BNN
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Record
from pyrobnn.settings import Positive

_LEAST_SHARE = 0.1  # of the weights' friction
_EXCESS = 0.02  # the tolerated error in the factors' temperature, as in `StepSizeFinder`
_MAX_DECAY = 0.5
_LEAST_CAUTION = 0.05  # heat alone never cuts the step to less than about this share


@dataclass(frozen=True, kw_only=True)
class PXSGHMC(SGHMC):
    """`SGHMC` on a model with an `Expanded` prior, whose factors get less friction.

    It takes all of `SGHMC`'s settings. The draws hold merged weights.

    Attributes:
        expansion_friction: The factors' γ. Left out, it is a tenth of `friction`, or as much more
            as keeps minibatch noise from heating them.
    """

    expansion_friction: Positive | None = None
    name = "px-sghmc"

    @property
    def default_prior(self) -> Mapping[str, Any]:
        return {"type": "Expanded"}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_friction("expansion_friction", self.expansion_friction)

    def check(self, model: BNN) -> None:
        super().check(model)
        sites = model.program.variables.values() if isinstance(model, PyroModel) else model.sites()
        if not any(site.role == "expansion" for site in sites):
            raise IncompatibleError(
                "PXSGHMC needs an Expanded prior, and no layer of this model is expanded; "
                "print(model) shows what each has. Use BNN(net, Expanded(), ...), or SGHMC()."
            )

    def _adaptation(self, chains: Chains, given: Dynamics) -> Adaptation:
        return ExpandedAdaptation(chains, given, self.expansion_friction)

    def _amend(self, record: Record, stats: Values, outcomes: list[Outcome]) -> Record:
        record = super()._amend(record, stats, outcomes)
        if self.expansion_friction is not None or self.sgld:
            return record
        frictions = stats["expansion_friction"][:, -1].tolist()
        record = record.with_settings(expansion_friction=statistics.median(frictions))
        return record.noting(expansion_friction=frictions)

    def _warnings(self, stats: Values, stuck: bool, step_size: float) -> list[str]:
        warnings = super()._warnings(stats, stuck, step_size)
        kinetic = stats["expansion_temperature"]
        if kinetic.numel() >= 20 and kinetic.mean() > 2 * max(self.temperature, 0.1):
            warnings.append(
                f"The factors ran at a kinetic temperature of {kinetic.mean():.3g}, not "
                f"{self.temperature:g}. Raise expansion_friction, or leave it out."
            )
        return warnings


class ExpandedAdaptation(StepSizeAdaptation):
    """Gives the sites whose role is "expansion" the γ `friction`, or finds one for them.

    Low friction lets the factors travel, but minibatch noise of variance v heats an entry by
    εv / 2γ. Whichever of ε and that γ is left out is set so that this adds about 2% to the
    factors' temperature.
    """

    resumable = (*StepSizeAdaptation.resumable, "_heat", "_factor_decay")

    def __init__(self, chains: Chains, dynamics: Dynamics, friction: float | None) -> None:
        super().__init__(chains, dynamics)
        self._factors = chains.target.has_role("expansion").to(chains.position.device)
        if not self._factors.any():
            raise IncompatibleError(
                "PXSGHMCKernel found no site with the role 'expansion'. Give the BNN an Expanded() "
                "prior, mark a hand-written model's factors with infer={'role': 'expansion'}, or "
                "use SGHMCKernel."
            )
        self._friction, self._factor_decay = friction, chains.position.new_zeros(0)
        self._heat = [0.0] * len(chains.position)  # each chain's least γ / ε

    def end_draw(self, steps: int) -> Values:
        return super().end_draw(steps) | {
            "expansion_friction": self._factor_decay[:, 0] / self._state["step_size"][:, 0],
            "expansion_temperature": self._kinetic_temperature(self._factors),
        }

    def _needs_tuning(self) -> bool:
        """Also cool any chain that runs far too hot under an adapted ε, and shorten its step.

        The Hessian does not see ReLU's kinks or the cliffs beside a saturated softmax. They heat
        the factors, whose growth makes the cliffs steeper, and low friction cannot stop that.
        """
        temperature, size = self._given.temperature, self._position.shape[1]
        if self._adapts and temperature > 0 and self._steps > self._warmup / 8:
            chance = 6 * math.sqrt(2 / size) + 20 / size
            ratios = (self._kinetic_temperature() / max(temperature, 0.1)).tolist()
            for chain, ratio in enumerate(ratios):
                if 1.2 + chance < ratio < math.inf:
                    self._state["momentum"][chain] /= math.sqrt(ratio)
                    if self._caution[chain] > _LEAST_CAUTION:
                        self._caution[chain] *= 0.7
                        self._step_sizes[chain] *= 0.7
                        self._set_coefficients()
        return super()._needs_tuning()

    def _tune(self) -> None:
        if not self._given.sgld and (self._friction is None or self._adapts):
            directions = min(int(self._factors.sum()), max(self._target.num_data, 100))
            allowed = 2 * max(self._given.temperature, 0.1) * _EXCESS * directions
            for chain, finder in enumerate(self._finders):
                variances = finder.gradient_variances(self._position[chain])
                heat, old = float(variances[self._factors].sum()) / allowed, self._heat[chain]
                if math.isfinite(heat):  # the estimate is noisy: trust it at once only if it rose
                    self._heat[chain] = max(heat, (heat + old) / 2)
        super()._tune()

    def _set_coefficients(self) -> None:
        if self._adapts and self._friction is not None:
            self._step_sizes = [
                min(step_size, self._friction / max(heat, 1e-30), _MAX_DECAY / self._friction)
                for step_size, heat in zip(self._step_sizes, self._heat, strict=True)
            ]
        super()._set_coefficients()

    def _decay_by_site(self, step_size: Tensor, decay: Tensor) -> Tensor:
        if self._friction is not None:
            self._factor_decay = step_size * self._friction
        elif self._given.sgld or self._steps < self._warmup / 8:  # the first fall heats them too
            self._factor_decay = decay
        else:
            needed = step_size.square() * step_size.new_tensor(self._heat)[:, None]
            self._factor_decay = needed.clamp_max(_MAX_DECAY).maximum(_LEAST_SHARE * decay)
        return self._factor_decay.where(self._factors, decay)
