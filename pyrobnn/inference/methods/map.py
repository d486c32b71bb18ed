"""Maximum a posteriori: one network, as the baseline and as the start of other methods."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.rows import Rows
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference import muon
from pyrobnn.inference.holding_out import MIN_ROWS, hold_out, may_overfit
from pyrobnn.inference.logit_scale import tune_logit_scale
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.one_network import score_weights
from pyrobnn.inference.optimize import adam, default_epochs, default_lr, polish, training_mode
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.stopping import BestNetwork
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models import BNN, Frozen
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.posterior import DrawsPosterior, Posterior
from pyrobnn.posterior.base import Values
from pyrobnn.settings import check_choice, check_count, check_fields, check_positive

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
        lr: The first rate. Left out, Adam's is 0.25 / sqrt(weights), within 0.001 to 0.02, and
            Muon's is 0.02.
        logit_scale: Multiplies the logits in predictions. "tune" is temperature scaling: the
            factor is fitted on `valid=`, or else on rows that are held out as above.
        optimizer: "adam", or "muon" to orthogonalise the steps of hidden weight matrices, which
            needs fewer epochs but costs more a step. The other weights stay with Adam, at `lr / 5`.
    """

    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    logit_scale: float | str = 1.0
    optimizer: str = "adam"
    name = "map"
    uses_valid = True

    def __post_init__(self) -> None:
        check_fields(self, check_count, "epochs", "batch_size")
        check_fields(self, check_positive, "lr")
        check_fields(self, check_choice, "optimizer", choices=("adam", "muon"))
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
        lr = self.lr or (muon.DEFAULT_LR if self.optimizer == "muon" else default_lr(size))
        return replace(self, epochs=epochs, batch_size=batch_size, lr=lr)

    def descend(
        self,
        problem: Problem,
        target: DirectTarget,
        position: Tensor,
        watch: BestNetwork | None = None,
    ) -> int:
        """Run Adam on `position` in place, with resolved settings; return the steps taken.

        Training mode updates the buffers of the target's network, which must be a private copy.
        """
        assert self.epochs and self.batch_size and self.lr
        generator = seeds.generator(problem.seed, "batches")
        gradients = target.gradients(position[None], self.batch_size, [generator]).hold_scales()
        steps = self.epochs * math.ceil(len(target.rows) / self.batch_size)
        buffers = dict(target.model.network.module.named_buffers())
        matrices = None
        if self.optimizer == "muon":
            matrices = muon.hidden_matrices(target, problem.probe.last_layer)
        with training_mode(target.model, problem.from_scratch):
            return adam(
                position,
                lambda _: gradients()[0],
                steps=steps,
                lr=self.lr,
                matrices=matrices,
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
            _, own = score_weights(
                model, weights, problem.valid or problem.rows, problem.pass_size()
            )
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
        watch = BestNetwork(searching, valid, problem.pass_size(), patient=self.epochs is not None)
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
