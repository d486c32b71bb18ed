"""From a Pyro model and its data to a `PyroModel` whose latent vector is well scaled."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from pyrobnn.data.inputs.arguments import Inputs, check_finite, named_parts, take
from pyrobnn.data.rows.rows import Batch, Rows
from pyrobnn.data.tables.preprocessing import Preprocessing, preprocess
from pyrobnn.errors import IncompatibleError, PyroBNNError, SettingError
from pyrobnn.models import Likelihood, Point
from pyrobnn.models.pyro_model.discovery import discover, draw_priors
from pyrobnn.models.pyro_model.grouped import arguments_of, for_table
from pyrobnn.models.pyro_model.model import Joint, PyroModel
from pyrobnn.models.pyro_model.program import LATENTS, POINTS, Program
from pyrobnn.models.sites import Values
from pyrobnn.network.derivatives import FAILURES
from pyrobnn.private_torch import tree_leaves

_ROUNDS, _ITERATIONS, _FISHER_DRAWS = 3, 40, 8
_MOST_ROWS = 2000
_JITTER = 0.3  # of the spread, at most


def adopt(
    function: Callable[..., Any],
    data: Any,
    table: Preprocessing | None,
    device: torch.device | str | None,
) -> PyroModel:
    """Check a model called as `function(*x, y=y)` on `data`, and find where fits should start."""
    names = arguments_of(function)
    if "y" not in names and not any(p.kind is p.VAR_KEYWORD for p in names.values()):
        raise SettingError(
            "fit needs a BNN, as in BNN(net, likelihood=Gaussian()), or a Pyro model that takes "
            "its targets as y, as in def model(x, y=None)."
        )
    if table is not None:
        table = replace(table, target_shift=0.0, target_scale=1.0, warp=None)
    function, data = for_table(function, table), preprocess(data, table)
    program, start, likelihood, (x, y) = _discovered(function, data, device)
    free, shown = draw_priors(program, start, x)
    program = replace(program, prior_draws=shown)
    widths = {name: torch.ones_like(value) for name, value in start.items()}
    for name, draws in free.items():
        start[name], widths[name] = _center_and_width(draws)
        if program.variables[name].role == "weight":  # a layer that the user wrote by hand
            widths[name] = widths[name].clamp_max(draws.shape[-1] ** -0.5)
    model = PyroModel(program, start, likelihood)
    model = _scaled(model, program.layouts[LATENTS].flatten(widths), list(free), x, y)
    prior = program.trace(model.conditioned.free({}), x).log_prior()
    priors = model.plan.items()
    return model.replace(
        plan={b: p if isinstance(p, Point) else Joint(f"{prior:.4g}") for b, p in priors}
    )


def _discovered(
    function: Callable[..., Any], data: Any, device: torch.device | str | None
) -> tuple[Program, Values, Likelihood, Batch]:
    """Try the data's own precision, and then the other, which the model's constants may need."""
    parts = [part for part in tree_leaves(data) if hasattr(part, "dtype")]
    is_single = any(str(part.dtype).endswith("float32") for part in parts)
    is_single |= isinstance(data, Dataset | DataLoader)
    device = device or next((part.device for part in parts if isinstance(part, Tensor)), "cpu")
    errors = []
    for dtype in (torch.float32, torch.float64)[:: 1 if is_single else -1]:
        like = torch.zeros((), dtype=dtype, device=device)
        x, y = Rows(data, dtype=dtype, device=like.device).tensors()
        check_finite(named_parts(x) | {"y": y})
        y = y.to(like)
        try:
            program, start, likelihood = discover(function, x, y, like)
        except PyroBNNError:
            raise
        except (*FAILURES, KeyError) as error:
            errors.append(error)
            continue
        return program, start, likelihood, (x, y)
    raise IncompatibleError(f"The model fails as model(*x, y=y): {errors[0]}") from errors[0]


def _center_and_width(draws: Tensor) -> tuple[Tensor, Tensor]:
    """Return 0 where that is a typical value of the prior, else its median; and its spread."""
    low, middle, high = draws.quantile(draws.new_tensor([0.16, 0.5, 0.84]), 0)
    is_vague = (middle <= -50) | (low == high)  # such as Gamma(0.001, 0.001), or an improper one
    center = middle.where(((low > 0) | (high < 0)) & ~is_vague, 0)
    return center, ((high - low) / 2).where(~is_vague, 1e6)


def _scaled(model: PyroModel, widths: Tensor, own: list[str], x: Inputs, y: Tensor) -> PyroModel:
    """Centre the user's sites on a rough fit, and give each the scale of one row's information.

    That is sqrt(rows / Fisher information), or the prior's width if it is less. Networks keep their
    own weights and units, and scales of other sites stay where they are.
    """
    program, module, layout = model.program, model.conditioned, model.program.layouts[LATENTS]
    is_own = layout.flatten({n: torch.full(s, n in own) for n, s in layout.shapes.items()}).to(
        widths.device
    )
    fitted = program.entries("parameter").to(widths.device) & is_own
    rows = torch.randperm(len(y), device=y.device)[:_MOST_ROWS]
    some, weight = (take(x, rows), y[rows]), len(y) / len(rows)
    center = model.network.weights[LATENTS]
    position = center + widths * torch.randn_like(center) * (
        is_own & ~fitted & ~program.entries("scale").to(fitted.device)
    )

    def potential(latents: Tensor) -> Tensor:
        prior, likelihood = program.log_densities(module.free({LATENTS: latents}), *some)
        return -prior - weight * likelihood

    spread = widths.clamp_max(1)
    for turn in range(_ROUNDS + 1 if fitted.any() else 0):
        information = _information(model, position, some[0]) / len(rows)
        spread = (information + widths**-2).rsqrt().where(fitted, spread)
        if turn < _ROUNDS:
            position = _minimized(potential, position, spread * fitted)
    center = position.where(fitted, center) * is_own
    spread = spread.where(is_own, 1)
    program.transient["jitter"] = torch.ones_like(spread).masked_fill(
        fitted | program.entries("scale").to(fitted.device), _JITTER
    )
    program.transient["points"] = model.network.weights.get(POINTS)
    return model.with_weights(
        {LATENTS: (position - center) / spread, "center": center, "spread": spread}
    )


@torch.enable_grad()
def _information(model: PyroModel, position: Tensor, x: Inputs) -> Tensor:
    """Estimate the diagonal of the Fisher information, from the scores of made-up targets."""
    leaf, likelihood = position.clone().requires_grad_(), model.likelihood
    output, total = model.network({LATENTS: leaf}, x), torch.zeros_like(position)
    for _ in range(_FISHER_DRAWS if output.requires_grad and output.isfinite().all() else 0):
        distribution = likelihood.distribution(output, {})
        score = distribution.log_prob(distribution.sample()).sum()
        total += torch.autograd.grad(score, leaf, retain_graph=True)[0].square().nan_to_num(0)
    return total / _FISHER_DRAWS


@torch.enable_grad()
def _minimized(potential: Callable[[Tensor], Tensor], start: Tensor, units: Tensor) -> Tensor:
    """Take some steps of L-BFGS over start + units · u."""
    from scipy.optimize import minimize

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        u = start.new_tensor(point).requires_grad_()
        value = potential(start + units * u)
        slope = torch.autograd.grad(value, u)[0].double().numpy(force=True)
        return (
            (value.item(), slope) if np.isfinite(value.item() + slope.sum()) else (1e300, 0 * point)
        )

    options = {"maxiter": _ITERATIONS, "maxfun": 2 * _ITERATIONS}
    result = minimize(objective, np.zeros(len(start)), jac=True, method="L-BFGS-B", options=options)
    return start + units * start.new_tensor(result.x)
