import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pyrobnn.curvature.autodiff.pooling import QuickPooling
from tests.curvature.dense import close

ACTIVATIONS = {
    "none": lambda z: z,
    "tanh": nn.Tanh(),
    "relu": nn.ReLU(),
    "in place": nn.ReLU(inplace=True),
    "changed later": lambda z: z.sigmoid().clone().neg_(),
    "not increasing": lambda z: z.tanh().cos(),
}
POOLS = [
    nn.MaxPool2d(2),
    nn.MaxPool2d(3, stride=2, padding=1, ceil_mode=True),
    lambda h: F.max_pool2d(h, (2, 3), 1, dilation=(2, 1)),
]


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_values_and_gradients_are_those_of_torch(name, pool):
    z = torch.randn(3, 2, 7, 6, dtype=torch.float64).round(decimals=1).requires_grad_()  # has ties

    def run():
        output = pool(ACTIVATIONS[name](z.clone())).mul_(2)
        with torch.no_grad():
            plain = pool(ACTIVATIONS[name](z.clone()))
        return output, plain, *torch.autograd.grad(output.sin().sum(), z)

    with QuickPooling():
        quick = run()
    for actual, expected in zip(quick, run(), strict=True):
        close(actual, expected)
        assert actual.is_contiguous()
