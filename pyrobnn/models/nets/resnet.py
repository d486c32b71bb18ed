"""Residual networks (He et al., 2016)."""

from torch import Tensor, nn

from pyrobnn.models.nets.base import BuiltIn


class ResNet18(BuiltIn):
    """torchvision's ResNet-18, untrained: (N, in_channels, H, W) -> (N, num_classes).

    The layers keep torchvision's names, so its state dicts load where the sizes agree.

    Args:
        in_channels: 1 for grey images, 3 for colour.
        num_classes: The number of logits.
    """

    def __init__(self, in_channels: int = 3, num_classes: int = 10) -> None:
        from torchvision.models import resnet18

        super().__init__({"in_channels": in_channels, "num_classes": num_classes})
        stock = resnet18(num_classes=num_classes)
        if in_channels != 3:
            stock.conv1 = nn.Conv2d(in_channels, 64, 7, stride=2, padding=3, bias=False)
            nn.init.kaiming_normal_(stock.conv1.weight, mode="fan_out", nonlinearity="relu")
        for name, layer in stock.named_children():
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        *body, output = self.children()
        for layer in body:
            x = layer(x)
        return output(x.flatten(1))
