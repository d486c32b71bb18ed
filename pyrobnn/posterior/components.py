"""From a regression network's outputs, drawn or normal, to a mixture for each row."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.models.likelihoods import Gaussian, Likelihood
from pyrobnn.models.likelihoods.heteroscedastic import Heteroscedastic
from pyrobnn.posterior.distribution import DistributionPrediction
from pyrobnn.posterior.links import jittered_root, normal_points
from pyrobnn.posterior.regression import RegressionPrediction

Regression = RegressionPrediction | DistributionPrediction

_GRID, _NOISE_GRID, _REACH = 241, 49, 6.0
_DRAWS, _NOISE_DRAWS = 512, 128
_CONDITIONED_OUTPUTS = 16


def from_draws(
    likelihood: Likelihood,
    outputs: Tensor,
    values: Mapping[str, Tensor],
    target_shape: tuple[int, ...],
    weights: Tensor | None = None,
) -> Regression:
    """Mix outputs (draws, rows, ...) and sites (draws, ...), equally unless there are `weights`."""
    shape = likelihood.target_shape(outputs[0])
    if math.prod(shape) == math.prod(target_shape):  # else sequences of another length
        shape = target_shape
    if weights is None:
        weights = outputs.new_full((len(outputs),), 1 / len(outputs))
    lined_up = {
        name: value.reshape(len(value), *[1] * (outputs.ndim - value.ndim), *value.shape[1:])
        for name, value in values.items()
    }
    if type(likelihood) is Gaussian:
        parts = outputs, likelihood.noise(outputs, lined_up).expand_as(outputs)
    elif type(likelihood) is Heteroscedastic:
        parts = likelihood.mean_and_noise(outputs, lined_up)
    else:
        return DistributionPrediction(likelihood, outputs, lined_up, weights, shape)
    loc, noise = (part.reshape(*outputs.shape[:2], *shape) for part in parts)
    return RegressionPrediction(loc, noise, weights)


def from_normal(
    likelihood: Likelihood,
    mean: Tensor,
    covariance: Tensor,
    values: Mapping[str, Tensor],
    target_shape: tuple[int, ...],
    *,
    num_samples: int | None = None,
    seed: int = 0,
) -> Regression:
    """Integrate over normal outputs with a mean (rows, ...) and a covariance (rows, K, K).

    Means under normal noise are integrated exactly: all of `Gaussian`'s outputs, and given the
    noise terms, the other half of `Heteroscedastic`'s. Of what is left, a single output takes an
    even grid over six standard deviations, and several take antithetic Sobol points.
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
    mixture = from_draws(likelihood, outputs, repeated, target_shape, weights)
    if not exact:
        return mixture
    own = left.to(mean.dtype).expand(len(outputs), *left.shape)
    return RegressionPrediction(mixture.loc, mixture.noise, weights, own)


@torch.no_grad()
def points_needed(
    likelihood: Likelihood, mean: Tensor, covariance: Tensor, values: Mapping[str, Tensor]
) -> int:
    """Return the size of grid that resolves a single output's noise, or 0 if the usual one does.

    The grid's step must stay below about 1.5 times the noise's width in the output, 1 / √Fisher.
    """
    if type(likelihood) is Gaussian or covariance.shape[-1] > 1:
        return 0
    fisher = likelihood.hessian(values).multiply(mean, torch.ones_like(mean)[None])
    sharpest = float((fisher.flatten() * covariance.flatten()).max().sqrt().clamp_max(1e8))
    needed = math.ceil(2 * _REACH * sharpest / 1.5)
    return needed if needed > _GRID else 0


def _points(size: int, smooth: bool, count: int | None, seed: int) -> tuple[Tensor, Tensor]:
    """Return points (size, count) that stand for a standard normal, and their weights."""
    if size == 1:
        count = max(count or 0, _NOISE_GRID if smooth else _GRID)
        grid = torch.linspace(-_REACH, _REACH, count, dtype=torch.float64)
        return grid[None], (-grid.square() / 2).softmax(0)
    count = count or (_NOISE_DRAWS if smooth else _DRAWS)
    engine = torch.quasirandom.SobolEngine(size, True, seeds.derive(seed, "link"))
    return normal_points(engine, count), torch.full((count,), 1 / count, dtype=torch.float64)
