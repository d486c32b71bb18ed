import pytest
import torch

from pyrobnn.network import Layout, find_blocks
from tests import zoo


@pytest.mark.parametrize("name", zoo.ZOO)
def test_blocks_cover_each_parameter_once(name):
    net, _ = zoo.build(name)
    parameters, blocks = dict(net.named_parameters()), find_blocks(net)
    assert sorted(key for block in blocks for key in block.shapes) == sorted(parameters)
    assert len({block.name for block in blocks}) == len(blocks)
    for block in blocks:
        matrix = block.to_matrix(parameters)
        assert matrix.shape == block.matrix_shape
        for key, value in block.from_matrix(matrix).items():
            assert torch.equal(value, parameters[key])


def test_a_conv_matrix_acts_on_patches_with_a_one_appended():
    net, x = zoo.build("conv")
    patches = torch.nn.functional.unfold(x, (3, 2), stride=(2, 1), padding=1)
    patches = torch.cat([patches, torch.ones_like(patches[:, :1])], dim=1)
    matrix = find_blocks(net)[0].to_matrix(dict(net.named_parameters()))
    torch.testing.assert_close(matrix @ patches, net[0](x).flatten(2))


def test_ties_are_recorded_as_aliases():
    assert find_blocks(zoo.build("tied")[0])[0].aliases == ("head.weight",)
    assert find_blocks(zoo.build("reused")[0])[0].aliases == ("2.weight", "2.bias")


def test_a_layout_keeps_leading_axes():
    layout = Layout({"matrix": (2, 3), "scalar": (), "vector": (4,)})
    flat = torch.randn(5, 2, 11)
    parts = layout.unflatten(flat)
    assert torch.equal(parts["scalar"], flat[..., 6])
    assert torch.equal(parts["matrix"][..., 1, 0], flat[..., 3])
    assert torch.equal(layout.flatten(parts), flat)
