"""Compute a curvature of a chosen structure from data, and say beforehand what it will take."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from pyrobnn import distributed
from pyrobnn.curvature.autodiff.hessians import OutputHessian
from pyrobnn.curvature.autodiff.linearization import Linearization
from pyrobnn.curvature.solvers.finite import finite
from pyrobnn.curvature.solvers.ggn import GGN, Batches
from pyrobnn.curvature.solvers.lanczos import lanczos, lanczos_numbers
from pyrobnn.curvature.structures.base import Curvature
from pyrobnn.curvature.structures.blockwise import BlockwiseCurvature
from pyrobnn.curvature.structures.full import FullCurvature
from pyrobnn.curvature.structures.lowrank import LowRankCurvature
from pyrobnn.curvature.structures.sums import BlockwiseSum, FullSum
from pyrobnn.curvature.wide import needs_it
from pyrobnn.data.inputs.arguments import Inputs, num_rows
from pyrobnn.errors import DataError
from pyrobnn.network import Block
from pyrobnn.network.switches import full_precision
from pyrobnn.settings import Count, check, check_choice

STRUCTURES = ("full", "diag", "kron", "lowrank")
DEFAULT_RANK = 100


def compute_curvature(
    structure: str,
    lin: Linearization,
    batches: Batches,
    hessian: OutputHessian,
    *,
    mc_samples: int | None = None,
    rank: int | None = None,
    generator: torch.Generator | None = None,
    on_output: Callable[[Tensor], object] | None = None,
    sharded: bool = False,
) -> Curvature:
    """Approximate G = Σ_n J_nᵀ H_n J_n. Memory does not grow with the number of rows.

    Every structure takes one pass over the data, except "lowrank" on too many weights to hold
    G. That takes up to ten, with exact products whatever `mc_samples` is.

    Args:
        structure: "full", "diag" (G's exact diagonal), "kron" (KFAC for each block that allows
            it, else its diagonal) or "lowrank" (G's top eigenpairs).
        lin: The linearised network.
        batches: Returns a fresh iterable over batches of inputs.
        hessian: The output Hessians H.
        mc_samples: Replace each H_n by this many random columns, for a backward pass each.
            `None` is exact, at about one backward pass for each output.
        rank: The most eigenpairs that "lowrank" keeps; by default 100. For "kron", those of each
            wide factor; by default all.
        generator: The source of randomness for `mc_samples` and "lowrank".
        on_output: Called with the outputs (n, *O) of successive runs of rows, once for each row.
        sharded: `batches` are this rank's share of the rows, and G is summed over the ranks.

    Raises:
        DataError: If there are no rows.
        DivergenceError: If the curvature is not finite.
    """
    check_choice("structure", structure, STRUCTURES)
    check("mc_samples", mc_samples, Count | None)
    check("rank", rank, Count | None)
    layout, dtype, device = lin.layout, lin.mode.dtype, lin.mode.device
    factor_rank, rank = rank, min(layout.size, rank or DEFAULT_RANK)
    if generator is None:
        generator = torch.Generator(device).manual_seed(0)

    over_ranks = distributed.all_reduce if sharded else _as_it_is

    def summed(kind: str) -> dict[str, Tensor]:
        total: FullSum | BlockwiseSum | None = None
        for x in _with_rows(batches):
            surveyed = lin.survey(x)
            if total is None and kind == "full":
                total = FullSum(layout, device)
            elif total is None:
                total = BlockwiseSum(
                    layout, surveyed.factored if kind == "kron" else (), lin.whitening, factor_rank
                )
            joint = lin.whitening is not None and lin.whitening.joint
            width = 0 if kind != "full" and not joint else layout.size * (1 if surveyed.head else 4)
            stream = kind == "kron" and not surveyed.head
            for tape in lin.tapes(x, columns=mc_samples, width=width, stream=stream):
                if mc_samples is None:
                    columns = hessian.root(tape.output)
                else:
                    columns = hessian.sample(tape.output, mc_samples, generator)
                total.add(tape, columns)
                if on_output is not None:
                    on_output(tape.output)
        assert total is not None
        sums = total.tensors(over_ranks)
        return {key: finite(value, key.partition("/")[2]) for key, value in sums.items()}

    with torch.inference_mode(False), torch.no_grad(), full_precision(device):
        if structure in ("diag", "kron"):
            return BlockwiseCurvature(structure, layout, dtype, summed(structure))
        if structure == "full":
            return FullCurvature(layout, dtype, summed("full")["matrix"])
        if _holds_matrix(layout.blocks):
            matrix = summed("full")["matrix"]
            pairs = lanczos(
                lambda vectors: vectors @ matrix,
                layout.size,
                rank,
                dtype=matrix.dtype,
                device=device,
                generator=generator,
            )
            return LowRankCurvature(layout, dtype, *pairs)
        if on_output is not None:
            for x in _with_rows(batches):
                on_output(lin.output(x))
        ggn = GGN(lin, lambda: _with_rows(batches), hessian)
        pairs = lanczos(
            lambda vectors: over_ranks(ggn.multiply(vectors)),
            layout.size,
            rank,
            tolerance=0.01,
            max_steps=8,
            dtype=dtype,
            device=device,
            generator=generator,
        )
        return LowRankCurvature(layout, dtype, *pairs)


def memory_needed(
    structure: str, blocks: Sequence[Block], dtype: torch.dtype, rank: int | None = None
) -> int:
    """Estimate the peak bytes of computing a curvature and using its covariance.

    The network and a step's activations, which follow a budget of their own, are not counted.
    """
    check_choice("structure", structure, STRUCTURES)
    size, item = sum(block.size for block in blocks), dtype.itemsize
    if structure == "full":  # G, its eigenvectors, and a solver's workspace or two roots
        return 5 * 8 * size**2
    if structure == "lowrank":
        rank = min(size, rank or DEFAULT_RANK)
        kept = rank * size * (item + 3 * 8) + 8 * (len(blocks) + 3) * rank**2
        if _holds_matrix(blocks):
            return max(kept, 8 * (3 * size**2 + lanczos_numbers(size, rank)))
        return max(kept, item * lanczos_numbers(size, rank))
    diagonal = size * (3 * 8 + 3 * item)
    if structure == "diag":
        return diagonal
    squares = [
        side * (2 * rank + 4)
        if rank and needs_it(side, rank) and block.kind == "linear"
        else side**2
        for block in blocks
        if block.kind in ("linear", "conv", "embedding")
        for side in block.matrix_shape[block.kind == "embedding" :]
    ]
    return diagonal + sum(squares) * (2 * 8 + item) + 3 * 8 * max(squares, default=0)


def _holds_matrix(blocks: Sequence[Block]) -> bool:
    """Whether "lowrank" forms G, which takes one pass and is quick for a lone dense layer."""
    lone = len(blocks) == 1 and blocks[0].kind == "linear"
    return sum(block.size for block in blocks) <= (8192 if lone else 2048)


def _as_it_is(tensor: Tensor) -> Tensor:
    return tensor


def _with_rows(batches: Batches) -> Iterator[Inputs]:
    empty = True
    for x in batches():
        if num_rows(x):
            empty = False
            yield x
    if empty:
        raise DataError("Curvature needs at least one row of data.")
