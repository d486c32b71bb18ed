"""Running sums, in float64, that turn tapes into the tensors of a curvature."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from pyrobnn import distributed
from pyrobnn.curvature import wide
from pyrobnn.curvature.autodiff.jacobians import Factored, Lookup
from pyrobnn.curvature.autodiff.layers import Layer
from pyrobnn.curvature.autodiff.tape import Tape
from pyrobnn.curvature.autodiff.whitening import Whitening
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.memory import budget, slices
from pyrobnn.errors import IncompatibleError
from pyrobnn.network import Block

_PANEL = 128


class BlockwiseSum:
    """Kronecker factors (KFAC) for the `factored` blocks, and G's diagonal for the others.

    For a layer with inputs or patches a and gradients g at its output, over all M positions of
    all rows, KFAC takes G ≈ (Σ g gᵀ / M) ⊗ (Σ a aᵀ) (Martens and Grosse, 2015; Grosse and
    Martens, 2016). Steps of a sequence and repeated calls are positions too. An embedding's
    inputs are one-hot, so their factor is the diagonal of token counts. Factors are summed for the
    weights themselves, and go into the coordinates of `whitening` once, at the end. With a `rank`,
    wide factors of linear layers are kept as in `pyrobnn.curvature.wide`.
    """

    def __init__(
        self,
        layout: BlockLayout,
        factored: Collection[Block],
        whitening: Whitening | None = None,
        rank: int | None = None,
    ) -> None:
        self._rank = rank if whitening is None else None
        self._sketches: dict[str, wide.Sketch] = {}
        self._roots = {} if whitening is None else whitening.single
        factored = [b for b in factored if whitening is None or whitening.keeps_factors(b)]
        self._factored = [block for block in layout.blocks if block in factored]
        self._diagonal = [block for block in layout.blocks if block not in factored]
        self._sums: dict[str, Tensor] = {}
        self._positions: dict[str, int] = {}

    def add(self, tape: Tape, columns: Tensor) -> None:
        """Add a tape's rows, given the columns (C, N, *O) of a root of their output Hessians."""
        for index, some in enumerate(columns.split(tape.max_columns)):
            uses = tape.backward(some)
            for block in self._factored:
                if block not in uses:
                    raise IncompatibleError(
                        f"The network uses {block.name!r} as a plain layer for some rows and "
                        f"otherwise for others, so it has no Kronecker factors. Use 'diag'."
                    )
                for layer, grads in uses[block]:
                    self._add_factors(block, layer, grads, inputs=index == 0)
            parts = tape.assemble(self._diagonal, uses, some)
            for block, part in zip(self._diagonal, parts, strict=True):
                self._add(f"diagonal/{block.name}", part.square_sum())

    def tensors(self, over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Return the sums, with each gradient factor divided by its number of positions."""
        sums = {key: over_ranks(self._sums[key]) for key in sorted(self._sums)}
        counts = {}
        for key in sorted(self._positions):
            counts[key] = max(1, int(over_ranks(torch.tensor(self._positions[key]))))
            if key in sums:
                sums[key] /= counts[key]
        for key, sketch in sorted(self._sketches.items()):
            roots = sketch.root.new_zeros(distributed.world_size(), *sketch.root.shape)
            roots[distributed.rank()], count = sketch.root, counts.get(key, 1)
            root, total = over_ranks(roots).flatten(0, 1) / count**0.5, over_ranks(sketch.total)
            sums[key] = wide.truncated(root, total / count, self._rank or 1).to(root)
        for block in self._roots.keys() & self._factored:
            keys = f"rows/{block.name}", f"columns/{block.name}"
            pulled = self._roots[block].pull_factors(*(sums[key] for key in keys))
            sums.update(zip(keys, pulled, strict=True))
        return sums

    def _add_factors(self, block: Block, layer: Layer, grads: Tensor, *, inputs: bool) -> None:
        rows, columns = f"rows/{block.name}", f"columns/{block.name}"
        if layer.call.kind == "embedding":
            lookup = layer.jacobian(block, grads)
            assert isinstance(lookup, Lookup)
            flat = lookup.grads.flatten(0, 2)
            self._add(columns, flat.T @ flat)
            if inputs:
                ids = lookup.ids[lookup.counted]
                self._add(rows, ids.bincount(minlength=lookup.tokens))
                self._positions[columns] = self._positions.get(columns, 0) + len(ids)
            return
        # Rounding in float32 would hide small eigenvalues, and dense layers can afford float64.
        dtype = torch.float64 if grads.shape[-1] == 1 else grads.dtype
        rank = self._rank if layer.call.kind == "linear" else None
        tall, broad = (wide.needs_it(side, rank) for side in block.matrix_shape)
        if tall:
            self._sketch(rows, grads.mT.flatten(0, 2))
        else:
            self._add(rows, _gram(grads.to(dtype)))
        if inputs and broad:
            self._sketch(columns, layer.inputs.flatten(0, 1))
        elif inputs:
            self._add(columns, layer.input_gram(dtype))
        if inputs:
            self._positions[rows] = self._positions.get(rows, 0) + grads[:, 0, 0].numel()

    def _sketch(self, key: str, vectors: Tensor) -> None:
        if key not in self._sketches:
            self._sketches[key] = wide.Sketch(self._rank or 1, vectors)
        self._sketches[key].add(vectors)

    def _add(self, key: str, term: Tensor) -> None:
        if key in self._sums:
            self._sums[key] += term
        else:
            self._sums[key] = term.double()


class FullSum:
    """The whole of G. Symmetry saves half the work, and three quarters for a lone dense layer."""

    def __init__(self, layout: BlockLayout, device: torch.device) -> None:
        self._layout = layout
        self._upper = torch.zeros(layout.size, layout.size, dtype=torch.float64, device=device)
        self._packed: Tensor | None = None

    def add(self, tape: Tape, columns: Tensor) -> None:
        """Add a tape's rows, given the columns (C, N, *O) of a root of their output Hessians."""
        for some in columns.split(tape.max_columns):
            first, *others = parts = tape.jacobians(some)
            lone = not others and len(some) > 2
            if lone and isinstance(first, Factored) and first.grads.shape[-1] == 1:
                self._add_dense_layer(first.grads[..., 0].double(), first.inputs[:, 0].double())
                continue
            rows = torch.cat([part.dense().flatten(2) for part in parts], dim=-1)
            rows = rows.flatten(0, 1).double()
            for run in slices(self._layout.size, 1, _PANEL):
                self._upper[run, run.start :].addmm_(rows[:, run].T, rows[:, run.start :])

    def tensors(self, over_ranks: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Return the symmetric matrix in the flat order."""
        layout, matrix = self._layout, self._upper.triu_()
        matrix += matrix.triu(1).T
        if self._packed is not None:
            rows, columns = layout.blocks[0].matrix_shape
            unpacked = self._packed[:, _pair_numbers(columns, matrix.device)]
            unpacked = unpacked[_pair_numbers(rows, matrix.device)].transpose(1, 2)
            matrix.view(unpacked.shape).add_(unpacked)
        # So far each block's entries are in the order of its matrix [W, b].
        indices = torch.arange(layout.size, device=matrix.device).split(layout.block_sizes)
        order = layout.from_matrices(
            [part.view(b.matrix_shape) for part, b in zip(indices, layout.blocks, strict=True)]
        )
        return {"matrix": over_ranks(matrix[order[:, None], order])}

    def _add_dense_layer(self, grads: Tensor, inputs: Tensor) -> None:
        """Add Σ_n (Σ_c g gᵀ) ⊗ a aᵀ, from the upper triangles of both."""
        first, second = torch.triu_indices(grads.shape[2], grads.shape[2], device=grads.device)
        grads, inputs = grads.contiguous(), inputs.T.contiguous()
        outer = (grads.mT @ grads)[:, first, second]
        count = len(inputs) * (len(inputs) + 1) // 2
        if self._packed is None:
            self._packed = outer.new_zeros(len(first), count)
        start = 0
        for run in slices(len(inputs), inputs.nbytes, budget(inputs.device) / 16):
            pairs = _pair_products(inputs, range(run.start, run.stop))
            self._packed[:, start : start + len(pairs)] += (pairs @ outer).T
            start += len(pairs)


def _gram(grads: Tensor) -> Tensor:
    """Return Σ g gᵀ for gradients (N, C, features, T)."""
    by_row = grads.flatten(0, 1)
    if grads.shape[-1] >= 8 * grads.shape[-2]:
        return (by_row @ by_row.mT).sum(0)
    flat = by_row.mT.flatten(0, 1)
    return flat.T @ flat


def _pair_products(inputs: Tensor, firsts: Sequence[int]) -> Tensor:
    """Return the products of rows i and j of `inputs`, for i in `firsts` and j ≥ i."""
    lengths = [len(inputs) - first for first in firsts]
    pairs = inputs.new_empty(sum(lengths), inputs.shape[1])
    for first, out in zip(firsts, pairs.split(lengths), strict=True):
        torch.mul(inputs[first], inputs[first:], out=out)
    return pairs


def _pair_numbers(size: int, device: torch.device) -> Tensor:
    """Return where each entry of a symmetric matrix lies in its upper triangle, by rows."""
    first, second = torch.triu_indices(size, size, device=device)
    numbers = first.new_empty(size, size)
    numbers[first, second] = numbers[second, first] = torch.arange(len(first), device=device)
    return numbers
