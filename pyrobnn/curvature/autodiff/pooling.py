"""Quicker max pooling on the CPU, where it takes half of a small conv net's forward pass."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_INCREASING = {
    torch.tanh,
    Tensor.tanh,
    torch.sigmoid,
    Tensor.sigmoid,
    torch.relu,
    Tensor.relu,
    F.relu,
}


class QuickPooling(TorchFunctionMode):
    """Gives `max_pool2d` the same values and gradients for less.

    Torch's kernel is vectorised only across channels that lie last in memory, so all planes of a
    batch are made the channels of one image. Where the pool follows an increasing activation f,
    gradients take the way f(pool(z)), on which each backward pass has fewer entries to scale.
    """

    def __init__(self) -> None:
        super().__init__()
        self._activation: tuple[Callable[[Tensor], Tensor], Tensor, Tensor, int] | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.max_pool2d and args and _suits(args[0]) and not kwargs.get("return_indices"):
            return self._pool(args[0], args[1:], kwargs)
        result = func(*args, **kwargs)
        if func in _INCREASING and args and result.requires_grad and result is not args[0]:
            self._activation = func, args[0], result, args[0]._version + result._version
        return result

    def _pool(self, x: Tensor, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        planes = x.detach().flatten(0, 1).flatten(1).T.contiguous()
        image = planes.view(1, *x.shape[2:], -1).permute(0, 3, 1, 2)
        values, indices = F.max_pool2d(image, *args, **kwargs | {"return_indices": True})
        shape = (*x.shape[:2], *values.shape[2:])
        if not (x.requires_grad and torch.is_grad_enabled()):
            return _planes_first(values).view(shape)
        indices = _planes_first(indices).view(*x.shape[:2], -1)
        if self._activation is not None:
            activation, before, after, versions = self._activation
            if after is x and before._version + after._version == versions:
                # The copy lets the network go on in place, as it may after a pool.
                return activation(before.flatten(2).gather(2, indices)).view(shape).clone()
        return x.flatten(2).gather(2, indices).view(shape)


def _suits(x: Tensor) -> bool:
    return x.device.type == "cpu" and x.ndim == 4 and x.is_contiguous() and x.numel() > 0


def _planes_first(image: Tensor) -> Tensor:
    return image[0].flatten(1).contiguous()
