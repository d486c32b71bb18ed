"""The least noise that a fit may settle on, for targets that have none."""

import torch
from torch import Tensor

from pyrobnn.data.rows.rows import Rows
from pyrobnn.models import Likelihood
from pyrobnn.models.likelihoods.noise import NOISE, ScaledNoise
from pyrobnn.models.sites import Values

_ROWS = 256


def noise_floor(likelihood: Likelihood, rows: Rows, noise: Tensor) -> Tensor:
    """Return the least value of each noise scale, in the shape and dtype of `noise`.

    With ε the dtype's precision, it is ε^⅔ of the targets' spread, which is 2.4e-5 in float32, and
    at least four rounding errors of their size. Residuals below that are the network's rounding,
    and a curvature that divides by their square overflows. A constant's spread is taken as its
    size, or as 1 if that is 0.
    """
    y = likelihood.plain_targets(next(rows.batches(rows.pass_size(_ROWS)))[1])
    y = y.double().reshape(-1, noise.numel())
    size = y.square().nanmean(0).sqrt().nan_to_num()
    spread = (y - y.nanmean(0)).square().nanmean(0).sqrt()
    eps = torch.finfo(noise.dtype).eps
    spread = spread.where(spread > eps * size, size.where(size > 0, 1))
    return torch.maximum(eps ** (2 / 3) * spread, 4 * eps * size).to(noise).reshape(noise.shape)


def learns_noise(likelihood: Likelihood) -> bool:
    """Tell whether the likelihood has a site for a noise scale in the targets' own units."""
    return isinstance(plain := likelihood.plain, ScaledNoise) and plain.scale is None


def floored(values: Values, likelihood: Likelihood, rows: Rows) -> Values:
    """Return the sites' values, with any such noise scales raised to their floor."""
    if not learns_noise(likelihood) or NOISE not in values:
        return values
    return values | {NOISE: values[NOISE].maximum(noise_floor(likelihood, rows, values[NOISE]))}
