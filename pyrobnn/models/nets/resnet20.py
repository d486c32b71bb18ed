"""ResNet-20 (He et al., 2016) in the form that sampling papers use: FRN and Swish."""

import math

from torch import Tensor, nn
from torch.nn.functional import pad, silu

from pyrobnn.models.nets.base import BuiltIn
from pyrobnn.network import FRN

_TRUNCATED_STD = 0.8796256610342398  # of a standard normal that is cut off at ±2


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.halves = inputs != outputs
        stride, padding = (2, 0) if self.halves else (1, 1)
        self.conv1, self.norm1 = nn.Conv2d(inputs, outputs, 3, stride, padding), FRN(outputs)
        self.conv2, self.norm2 = nn.Conv2d(outputs, outputs, 3, padding=1), FRN(outputs)
        projection = [nn.Conv2d(inputs, outputs, 1, 2), FRN(outputs)] if self.halves else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        # "Same" padding at stride 2 adds a pixel after an even side, and around an odd one.
        y = pad(x, (x.shape[-1] % 2, 1, x.shape[-2] % 2, 1)) if self.halves else x
        y = self.norm2(self.conv2(silu(self.norm1(self.conv1(y)))))
        return silu(y + self.shortcut(x))


class ResNet20(BuiltIn):
    """ResNet20-FRN-Swish: (N, in_channels, H, W) -> (N, num_classes), with 274,042 weights.

    The layers are `stem`, `norm`, `blocks.0` to `blocks.8` (three each of 16, 32 and 64 channels)
    and, after a mean over positions, `output`. Kernels start as truncated normals of variance
    2 / fan_in, the output layer at 1 / fan_in, and biases at 0.

    Args:
        in_channels: 1 for grey images, 3 for colour.
        num_classes: The number of logits.
    """

    def __init__(self, in_channels: int = 3, num_classes: int = 10) -> None:
        super().__init__({"in_channels": in_channels, "num_classes": num_classes})
        widths = [16] * 4 + [32] * 3 + [64] * 3
        self.stem, self.norm = nn.Conv2d(in_channels, 16, 3, padding=1), FRN(16)
        self.blocks = nn.Sequential(*map(_Residual, widths, widths[1:]))
        self.output = nn.Linear(64, num_classes)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                variance = (1 if layer is self.output else 2) / layer.weight[0].numel()
                std = math.sqrt(variance) / _TRUNCATED_STD
                nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
                assert layer.bias is not None
                nn.init.zeros_(layer.bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.blocks(silu(self.norm(self.stem(x)))).mean((2, 3)))
