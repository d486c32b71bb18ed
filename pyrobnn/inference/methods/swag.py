"""Stochastic weight averaging with a Gaussian over the iterates."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError, SettingError
from pyrobnn.inference.checkpoints.folder import Loop
from pyrobnn.inference.kernels.step_size import StepSizeFinder
from pyrobnn.inference.limits import check_memory
from pyrobnn.inference.methods.around_mode import AroundMode
from pyrobnn.inference.methods.map import MAP
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.posterior import DrawsPosterior, Posterior
from pyrobnn.settings import check_count, check_fields, check_positive

_MOMENTUM, _MAX_LR = 0.9, 0.05
_STEPS, _BATCH_SIZE, _CURVATURE_BATCHES = 2000, 128, 8


@dataclass(frozen=True, kw_only=True)
class SWAG(AroundMode):
    """A Gaussian fitted to the iterates of SGD around the mode (Maddox et al., 2019).

    SGD with momentum 0.9 runs from the mode at a constant rate, and snapshots are taken at even
    intervals. Draws come from a normal with their mean, and with half their covariance plus half
    its diagonal. The noise and any batch statistics stay as they are at the mode.

    Attributes:
        num_samples: Networks drawn.
        num_snapshots: Iterates kept, which bounds the rank of the covariance.
        epochs: Of SGD. Left out, enough for about 2000 steps.
        batch_size: Left out, the loader's, or a tenth of the rows up to 128.
        lr: For the mean over rows of the negative log posterior. It sets the spread. Left out, it
            is 1 / λ up to 0.05, with λ the largest curvature of eight batches.
        training: How the mode is found.
    """

    num_samples: int = 30
    num_snapshots: int = 20
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    training: MAP = field(default_factory=MAP)
    name = "swag"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, check_count, "num_samples", "epochs", "batch_size")
        check_fields(self, check_count, "num_snapshots", minimum=2)
        check_fields(self, check_positive, "lr")

    def run(self, problem: Problem) -> Posterior:
        self._resolve(problem)
        size, network = problem.target().layout.size, problem.model.network
        check_memory(
            (2 * self.num_snapshots + 4 * self.num_samples) * size * network.dtype.itemsize,
            network.device,
            f"SWAG over {size:,} weights",
            "Lower num_snapshots and num_samples, or use a LastLayer prior.",
        )
        return super().run(problem)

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

    def _infer(self, problem: Problem) -> Posterior:
        method, interval = self._resolve(problem)
        mode = self.training.run(problem)
        model = problem.model.with_weights(mode.start(0))
        sites = model.likelihood.sites(problem.probe.output)
        held = {site.name: mode.sample(1)[site.name][0] for site in sites}
        target = DirectTarget(model, problem.rows, problem.probe.output, held=held)
        position = target.initial(model.network.weights, problem.pass_size())

        finder = StepSizeFinder(target, method.batch_size, problem.seed, position)
        if self.lr is None:
            top = max(finder.top_eigenvalue(position) for _ in range(_CURVATURE_BATCHES))
            method = replace(method, lr=float(f"{min(target.num_data / top, _MAX_LR):.2g}"))
        snapshots = method._snapshots(problem, target, position, interval)
        generator = seeds.generator(problem.seed, "draws")
        values = model.stored(target.constrain(draw_like(snapshots, self.num_samples, generator)))
        values |= {name: value.expand(self.num_samples, -1) for name, value in held.items()}

        draws = {name: value[None].clone() for name, value in values.items()}
        posterior = DrawsPosterior(model, problem.target_shape, draws)
        warnings = mode.record.warnings
        if method.batch_size == len(problem.rows):
            warnings += (
                "SWAG's spread comes from minibatch noise, and a full batch has none. Lower "
                "batch_size.",
            )
        steps = mode.record.gradient_steps + finder.evaluations + interval * self.num_snapshots
        posterior.record = method._record(
            learned=mode.record.learned, gradient_steps=steps, warnings=warnings
        )
        return posterior

    def _snapshots(
        self, problem: Problem, target: DirectTarget, position: Tensor, interval: int
    ) -> Tensor:
        """Run SGD on `position` in place; return its snapshots, (num_snapshots, size)."""
        assert self.lr is not None
        generator = seeds.generator(problem.seed, "snapshot batches")
        gradients = target.gradients(position[None], self.batch_size, [generator])
        velocity = torch.zeros_like(position)
        snapshots = position.new_zeros(self.num_snapshots, len(position))
        carried = {"position": position, "velocity": velocity, "snapshots": snapshots}
        loop = Loop(problem.checkpoint.next("sgd"), carried | {"gradients": gradients})
        with progress_bar(problem.label and f"{problem.label}, SGD", len(snapshots)) as advance:
            for at in range(loop.done + 1, len(snapshots) + 1):
                for _ in range(interval):
                    velocity.mul_(_MOMENTUM).add_(gradients()[0])
                    position.sub_(velocity, alpha=self.lr / target.num_data)
                if not (position.square().sum() + gradients.potential()).isfinite():
                    raise DivergenceError(
                        f"SWAG's SGD diverged by step {at * interval}, at lr={self.lr:g}. Lower lr."
                    )
                snapshots[at - 1] = position
                loop.reached(at, finished=at == len(snapshots))
                advance(1)
        return snapshots


def draw_like(snapshots: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw (count, size) from N(mean, (C + diag C) / 2), with C the snapshots' covariance."""
    spread, mean = torch.std_mean(snapshots, 0)
    own, shared = (
        torch.randn(count, size, dtype=mean.dtype, generator=generator).to(mean.device)
        for size in (len(mean), len(snapshots))
    )
    correlated = shared @ (snapshots - mean) / math.sqrt(len(snapshots) - 1)
    return mean + (spread * own + correlated) / math.sqrt(2)
