"""Soft labels: class probabilities as targets."""

import torch
from torch import Tensor

from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.base import refuse_targets

_ROUNDING = 0.02  # how far from 1 probabilities may sum, as they do when written to two places


def sums_to_one(y: Tensor, axis: int) -> bool:
    """Tell whether `y` holds probabilities along this axis."""
    return bool(((y.double().sum(axis) - 1).abs() <= _ROUNDING).all())


def check_probabilities(y: Tensor, axis: int, first_row: int = 0) -> None:
    """Raise `DataError` naming the first row that is no distribution along `axis`."""
    refuse_targets(y, y < 0, first_row, "class probabilities cannot be negative")
    totals = y.double().sum(axis)
    if len(bad := ((totals - 1).abs() > _ROUNDING).nonzero()):
        raise DataError(
            f"y has the shape of the logits, so it must hold class probabilities, but they sum to "
            f"{totals[tuple(bad[0])].item():.4g} in row {first_row + int(bad[0, 0])} (counting "
            f"from 0). For labels that do not exclude each other, use Bernoulli()."
        )


def expected(log_probs: Tensor, y: Tensor) -> Tensor:
    """Return Σ_k y_k log p_k over the last axis, where a class that cannot occur adds 0."""
    return (y * log_probs.where(y > 0, 0)).sum(-1)


def drawn(y: Tensor) -> Tensor:
    """Draw a label from each distribution along the last axis, the same ones every time."""
    noise = torch.empty(y.shape).exponential_(generator=torch.Generator().manual_seed(0))
    return (y / noise.clamp_min(1e-30).to(y.device)).argmax(-1)


def as_pair(y: Tensor) -> Tensor:
    """Return the probabilities of 0 and 1, along a new last axis, given those of 1."""
    return torch.stack([1 - y, y], -1)
