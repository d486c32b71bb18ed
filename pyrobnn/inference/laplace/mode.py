"""The search for the mode that Laplace expands around."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.calibration.held_out import HeldOut, class_counts, total_nll
from pyrobnn.inference.calibration.stage import calibrate
from pyrobnn.inference.laplace.expansion import Tuned
from pyrobnn.inference.laplace.pac_bayes import Objective
from pyrobnn.inference.laplace.scoring import ScoredRows
from pyrobnn.inference.laplace.tuning import VALID_ROWS, Tuning
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.training.few_rows import widened
from pyrobnn.inference.training.folds import folds, is_untrained
from pyrobnn.inference.training.holding_out import MIN_ROWS, hold_out, may_overfit, reading_alike
from pyrobnn.inference.training.loop import polish
from pyrobnn.inference.training.map import MAP
from pyrobnn.inference.training.noise_floor import floored
from pyrobnn.models import BNN, Heteroscedastic
from pyrobnn.models.sites import Values
from pyrobnn.posterior.base import Scales
from pyrobnn.posterior.latents import prior_precision

_SMALL_ROUNDS, _PROJECTION_ROUNDS = 5, 2
_FEW_TARGETS, _FLEXIBLE = 600, 0.1  # the latter in directions fixed by the data, for each target
_TIGHTER, _CLEAR_GAIN = (1.0, 2.5, 6.0, 15.0), 1.0  # factors on the precision, and nats in all
_CLEAR_SHARE = 0.05


class ModeSearch:
    """Finds the mode, and finds it again each time that the prior or the noise is retuned.

    Args:
        problem: What to fit.
        training: How, perhaps with settings left out.
        likelihood_temperature: Divides the log-likelihood.
        expand: Computes the curvature of a model at its mode, given the likelihood's sites.

    Attributes:
        steps: The gradient steps taken.
        scales: The calibration that held-out training rows chose, if any were.
        held_out: A classifier's outputs on those rows, from before it trained on them.
        notes: Choices made, in sentences.
    """

    def __init__(
        self,
        problem: Problem,
        training: MAP,
        likelihood_temperature: float,
        expand: Callable[[BNN, Values, Rows], Tuning],
    ) -> None:
        self._problem, self._expand = problem, expand
        self.likelihood_temperature = likelihood_temperature
        self._own_epochs = training.epochs is None
        self._polish = problem.is_small and self._own_epochs
        size = problem.target().layout.size
        self.training = training.resolve(problem, size, 1000 if self._polish else None)
        self._rounds = _SMALL_ROUNDS if self._polish else 1
        self.steps, self.scales = 0, Scales()
        self.held_out: HeldOut | None = None
        self.notes: list[str] = []

    def by_evidence(self, scales_logits: bool) -> tuple[Tuning, Tuned]:
        """Train and tune by the evidence in turn; return the last expansion and its prior."""
        problem, size = self._problem, self._problem.pass_size()
        holds_out = (
            scales_logits
            and is_untrained(problem)
            and problem.valid is None
            and may_overfit(problem)
        )
        rows, held_out = problem.rows, None
        if holds_out:
            rows, held_out = hold_out(problem, problem.ensemble_seed)
        tuning, tuned = self._first(rows), Tuned(prior_precision(widened(problem)))
        judge = held_out or problem.valid or (rows if len(rows) < MIN_ROWS else None)
        least, harms = self._loss(tuning, judge), False
        for left in reversed(range(self._rounds if tuning.is_open else 0)):
            if harms and left:
                continue
            proposed = tuning.roughly_by_evidence(tuned) if left else tuning.by_evidence()
            if held_out is not None and not left:
                corrected = tuning.correct_for_softmax(proposed, rows, size)
                with reading_alike(problem):
                    self.scales, self.held_out = tuning.calibration(corrected, held_out, size)
                rows = problem.rows
                self.notes.append(
                    f"logit_scale was set on {len(held_out):,} rows, held out at first."
                )
            if not harms:
                moved = self._refit(tuning, proposed, rows)
                loss = self._loss(moved[0], judge)
                if not (harms := loss > least + max(_CLEAR_GAIN, _CLEAR_SHARE * least)):
                    (tuning, tuned), least = moved, min(least, loss)
        if harms:
            tuning = tuning if held_out is None else self._refit(tuning, tuned, rows)[0]
            tuned = tuning.by_evidence()
            self.notes.append("The mode keeps a wider prior than the evidence's, which harmed it.")
        if _sets_own_noise(tuning):
            tuned = tuning.by_evidence()
        if self._overfits(tuning, tuned):
            return self._cross_validated(tuning, tuned)
        return tuning, tuned

    def _loss(self, tuning: Tuning, rows: Rows | None) -> float:
        """Return a classifier's summed NLL under its best temperature, or 0 with nothing to judge.

        On few rows the evidence can prefer a deep network's origin, where it predicts a constant.
        """
        model = tuning.model
        if rows is None or model.likelihood.task != "classification" or not tuning.free.any():
            return 0.0
        with torch.no_grad(), reading_alike(self._problem):
            batches = rows.some_batches(VALID_ROWS, self._problem.pass_size())
            pairs = [(model.network({}, x), y) for x, y in batches]
        pairs = [
            (model.likelihood.logits(f), class_counts(model.likelihood, f, y)) for f, y in pairs
        ]
        return min(
            sum(
                -float((counts * (factor * logits).log_softmax(-1)).sum())
                for logits, counts in pairs
            )
            for factor in (0.125, 0.25, 0.5, 1, 2)
        )

    def _refit(self, tuning: Tuning, tuned: Tuned, rows: Rows) -> tuple[Tuning, Tuned]:
        """Find the mode under a tuned prior and noise.

        The tuned noise exceeds the residuals, since the mode fits some of it. A network that sets
        its own noise would undo that factor. So it is trained under a likelihood that is tempered
        by the factor's square, which is the same to its means, and the factor is then found anew.
        """
        model = tuning.model_at(tuned)
        if _sets_own_noise(tuning):
            return self._again(model, tuning.expansion.values, rows, tuned.noise_factor**2), tuned
        values = tuning.values_by_column(tuned, rows, self._problem.pass_size())
        return self._again(model, values, rows), Tuned(tuned.precision)

    def _overfits(self, tuning: Tuning, tuned: Tuned) -> bool:
        """Tell whether this is a flexible regression on few rows, whose settings are all ours."""
        problem, entries = self._problem, tuning.expansion.entries
        ours = entries and tuning.free.all() and self._own_epochs and problem.valid is None
        few = len(problem.rows) >= MIN_ROWS and entries <= _FEW_TARGETS and problem.rows.in_memory
        if not (ours and few and is_untrained(problem)) or self.likelihood_temperature != 1:
            return False
        linear = problem.model.only_head_is_random(problem.probe)
        return not linear and tuning.posterior(tuned).determined() > _FLEXIBLE * entries

    def _cross_validated(self, tuning: Tuning, tuned: Tuned) -> tuple[Tuning, Tuned]:
        """Train anew under the tuned prior, and likewise without each fold to calibrate that mode.

        The first training had a wide prior and a noise that was free to collapse, and the rounds
        that follow do not unlearn the noise that it fitted. The evidence takes the network's
        features as fixed in advance, though they were fitted too, and leave-one-out residuals of
        the expansion share that fault. So the folds also tighten the prior while that helps.
        """
        problem, values = self._problem, tuning.expansion.values

        def anew(rows: Rows, at: Tuned) -> Tuning:
            model = tuning.model_at(at).with_weights(problem.start(0))
            mode = self._descend(model, values, self.training, rows, at.noise_factor**2)[0]
            return self._expand(mode.replace(plan=problem.model.plan), values, rows)

        def unseen_by(at: Tuned) -> HeldOut | None:
            parts: list[Any] = []
            for rows, unseen in folds(problem):
                posterior = anew(rows, at).posterior(at)
                some = ScoredRows(posterior, unseen, VALID_ROWS, problem.pass_size())
                parts.append(some.held_out(posterior))
            batches = [batch for part in parts for batch in part.batches]
            return replace(parts[0], batches=batches) if parts else None

        least, chosen = math.inf, 1.0
        for factor in _TIGHTER:
            if (pooled := unseen_by(tuned._replace(precision=tuned.precision * factor))) is None:
                return tuning, tuned
            scales = calibrate([pooled])
            if (loss := total_nll([pooled.under(scales)])) > least - _CLEAR_GAIN:
                break
            least, chosen, self.scales = loss, factor, scales
        assert pooled is not None
        self.notes.append(
            f"The mode was trained anew under the tuned prior. Cross-validation on "
            f"{len(pooled):,} rows scaled its precision by {chosen:g}, the noise by "
            f"{self.scales.noise:.2g} and the posterior's spread by {self.scales.spread:.2g}."
        )
        tuned = tuned._replace(precision=tuned.precision * chosen)
        return anew(problem.rows, tuned), tuned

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
        model = widened(self._problem).with_weights(self._problem.start(0))
        mode, values = self._descend(model, None, self.training, rows)
        return self._expand(mode.replace(plan=self._problem.model.plan), values, rows)

    def _again(self, model: BNN, values: Values, rows: Rows, tempered: float = 1.0) -> Tuning:
        """Train on from the model's weights, with the likelihood's sites held."""
        assert self.training.epochs and self.training.lr
        shorter = replace(
            self.training, epochs=math.ceil(self.training.epochs / 4), lr=self.training.lr / 3
        )
        moved = self._descend(model.with_weights({}), values, shorter, rows, tempered)[0]
        return self._expand(moved.replace(plan=self._problem.model.plan), values, rows)

    def _descend(
        self, model: BNN, held: Values | None, training: MAP, rows: Rows, tempered: float = 1.0
    ) -> tuple[BNN, Values]:
        problem = self._problem
        target = DirectTarget(
            model,
            rows,
            problem.probe.output,
            held=held,
            num_data=len(rows) / (self.likelihood_temperature * tempered),
        )
        position = target.initial(model.network.weights, problem.pass_size())
        self.steps += training.descend(problem, target, position)
        if self._polish:
            self.steps += polish(target, position, 200)
        values = target.constrain(position)
        noise = {site.name: values[site.name] for site in target.sites if site.role == "likelihood"}
        noise = floored(noise, model.likelihood, problem.rows)
        return model.with_weights(model.weights(values)), noise


def _sets_own_noise(tuning: Tuning) -> bool:
    return isinstance(tuning.model.likelihood.plain, Heteroscedastic) and bool(
        tuning.expansion.entries
    )
