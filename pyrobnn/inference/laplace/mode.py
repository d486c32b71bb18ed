"""The search for the mode that Laplace expands around."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from pyrobnn.data.rows import Rows
from pyrobnn.inference.holding_out import hold_out, may_overfit, reading_alike
from pyrobnn.inference.laplace.expansion import Tuned
from pyrobnn.inference.laplace.pac_bayes import Objective
from pyrobnn.inference.laplace.scoring import Unseen
from pyrobnn.inference.laplace.tuning import Tuning
from pyrobnn.inference.optimize import polish
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models import BNN
from pyrobnn.posterior.base import Values
from pyrobnn.posterior.latents import prior_precision

if TYPE_CHECKING:
    from pyrobnn.inference.methods.map import MAP

_SMALL_ROUNDS, _PROJECTION_ROUNDS = 5, 2


class ModeSearch:
    """Finds the mode, and finds it again each time that the prior or the noise is retuned.

    Args:
        problem: What to fit.
        training: How, perhaps with settings left out.
        likelihood_temperature: Divides the log-likelihood.
        expand: Computes the curvature of a model at its mode, given the likelihood's sites.

    Attributes:
        steps: The gradient steps taken.
        logit_scale: What held-out rows chose, or 1.
        unseen: The logits on those rows, from before they were trained on.
        notes: Choices made, in sentences.
    """

    def __init__(
        self,
        problem: Problem,
        training: "MAP",
        likelihood_temperature: float,
        expand: Callable[[BNN, Values, Rows], Tuning],
    ) -> None:
        self._problem, self._expand = problem, expand
        self.likelihood_temperature = likelihood_temperature
        self._polish = problem.is_small and training.epochs is None
        size = problem.target().layout.size
        self.training = training.resolve(problem, size, 1000 if self._polish else None)
        self._rounds = _SMALL_ROUNDS if self._polish else 1
        self.steps, self.logit_scale = 0, 1.0
        self.unseen: Unseen | None = None
        self.notes: list[str] = []

    def by_evidence(self, scales_logits: bool) -> tuple[Tuning, Tuned]:
        """Train and tune by the evidence in turn; return the last expansion and its prior."""
        problem, size = self._problem, self._problem.pass_size()
        # Rows that an earlier stage has trained on cannot be held out any more.
        fresh = problem.init is None and not problem.model.point_names()
        holds_out = scales_logits and fresh and problem.valid is None and may_overfit(problem)
        rows, held_out = problem.rows, None
        if holds_out:
            rows, held_out = hold_out(problem, problem.ensemble_seed)
        tuning, tuned = self._first(rows), Tuned(prior_precision(problem.model))
        for left in reversed(range(self._rounds if tuning.is_open else 0)):
            tuned = tuning.by_evidence()
            if held_out is not None and not left:
                corrected = tuning.correct_for_softmax(tuned, rows, size)
                with reading_alike(problem):
                    self.logit_scale, self.unseen = tuning.logit_scale(corrected, held_out, size)
                rows = problem.rows
                self.notes.append(
                    f"logit_scale was set on {len(held_out):,} rows, held out at first."
                )
            values = tuning.values_by_column(tuned, rows, size)
            tuning, tuned = (
                self._again(tuning.model_at(tuned), values, rows),
                Tuned(tuned.precision),
            )
        return tuning, tuned

    def by_projection(self, objective: Objective) -> tuple[Tuning, Tuned]:
        """Train on a PAC-Bayes objective: MAP with the likelihood weighted by its λ, in rounds."""
        rows = self._problem.rows
        tuning, tuned = self._first(rows), Tuned(prior_precision(self._problem.model))
        for _ in range(max(self._rounds, _PROJECTION_ROUNDS)):
            self.likelihood_temperature = 1 / objective.mode_weight(tuning, tuned)
            tuned = tuning.by_evidence(self.likelihood_temperature)
            tuning = self._again(tuning.model_at(tuned), {}, rows)
        self.notes.append(
            f"The mode was trained on the bound, which weighted the likelihood by "
            f"{1 / self.likelihood_temperature:.3g}."
        )
        return tuning, tuned

    def _first(self, rows: Rows) -> Tuning:
        """Train from the start, with the likelihood's sites."""
        model = self._problem.model.with_weights(self._problem.start(0))
        return self._expand(*self._descend(model, None, self.training, rows), rows)

    def _again(self, model: BNN, values: Values, rows: Rows) -> Tuning:
        """Train on from the model's weights, with the likelihood's sites held."""
        assert self.training.epochs and self.training.lr
        shorter = replace(
            self.training, epochs=math.ceil(self.training.epochs / 4), lr=self.training.lr / 3
        )
        moved = self._descend(model.with_weights({}), values, shorter, rows)[0]
        return self._expand(moved.replace(plan=self._problem.model.plan), values, rows)

    def _descend(
        self, model: BNN, held: Values | None, training: "MAP", rows: Rows
    ) -> tuple[BNN, Values]:
        problem = self._problem
        target = DirectTarget(
            model,
            rows,
            problem.probe.output,
            held=held,
            num_data=len(rows) / self.likelihood_temperature,
        )
        position = target.initial(model.network.weights, problem.pass_size())
        self.steps += training.descend(problem, target, position)
        if self._polish:
            self.steps += polish(target, position, 200)
        values = target.constrain(position)
        own = {site.name: values[site.name] for site in target.sites if site.role == "likelihood"}
        return model.with_weights(model.weights(values)), own
