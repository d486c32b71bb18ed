"""By how much a trained network's errors on new rows exceed its residuals on the rows given.

Linearised at its weights θ, a network is a regression of ỹ = residual + Jθ on the kernel
K = J V Jᵀ, where V holds each block's mean squared weight. We find the ridge λ under which that
regression leaves residuals as large as the network's. Its leave-one-out errors, which are
[(K + λ)⁻¹ ỹ]ᵢ / [(K + λ)⁻¹]ᵢᵢ, then stand for the network's.

That holds only if the network was trained on these rows, which its residuals show: training takes
them out of K's leading directions, whereas on unseen rows they are as large there as anywhere.
"""

import math

import torch
from torch import Tensor

from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.training.noise_floor import learns_noise
from pyrobnn.models import BNN, Frozen, Heteroscedastic, Isotropic
from pyrobnn.models.likelihoods.mixture import MixtureDensity
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.models.plan import Plan
from pyrobnn.models.sites import Values
from pyrobnn.posterior.latents import Latents

COLLAPSE = (
    "The noise was estimated on rows that the network had trained on, or may have, and it has "
    "enough weights to fit their noise, so the intervals may be far too narrow. Pass unseen rows "
    "as valid=."
)

_MOST_OUTPUTS, _MOST_ENTRIES = 2000, 2**24  # of all rows, and of their Jacobian
_NORMAL_QUANTILE = 1.645  # of |z|, at 90%
_FEWEST_TARGETS, _TARGETS_PER_WEIGHT, _ROUNDING = 16, 4, 1e-5
_LOG_SPREAD, _STANDARD_ERRORS = 1.11, 2.5  # the first is that of log |z| for a standard normal z


def trained_weights(model: BNN) -> int:
    """Count the weights that are not `Frozen()`."""
    return sum(block.size for block, prior in model.plan.items() if not isinstance(prior, Frozen))


def is_affordable(model: BNN, rows: Rows, output: Tensor) -> bool:
    """Tell whether the whole Jacobian is small enough for `optimism`."""
    outputs = len(rows) * output[0].numel()
    small = outputs <= _MOST_OUTPUTS and outputs * trained_weights(model) <= _MOST_ENTRIES
    return small and rows.in_memory


def optimism(
    model: BNN, rows: Rows, output: Tensor, values: Values, *, seen: bool = False
) -> float | None:
    """Return the factor on the noise in `values` that suits new rows, if it can be estimated.

    It is `None` if the weights are too few to matter, the Jacobian is too large, or the network
    does not seem to have been trained on the rows. `seen` says that it was.
    """
    is_plain = model.likelihood.plain is model.likelihood
    if not (is_plain and learns_noise(model.likelihood) and is_affordable(model, rows, output)):
        return None
    targets = rows.tensors()[1].numel()
    if not _FEWEST_TARGETS <= targets < _TARGETS_PER_WEIGHT * trained_weights(model):
        return None
    features, fitted, residuals = _linearised(model, rows, values)
    kernel, vectors = torch.linalg.eigh(features @ features.T)
    kernel, signal = kernel.clamp_min(0), vectors.T @ (fitted + residuals)
    if not kernel[-1] > 0:
        return None
    ridges = kernel[-1] * torch.logspace(-12, 2, 141).to(kernel)
    left = ridges[:, None] / (ridges[:, None] + kernel)  # the share of ỹ that each leaves
    left = left[((left * signal).norm(dim=1) - residuals.norm()).abs().argmin()]
    leading = min(int((left < 0.5).sum()), len(kernel) // 2)
    # Residuals that are only rounding show nothing, but no network gets there unseen.
    interpolates = residuals.norm() < _ROUNDING * signal.norm() and features.shape[1] > len(signal)
    if not (seen or interpolates or (leading and _were_fitted(vectors.T @ residuals, leading))):
        return None
    errors = (vectors @ (left * signal)) / (vectors.square() @ left)
    # A linear extrapolation exaggerates the largest errors, so quantiles are compared.
    new, training = (float(part.abs().quantile(0.9)) for part in (errors, residuals))
    return new / max(training, _NORMAL_QUANTILE)


def may_have_collapsed(model: BNN, rows: Rows, values: Values) -> bool:
    """Tell whether the noise is small, and the weights enough to have fitted these rows' noise."""
    if NOISE not in values:
        return False
    y = model.likelihood.plain_targets(next(rows.batches(1000))[1]).double()
    many = trained_weights(model) > len(rows) * y[0].numel() / 2
    return many and bool(values[NOISE].min() < y[y.isfinite()].std(correction=0) / 5)


def note_on(factor: float) -> str:
    """Return the sentence that a record gets for this factor."""
    return (
        f"The network had been trained on these rows, so the noise was raised {factor:.2g} times, "
        f"to its linearised leave-one-out error."
    )


def _linearised(model: BNN, rows: Rows, values: Values) -> tuple[Tensor, Tensor, Tensor]:
    """Return J √V, Jθ and the residuals of the known targets, each in units of its noise."""
    plan: Plan = {b: p if isinstance(p, Frozen) else Isotropic() for b, p in model.plan.items()}
    latents, likelihood, (x, y) = (
        Latents(model.replace(plan=plan)),
        model.likelihood,
        rows.tensors(),
    )
    linearization, blocks = latents.linearization(), latents.blocks
    mean, noise = linearization.output(x), values[NOISE]
    jacobian, y = linearization.jacobian(x).view(*mean.shape, -1), likelihood.align(mean, y)
    if isinstance(likelihood, Heteroscedastic | MixtureDensity):
        mean, noise = likelihood.mean_and_noise(mean, values)
        jacobian = jacobian[..., : mean.shape[-1], :]
    known = y.isfinite()
    jacobian = jacobian[known].double() / noise.expand_as(y)[known][:, None]
    variances = latents.squares() / jacobian.new_tensor(blocks.block_sizes)
    residuals = ((y - mean) / noise)[known].double()
    fitted = jacobian @ latents.mode().double()
    return jacobian.mul_(blocks.spread(variances.sqrt())), fitted, residuals


def _were_fitted(coefficients: Tensor, leading: int) -> bool:
    """Tell whether the last `leading` coefficients are clearly smaller than the others."""
    logs = coefficients.abs().clamp_min(1e-30).log()
    gap = float(logs[:-leading].mean() - logs[-leading:].mean())
    error = _LOG_SPREAD * math.sqrt(1 / leading + 1 / (len(logs) - leading))
    return gap > _STANDARD_ERRORS * error
