"""LeNet-5 (LeCun et al., 1998) with max pooling, and a wider one."""

from torch import Tensor, nn

from pyrobnn.errors import SettingError
from pyrobnn.models.nets.activations import activation_layer
from pyrobnn.models.nets.base import BuiltIn
from pyrobnn.settings import Whole, check


class LeNet(BuiltIn):
    """Two 5×5 convolutions (6 and 16 channels), each pooled, then dense layers of 120 and 84.

    Maps (N, in_channels, image_size, image_size) to (N, num_classes). The default has 44,426
    weights; `activation="relu", padding=2` gives the other common form, with 61,706.

    Args:
        in_channels: 1 for grey images, 3 for colour.
        num_classes: The number of logits.
        image_size: The side of the square images.
        activation: "relu", "tanh", "gelu" or "silu".
        padding: Zeros added on each side before the first convolution.
    """

    widths = (6, 16, 120, 84)

    def __init__(
        self,
        in_channels: int = 1,
        num_classes: int = 10,
        *,
        image_size: int = 28,
        activation: str = "tanh",
        padding: int = 0,
    ) -> None:
        sizes = {"in_channels": in_channels, "num_classes": num_classes, "image_size": image_size}
        check("padding", padding, Whole)
        super().__init__(sizes, activation=activation, padding=int(padding))
        side = ((image_size + 2 * padding - 4) // 2 - 4) // 2
        if side < 1:
            raise SettingError(
                f"Images of side {image_size} are too small for two pooled 5×5 convolutions; "
                f"set padding to at least {(17 - image_size) // 2}."
            )
        first, second, third, fourth = self.widths
        self.activation = activation_layer(activation)
        self.pool = nn.MaxPool2d(2)
        self.conv1 = nn.Conv2d(in_channels, first, 5, padding=padding)
        self.conv2 = nn.Conv2d(first, second, 5)
        self.dense1 = nn.Linear(second * side * side, third)
        self.dense2 = nn.Linear(third, fourth)
        self.output = nn.Linear(fourth, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.pool(self.activation(self.conv1(x)))
        x = self.pool(self.activation(self.conv2(x)))
        x = self.activation(self.dense1(x.flatten(1)))
        return self.output(self.activation(self.dense2(x)))


class WideLeNet(LeNet):
    """`LeNet` with three times the channels (18 and 48) and dense layers of 240 and 168."""

    widths = (18, 48, 240, 168)
