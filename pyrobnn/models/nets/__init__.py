"""Built-in networks. Each has a `declaration()`, so a saved posterior can rebuild it by name."""

from torch import nn

from pyrobnn.models.nets.lenet import LeNet, WideLeNet
from pyrobnn.models.nets.lstm import LSTMForecaster
from pyrobnn.models.nets.mlp import MLP
from pyrobnn.models.nets.resnet import ResNet18
from pyrobnn.models.nets.resnet20 import ResNet20
from pyrobnn.models.nets.small_resnet import SmallResNet
from pyrobnn.models.nets.table import TableNet
from pyrobnn.models.nets.transformer import TransformerClassifier
from pyrobnn.network import FRN

__all__ = [
    "FRN",
    "MLP",
    "NETS",
    "LSTMForecaster",
    "LeNet",
    "ResNet18",
    "ResNet20",
    "SmallResNet",
    "TableNet",
    "TransformerClassifier",
    "WideLeNet",
]

NETS: dict[str, type[nn.Module]] = {
    net.__name__: net
    for net in (
        MLP,
        TableNet,
        LeNet,
        WideLeNet,
        ResNet18,
        ResNet20,
        SmallResNet,
        LSTMForecaster,
        TransformerClassifier,
    )
}
