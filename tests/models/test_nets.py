import json

import pytest
import torch
from torch import nn

from pyrobnn.errors import SettingError
from pyrobnn.models.nets import MLP, NETS, LeNet, ResNet18, SmallResNet, WideLeNet
from pyrobnn.settings import build


@pytest.mark.parametrize(
    ("make", "shape", "outputs"),
    [
        (lambda: MLP(3, 2, hidden=(5, 4), activation="tanh"), (3,), 2),
        (lambda: MLP(12, 1, hidden=()), (3, 2, 2), 1),
        (lambda: LeNet(3, 4, image_size=32, activation="relu", padding=1), (3, 32, 32), 4),
        (lambda: SmallResNet(1, 4, depth=2), (1, 9, 9), 4),
        (WideLeNet, (1, 28, 28), 10),
        (lambda: ResNet18(1, 7), (1, 28, 28), 7),
    ],
)
def test_a_declaration_rebuilds_the_same_function(make, shape, outputs):
    net = make().eval()
    again = build(json.loads(json.dumps(net.declaration())), NETS, "a test").eval()
    again.load_state_dict(net.state_dict())
    x = torch.randn(2, *shape)
    assert net(x).shape == (2, outputs)
    assert torch.equal(net(x), again(x))
    last = list(net.modules())[-1]
    assert isinstance(last, nn.Linear) and last.out_features == outputs


def test_lenet_has_the_published_sizes():
    assert sum(p.numel() for p in LeNet().parameters()) == 44_426
    assert sum(p.numel() for p in LeNet(activation="relu", padding=2).parameters()) == 61_706


def test_the_small_resnet_has_the_documented_sizes():
    sizes = [sum(p.numel() for p in SmallResNet(depth=depth).parameters()) for depth in (1, 3)]
    assert sizes == [78_042, 272_474]


def test_resnet18_is_torchvisions():
    from torchvision.models import resnet18

    ours, stock = ResNet18().eval(), resnet18(num_classes=10).eval()
    ours.load_state_dict(stock.state_dict())
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(ours(x), stock(x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: MLP(3, 1, hidden=50), "hidden must be a list"),
        (lambda: MLP(3, 1, hidden=[0]), "Each entry of hidden"),
        (lambda: MLP(3, 1, activation="tahn"), "'tanh'"),
        (lambda: LeNet(image_size=8), "padding to at least 4"),
    ],
)
def test_bad_sizes_are_named(make, message):
    with pytest.raises(SettingError, match=message):
        make()
