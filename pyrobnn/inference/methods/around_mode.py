"""What the methods share that first find a mode."""

from pyrobnn.errors import SettingError
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.methods.map import MAP
from pyrobnn.inference.problem import Problem


class AroundMode(Method):
    """A method with the field `training`, which finds the mode and any `Point()` weights."""

    training: MAP
    uses_valid = True

    def __post_init__(self) -> None:
        if not isinstance(self.training, MAP):
            raise SettingError(
                f"{type(self).__name__}(training=...) must be a MAP(...), not {self.training!r}."
            )

    def _point_stage(self, problem: Problem) -> Method | None:
        return self.training if problem.init is None else None
