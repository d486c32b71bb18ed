"""The patches that a convolution multiplies by its kernel, and their Gram matrix."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pyrobnn.curvature.memory import budget


class Patches:
    """The geometry of a call of `conv1d`, `conv2d` or `conv3d`, from its arguments by name."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._taps = tuple(arguments["weight"].shape[2:])
        dims = len(self._taps)

        def each(name: str, default: int) -> list[int]:
            value = arguments.get(name, default)
            values = [value] if isinstance(value, int) else list(value)
            return values * (dims // len(values))

        self._dilations, self._strides = each("dilation", 1), each("stride", 1)
        self._spans = [d * (tap - 1) for d, tap in zip(self._dilations, self._taps, strict=True)]
        if arguments.get("padding") == "same":
            pads = [(span // 2, span - span // 2) for span in self._spans]
        elif arguments.get("padding") == "valid":
            pads = []
        else:
            pads = [(pad, pad) for pad in each("padding", 0)]
        self._input = arguments["input"]
        if any(after for _, after in pads):
            self._input = F.pad(self._input, [side for pair in reversed(pads) for side in pair])

    def write(self, bias: bool) -> Tensor:
        """Return the patches, with a one for the bias, as ([batch], *output positions, columns)."""
        x, dims = self._input, len(self._taps)
        flat = x.flatten(-dims - 1)
        size = flat.shape[-1]
        index = self._view(torch.arange(size, device=x.device).view(x.shape[-dims - 1 :]))
        index = index.flatten(0, dims).movedim(0, -1)
        if bias:
            flat, index = F.pad(flat, (0, 1), value=1), F.pad(index, (0, 1), value=size)
        return flat.index_select(-1, index.flatten()).unflatten(-1, index.shape)

    def favours_gram(self) -> bool:
        """Whether `gram` costs less than writing the patches out and multiplying them."""
        x, dims = self._input, len(self._taps)
        channels, height, *rest = x.shape[-dims - 1 :]
        products = height * (channels * math.prod(rest)) ** 2
        images = x.shape[: -dims - 1].numel()
        # Multiply-adds, with a number written out counted as 64 of them.
        direct = self._view(x).numel() * (channels * math.prod(self._taps) + 64)
        fits = 8 * products <= budget(x.device)
        return fits and self._taps[0] * products * (images + 128) < direct

    def gram(self, bias: bool) -> Tensor:
        """Return Σ a aᵀ over all patches a, without writing them out.

        Each entry is a sum of products of two of the inputs' lines (their slices along the first
        spatial axis). For many small images, those products cost far less than the patches,
        which repeat each pixel at every tap.
        """
        dims, taps = len(self._taps), self._taps[0]
        x = self._input.reshape(-1, *self._input.shape[-dims - 1 :])
        lines, columns = x.movedim(2, 0), x.shape[1] * math.prod(self._taps)
        gram = self._line_gram(lines.flatten(2)).view(2 * (taps, *lines.shape[2:]))
        gram = gram.transpose(0, 1).transpose(dims + 1, dims + 2)
        for dim in range(1, dims):
            first, second = 1 + dim, dims + 2 + dim
            windows = self._windows(self._windows(gram, first, dim), second, dim)
            gram = windows.diagonal(dim1=first, dim2=second).sum(-1)
            gram = gram.movedim((-2, -1), (first, second))
        gram = gram.reshape(columns, columns)
        if not bias:
            return gram
        summed = self._view(x.sum(0)).reshape(columns, -1)
        edge = torch.cat([summed.sum(1), summed.new_tensor([len(x) * summed.shape[1]])])
        return torch.cat([torch.cat([gram, edge[None, :-1]]), edge[:, None]], dim=1)

    def _line_gram(self, lines: Tensor) -> Tensor:
        """Turn lines (height, batch, width) into their Gram matrix (taps, width, taps, width)."""
        taps, dilation, (height, _, width) = self._taps[0], self._dilations[0], lines.shape
        identity = torch.eye(height, dtype=lines.dtype, device=lines.device)
        under_tap = self._windows(identity, 0, 0).sum(0).T
        gram = lines.new_empty(taps, width, taps, width)
        for apart in range(taps):
            count = height - apart * dilation
            products = lines[:count].mT @ lines[height - count :]
            sums = torch.tensordot(under_tap[: taps - apart, :count], products, 1)
            for tap, block in enumerate(sums):
                gram[tap + apart, :, tap] = block.T
                gram[tap, :, tap + apart] = block
        return gram

    def _view(self, x: Tensor) -> Tensor:
        dims = len(self._taps)
        channel = x.ndim - dims - 1
        for dim in range(dims):
            x = self._windows(x, channel + 1 + dim, dim)
        return x.movedim((channel, *range(-dims, 0)), tuple(range(dims + 1)))

    def _windows(self, x: Tensor, axis: int, dim: int) -> Tensor:
        """Turn `axis` into the output positions along `dim`, and append an axis of taps."""
        return x.unfold(axis, self._spans[dim] + 1, self._strides[dim])[
            ..., :: self._dilations[dim]
        ]
