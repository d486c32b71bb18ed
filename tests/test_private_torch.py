"""Each private call of torch gives what its public equivalent does."""

import pytest
import torch
from torch.nn import functional

from pyrobnn import private_torch


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adams_kernel_is_torchs_adam(dtype):
    ours, slopes = torch.randn(7, dtype=dtype), torch.randn(5, 7, dtype=dtype)
    theirs, moments = ours.clone(), torch.zeros(2, 7, dtype=dtype)
    peer = torch.optim.Adam([theirs], lr=0.1, betas=(0.8, 0.95))
    for step, slope in enumerate(slopes, 1):
        theirs.grad = slope
        peer.step()
        private_torch.adam_step(ours, slope, *moments, step, 0.1, (0.8, 0.95))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["relu", "tanh", "silu"])
def test_backward_kernels_are_autograds(name):
    before, slope = torch.randn(4, 5, requires_grad=True), torch.randn(4, 5)
    after = getattr(functional, name)(before)
    (wanted,) = torch.autograd.grad(after, before, slope)
    getattr(private_torch, f"{name}_backward")(slope, before.detach(), after.detach())
    torch.testing.assert_close(slope, wanted)


def test_unwrapping_gives_what_vmap_returns():
    kept = []

    def double(row):
        kept.append(private_torch.unwrapped(result := 2 * row))
        return result

    assert torch.vmap(double)(torch.randn(4, 3)).equal(kept[0])
