"""Running a method, after the MAP stages that train what it holds fixed."""

import math
from dataclasses import replace

from pyrobnn.inference.method import METHODS, Method
from pyrobnn.inference.problem import Problem, with_state_of
from pyrobnn.inference.training.map import MAP
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.pyro_model.program import LATENTS
from pyrobnn.network.statistics import has_untrained
from pyrobnn.posterior import Posterior, Record


class AroundMode(Method):
    """A method with the field `training`, which finds the mode and any `Point()` weights."""

    training: MAP
    uses_valid = trains_statistics = holds_scales = True


def run(method: Method, problem: Problem) -> Posterior:
    """Fit the batch statistics and `Point()` weights that the method holds fixed, then infer.

    If only the last layer is then left to change, the rest of the network runs just once.
    """
    method.check_problem(problem)
    staged, statistics = _with_statistics(method, problem)
    staged, scales = _with_scales(method, staged)
    staged, points = _with_points(method, staged)
    reduced = staged.on_features() if method.revisits_data(staged) else None
    posterior = method.infer(reduced or staged)
    if reduced is not None:
        staged.from_features(posterior)
    stages = {
        "Point() weights": points,
        "Scales of other sites": scales,
        "Batch statistics": statistics,
    }
    for what, stage in stages.items():
        if stage is not None:
            kind, steps = stage.method.upper(), stage.gradient_steps
            note = f"{what} come from a {kind} stage of {steps:,} steps."
            posterior.record = replace(
                posterior.record,
                gradient_steps=posterior.record.gradient_steps + stage.gradient_steps,
                notes=(note, *posterior.record.notes),
            )
    return method.finish(posterior, problem)


def _with_statistics(method: Method, problem: Problem) -> tuple[Problem, Record | None]:
    model = problem.model
    needed = problem.from_scratch and not (problem.is_format1 or method.trains_statistics)
    if not (needed and has_untrained(model.network.module, model.frozen_modules())):
        return problem, None
    # A long run shrinks the weights before a norm, and with them any step that is stable.
    usual = MAP().resolve(problem, 1).epochs or 1
    trained = run(MAP(epochs=math.ceil(usual / 5)), problem)
    model = with_state_of(model, trained, 0).for_trained()
    return replace(problem, model=model, init=trained), trained.record


def _with_scales(method: Method, problem: Problem) -> tuple[Problem, Record | None]:
    """Take a Pyro model's scales from VI, for a method that holds them: they have no mode."""
    model = problem.model
    if not isinstance(model, PyroModel) or problem.scales_fitted or not method.holds_scales:
        return problem, None
    problem = replace(problem, scales_fitted=True)
    if problem.init is not None or not (held := model.program.entries("scale")).any():
        return problem, None
    fitted = run(METHODS["VI"](), replace(problem, valid=None))  # its folder builds on this one
    own, means = model.network.weights[LATENTS], fitted.start(0)[LATENTS]
    model = model.with_weights({LATENTS: means.where(held.to(own.device), own)})
    return replace(problem, model=model), fitted.record


def _with_points(method: Method, problem: Problem) -> tuple[Problem, Record | None]:
    settled = method.trains_points or problem.init is not None or problem.points_trained
    if settled or not problem.model.point_names():
        return problem, None
    trained = run(method.training if isinstance(method, AroundMode) else MAP(), problem)
    model = problem.model.with_weights(trained.start(0))
    return replace(problem, model=model, points_trained=True), trained.record
