"""What a method must do, and what it says of itself to `fit`, the report and studies."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior, Record
from pyrobnn.settings import Settings, declare

Fault: TypeAlias = Literal["overconfident", "underconfident", "broken", "stuck", "unmixed", "apart"]

METHODS: dict[str, type["Method"]] = {}
"""Every method that has been defined, by its class name, which TOML files and records hold."""


class Method(Settings, ABC):
    """A way to infer. A subclass is a frozen, keyword-only dataclass that defines `infer`.

    Its fields are checked against their annotations. One left at `None` is set from the problem,
    and `posterior.record.settings` has the result.

    Attributes:
        name: What records and the command line call it. By default, the class name in lower case.
        uses_valid: Whether it tunes anything on `valid=`.
        trains_points: Whether it fits `Point()` weights itself. If not, a MAP stage does so first.
        trains_statistics: Whether it trains BatchNorm's statistics. If not, likewise.
        holds_scales: Whether it holds the scales of other sites. In a Pyro model, VI finds them.
        is_point_estimate: Whether it gives a single network, the baseline of a comparison.
        is_at_mode: Whether the mode alone decides its result, so that fits from one network agree.
        has_density: Whether its posterior is a density, as certificates and learned priors need.
    """

    name: ClassVar[str]
    uses_valid: ClassVar[bool] = False
    trains_points: ClassVar[bool] = False
    trains_statistics: ClassVar[bool] = False
    holds_scales: ClassVar[bool] = False
    is_point_estimate: ClassVar[bool] = False
    is_at_mode: ClassVar[bool] = False
    has_density: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__.lower()
        METHODS[cls.__name__] = cls

    @abstractmethod
    def infer(self, problem: Problem) -> Posterior:
        """Return the posterior, with a record from `record`."""

    def check(self, model: BNN) -> None:
        """Raise `IncompatibleError` if the method cannot treat this model."""
        if not model.random_blocks():
            raise IncompatibleError(
                f"{type(self).__name__} needs random weights, but every prior is Point() or "
                f"Frozen(). Give some layer a prior such as Isotropic(), or use MAP()."
            )

    def check_problem(self, problem: Problem) -> None:
        """Raise, before any stage has trained, if the problem is too large or does not suit."""

    def finish(self, posterior: Posterior, problem: Problem) -> Posterior:
        """Amend the posterior, given the problem as it was before any stage."""
        return posterior

    def record(self, **fields: Any) -> Record:
        """Return a `Record` of this method and its settings, with these further fields."""
        return Record(method=self.name, settings=declare(self), **fields)

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        """Return what the report advises for a fit with these settings, or `None` for its default.

        The phrase follows "Try", and backticks mark code. The last four faults are asked only of
        Markov chains: draws that are not finite, a chain that never moved, chains that differ, and
        chains that hardly overlap. The last phrase follows "If R-hat does not fall,".
        """
        return None

    @property
    def default_prior(self) -> Mapping[str, Any]:
        """The `[prior]` table that it gets where a model file declares none."""
        return {"type": "Isotropic"}

    @property
    def single(self) -> "Method":
        """The method of one fit: itself, unless it combines several."""
        return self

    def revisits_data(self, problem: Problem) -> bool:
        """Tell whether it reads each row again, so that a frozen body's features are kept."""
        return True

    def for_column(self) -> "Method":
        """Return the method as it fits a progressive network's column, or raise if it cannot."""
        return self


def scaled_call(settings: Mapping[str, Any], **factors: float) -> str:
    """Write a method's constructor with some of the settings that it ran with multiplied."""
    arguments = (
        f"{key}={settings[key] * factor:.10g}" if settings.get(key) else f"{key}=..."
        for key, factor in factors.items()
    )
    return f"`{settings['type']}({', '.join(arguments)})`"
