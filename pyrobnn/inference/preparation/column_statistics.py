"""Where columns of numbers lie and how widely, and whether that is far from unit scale."""

import torch
from torch import Tensor

from pyrobnn.network.scaling import Units

_LARGE, _SMALL, _OFFSET = 4.0, 0.125, 4.0
_FEW_ROWS = 10  # fewer may lie close together by chance
_MANY_SPARSE = 16  # columns, which are then taken for pixels or counts of one kind
_WILD = 15.0  # interquartile ranges from the median


class Spread:
    """Statistics of each column of (rows, columns), in float64. NaN entries do not count.

    Wild entries are pulled in first, so that a heavy tail does not shrink all the others.

    Attributes:
        mean: (columns,), as are the rest.
        std: The standard deviation.
        size: The root mean square.
        off: Whether the column is large, or narrow, or far from zero for its width. One that is
            mostly a single value, such as an indicator or a border pixel, is judged by its size.
    """

    def __init__(self, values: Tensor) -> None:
        values = values.detach()[:: (values.numel() // 2**19) | 1].double()
        low, median, high = values.nanquantile(values.new_tensor([0.25, 0.5, 0.75]), dim=0)
        varied = ((values == median).sum(0) <= len(values) / 2) & (high > low)
        reach = (_WILD * (high - low)).where(varied, torch.inf)
        values = values.clamp(median - reach, median + reach)
        self.mean = values.nanmean(0).nan_to_num()
        self.std = (values - self.mean).square().nanmean(0).sqrt().nan_to_num()
        self.size = torch.hypot(self.mean, self.std)
        self._scale = self.std.where(varied, _sparse_scales(values - median, ~varied))
        narrow = (self.std < _SMALL) | (self.mean.abs() > _OFFSET * self.std)
        if len(values) < _FEW_ROWS:
            narrow = self.size < _SMALL**2
        # Only if every column is that small is it a matter of units.
        faint = 0 < values.nan_to_num().abs().max() < _SMALL**2
        self.off = (self.size > _LARGE) | (varied & narrow) | faint

    @property
    def is_off(self) -> bool:
        """Whether any column is far from unit scale."""
        return bool(self.off.any())

    def units(self, shifts: bool) -> Units:
        """Return the shift and scale that standardise each column, or only scale it."""
        scale = self._scale.where(self._scale > 0, self.size)
        scale = scale if shifts else scale.maximum(self.size)
        return self.mean * shifts, scale.where(scale > 0, 1)


def _sparse_scales(deviations: Tensor, sparse: Tensor) -> Tensor:
    """Return the typical size of the entries that are not a column's usual value.

    The standard deviation would blow a rare entry up. So would this, at a pixel that is hardly ever
    lit, so among many such columns none gets less than the median, unless it is an indicator.
    """
    scales = deviations.where(deviations != 0, torch.nan).square().nanmean(0).sqrt().nan_to_num()
    if (known := sparse & (scales > 0)).sum() < _MANY_SPARSE:
        return scales
    return scales.where(scales == 1, scales.clamp_min(scales[known].median()))
