"""Maximum a posteriori: one network, as the baseline and as the start of other methods."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.calibration.held_out import HeldOut
from pyrobnn.inference.calibration.stage import calibrate
from pyrobnn.inference.method import Fault, Method, scaled_call
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.targets.point_scores import score_weights
from pyrobnn.inference.training.backoff import backing_off
from pyrobnn.inference.training.few_rows import widened
from pyrobnn.inference.training.folds import folds, is_untrained, unseen_rows
from pyrobnn.inference.training.holding_out import MIN_ROWS, hold_out, may_overfit
from pyrobnn.inference.training.loop import default_epochs, polish, train, training_mode
from pyrobnn.inference.training.muon import Muon
from pyrobnn.inference.training.noise_floor import floored, learns_noise
from pyrobnn.inference.training.optimism import COLLAPSE, may_have_collapsed, note_on, optimism
from pyrobnn.inference.training.rules import Adam, OptimizerRule
from pyrobnn.inference.training.stopping import EarlyStopping
from pyrobnn.models import BNN
from pyrobnn.models.likelihoods.noise import LOG_NOISE_MEAN, NOISE
from pyrobnn.models.sites import Values
from pyrobnn.posterior import DrawsPosterior, Posterior
from pyrobnn.posterior.predictions.readout import Readout
from pyrobnn.settings import (
    Count,
    Positive,
)

_STEPS = 2500
_RULES: dict[str, OptimizerRule] = {"adam": Adam(), "muon": Muon()}
_PATIENCE = 0.4  # of the steps
_ROUGH_TARGETS = 60  # fewer held out leave the noise off by over 9%


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """Maximise the log posterior with Adam under a cosine decay.

    A network with many weights for its rows overfits at the mode, and its noise estimate
    collapses. So with `valid=`, the best state on those rows is kept and the noise is taken from
    them. With neither `valid=` nor `epochs`, 15% of the rows (2000 at most) serve that way, and a
    short last phase then trains on all rows. Where that would leave the noise to a few dozen rows
    or none, it is cross-validated. Training from scratch uses the network's training mode
    (dropout, batch statistics).

    Attributes:
        epochs: Passes over the data. Left out, enough for about 2500 steps, and at least 10.
        batch_size: Left out, the loader's, or all rows if that is cheap, or 128.
        lr: The first rate. Left out, Adam's is 0.25 / sqrt(weights), within 0.001 to 0.02, and
            Muon's is 0.02; training starts again at a quarter of the rate if it diverges.
        logit_scale: Multiplies the logits in predictions. "tune" is temperature scaling: the
            factor is fitted on `valid=`, or else on rows that are held out as above.
        optimizer: "adam", or "muon" to orthogonalise the steps of hidden weight matrices, which
            needs fewer epochs but costs more a step. The other weights stay with Adam, at `lr / 5`.
            Or an `OptimizerRule` of your own.
    """

    epochs: Count | None = None
    batch_size: Count | None = None
    lr: Positive | None = None
    logit_scale: Positive | Literal["tune"] = 1.0
    optimizer: Literal["adam", "muon"] | OptimizerRule = "adam"
    trains_points = is_point_estimate = is_at_mode = True
    uses_valid = trains_statistics = holds_scales = True

    def check(self, model: BNN) -> None:
        if not model.random_blocks() and not model.point_names():
            raise IncompatibleError("Every weight is Frozen(), so there is nothing to fit.")
        if self.logit_scale != 1 and model.likelihood.task == "regression":
            raise IncompatibleError("logit_scale is for classification; leave it out.")

    def resolve(self, problem: Problem, size: int, steps: int | None = None) -> "MAP":
        """Fill in what was left out, for a target with `size` entries."""
        batch_size = problem.batch_size(self.batch_size)
        epochs = self.epochs or default_epochs(
            math.ceil(len(problem.rows) / batch_size), steps or _STEPS
        )
        lr = self.lr or self._rule.first_lr(size)
        return replace(self, epochs=epochs, batch_size=batch_size, lr=lr)

    def descend(
        self,
        problem: Problem,
        target: DirectTarget,
        position: Tensor,
        look: Callable[[int], bool] | None = None,
        stopping: EarlyStopping | None = None,
    ) -> int:
        """Train `position` in place, with resolved settings; return the steps taken.

        `look` may end it early, and `stopping` is any state behind that. Training mode updates the
        buffers of the target's network, which must be a private copy.
        """
        assert self.lr
        generator = seeds.generator(problem.seed, "batches")
        gradients = target.gradients(position[None], self.batch_size, [generator]).hold_scales()
        buffers = dict(target.model.network.module.named_buffers())
        with training_mode(target.model, problem.from_scratch):
            return train(
                position,
                gradients.of_one,
                self._rule.for_target(target, problem.probe.last_layer),
                steps=self._steps(target),
                lr=self.lr,
                look=look,
                label=problem.label,
                checkpoint=problem.checkpoint.next("adam"),
                state={"gradients": gradients, "stopping": stopping, "buffers": buffers},
            )

    @property
    def _rule(self) -> OptimizerRule:
        return _RULES[self.optimizer] if isinstance(self.optimizer, str) else self.optimizer

    def _steps(self, target: DirectTarget) -> int:
        assert self.epochs and self.batch_size
        return self.epochs * math.ceil(len(target.rows) / self.batch_size)

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        if fault == "overconfident":
            return "`Ensemble()`, which allows for uncertainty in the weights"
        return f"training for longer, with {scaled_call(settings, epochs=4)}"

    def revisits_data(self, problem: Problem) -> bool:
        return not problem.pretrained

    def infer(self, problem: Problem) -> Posterior:
        if (
            self.logit_scale == "tune"
            and problem.valid is None
            and (problem.pretrained or problem.init is not None or len(problem.rows) < MIN_ROWS)
        ):
            raise SettingError(
                "logit_scale='tune' needs rows that the network was not trained on, and none can "
                "be held out here. Pass them as valid=."
            )
        if problem.pretrained:
            return self._as_given(problem)
        first = self.resolve(problem, problem.target(points=True).layout.size).lr
        assert first
        return backing_off(lambda lr: replace(self, lr=lr)._train(problem), self.lr, first)

    def _as_given(self, problem: Problem) -> Posterior:
        model, weights = problem.model, problem.start(0)
        sites = model.initialize(weights)
        nearest = model.weights(sites)  # a low rank or a bounded support moves them
        moved = [n for n, w in nearest.items() if (w - weights[n]).norm() > 1e-4 * w.norm()]
        note = "The network's weights were taken as they are."
        if moved:
            note = f"The network's weights were moved to fit the prior: {', '.join(moved)}."
        weights |= nearest
        _, noise = score_weights(model, weights, problem.valid or problem.rows, problem.pass_size())
        method = self._calibrated(problem, weights, problem.valid)
        notes, factor = [note], None
        if problem.valid is None and not moved:
            factor = optimism(model, problem.rows, problem.probe.output, noise)
        if factor is not None and factor > 1:
            noise, notes = noise | {NOISE: noise[NOISE] * factor}, [note, note_on(factor)]
        unseen = problem.valid is not None or factor is not None
        return method._posterior(problem, sites | noise, 0, notes, unseen)

    def _train(self, start: Problem) -> Posterior:
        problem = replace(start, model=widened(start).with_weights(weights := start.start(0)))
        target = problem.target(points=True)
        method = self.resolve(problem, target.layout.size)
        position = target.initial(weights, problem.pass_size())
        validates = learns_noise(problem.model.likelihood) and is_untrained(problem)
        targets = len(problem.rows) * math.prod(problem.target_shape)
        if (
            problem.valid is None
            and self.logit_scale != "tune"
            and (self.epochs is not None or not may_overfit(problem))
        ):
            steps = method.descend(problem, target, position)
            if self.epochs is None and problem.is_small:
                steps += polish(target, position, 300)
            values, notes = target.constrain(position), list[str]()
            if unseen := validates and self.epochs is None and targets < 4 * len(position):
                values[NOISE], more, note = method._cross_validated_noise(start, values[NOISE])
                steps, notes = steps + more, [note]
            return method._posterior(problem, values, steps, notes, unseen)

        rows, valid = (problem.rows, problem.valid) if problem.valid else hold_out(problem)
        searching = replace(problem, rows=rows).target(points=True)
        hasty, total = self.epochs is None, method._steps(searching)
        stopping = EarlyStopping(int(_PATIENCE * total) + 1 if hasty else math.inf)
        watched = [position, *problem.model.network.module.buffers()]

        def score() -> tuple[float, Values]:
            with training_mode(problem.model, False):
                trained = problem.model.weights(searching.constrain(position))
                return score_weights(problem.model, trained, valid, problem.pass_size())

        look = partial(stopping.look, tensors=watched, loss=lambda: score()[0])
        steps = method.descend(problem, searching, position, look, stopping)
        stopping.restore(watched)
        values = searching.constrain(position)
        noise = floored(score()[1], problem.model.likelihood, problem.rows)
        method = method._calibrated(problem, problem.model.weights(values), valid)
        per_epoch = math.ceil(len(rows) / problem.batch_size(self.batch_size))
        epochs = math.ceil(stopping.best_step / per_epoch)
        named = unseen_rows(problem, len(valid))
        notes = [f"Kept the state after epoch {epochs:,}, the best on {named}."]
        if problem.valid is None:
            assert method.lr
            last = replace(method, epochs=math.ceil(epochs / 5), lr=method.lr / 3)
            notes.append(f"Those were training rows; {last.epochs:,} more epochs used all rows.")
            # An ensemble's members hold out different rows, which comes to the same.
            few = len(valid) * math.prod(problem.target_shape) < _ROUGH_TARGETS
            if validates and few and problem.is_small and problem.ensemble_seed is None:
                noise[NOISE], more, note = method._cross_validated_noise(
                    start, noise[NOISE], stopping.best_step
                )
                steps, notes = steps + more, [*notes, note]
            target = problem.target(points=True, held=noise)
            position = target.unconstrain(values)
            steps += last.descend(problem, target, position)
            values = target.constrain(position)
        unseen = problem.valid is not None or problem.init is None
        return method._posterior(problem, values | noise, steps, notes, unseen)

    def _cross_validated_noise(
        self, problem: Problem, noise: Tensor, until: float = math.inf
    ) -> tuple[Tensor, int, str]:
        """Train anew without each fold; return the noise on the folds, the steps and a note."""
        weights, size, steps = problem.start(0), problem.pass_size(), 0
        squares, entries, count = torch.zeros_like(noise), torch.zeros_like(noise), 0
        for rows, held_out in folds(problem):
            part = replace(problem, model=problem.model.with_weights(weights), rows=rows)
            target = part.target(points=True)
            position = target.initial(weights, size)
            steps += self.descend(part, target, position, lambda step: step >= until)
            trained = part.model.weights(target.constrain(position))
            fold_noise = score_weights(part.model, trained, held_out, size)[1]
            counts = (part.model.likelihood.counted(y) for _, y in held_out.batches(size))
            known = sum(some.reshape(-1, len(noise)).sum(0) for some in counts)
            squares, entries = squares + known * fold_noise[NOISE] ** 2, entries + known
            count += len(held_out)
        if not count:
            note = "One observation says nothing of the noise, so that is its prior's median."
            return torch.full_like(noise, math.exp(LOG_NOISE_MEAN)), 0, note
        note = f"The noise was cross-validated on {count:,} rows."
        pooled = {NOISE: (squares / entries).sqrt().where(entries > 0, noise)}
        return floored(pooled, problem.model.likelihood, problem.rows)[NOISE], steps, note

    def _calibrated(self, problem: Problem, weights: Values, valid: Rows | None) -> "MAP":
        if self.logit_scale != "tune":
            return self
        assert valid is not None
        model, batches = problem.model, valid.batches(problem.pass_size())
        outputs = [(model.network(weights, x), None, y) for x, y in batches]
        held_out = HeldOut(Readout(model.likelihood, problem.target_shape), outputs)
        return replace(self, logit_scale=calibrate([held_out]).mean)

    def _posterior(
        self, problem: Problem, values: Values, steps: int, notes: list[str], noise_held_out: bool
    ) -> Posterior:
        values = floored(values, problem.model.likelihood, problem.rows)
        model = (
            problem.model
            if problem.pretrained
            else problem.model.with_weights(problem.model.weights(values))
        )
        site_names = [site.name for site in model.likelihood.sites(problem.probe.output)]
        points = model.point_names()
        kept = {name: value for name, value in model.stored(values).items() if name not in points}
        draws = {name: value[None, None].clone() for name, value in kept.items()}
        scale = float(self.logit_scale)
        posterior = DrawsPosterior(model, problem.target_shape, draws, logit_scale=scale)
        learned = {name: values[name].tolist() for name in site_names}
        doubtful = not noise_held_out and may_have_collapsed(model, problem.rows, values)
        posterior.record = self.record(
            learned=learned,
            gradient_steps=steps,
            notes=tuple(notes),
            warnings=(COLLAPSE,) * doubtful,
        )
        return posterior
