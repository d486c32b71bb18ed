"""The search for the mode that Laplace expands around."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from pyrobnn.data.rows import Rows
from pyrobnn.inference.optimize import polish
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models import BNN
from pyrobnn.posterior.base import Values

if TYPE_CHECKING:
    from pyrobnn.inference.methods.map import MAP

_SMALL_ROUNDS = 5


class ModeSearch:
    """Finds the mode, and finds it again each time that the prior or the noise is retuned."""

    def __init__(self, problem: Problem, training: "MAP", likelihood_temperature: float) -> None:
        self._problem, self._temperature = problem, likelihood_temperature
        self._polish = problem.is_small and training.epochs is None
        size = problem.target().layout.size
        self.training = (
            training.resolve(problem, size, 1000)
            if self._polish
            else training.resolve(problem, size)
        )
        self.rounds, self.steps = _SMALL_ROUNDS if self._polish else 1, 0

    def first(self, rows: Rows) -> tuple[BNN, Values]:
        """Train from the start; return the model at the mode and the likelihood's sites."""
        problem = self._problem
        return self._descend(
            problem.model.with_weights(problem.start(0)), None, self.training, rows
        )

    def again(self, model: BNN, values: Values, rows: Rows) -> BNN:
        """Train on from the model's weights, with the likelihood's sites held."""
        assert self.training.epochs and self.training.lr
        shorter = replace(
            self.training, epochs=math.ceil(self.training.epochs / 4), lr=self.training.lr / 3
        )
        return self._descend(model.with_weights({}), values, shorter, rows)[0]

    def _descend(
        self, model: BNN, held: Values | None, training: "MAP", rows: Rows
    ) -> tuple[BNN, Values]:
        problem = self._problem
        target = DirectTarget(
            model,
            rows,
            problem.probe.output,
            held=held,
            num_data=len(rows) / self._temperature,
        )
        position = target.initial(model.network.weights, problem.pass_size())
        self.steps += training.descend(problem, target, position)
        if self._polish:
            self.steps += polish(target, position, 200)
        values = target.constrain(position)
        own = {site.name: values[site.name] for site in target.sites if site.role == "likelihood"}
        return model.with_weights(values), own
