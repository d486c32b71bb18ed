"""What a method must do, and the stages that all methods share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior, Record
from pyrobnn.settings import declare


class Method(ABC):
    """A way to infer. Subclasses are frozen, keyword-only dataclasses whose fields have defaults.

    A field left at `None` is set from the problem, and `posterior.record.settings` has the result.
    """

    name: ClassVar[str]
    uses_valid: ClassVar[bool] = False

    def check(self, model: BNN) -> None:
        """Raise `IncompatibleError` if the method cannot treat this model."""
        if not model.random_blocks():
            raise IncompatibleError(
                f"{type(self).__name__} needs random weights, but every prior is Point() or "
                f"Frozen(). Give some layer a prior such as Isotropic(), or use MAP()."
            )

    def run(self, problem: Problem) -> Posterior:
        """Fit `Point()` weights first if the method holds them, then infer.

        If only the last layer is then left to change, the rest of the network runs just once.
        """
        stage, record = self._point_stage(problem), None
        if stage is not None and problem.model.point_names() and not problem.points_trained:
            trained = stage.run(problem)
            model, record = problem.model.with_weights(trained.start(0)), trained.record
            problem = replace(problem, model=model, points_trained=True)
        reduced = problem.on_features() if self._revisits_data(problem) else None
        posterior = self._infer(reduced or problem)
        if reduced is not None:
            problem.from_features(posterior)
        if record is not None:
            note = f"Point() weights come from a MAP stage of {record.gradient_steps:,} steps."
            posterior.record = replace(
                posterior.record,
                gradient_steps=posterior.record.gradient_steps + record.gradient_steps,
                notes=(note, *posterior.record.notes),
            )
        return posterior

    @abstractmethod
    def _infer(self, problem: Problem) -> Posterior:
        """Return the posterior, with a record from `_record`."""

    def _point_stage(self, problem: Problem) -> "Method | None":
        """Return the method that fits `Point()` weights beforehand, or `None` if this one does."""
        from pyrobnn.inference.methods.map import MAP

        return MAP() if problem.init is None else None

    def _revisits_data(self, problem: Problem) -> bool:
        """Tell whether the method reads each row again, so that features are worth keeping."""
        return True

    def _as_members(self, fits: list[Posterior]) -> tuple[Sequence[Posterior], tuple[str, ...]]:
        """Return this method's fits as an ensemble should hold them, and notes on any change."""
        return fits, ()

    def _record(self, **fields: Any) -> Record:
        return Record(method=self.name, settings=declare(self), **fields)
