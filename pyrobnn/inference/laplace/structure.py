"""Which curvature to compute, decided before anything is allocated."""

import os

import torch

from pyrobnn.curvature import memory_needed
from pyrobnn.errors import IncompatibleError
from pyrobnn.models import BNN
from pyrobnn.network.probe import Probe

STRUCTURES = ("auto", "diag", "kron", "full", "lowrank")

_FULL_WEIGHTS, _FULL_COST = 2000, 2e10
_EXACT_OUTPUTS, _EXACT_HEAD_OUTPUTS = 20, 200


def check_gaussian_priors(model: BNN) -> None:
    """Raise unless every random weight has an independent normal prior."""
    for block in model.random_blocks():
        if model.plan[block].gaussian_scale(block) is None:
            raise IncompatibleError(
                f"Laplace needs Gaussian priors, but {block.name!r} has "
                f"{model.plan[block].describe(block)}. Use Isotropic() there, or SGHMC() or VI()."
            )


def choose_structure(model: BNN, found: Probe, num_data: int, given: str, rank: int | None) -> str:
    """Return the structure given, or the richest that is cheap; raise if memory is short."""
    blocks, network = model.random_blocks(), model.network
    size, available = sum(block.size for block in blocks), _memory(network.device)

    def needed(structure: str) -> int:
        return memory_needed(structure, blocks, network.dtype, rank)

    if given == "auto":
        passes = 1 if model.only_head_is_random(found) else found.output[0].numel()
        if size <= _FULL_WEIGHTS and num_data * passes * size**2 <= _FULL_COST:
            return "full"
        return "kron" if needed("kron") <= available / 2 else "diag"
    if needed(given) > 0.8 * available:
        fitting = [repr(s) for s in ("kron", "diag") if needed(s) <= 0.8 * available]
        raise IncompatibleError(
            f"structure={given!r} over {size:,} weights needs about "
            f"{needed(given) / 2**30:,.0f} GB, and {available / 2**30:.0f} GB are here. Use "
            f"{''.join(f'structure={s}, ' for s in fitting)}or a LastLayer prior."
        )
    return given


def choose_mc_samples(model: BNN, found: Probe, num_data: int, given: int | None) -> int:
    """Return the Monte Carlo columns for each row, or 0 for exact curvature.

    Exact curvature takes a backward pass for each output, so many outputs are sampled instead,
    with enough columns to make about 10,000 in all.
    """
    if given is not None:
        return given
    outputs = found.output[0].numel()
    limit = _EXACT_HEAD_OUTPUTS if model.only_head_is_random(found) else _EXACT_OUTPUTS
    columns = min(-(-10_000 // num_data), 100)
    return 0 if outputs <= max(limit, columns) else columns


def _memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows does not say
        return 2**34
