"""From a regression network's outputs, drawn or normal, to a mixture for each row."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.models.likelihoods import Gaussian, Likelihood, MixtureDensity
from pyrobnn.models.likelihoods.heteroscedastic import Heteroscedastic
from pyrobnn.models.likelihoods.observed import ObservedNormal
from pyrobnn.posterior.predictions.distribution import Distributions
from pyrobnn.posterior.predictions.links import jittered_root, normal_points
from pyrobnn.posterior.predictions.multimodal import Multimodal
from pyrobnn.posterior.predictions.quadrature import even_grid
from pyrobnn.posterior.predictions.regression import RegressionPrediction

_GRID, _NOISE_GRID = 241, 49
_DRAWS, _NOISE_DRAWS = 512, 128
_CONDITIONED_OUTPUTS = 16


def from_draws(
    likelihood: Likelihood,
    outputs: Tensor,
    values: Mapping[str, Tensor],
    target_shape: tuple[int, ...],
    weights: Tensor | None = None,
    *,
    grid: int = 0,
    covariance: Tensor | None = None,
) -> RegressionPrediction:
    """Mix outputs (draws, rows, ...) and sites (draws, ...), equally unless there are `weights`.

    `grid` is that of `Distributions`, and `covariance` that of `RegressionPrediction`.
    """
    shape = likelihood.target_shape(outputs[0])
    if math.prod(shape) == math.prod(target_shape):  # else sequences of another length
        shape = target_shape
    if weights is None:
        weights = outputs.new_full((len(outputs),), 1 / len(outputs))
    lined_up = {
        name: value.reshape(len(value), *[1] * (outputs.ndim - value.ndim), *value.shape[1:])
        for name, value in values.items()
    }
    if type(likelihood) is MixtureDensity:
        peaks = Multimodal.of(*likelihood.parts(outputs, lined_up), weights)
        return RegressionPrediction.of(peaks, outputs, shape, likelihood.ignore_nan)
    if type(likelihood) is Gaussian:
        parts = outputs, likelihood.noise(outputs, lined_up).expand_as(outputs)
    elif type(likelihood) is Heteroscedastic or isinstance(likelihood, ObservedNormal):
        parts = likelihood.mean_and_noise(outputs, lined_up)
    else:
        precise = {name: value.double() for name, value in lined_up.items()}
        block = Distributions(likelihood, outputs, precise, weights, grid)
        return RegressionPrediction.of(block, outputs, shape, likelihood.ignore_nan)
    loc, noise = (part.reshape(*outputs.shape[:2], *shape) for part in parts)
    return RegressionPrediction(loc, noise, weights, covariance, likelihood.ignore_nan)


def from_normal(
    likelihood: Likelihood,
    mean: Tensor,
    covariance: Tensor,
    values: Mapping[str, Tensor],
    target_shape: tuple[int, ...],
    *,
    num_samples: int | None = None,
    seed: int = 0,
) -> RegressionPrediction:
    """Integrate over normal outputs with a mean (rows, ...) and a covariance (rows, K, K).

    Means under normal noise are integrated exactly: all of `Gaussian`'s outputs, and given the
    noise terms, the other half of `Heteroscedastic`'s. Of what is left, a single output takes an
    even grid over six standard deviations, which gathers around a target if the noise is narrower
    than its step. Several take antithetic Sobol points.
    """
    size, exact = covariance.shape[-1], 0
    if type(likelihood) is Gaussian:
        exact = size
    elif type(likelihood) is Heteroscedastic and mean.ndim == 2 and size <= _CONDITIONED_OUTPUTS:
        exact = size // 2
    if exact == size:
        outputs, weights, left = mean[None], mean.new_ones(1), covariance
    else:
        # An upper root makes the last outputs depend on the last points alone.
        root = jittered_root(covariance.double().flip(1, 2), covariance).flip(1, 2)
        points, weights = _points(size - exact, bool(exact), num_samples, seed)
        offsets = (root[:, :, exact:] @ points.to(root)).movedim(-1, 0)
        outputs, weights = mean + offsets.reshape(-1, *mean.shape).to(mean), weights.to(mean)
        left = root[:, :exact, :exact] @ root[:, :exact, :exact].mT
    repeated = {name: value.expand(len(outputs), *value.shape) for name, value in values.items()}
    mixed = likelihood, outputs, repeated, target_shape, weights
    if exact:
        return from_draws(*mixed, covariance=left.to(mean.dtype).expand(len(outputs), *left.shape))
    coarse = size == 1 and _is_coarse(likelihood, outputs, values)
    return from_draws(*mixed, grid=len(outputs) if coarse else 0)


@torch.no_grad()
def _is_coarse(likelihood: Likelihood, grid: Tensor, values: Mapping[str, Tensor]) -> bool:
    """Tell whether a step anywhere exceeds half the noise's width in the output, 1 / √Fisher."""
    outputs = grid[[len(grid) // 4, len(grid) // 2, -len(grid) // 4]].flatten(0, 1)
    fisher = likelihood.hessian(values).multiply(outputs, torch.ones_like(outputs)[None])
    return bool((fisher.view(3, -1) * (grid[1] - grid[0]).flatten().square() > 0.25).any())


def _points(size: int, smooth: bool, count: int | None, seed: int) -> tuple[Tensor, Tensor]:
    """Return points (size, count) that stand for a standard normal, and their weights."""
    if size == 1:
        points, weights = even_grid(max(count or 0, _NOISE_GRID if smooth else _GRID))
        return points[None], weights
    count = count or (_NOISE_DRAWS if smooth else _DRAWS)
    engine = torch.quasirandom.SobolEngine(size, True, seeds.derive(seed, "link"))
    return normal_points(engine, count), torch.full((count,), 1 / count, dtype=torch.float64)
