"""Starting a network's last layers at the level and spread of the targets."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.inference.preparation.column_statistics import Spread
from pyrobnn.models import Likelihood
from pyrobnn.models.likelihoods.noise import ScaledNoise
from pyrobnn.models.likelihoods.summaries import moments
from pyrobnn.models.units import along_output
from pyrobnn.network import Network, scaling
from pyrobnn.network.scaling import Units
from pyrobnn.private_torch import unwrapped

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_NEWTON_STEPS, _HALVINGS = 30, 80
_MOST_COLUMNS = 256  # beyond these, the search matches one level for all


def column_view(y: Tensor) -> Tensor:
    """Return targets as (entries, columns): a table's own columns, or else one for all."""
    return y if y.ndim == 2 else y.reshape(-1, 1)


def output_units(
    network: Network, likelihood: Likelihood, heads: Sequence[str], x: Inputs, y: Tensor
) -> dict[str, Tensor]:
    """Return the buffers under which last layers of unit scale span the targets `y`.

    Noise around a mean gets standardised targets. Under any other likelihood, such as one with a
    log link, the targets stay as they are and only the layers move.
    """
    layers: dict[str, Any] = {name: network.module.get_submodule(name) for name in heads}
    output, results = _results(network, layers, x)
    y = likelihood.align(output.double(), y)
    plain = likelihood.target_shape(output) == output.shape[1:]
    standard = likelihood.standardizes and (plain or isinstance(likelihood, ScaledNoise))
    spread = Spread(column_view(y))
    if not layers or not all(isinstance(layer, _LAYERS) for layer in layers.values()):
        return _without_layers(likelihood, output, spread) if standard else {}
    last = [calls[-1] for calls in results]
    if standard and _are_output(last, output, along_output(spread.units(True), likelihood, output)):
        if any(calls[1:] for calls in results):  # scaling such a layer would change its other uses
            return _without_layers(likelihood, output, spread)
        units = spread.units(all(layer.bias is not None for layer in layers.values()))
        shift, scale = along_output(units, likelihood, output)
        return _by_layer(layers, "head", shift, scale) | scaling.declare("", "target", *units)
    solution = _solve(network, likelihood, layers, x, y)
    if solution is None:
        return {}
    level, scale, residual = solution
    if not standard:
        scale = scale.where((scale < 0.25) | (scale > 4), 1)
    buffers = _by_layer(layers, "output", level, scale)
    if standard:
        units = spread.mean, residual
        buffers |= scaling.declare("", "result", *along_output(units, likelihood, output))
        buffers |= scaling.declare("", "target", *units)
    return buffers


def _results(
    network: Network, layers: dict[str, Any], x: Inputs
) -> tuple[Tensor, list[list[Tensor]]]:
    """Return the output, and each layer's results, call by call."""
    results: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers.values()}

    def keep(layer: nn.Module, _: Any, result: Any) -> None:
        if isinstance(result, Tensor):
            results[layer].append(unwrapped(result.detach().clone()))

    with ExitStack() as hooks:
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_hook(keep))
        output = network({}, x)
    return output, [calls for calls in results.values() if calls]


def _are_output(results: list[Tensor], output: Tensor, units: Units) -> bool:
    """Tell whether the layers' results, side by side, are the output, column for column."""
    if len(units[0]) > 1 and any(r.shape[:-1] != output.shape[:-1] for r in results):
        return False
    if not results or len({result.shape[:-1] for result in results}) > 1:
        return False
    return torch.cat(results, -1).flatten().equal(output.flatten())


def _without_layers(likelihood: Likelihood, output: Tensor, spread: Spread) -> dict[str, Tensor]:
    """Read the output as standardised, unless it is in the targets' own units already."""
    units = spread.units(True)
    shift, scale = along_output(units, likelihood, output)
    in_raw_units = (output - shift).abs().mean() < 3 * scale.mean() < 100 * output.abs().mean()
    result = scaling.declare("", "result", shift, scale) if in_raw_units else {}
    return result | scaling.declare("", "target", *units)


def _width(layer: Any) -> int:
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels


def _by_layer(
    layers: dict[str, Any], kind: scaling.Kind, shift: Tensor, scale: Tensor
) -> dict[str, Tensor]:
    """Share out values for all the layers' features, or one for all of them."""
    widths = [_width(layer) for layer in layers.values()]
    buffers: dict[str, Tensor] = {}
    parts = (values.expand(sum(widths)).split(widths) for values in (shift, scale))
    for (name, layer), *units in zip(layers.items(), *parts, strict=True):
        shape = (-1, *[1] * len(getattr(layer, "kernel_size", ())))
        buffers |= scaling.declare(name, kind, *(values.reshape(shape) for values in units))
    return buffers


def _solve(
    network: Network, likelihood: Likelihood, layers: dict[str, Any], x: Inputs, y: Tensor
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Return each feature's level and scale, and the spread of each column's residuals.

    At their levels, constant layers give the targets' means. A change of one scale then moves the
    prediction by about one residual.
    """
    moves = torch.cat([y.new_full((_width(m),), m.bias is not None) for m in layers.values()])
    buffers = scaling.among(network.state_dict({}))
    hooked = network.scaled(buffers | _by_layer(layers, "output", moves, moves))
    targets = column_view(y)

    def predict(level: Tensor, scale: float = 0.0) -> Tensor:
        units = (level * moves).to(network.dtype), level.new_full((1,), scale, dtype=network.dtype)
        output = hooked(_by_layer(layers, "output", *units), x).double()
        values = likelihood.typical_values(output)
        return column_view(moments(likelihood.distribution(output, values))[0].expand_as(y))

    def pooled(values: Tensor) -> Tensor:
        return values.mean(0, keepdim=True) if len(values) > _MOST_COLUMNS else values

    def gaps(level: Tensor) -> Tensor:
        return pooled((predict(level) - targets.nan_to_num()).where(~targets.isnan(), 0).mean(0))

    level, slopes = _newton(gaps, torch.zeros_like(moves))
    if not slopes.any():  # as behind a ReLU
        level, slopes = _newton(gaps, torch.ones_like(moves))
    baseline = predict(level)
    residual = Spread(targets - baseline).size
    residual = residual.where(residual > 1e-6 * (size := Spread(targets).size), size)
    residual = residual.where(residual > 0, 1)
    if slopes.any():
        effect = slopes.abs().sum(1) / pooled(residual)
        moved = slopes.any(0)
        scale = effect[slopes.abs().argmax(0)].reciprocal().where(moved, 1)
        level = level * moved
    else:  # no constant shows in the output, as where that is a derivative
        effect = ((predict(level, 1.0) - baseline) / residual).square().mean().sqrt()
        level, scale = torch.zeros_like(level), (0.3 / effect).expand_as(level)
    finite = math.isfinite(level.sum() + scale.sum() + residual.sum())
    return (level, scale, residual) if finite else None


def _newton(gaps: Callable[[Tensor], Tensor], point: Tensor) -> tuple[Tensor, Tensor]:
    """Bring `gaps` to zero, halving each step until it helps; also return the last Jacobian."""
    for _ in range(_NEWTON_STEPS):
        with torch.enable_grad():
            slopes = torch.autograd.functional.jacobian(gaps, point).nan_to_num(0, 0, 0)
        gap = gaps(point)
        step = torch.linalg.pinv(slopes) @ gap
        shorter = (point - step * 0.5**halvings for halvings in range(_HALVINGS))
        small = not step.abs().max() > 1e-5 * point.abs().max()
        better = None if small else next((p for p in shorter if gaps(p).norm() < gap.norm()), None)
        if better is None:
            break
        point = better
    return point, slopes
