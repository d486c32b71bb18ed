"""Maximum a posteriori: one network, as the baseline and as the start of other methods."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.rows import Rows
from pyrobnn.errors import DivergenceError, IncompatibleError, SettingError
from pyrobnn.inference.holding_out import MIN_ROWS, hold_out, may_overfit
from pyrobnn.inference.logit_scale import tune_logit_scale
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.optimize import adam, default_epochs, default_lr, polish, training_mode
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models import BNN, Frozen
from pyrobnn.models.likelihoods.gaussian import NOISE
from pyrobnn.posterior import DrawsPosterior, Posterior
from pyrobnn.posterior.base import Values
from pyrobnn.settings import check_count, check_fields, check_positive

_STEPS = 2500
_COLLAPSE = (
    "The noise was estimated on rows that the network had trained on, and it has enough weights to "
    "fit their noise, so the intervals may be far too narrow. Pass valid=, or use SGHMC()."
)


@dataclass(frozen=True, kw_only=True)
class MAP(Method):
    """Maximise the log posterior with Adam under a cosine decay.

    A network with many weights for its rows overfits at the mode, and its noise estimate
    collapses. So with `valid=`, the best state on those rows is kept and the noise is taken from
    them. With neither `valid=` nor `epochs`, 15% of the rows (2000 at most) serve that way, and a
    short last phase then trains on all rows. Training from scratch uses the network's training
    mode (dropout, batch statistics).

    Attributes:
        epochs: Passes over the data. Left out, enough for about 2500 steps, and at least 10.
        batch_size: Left out, the loader's, or all rows if that is cheap, or 128.
        lr: Adam's first rate. Left out, 0.25 / sqrt(weights), within 0.001 to 0.02.
        logit_scale: Multiplies the logits in predictions. "tune" is temperature scaling: the
            factor is fitted on `valid=`, or else on rows that are held out as above.
    """

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    logit_scale: float | str = 1.0
    name = "map"
    uses_valid = True

    def __post_init__(self) -> None:
        check_fields(self, check_count, "epochs", "batch_size")
        check_fields(self, check_positive, "lr")
        if self.logit_scale != "tune":
            check_positive("MAP(logit_scale=...), unless it is 'tune',", self.logit_scale)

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
        return replace(self, epochs=epochs, batch_size=batch_size, lr=self.lr or default_lr(size))

    def descend(
        self,
        problem: Problem,
        target: DirectTarget,
        position: Tensor,
        watch: "_Watch | None" = None,
    ) -> int:
        """Run Adam on `position` in place, with resolved settings; return the steps taken.

        Training mode updates the buffers of the target's network, which must be a private copy.
        """
        assert self.epochs and self.batch_size and self.lr
        generator = seeds.generator(problem.seed, "batches")
        gradients = target.gradients(position[None], self.batch_size, [generator]).hold_scales()
        steps = self.epochs * math.ceil(len(target.rows) / self.batch_size)
        buffers = dict(target.model.network.module.named_buffers())
        with training_mode(target.model, problem.from_scratch):
            return adam(
                position,
                lambda _: gradients()[0],
                steps=steps,
                lr=self.lr,
                label=problem.label,
                stop=None if watch is None else lambda step: watch.look(position, step, steps),
                checkpoint=problem.checkpoint,
                carried={"gradients": gradients, "watch": watch, "buffers": buffers},
            )

    def _point_stage(self, problem: Problem) -> None:
        return None

    def _revisits_data(self, problem: Problem) -> bool:
        return not problem.pretrained

    def _infer(self, problem: Problem) -> Posterior:
        model, weights = problem.model, problem.start(0)
        tunes = self.logit_scale == "tune"
        if (
            tunes
            and problem.valid is None
            and (problem.pretrained or problem.init is not None or len(problem.rows) < MIN_ROWS)
        ):
            raise SettingError(
                "logit_scale='tune' needs rows that the network was not trained on, and none can "
                "be held out here. Pass them as valid=."
            )
        if problem.pretrained:
            sites = model.initialize(weights)
            nearest = model.weights(sites)  # a low rank or a bounded support moves them
            moved = [n for n, w in nearest.items() if (w - weights[n]).norm() > 1e-4 * w.norm()]
            note = "The network's weights were taken as they are."
            if moved:
                note = f"The network's weights were moved to fit the prior: {', '.join(moved)}."
            weights |= nearest
            _, own = score(model, weights, problem.valid or problem.rows, problem.pass_size())
            method = self._scaled(problem, weights, problem.valid)
            return method._posterior(problem, sites | own, 0, [note], problem.valid is not None)

        problem = replace(problem, model=model.with_weights(weights))
        target = problem.target(points=True)
        method = self.resolve(problem, target.layout.size)
        position = target.initial(weights, problem.pass_size())
        if (
            problem.valid is None
            and not tunes
            and (self.epochs is not None or not may_overfit(problem))
        ):
            steps = method.descend(problem, target, position)
            if self.epochs is None and problem.is_small:
                steps += polish(target, position, 300)
            return method._posterior(problem, target.constrain(position), steps, [], False)

        rows, valid = (problem.rows, problem.valid) if problem.valid else hold_out(problem)
        searching = replace(problem, rows=rows).target(points=True)
        watch = _Watch(searching, valid, problem.pass_size(), patient=self.epochs is not None)
        steps = method.descend(problem, searching, position, watch)
        values = watch.restore()
        method = method._scaled(problem, problem.model.weights(values), valid)
        per_epoch = math.ceil(len(rows) / problem.batch_size(self.batch_size))
        epochs = math.ceil(watch.best_step / per_epoch)
        notes = [
            f"Kept the state after epoch {epochs:,}, the best on {len(valid):,} held-out rows."
        ]
        if problem.valid is None:
            assert method.lr
            last = replace(method, epochs=math.ceil(epochs / 5), lr=method.lr / 3)
            target = problem.target(points=True, held=watch.own)
            position = target.unconstrain(values)
            steps += last.descend(problem, target, position)
            values = target.constrain(position)
            notes.append(f"Those were training rows; {last.epochs:,} more epochs used all rows.")
        unseen = problem.valid is not None or problem.init is None
        return method._posterior(problem, values | watch.own, steps, notes, unseen)

    def _scaled(self, problem: Problem, weights: Values, valid: Rows | None) -> "MAP":
        if self.logit_scale != "tune":
            return self
        assert valid is not None
        scale = tune_logit_scale(problem.model, weights, valid, problem.pass_size())
        return replace(self, logit_scale=scale)

    def _posterior(
        self, problem: Problem, values: Values, steps: int, notes: list[str], noise_held_out: bool
    ) -> Posterior:
        model = (
            problem.model
            if problem.pretrained
            else problem.model.with_weights(problem.model.weights(values))
        )
        own = [site.name for site in model.likelihood.sites(problem.probe.output)]
        points = model.point_names()
        kept = {name: value for name, value in model.stored(values).items() if name not in points}
        draws = {name: value[None, None].clone() for name, value in kept.items()}
        scale = float(self.logit_scale)
        posterior = DrawsPosterior(model, problem.target_shape, draws, logit_scale=scale)
        learned = {name: values[name].tolist() for name in own}
        doubtful = (
            NOISE in own and not noise_held_out and _noise_may_have_collapsed(problem, values)
        )
        posterior.record = self._record(
            learned=learned,
            gradient_steps=steps,
            notes=tuple(notes),
            warnings=(_COLLAPSE,) * doubtful,
        )
        return posterior


def _noise_may_have_collapsed(problem: Problem, values: Values) -> bool:
    targets = len(problem.rows) * math.prod(problem.target_shape)
    weights = sum(
        b.size for b, prior in problem.model.plan.items() if not isinstance(prior, Frozen)
    )
    spread = next(problem.rows.batches(1000))[1].double().std(correction=0)
    return weights > targets / 2 and bool(values[NOISE].min() < spread / 5)


@torch.no_grad()
def score(model: BNN, weights: Values, rows: Rows, batch_size: int) -> tuple[float, Values]:
    """Return the mean negative log-likelihood, and the likelihood's sites fitted to these rows."""
    likelihood, outputs, targets = model.likelihood, [], []
    for x, y in rows.batches(batch_size):
        output = model.network(weights, x)
        # Batches may be padded to different lengths; their entries then go end to end.
        outputs.append(output)
        targets.append(likelihood.align(output, y))
    same = all(output.shape[1:] == outputs[0].shape[1:] for output in outputs)
    widths = [{p.shape[-1] for p in parts} for parts in (outputs, targets)]
    kept = [found.pop() if len(found) == 1 else 1 for found in widths]  # means and noise terms
    flat = [
        torch.cat([p if same else p.reshape(-1, 1, width) for p in parts])
        for parts, width in zip((outputs, targets), kept, strict=True)
    ]
    own = likelihood.initialize(*flat)
    total = sum(
        likelihood.log_prob(*pair, own).sum() for pair in zip(outputs, targets, strict=True)
    )
    return -float(total) / len(rows), own


class _Watch:
    """Keeps the best state on held-out rows, and says when to give up on a better one."""

    resumable = ("_best", "best_step", "own", "_position", "_buffers")

    def __init__(self, target: DirectTarget, rows: Rows, batch_size: int, patient: bool) -> None:
        self._target, self._rows, self._batch_size, self._patient = (
            target,
            rows,
            batch_size,
            patient,
        )
        self._best, self.best_step = math.inf, 0
        self.own: Values = {}
        self._position, self._buffers = torch.empty(0), list[Tensor]()

    def look(self, position: Tensor, step: int, steps: int) -> bool:
        model = self._target.model
        with training_mode(model, False):
            weights = model.weights(self._target.constrain(position))
            loss, own = score(model, weights, self._rows, self._batch_size)
        if loss < self._best:
            self._best, self.best_step, self.own = loss, step, own
            self._position = position.clone()
            self._buffers = [buffer.clone() for buffer in model.network.module.buffers()]
        return not self._patient and step - self.best_step > 0.4 * steps

    def restore(self) -> Values:
        if not self.best_step:
            raise DivergenceError("The held-out loss was never finite. Lower lr.")
        for buffer, best in zip(
            self._target.model.network.module.buffers(), self._buffers, strict=True
        ):
            buffer.copy_(best)
        return self._target.constrain(self._position)
