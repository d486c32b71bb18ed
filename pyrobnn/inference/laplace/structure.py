"""Which curvature to compute, decided before anything is allocated."""

from typing import Literal, TypeAlias

from pyrobnn.curvature import memory_needed
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.runtime.limits import check_memory, fits, total_memory
from pyrobnn.models import BNN
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.network.probe import Probe

Structure: TypeAlias = Literal["auto", "diag", "kron", "full", "lowrank"]

_FULL_WEIGHTS, _FULL_COST = 2000, 2e10
_EXACT_OUTPUTS, _EXACT_HEAD_OUTPUTS, _ADAPTER_RANK = 20, 200, 10


def check_gaussian_priors(model: BNN) -> None:
    """Raise unless every random weight has a Gaussian prior."""
    if isinstance(model, PyroModel):
        raise IncompatibleError(
            "This method needs a BNN. On a Pyro model, use Laplace() or MCLMC()."
        )
    for block in model.random_blocks():
        if model.plan[block].gaussian_scale(block) is None:
            raise IncompatibleError(
                f"Laplace needs Gaussian priors, but {block.name!r} has "
                f"{model.plan[block].describe(block)}. Use Isotropic() there, or SGHMC() or VI()."
            )


def factor_rank(model: BNN, structure: str, given: int | None) -> int | None:
    """Return the rank given. Adapters' wide Kronecker factors are cut even without one."""
    return given or (_ADAPTER_RANK if structure == "kron" and model.network.has_adapters else None)


def choose_structure(
    model: BNN, probe: Probe, num_data: int, given: Structure, rank: int | None
) -> Structure:
    """Return the structure given, or the richest that is cheap; raise if memory is short."""
    blocks, network = model.random_blocks(), model.network
    size, available = model.num_random, total_memory(network.device)

    def needed(structure: str) -> int:
        return memory_needed(structure, blocks, network.dtype, factor_rank(model, structure, rank))

    if given == "auto":
        passes = 1 if model.only_head_is_random(probe) else probe.output[0].numel()
        is_cheap = size <= _FULL_WEIGHTS and num_data * passes * size**2 <= _FULL_COST
        if is_cheap and not network.has_adapters:
            return "full"
        return "kron" if needed("kron") <= available / 2 else "diag"
    fitting = [f"structure={s!r}, " for s in ("kron", "diag") if fits(needed(s), network.device)]
    check_memory(
        needed(given),
        network.device,
        f"structure={given!r} over {size:,} weights",
        f"Use {''.join(fitting)}{'or ' * bool(fitting)}a LastLayer prior.",
    )
    return given


def choose_mc_samples(model: BNN, probe: Probe, num_data: int, given: int | None) -> int:
    """Return the Monte Carlo columns for each row, or 0 for exact curvature.

    Exact curvature takes a backward pass for each output, so many outputs are sampled instead.
    """
    if given is not None:
        return given
    outputs = probe.output[0].numel()
    limit = _EXACT_HEAD_OUTPUTS if model.only_head_is_random(probe) else _EXACT_OUTPUTS
    columns = enough_columns(num_data)
    return 0 if outputs <= max(limit, columns) else columns


def enough_columns(num_data: int) -> int:
    """Return the Monte Carlo columns for each row that make about 10,000 in all, up to 100."""
    return min(-(-10_000 // num_data), 100)
