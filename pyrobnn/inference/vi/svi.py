"""Any `AutoGuide` trained by Pyro's own SVI."""

import math
from collections.abc import Callable
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.infer import autoguide

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.progress import progress_bar
from pyrobnn.inference.vi.stopping import PredictiveStopping
from pyrobnn.models import Frozen, Point
from pyrobnn.models.sites import Values
from pyrobnn.posterior import DrawsPosterior
from pyrobnn.posterior.base import DEFAULT_DRAWS


def train_guide(
    problem: Problem,
    make_guide: Callable[..., Any],
    start: Values,
    *,
    batch_size: int,
    steps: int,
    lr: float,
    kl_weight: Callable[[int], float],
    stopping: PredictiveStopping | None,
) -> tuple[DrawsPosterior, int]:
    """Train from the sites' values `start`; return draws of the guide and the steps taken."""
    model, total = problem.model, len(problem.rows)
    if problem.points_trained:
        plan = {b: Frozen() if isinstance(p, Point) else p for b, p in model.plan.items()}
        model = model.replace(plan=plan)
    batches = problem.rows.shuffled(batch_size, seeds.generator(problem.seed, "batches"))
    store, example = pyro.get_param_store(), next(problem.rows.batches(batch_size))

    @torch.no_grad()
    def posterior(count: int) -> DrawsPosterior:
        with seeds.seeded(problem.seed, "guide"):
            traces = (poutine.trace(guide).get_trace(*example, total) for _ in range(count))
            drawn = [{name: trace.nodes[name]["value"] for name in start} for trace in traces]
        draws = {name: torch.stack([draw[name] for draw in drawn])[None] for name in start}
        trained = problem.model.replace(network=model.with_stored_points().network)
        return DrawsPosterior(trained, problem.target_shape, trained.stored(draws))

    def parameters() -> list[torch.Tensor]:
        return [parameter for _, parameter in store.named_parameters()]

    with store.scope(), torch.enable_grad(), progress_bar(problem.label, steps) as advance:
        values = {name: value.clone() for name, value in start.items()}
        guide = make_guide(model, init_loc_fn=autoguide.init_to_value(values=values))
        optimizer = pyro.optim.ClippedAdam(
            {"lr": lr, "lrd": 0.01 ** (1 / steps), "clip_norm": math.inf}
        )
        svi = pyro.infer.SVI(model, guide, optimizer, pyro.infer.Trace_ELBO())
        for step in range(1, steps + 1):
            with _ScaleLatents(kl_weight(step)):
                if not math.isfinite(svi.step(*next(batches), total)):
                    raise DivergenceError(f"VI diverged at step {step}, at lr={lr:g}. Lower lr.")
            advance(1)
            if stopping and stopping.predict(
                step, parameters(), lambda: posterior(stopping.num_samples)
            ):
                break
        if stopping:
            stopping.restore(parameters())
        return posterior(DEFAULT_DRAWS), step


class _ScaleLatents(poutine.messenger.Messenger):
    """Weighs the KL term, as it scales the latent sites of the model and of the guide alike."""

    def __init__(self, scale: float) -> None:
        self._scale = scale

    def _pyro_sample(self, msg: Any) -> None:
        if not msg["is_observed"] or msg["infer"].get("role") == "prior":
            msg["scale"] = msg["scale"] * self._scale
