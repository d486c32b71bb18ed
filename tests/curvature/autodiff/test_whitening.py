"""A whitened linearisation is the plain one times the prior's root."""

import pytest
import torch

from pyrobnn.curvature import GGN, Linearization, SoftmaxHessian
from pyrobnn.curvature.autodiff.whitening import DenseRoot, KroneckerRoot, Whitening
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.network import Network, find_blocks
from tests import problems


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize("count", [1, 6], ids=["by autograd", "by rows"])
@pytest.mark.parametrize("form", ["by row", "by column", "by entry", "joint"])
def test_products_with_the_jacobian_and_the_ggn(form, count):
    network, x = Network(problems.small_net(3).double()), random(7, 3)
    blocks = find_blocks(network.module)
    layout = BlockLayout(blocks)
    if form == "joint":
        whitening = Whitening(
            layout, {}, (DenseRoot(BlockLayout(blocks[::-1]), random(38, 38), 2),)
        )
    else:
        scale = random(*{"by row": (5, 1), "by column": (1, 4), "by entry": (5, 4)}[form])
        whitening = Whitening(layout, {blocks[0]: KroneckerRoot(random(5, 5), random(4, 4), scale)})
    plain = Linearization(network, network.weights, blocks)
    white = Linearization(network, network.weights, blocks, whitening)
    root = whitening.push(torch.eye(38).double()).T
    jacobian, vectors = plain.jacobian(x) @ root, random(count, 38)

    torch.testing.assert_close(white.jacobian(x), jacobian)
    torch.testing.assert_close(white.jvp(x, vectors), (jacobian @ vectors.T).movedim(-1, 0))
    first, second = (GGN(lin, lambda: [x], SoftmaxHessian(-1)) for lin in (plain, white))
    torch.testing.assert_close(second.multiply(vectors), first.multiply(vectors @ root.T) @ root)
