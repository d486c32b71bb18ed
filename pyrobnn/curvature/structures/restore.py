"""Rebuild a curvature from its saved tensors."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.structures.base import Curvature
from pyrobnn.curvature.structures.blockwise import BlockwiseCurvature
from pyrobnn.curvature.structures.full import FullCurvature
from pyrobnn.curvature.structures.lowrank import LowRankCurvature
from pyrobnn.errors import FormatError
from pyrobnn.network import Block


def restore_curvature(
    structure: str, tensors: Mapping[str, Tensor], blocks: Sequence[Block]
) -> Curvature:
    """Reverse `Curvature.tensors`, on the device of the tensors.

    With P weights, and a block NAME whose matrix [W, b] is m × n, the tensors are:

    - always, `dtype`: an empty tensor of the network's dtype;
    - "full": `matrix` (P, P), in the flat order;
    - "diag": `diagonal/NAME` (m, n) for each block;
    - "kron": that, or the factors `rows/NAME` (m, m) and `columns/NAME` (n, n), where an
      embedding's `rows/NAME` is a diagonal (m,), and a wide factor may be
      as in `pyrobnn.curvature.wide`;
    - "lowrank": `eigenvalues` (k,) and `eigenvectors` (k, P).

    The eigenvectors and wide factors have the network's dtype, and all else is float64.

    Raises:
        FormatError: If the tensors are not those of this structure and these blocks.
    """
    layout, left = BlockLayout(blocks), dict(tensors)

    def read(key: str, *shapes: tuple[int, ...]) -> Tensor:
        tensor = left.pop(key, None)
        if tensor is None or tensor.shape not in shapes:
            actual = "none" if tensor is None else f"one of shape {tuple(tensor.shape)}"
            raise FormatError(
                f"The saved {structure} curvature should have a tensor {key!r} of shape "
                f"{shapes[0]}, and has {actual}. It is damaged or belongs to another network."
            )
        negative = key.startswith(("diagonal/", "eigenvalues")) and bool((tensor < 0).any())
        if negative or not tensor.is_floating_point() or not tensor.isfinite().all():
            raise FormatError(f"The saved curvature is damaged: {key!r} has impossible values.")
        return tensor

    def thin(side: int) -> list[tuple[int, int]]:
        return [(rows, side) for rows in range(2, side // 4 + 1)]

    dtype, size = read("dtype", (0,)).dtype, layout.size
    curvature: Curvature
    if structure == "full":
        curvature = FullCurvature(layout, dtype, read("matrix", (size, size)))
    elif structure == "lowrank":
        rank = left["eigenvalues"].numel() if "eigenvalues" in left else 0
        pairs = read("eigenvalues", (rank,)), read("eigenvectors", (rank, size))
        curvature = LowRankCurvature(layout, dtype, *pairs)
    elif structure in ("diag", "kron"):
        sums = {}
        for block in blocks:
            (m, n), name = block.matrix_shape, block.name
            if structure == "kron" and f"rows/{name}" in left:
                sums[f"rows/{name}"] = read(f"rows/{name}", (m, m), (m,), *thin(m))
                sums[f"columns/{name}"] = read(f"columns/{name}", (n, n), *thin(n))
            else:
                sums[f"diagonal/{name}"] = read(f"diagonal/{name}", (m, n))
        curvature = BlockwiseCurvature(structure, layout, dtype, sums)
    else:
        raise FormatError(f"The saved curvature has the unknown structure {structure!r}.")
    if left:
        raise FormatError(
            f"The saved curvature has tensors for no block of this network: {sorted(left)[:3]}."
        )
    return curvature
