"""Variational inference behind `fit`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import autoguide

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError, SettingError
from pyrobnn.inference.elbo import MeanFieldELBO
from pyrobnn.inference.guides.laplace import AutoLaplace
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.optimize import adam, default_epochs, default_lr
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models import Frozen, Point
from pyrobnn.network import Layout
from pyrobnn.posterior import DrawsPosterior, MeanFieldPosterior, Posterior
from pyrobnn.posterior.base import DEFAULT_DRAWS
from pyrobnn.settings import check_choice, check_count, check_fields, check_positive

_STEPS = 4000
_FIRST_SCALE = 0.01  # of the prior's scale


@dataclass(frozen=True, kw_only=True)
class VI(Method):
    """Maximise the evidence lower bound with Adam under a cosine decay.

    Attributes:
        guide: "mean_field", which is the family and the ELBO of Pyro's `AutoNormal` evaluated
            without tracing. Or an `AutoGuide` class, or a function `(model, init_loc_fn=...)` that
            returns a guide; it trains on Pyro's `Trace_ELBO`, under an exponential decay, and 400
            of its draws are kept.
        epochs: Passes over the data. Left out, enough for about 4000 steps, and at least 10.
        batch_size: Left out, the loader's, or all rows if that is cheap, or 128.
        lr: Adam's first rate. Left out, 0.25 / sqrt(weights), within 0.001 to 0.02.
        kl_weight: The factor on the KL term. Only at 1 is the objective the ELBO.
    """

    guide: str | Callable[..., Any] = "mean_field"
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    kl_weight: float = 1.0
    name = "vi"

    def __post_init__(self) -> None:
        check_fields(self, check_count, "epochs", "batch_size")
        check_fields(self, check_positive, "lr", "kl_weight")
        if isinstance(self.guide, autoguide.AutoGuide):
            raise SettingError("VI(guide=...) takes a guide's class, not a guide: fit builds it.")
        if self.guide in (AutoLaplace, autoguide.AutoLaplaceApproximation, autoguide.AutoDelta):
            raise SettingError("That guide trains a single point; use Laplace() or MAP() instead.")
        if not callable(self.guide):
            check_choice("VI(guide=...)", self.guide, ["mean_field"])

    def _point_stage(self, problem: Problem) -> None:
        return None

    def _infer(self, problem: Problem) -> Posterior:
        weights = problem.start(0)
        problem = replace(problem, model=problem.model.with_weights(weights))
        target, batch_size = problem.target(points=True), problem.batch_size(self.batch_size)
        per_epoch = math.ceil(len(problem.rows) / batch_size)
        epochs, lr = (
            self.epochs or default_epochs(per_epoch, _STEPS),
            self.lr or default_lr(target.layout.size),
        )
        start = target.initial(weights, problem.pass_size())
        train = self._traced if callable(self.guide) else self._mean_field
        posterior = train(problem, target, start, batch_size, epochs * per_epoch, lr)
        guide = getattr(self.guide, "__name__", str(self.guide))
        record = replace(self, epochs=epochs, batch_size=batch_size, lr=lr)._record(
            gradient_steps=epochs * per_epoch,
            notes=(f"The KL term had weight {self.kl_weight:g}.",) * (self.kl_weight != 1),
        )
        posterior.record = replace(record, settings=record.settings | {"guide": guide})
        return posterior

    def _mean_field(
        self,
        problem: Problem,
        target: DirectTarget,
        start: torch.Tensor,
        batch_size: int,
        steps: int,
        lr: float,
    ) -> Posterior:
        precision = target.precision[: target.num_latent]
        scale = _FIRST_SCALE * precision.where(precision > 0, 100).rsqrt()
        elbo = MeanFieldELBO(target, start, scale, batch_size, problem.seed)
        adam(
            elbo.parameters,
            lambda _: elbo.gradient(self.kl_weight),
            steps=steps,
            lr=lr,
            label=problem.label,
        )
        layout = Layout({site.name: site.shape for site in target.sites})
        return MeanFieldPosterior(
            problem.model.with_weights(problem.model.weights(target.constrain(elbo.loc))),
            problem.target_shape,
            tuple(problem.probe.output.shape[1:]),
            layout.unflatten(elbo.loc[: layout.size].clone()),
            layout.unflatten(elbo.log_scale.exp()),
        )

    def _traced(
        self,
        problem: Problem,
        target: DirectTarget,
        start: torch.Tensor,
        batch_size: int,
        steps: int,
        lr: float,
    ) -> Posterior:
        assert callable(self.guide)
        model, names = problem.model, [site.name for site in target.sites]
        if problem.points_trained:
            plan = {b: Frozen() if isinstance(p, Point) else p for b, p in model.plan.items()}
            model = model.replace(plan=plan)
        batches = problem.rows.shuffled(batch_size, seeds.generator(problem.seed, "batches"))
        # Scaling the likelihood by 1 / kl_weight has the optimum of scaling the KL by kl_weight.
        total = len(problem.rows) / self.kl_weight
        with pyro.get_param_store().scope(), torch.enable_grad():

            def tempered(x: Any, y: Any) -> Any:
                return _ScaleObserved(total / len(y))(model)(x, y)

            values = {name: value.clone() for name, value in target.constrain(start).items()}
            guide = self.guide(tempered, init_loc_fn=autoguide.init_to_value(values=values))
            optimizer = pyro.optim.ClippedAdam(
                {"lr": lr, "lrd": 0.01 ** (1 / steps), "clip_norm": math.inf}
            )
            svi = pyro.infer.SVI(tempered, guide, optimizer, pyro.infer.Trace_ELBO())
            with progress_bar(problem.label, steps) as advance:
                for step in range(1, steps + 1):
                    if not math.isfinite(svi.step(*next(batches))):
                        raise DivergenceError(
                            f"VI diverged at step {step}, at lr={lr:g}. Lower lr."
                        )
                    advance(1)
            with torch.no_grad():
                batch = next(batches)
                traces = (poutine.trace(guide).get_trace(*batch) for _ in range(DEFAULT_DRAWS))
                drawn = [{name: trace.nodes[name]["value"] for name in names} for trace in traces]
            trained = model.with_stored_points().network
        draws = {name: torch.stack([draw[name] for draw in drawn])[None] for name in names}
        model = problem.model.replace(network=trained)
        return DrawsPosterior(model, problem.target_shape, model.stored(draws))


class _ScaleObserved(poutine.messenger.Messenger):
    def __init__(self, scale: float) -> None:
        self._scale = scale

    def _pyro_sample(self, msg: Any) -> None:
        if msg["is_observed"]:
            msg["scale"] = msg["scale"] * self._scale
