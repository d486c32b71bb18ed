"""Stochastic weight averaging with a Gaussian over the iterates."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError, SettingError
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.limits import check_memory
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.targets.step_size import StepSizeFinder
from pyrobnn.inference.training.backoff import backing_off
from pyrobnn.inference.training.loop import train
from pyrobnn.inference.training.map import MAP
from pyrobnn.inference.training.rules import Momentum
from pyrobnn.inference.training.stages import AroundMode, run
from pyrobnn.posterior import DrawsPosterior, Posterior
from pyrobnn.settings import Count, Positive, Several

_MAX_LR = 0.05
_STEPS, _BATCH_SIZE, _CURVATURE_BATCHES = 2000, 128, 8
_CHECKED_ROWS, _CHECKED_DRAWS, _MOST_LOST = 256, 5, 1.0  # the last in nats for each target
_MOST_GAINED = 0.02
_RECENTERED = "SGD went on to fit the noise, so the draws are centred on the mode."


@dataclass(frozen=True, kw_only=True)
class SWAG(AroundMode):
    """A Gaussian fitted to the iterates of SGD around the mode (Maddox et al., 2019).

    SGD with momentum 0.9 runs from the mode at a constant rate, and snapshots are taken at even
    intervals. Draws come from a normal with their mean, and with half their covariance plus half
    its diagonal. The noise and any batch statistics stay as they are at the mode. Where a
    regression's training stopped early and SGD goes on to overfit, the mode is the mean instead.

    Attributes:
        num_samples: Networks drawn.
        num_snapshots: Iterates kept, which bounds the rank of the covariance.
        epochs: Of SGD. Left out, enough for about 2000 steps.
        batch_size: Left out, the loader's, or a tenth of the rows up to 128.
        lr: For the mean over rows of the negative log posterior. It sets the spread. Left out, it
            is 1 / λ up to 0.05, with λ the largest curvature of eight batches. It is then
            lowered for as long as SGD leaves the mode's fit of the training rows.
        training: How the mode is found.
    """

    num_samples: Count = 30
    num_snapshots: Several = 20
    epochs: Count | None = None
    batch_size: Count | None = None
    lr: Positive | None = None
    training: MAP = field(default_factory=MAP)

    def check_problem(self, problem: Problem) -> None:
        self._resolve(problem)
        size, network = problem.target().layout.size, problem.model.network
        check_memory(
            (2 * self.num_snapshots + 4 * self.num_samples) * size * network.dtype.itemsize,
            network.device,
            f"SWAG over {size:,} weights",
            "Lower num_snapshots and num_samples, or use a LastLayer prior.",
        )

    def _resolve(self, problem: Problem) -> tuple["SWAG", int]:
        """Fill in the sizes; also return the steps between snapshots."""
        rows = len(problem.rows)
        size = self.batch_size or problem.rows.batch_size or min(-(-rows // 10), _BATCH_SIZE)
        per_epoch = math.ceil(rows / size)
        epochs = self.epochs or math.ceil(max(_STEPS, self.num_snapshots) / per_epoch)
        if epochs * per_epoch < self.num_snapshots:
            raise SettingError(
                f"SWAG would take {epochs * per_epoch} steps, too few for {self.num_snapshots} "
                f"snapshots. Raise epochs, or lower batch_size or num_snapshots."
            )
        method = replace(self, epochs=epochs, batch_size=min(size, rows))
        return method, epochs * per_epoch // self.num_snapshots

    def infer(self, problem: Problem) -> Posterior:
        method, interval = self._resolve(problem)
        mode = run(self.training, problem)
        model = problem.model.with_weights(mode.start(0))
        sites = model.likelihood.sites(problem.probe.output)
        held = {site.name: mode.sample(1)[site.name][0] for site in sites}
        target = replace(problem, model=model).target(held=held)
        position = target.initial(model.network.weights, problem.pass_size())

        finder = StepSizeFinder(target, method.batch_size, problem.seed, position)
        first = _MAX_LR
        if self.lr is None:
            top = max(finder.top_eigenvalue(position) for _ in range(_CURVATURE_BATCHES))
            first = min(target.num_data / top, _MAX_LR) if math.isfinite(top) else _MAX_LR
        warnings = mode.record.warnings
        if method.batch_size == len(problem.rows):
            warnings += (
                "SWAG's spread comes from minibatch noise, and a full batch has none. Lower "
                "batch_size.",
            )

        may_overfit = bool(held) and self.training.epochs is None and not problem.pretrained

        def fit(lr: float) -> Posterior:
            settled = replace(method, lr=lr)
            snapshots = settled._snapshots(problem, target, position.clone(), interval)
            drawn = draw_like(snapshots, self.num_samples, seeds.generator(problem.seed, "draws"))
            lost, mean = _loss_on_mode(problem, target, position), snapshots.mean(0)
            if overfits := may_overfit and lost(mean) < -_MOST_GAINED:
                drawn += position - mean
            # An unstable run need not overflow: it may be thrown to where the network is saturated.
            if self.lr is None:
                usual = statistics.median(map(lost, drawn[:_CHECKED_DRAWS]))
                if not usual <= _MOST_LOST:
                    raise DivergenceError(
                        f"SWAG's networks lost {usual:.3g} nats a target on the mode."
                    )
            values = model.stored(target.constrain(drawn))
            values |= {name: value.expand(self.num_samples, -1) for name, value in held.items()}
            draws = {name: value[None].clone() for name, value in values.items()}
            posterior = DrawsPosterior(model, problem.target_shape, draws)
            steps = mode.record.gradient_steps + finder.evaluations + interval * self.num_snapshots
            posterior.record = settled.record(
                learned=mode.record.learned,
                gradient_steps=steps,
                notes=mode.record.notes + (_RECENTERED,) * overfits,
                warnings=warnings,
            )
            return posterior

        return backing_off(fit, self.lr, float(f"{first:.2g}"))

    def _snapshots(
        self, problem: Problem, target: DirectTarget, position: Tensor, interval: int
    ) -> Tensor:
        """Run SGD on `position` in place; return its snapshots, (num_snapshots, size)."""
        assert self.lr is not None
        generator = seeds.generator(problem.seed, "snapshot batches")
        gradients = target.gradients(position[None], self.batch_size, [generator])
        snapshots = position.new_zeros(self.num_snapshots, len(position))

        def take_snapshot(step: int) -> bool:
            if not (position.square().sum() + gradients.potential()).isfinite():
                raise DivergenceError(
                    f"SWAG's SGD diverged by step {step}, at lr={self.lr:g}. Lower lr."
                )
            snapshots[step // interval - 1] = position
            return False

        train(
            position,
            gradients.of_one,
            Momentum(target.num_data),
            steps=interval * self.num_snapshots,
            lr=self.lr,
            look=take_snapshot,
            constant_for=interval,
            label=problem.label and f"{problem.label}, SGD",
            checkpoint=problem.checkpoint.next("sgd"),
            state={"snapshots": snapshots, "gradients": gradients},
        )
        return snapshots


def _loss_on_mode(
    problem: Problem, target: DirectTarget, mode: Tensor
) -> Callable[[Tensor], float]:
    """Return a function that tells how much worse a position fits some training rows."""
    model, batches = target.model, target.rows.some_batches(_CHECKED_ROWS, problem.pass_size())

    def loss(position: Tensor) -> float:
        weights, scores = model.weights(target.constrain(position)), []
        for x, y in batches:
            output = model.network(weights, x)
            aligned = model.likelihood.align(output, y)
            scores.append(model.likelihood.log_prob(output, aligned, target.held).flatten())
        return -float(torch.cat(scores).mean())

    at_mode = loss(mode)
    return lambda position: loss(position) - at_mode


def draw_like(snapshots: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw (count, size) from N(mean, (C + diag C) / 2), with C the snapshots' covariance."""
    spread, mean = torch.std_mean(snapshots, 0)
    independent, shared = (
        torch.randn(count, size, dtype=mean.dtype, generator=generator).to(mean.device)
        for size in (len(mean), len(snapshots))
    )
    correlated = shared @ (snapshots - mean) / math.sqrt(len(snapshots) - 1)
    return mean + (spread * independent + correlated) / math.sqrt(2)
