"""Filter response normalisation (Singh and Krishnan, 2020)."""

import torch
from torch import Tensor, nn

from pyrobnn.settings import Count, Positive, check


class FRN(nn.Module):
    """max(scale · x / sqrt(mean x² + eps) + shift, threshold), for each image and channel.

    The mean is over the positions of an input of shape (N, channels, ...). No statistic is shared
    between rows, so unlike BatchNorm it leaves the likelihood a product over rows.

    Attributes:
        weight: (channels, 3). The columns are the scale, the shift and the threshold, which start
            at 1, 0 and 0. As one matrix they form one block, and so share a prior's row factors.
    """

    def __init__(self, channels: int, *, eps: float = 1e-6) -> None:
        super().__init__()
        check("channels", channels, Count)
        check("eps", eps, Positive)
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(channels, 3))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.weight.zero_()[:, 0] = 1

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3 or x.shape[1] != len(self.weight):
            raise ValueError(
                f"FRN expects (rows, {len(self.weight)}, positions...), not {tuple(x.shape)}."
            )
        scale, shift, threshold = self.weight.split(1, dim=1)
        flat = x.flatten(2)
        gain = scale * ((flat * flat).mean(2, keepdim=True) + self.eps).rsqrt()
        # max(y, t) = relu(y - t) + t, whose backward pass is much cheaper.
        return (torch.addcmul(shift - threshold, flat, gain).relu() + threshold).reshape(x.shape)

    def extra_repr(self) -> str:
        return f"{len(self.weight)}, eps={self.eps}"
