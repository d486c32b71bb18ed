import pytest
import torch
from torch.nn import functional as F

from pyrobnn.curvature.autodiff.patches import Patches
from tests.curvature.dense import close


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("shape", "taps", "options"),
    [
        ((9,), (3,), {"stride": 2, "padding": 1}),
        ((6, 5), (3, 2), {"dilation": (2, 1), "padding": "same"}),
        ((7, 6), (2, 3), {"stride": (2, 1), "dilation": (1, 2), "padding": (0, 2)}),
        ((4, 3, 4), (2, 2, 3), {"stride": (1, 1, 2), "padding": (1, 0, 1)}),
    ],
)
def test_patches_and_their_gram_matrix(shape, taps, options, bias):
    x = torch.randn(300, 2, *shape, dtype=torch.float64)
    # A convolution whose kernels are the unit vectors writes the patches out.
    kernels = torch.eye(2 * torch.Size(taps).numel(), dtype=torch.float64).view(-1, 2, *taps)
    expected = (F.conv1d, F.conv2d, F.conv3d)[len(taps) - 1](x, kernels, **options).movedim(1, -1)
    expected = F.pad(expected, (0, int(bias)), value=1)
    patches = Patches({"input": x, "weight": kernels, **options})
    close(patches.write(bias), expected)
    flat = expected.flatten(0, -2)
    close(patches.gram(bias), flat.T @ flat)
