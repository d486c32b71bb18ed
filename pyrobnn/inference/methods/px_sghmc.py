"""Parameter-expanded SGHMC behind `fit`."""

import statistics
from dataclasses import dataclass, replace

from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.kernels.px_sghmc import PXSGHMCKernel, check_expansion_friction
from pyrobnn.inference.methods.sghmc import SGHMC
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import Values


@dataclass(frozen=True, kw_only=True)
class PXSGHMC(SGHMC):
    """`SGHMC` on a model with an `Expanded` prior, whose factors get less friction.

    It runs `PXSGHMCKernel`, and takes all of `SGHMC`'s settings. The draws hold merged weights.

    Attributes:
        expansion_friction: The factors' γ. Left out, it is a tenth of `friction`, or as much more
            as keeps minibatch noise from heating them.
    """

    expansion_friction: float | None = None
    name = "px-sghmc"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_expansion_friction(self.expansion_friction, self.step_size, self.sgld)

    def check(self, model: BNN) -> None:
        super().check(model)
        if not any(site.role == "expansion" for site in model.sites()):
            raise IncompatibleError(
                "PXSGHMC needs an Expanded prior, and no layer of this model is expanded; "
                "print(model) shows what each has. Use BNN(net, Expanded(), ...), or SGHMC()."
            )

    def _kernel(self, problem: Problem) -> PXSGHMCKernel:
        options = self._kernel_options()
        return PXSGHMCKernel(problem.model, expansion_friction=self.expansion_friction, **options)

    def _infer(self, problem: Problem) -> Posterior:
        posterior = super()._infer(problem)
        if self.expansion_friction is None and not self.sgld:
            record = posterior.record
            found = posterior.sample_stats["expansion_friction"][:, -1].tolist()
            posterior.record = replace(
                record,
                settings=record.settings | {"expansion_friction": statistics.median(found)},
                learned=record.learned | {"expansion_friction": found},
            )
        return posterior

    def _warnings(self, stats: Values, stuck: bool, given: bool) -> list[str]:
        warnings, kinetic = super()._warnings(stats, stuck, given), stats["expansion_temperature"]
        if kinetic.numel() >= 20 and kinetic.mean() > 2 * max(self.temperature, 0.1):
            warnings.append(
                f"The factors ran at a kinetic temperature of {kinetic.mean():.3g}, not "
                f"{self.temperature:g}. Raise expansion_friction, or leave it out."
            )
        return warnings
