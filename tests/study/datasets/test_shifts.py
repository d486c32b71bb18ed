import pytest
import torch

from pyrobnn.errors import DataError
from pyrobnn.study.datasets.shifts import crop_and_flip, rotate


@pytest.mark.parametrize("turns", [0, 1, 2, 3])
def test_quarter_turns_move_pixels_exactly(turns):
    images = torch.rand(3, 2, 6, 6)
    expected = torch.rot90(images, turns, (2, 3))
    torch.testing.assert_close(rotate(images, 90 * turns), expected, atol=1e-5, rtol=0)


def test_corners_come_in_black():
    turned = rotate(torch.ones(1, 1, 15, 15), 45)[0, 0]
    assert turned[0, 0] == 0 and turned[7, 7] == pytest.approx(1)


def test_augmentation_draws_from_all_crops_and_their_mirrors():
    image = torch.rand(2, 4, 5)
    padded = torch.nn.functional.pad(image, [1] * 4)
    crops = [padded[:, i : i + 4, j : j + 5] for i in range(3) for j in range(3)]
    allowed = torch.stack(crops + [crop.flip(2) for crop in crops])
    drawn = crop_and_flip(image.expand(400, -1, -1, -1), padding=1)
    same = (drawn[:, None] == allowed).flatten(2).all(2)
    assert same.any(1).all() and same.any(0).all()


def test_tables_cannot_be_rotated():
    with pytest.raises(DataError, match=r"\(N, C, H, W\); got \(5, 3\)"):
        rotate(torch.ones(5, 3), 10)
