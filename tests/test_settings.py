"""Fields are checked by their annotations, and nothing is converted."""

from collections.abc import Sequence

import numpy as np
import pytest
import torch

import pyrobnn as pb
from pyrobnn.settings import Count, Positive, check


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        (np.int64(3), Count),
        (torch.tensor(0.5), Positive),
        (2, Positive | None),
        ((np.int32(1), 2), Sequence[Count]),
        (torch.ones(1), torch.Tensor),
    ],
)
def test_numbers_of_any_library_pass(value, hint):
    assert check("it", value, hint) is None


@pytest.mark.parametrize("value", [True, "1", 0, float("nan"), float("inf"), torch.tensor([0.5])])
def test_what_a_file_could_not_hold_as_a_positive_number_is_refused(value):
    with pytest.raises(pb.SettingError, match=r"Isotropic\(scale=...\) must be a positive number"):
        pb.Isotropic(value)
