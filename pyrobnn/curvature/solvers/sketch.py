"""The row sketch: eigenpairs of G from the few rows of its root that carry most of it.

G = BᵀB, where B has a row rᵀ J_n for each data row n and each column r of the root of H_n. A
confident prediction gives rows that are nearly zero, so rows are drawn in proportion to ‖r‖² and
reweighted, which leaves the estimate of G unbiased. Where no row is dropped, it is G itself.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import OutputHessian
from pyrobnn.curvature.autodiff.jacobians import Dense, Factored, Jacobian, Lookup
from pyrobnn.curvature.autodiff.linearization import Linearization
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.memory import budget, slices
from pyrobnn.curvature.solvers.finite import finite
from pyrobnn.curvature.solvers.spectrum import Eigenpairs, Spectrum, positive_part
from pyrobnn.data.inputs.arguments import Inputs

_SQUARES = 6  # float64 matrices of the Gram's size that an eigendecomposition has alive
_TRIALS = 4  # random columns that estimate a trace


@torch.no_grad()
def sketch(
    lin: Linearization,
    outputs: Iterable[Tensor],
    select: Callable[[Tensor], Iterable[Inputs]],
    hessian: OutputHessian,
    *,
    size: int,
    scales: Tensor,
    mc_samples: int = 0,
    multiplicity: Tensor | None = None,
    generator: torch.Generator,
) -> Spectrum:
    """Return the eigenpairs of S Ĝ S, where Ĝ is made of at most `size` rows of B.

    Args:
        lin: The linearised network.
        outputs: Its outputs on the data, batch by batch.
        select: Yields batches of the inputs with the given row numbers, in their order.
        hessian: The output Hessians H.
        size: How many rows of B to keep.
        scales: S, one number for each block.
        mc_samples: Replace the root of each H_n by this many random columns; 0 is exact.
        multiplicity: If the data are themselves a sample, how many rows each stands for.
        generator: A CPU generator, for the choice of rows.
    """
    weights = row_weights(outputs, hessian, mc_samples, generator)
    counts = weights.new_ones(len(weights)) if multiplicity is None else multiplicity
    chosen, chances = priority_sample((weights * counts[:, None]).flatten(), size, generator)
    if not len(chosen):
        return Eigenpairs(lin.mode.new_zeros(0).double(), lin.mode.new_zeros(0, lin.layout.size))
    row, column = chosen // weights.shape[1], (chosen % weights.shape[1]).to(lin.mode.device)
    factors, done = (counts[row] / chances).sqrt().to(lin.mode), 0
    pieces: list[list[Jacobian]] = []
    for x in select(row):
        for tape in lin.tapes(x, columns=1, width=_dense_width(lin)):
            count = len(tape.output)
            run, done = slice(done, done + count), done + count
            columns = _columns(tape.output, hessian, mc_samples, generator)
            cotangents = columns[column[run], torch.arange(count, device=column.device)]
            cotangents = cotangents * factors[run].view(count, *[1] * (cotangents.ndim - 1))
            pieces.append([_stored(part) for part in tape.jacobians(cotangents[None])])
    root = _Root(lin.layout, [_alike(parts) for parts in zip(*pieces, strict=True)], scales)
    # A Gram matrix squares the network's rounding errors, and adds float64's own.
    floor = max((64 * torch.finfo(lin.mode.dtype).eps) ** 2, 256 * torch.finfo(torch.float64).eps)
    if lin.layout.size < len(chosen):
        dense = root.dense()
        return positive_part(finite(dense.T @ dense), floor)
    pairs = positive_part(finite(root.gram()), floor)
    return _RowSpectrum(pairs.values, pairs.vectors, root)


def row_weights(
    outputs: Iterable[Tensor], hessian: OutputHessian, mc_samples: int, generator: torch.Generator
) -> Tensor:
    """Return each column's ‖r‖², (N, C) in float64 on the CPU. They estimate tr H_n in sum."""
    parts = (_columns(output, hessian, mc_samples and _TRIALS, generator) for output in outputs)
    squares = [part.reshape(*part.shape[:2], -1).square().sum(-1).T for part in parts]
    weights = finite(torch.cat(squares).double().cpu())
    if not mc_samples:
        return weights
    # Random columns are drawn afresh for the rows chosen, so none may be ruled out by bad luck.
    traces = weights.sum(1, keepdim=True)
    return ((traces + 0.01 * traces.mean()) / mc_samples).expand(-1, mc_samples)


def sketch_bytes(lin: Linearization, x: Inputs) -> Callable[[int], int]:
    """Return the peak bytes of a sketch as a function of its size, from a trial on `x`."""
    with torch.no_grad():
        tape = next(lin.tapes(x, columns=1))
        parts = [_stored(part) for part in tape.jacobians(torch.ones_like(tape.output)[None])]
    held = (value for part in parts for value in vars(part).values() if isinstance(value, Tensor))
    row, weights = sum(value.nbytes for value in held) / len(tape.output), lin.layout.size

    def needed(size: int) -> int:
        dense = 3 * size * weights if weights < size else 0
        return int(size * row + 8 * (dense + _SQUARES * min(size, weights) ** 2))

    return needed


def priority_sample(
    weights: Tensor, size: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draw `size` items without replacement (Duffield, Lund and Thorup, 2007).

    Returns:
        Their indices in order, and chances π such that Σ value / π over them is unbiased for
        the sum over all items of positive weight. If there are few enough, all have π = 1.
    """
    if int((weights > 0).sum()) <= size:
        chosen = weights.nonzero()[:, 0]
        return chosen, weights.new_ones(len(chosen))
    uniform = 1 - torch.rand(len(weights), dtype=weights.dtype, generator=generator)
    priorities, order = (weights / uniform).topk(size + 1)
    chosen = order[:size].sort().values
    return chosen, (weights[chosen] / priorities[size]).clamp_max(1)


@dataclass(frozen=True)
class _Root:
    """B S, held for each block as the Jacobians of successive runs of its k rows."""

    layout: BlockLayout
    blocks: list[list[Jacobian]]
    scales: Tensor

    def times(self, vectors: Tensor) -> Tensor:
        """Turn (V, P) into B S v, (k, V) in float64."""
        matrices = self.layout.to_matrices(vectors)
        products = [
            torch.cat([part.times(matrix)[:, 0] for part in parts])
            for parts, matrix in zip(self.blocks, matrices, strict=True)
        ]
        return torch.tensordot(self.scales, torch.stack(products).double(), 1)

    def combine(self, coefficients: Tensor) -> Tensor:
        """Turn (k, V) into S Bᵀ c, (V, P)."""
        runs = coefficients[:, None].split([_length(part) for part in self.blocks[0]])
        matrices = []
        for parts, scale in zip(self.blocks, self.scales.tolist(), strict=True):
            terms = (part.combine(run) for part, run in zip(parts, runs, strict=True))
            matrices.append(scale * sum(terms, next(terms)))
        return self.layout.from_matrices(matrices)

    def dense(self) -> Tensor:
        """Return B S, (k, P) in float64."""
        matrices = [torch.cat([part.dense()[:, 0] for part in parts]) for parts in self.blocks]
        return self.layout.from_matrices(matrices).double() * self.layout.spread(self.scales)

    def gram(self) -> Tensor:
        """Return B S² Bᵀ, (k, k) in float64."""
        size = sum(_length(part) for part in self.blocks[0])
        total = self.scales.new_zeros(size, size)
        for parts, scale in zip(self.blocks, self.scales.tolist(), strict=True):
            for term in _gram_terms(parts, size):
                total.add_(term, alpha=scale**2)
        return total


@dataclass(frozen=True)
class _RowSpectrum:
    """With B Bᵀ = Vᵀ Λ V, the eigenvectors are Λ^(-1/2) V B, and are never formed."""

    values: Tensor
    mixing: Tensor
    root: _Root

    def filter(self, vectors: Tensor, gains: Tensor) -> Tensor:
        mixing, ratios = self.mixing[: len(gains)], gains / self.values[: len(gains)]
        coefficients = mixing.T @ (ratios[:, None] * (mixing @ self.root.times(vectors)))
        return self.root.combine(coefficients.to(vectors))


def _gram_terms(parts: Sequence[Jacobian], size: int) -> Iterator[Tensor]:
    """Yield matrices (size, size) that add up to one block's share of B Bᵀ."""
    if factored := [part for part in parts if isinstance(part, Factored)]:
        grads = torch.cat([part.grads.flatten(1) for part in factored]).double()
        inputs = torch.cat([part.inputs.flatten(1) for part in factored]).double()
        yield (grads @ grads.T).mul_(inputs @ inputs.T)
    elif lookups := [part.double() for part in parts if isinstance(part, Lookup)]:
        yield _lookup_gram(lookups)
    else:
        flats = [part.dense().flatten(1) for part in parts]
        for run in slices(flats[0].shape[1], 8 * size, budget(flats[0].device)):
            some = torch.cat([flat[:, run] for flat in flats]).double()
            yield some @ some.T


def _lookup_gram(parts: Sequence[Lookup]) -> Tensor:
    """Write the gradients of a few rows' tables out at a time, over the tokens that occur."""
    tokens = torch.cat([part.ids.flatten() for part in parts]).unique()
    parts = [
        Lookup(p.grads, torch.searchsorted(tokens, p.ids.contiguous()), p.counted, len(tokens))
        for p in parts
    ]
    strips = []
    for part in parts:
        each = 8 * len(tokens) * part.grads.shape[-1]
        for run in slices(len(part.ids), each, budget(tokens.device)):
            tables = part.take(run).dense()[:, 0]
            strips.append(torch.cat([other.times(tables)[:, 0] for other in parts]))
    return torch.cat(strips, dim=1)


def _stored(part: Jacobian) -> Jacobian:
    """Keep a dense layer as two vectors a row and a table as its lookups; write the rest out."""
    if isinstance(part, Factored) and part.grads.shape[-1] == 1:
        return part.take(slice(None))
    return part if isinstance(part, Lookup) else Dense(part.dense().contiguous())


def _alike(parts: Sequence[Jacobian]) -> list[Jacobian]:
    same = len({type(part) for part in parts}) == 1
    return list(parts) if same else [Dense(part.dense().contiguous()) for part in parts]


def _length(part: Jacobian) -> int:
    if isinstance(part, Factored):
        return len(part.inputs)
    return len(part.ids if isinstance(part, Lookup) else part.dense())


def _dense_width(lin: Linearization) -> int:
    return sum(block.size for block in lin.blocks if block.kind not in ("linear", "embedding"))


def _columns(
    output: Tensor, hessian: OutputHessian, mc_samples: int, generator: torch.Generator
) -> Tensor:
    return hessian.sample(output, mc_samples, generator) if mc_samples else hessian.root(output)
