"""The residual network for small images of He et al. (2016), with batch normalisation."""

from torch import Tensor, nn

from pyrobnn.models.nets.base import BuiltIn


def _normalized_conv(inputs: int, outputs: int, side: int, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.first = _normalized_conv(inputs, outputs, 3, stride)
        self.second = _normalized_conv(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _normalized_conv(inputs, outputs, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class SmallResNet(BuiltIn):
    """A BatchNorm-ReLU ResNet: (N, in_channels, H, W) -> (N, num_classes).

    The layers are `stem`, `blocks.0`, ... (stages of 16, 32 and 64 channels) and, after a mean over
    positions, `output`. The default has 78,042 weights, and `depth=3` has 272,474.

    Args:
        in_channels: 1 for grey images, 3 for colour.
        num_classes: The number of logits.
        depth: Residual blocks in each stage.
    """

    def __init__(self, in_channels: int = 3, num_classes: int = 10, *, depth: int = 1) -> None:
        super().__init__({"in_channels": in_channels, "num_classes": num_classes, "depth": depth})
        widths = [16] * (1 + depth) + [32] * depth + [64] * depth
        self.stem = _normalized_conv(in_channels, 16, 3)
        self.blocks = nn.Sequential(*map(_Residual, widths, widths[1:]))
        self.output = nn.Linear(64, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.blocks(self.stem(x).relu()).mean((2, 3)))
