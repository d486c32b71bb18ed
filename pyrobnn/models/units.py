"""The shift and scale by which a fit has standardised the targets, one for each column or all."""

import torch
from torch import Tensor, nn

from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods import Likelihood
from pyrobnn.network.scaling import Units


def to_standard(y: Tensor, units: Units) -> Tensor:
    """Return (y - shift) / scale in float64, for targets of shape (rows, ...)."""
    shift, scale = (part.to(y.device) for part in units)
    if len(shift) > 1 and y.shape[1:].numel() != len(shift):
        raise DataError(f"y must have {len(shift)} columns, but has shape {tuple(y.shape)}.")
    shape = y.shape[1:] if len(shift) > 1 else ()
    return (y.double() - shift.view(shape)) / scale.view(shape)


def to_raw(y: Tensor, units: Units) -> Tensor:
    """Return shift + scale · y. Draws may come before the rows."""
    shape = y.shape[1:] if y.shape[1:].numel() == len(units[0]) else (-1,)
    raw = y.double() * units[1].view(shape) + units[0].view(shape)
    return raw.to(result_dtype(units, y.dtype))


def result_dtype(units: Units, dtype: torch.dtype) -> torch.dtype:
    """Return `dtype`, or float64 if raw targets would lose digits in it, or their squares range."""
    shift, scale = units
    suits = (shift.abs() < 1000 * scale) & (scale > 1e-12) & (scale < 1e12)
    return dtype if suits.all() else torch.float64


def along_output(units: Units, likelihood: Likelihood, output: Tensor) -> Units:
    """Return the targets' units for the output, whose last axis may end in terms for the noise."""
    shape = likelihood.target_shape(output)
    if shape == output.shape[1:]:
        return units
    extra = (0, output.shape[-1] - shape[-1])
    shift, scale = (part.expand(shape[-1]) for part in units)
    return nn.functional.pad(shift, extra), nn.functional.pad(scale, extra, value=1.0)
