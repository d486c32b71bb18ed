"""The top eigenpairs of a positive semi-definite matrix that is known by its products."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pyrobnn.curvature.solvers.finite import finite
from pyrobnn.settings import Count, check

_BLOCKS_KEPT = 4
_FLOOR = 16  # machine epsilons of the top eigenvalue, below which one run sees only rounding


def lanczos(
    multiply: Callable[[Tensor], Tensor],
    size: int,
    rank: int,
    *,
    tolerance: float | None = None,
    max_steps: int = 50,
    resolution: float | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Find the largest eigenpairs of G by block Lanczos with full reorthogonalisation.

    The block is a little wider than `rank`, so a repeated eigenvalue is found as often as it is
    wanted. The start is G times noise, which keeps G's kernel out of the basis. The basis holds
    four blocks at most, and then restarts from its best Ritz vectors.

    One run cannot see below about ε λ_max, for the dtype's machine epsilon ε. Products through a
    root, as in Jᵀ(J v), are good to about ε² λ_max in the directions that J does not stretch. So,
    given a `resolution`, the well-resolved pairs are set aside and the rest is searched again.

    Args:
        multiply: Maps vectors (V, size) to their products with G.
        size: The order of G.
        rank: How many pairs to find.
        tolerance: Stop once ‖G u − λ u‖ ≤ tolerance · λ for each pair. The default is the
            square root of the dtype's machine epsilon.
        max_steps: Stop after this many calls of `multiply` beyond the first in any case. The
            pairs are then Ritz pairs, whose values are too low if anything.
        resolution: The size of the smallest eigenvalue that matters, if products go through a
            root. Left out, there is one run.
        dtype: The dtype that `multiply` takes.
        device: The device that `multiply` takes.
        generator: The source of the starting noise.

    Returns:
        Eigenvalues (k,) in float64, largest first, and orthonormal eigenvectors (k, size).
        Eigenvalues that rounding cannot tell from zero are left out, so k may be below `rank`.
    """
    check("rank", rank, Count)
    check("max_steps", max_steps, Count)
    source = device if generator is None else generator.device
    eps = torch.finfo(dtype or torch.get_default_dtype()).eps
    tolerance = eps**0.5 if tolerance is None else tolerance

    def run(product: Callable[[Tensor], Tensor], wanted: int) -> tuple[Tensor, Tensor]:
        shape = (_width(size, wanted), size)
        noise = partial(torch.randn, shape, dtype=dtype, device=source, generator=generator)
        return _run(product, lambda: noise().to(device), wanted, tolerance, max_steps)

    values, vectors = run(multiply, rank)
    if resolution is None or not 0 < len(values) < min(rank, size):
        return values, vectors
    if _FLOOR * eps * values[0] <= resolution:
        return values, vectors
    resolved = values > eps**0.5 * values[0]
    values, vectors = values[resolved], vectors[resolved]

    def deflated(block: Tensor) -> Tensor:
        return _without(vectors, multiply(_without(vectors, block)))

    more_values, more_vectors = run(deflated, rank - len(values))
    kept = more_values > (4 * _FLOOR * eps) ** 2 * values[0]
    return torch.cat([values, more_values[kept]]), torch.cat([vectors, more_vectors[kept]])


def _without(basis: Tensor, vectors: Tensor) -> Tensor:
    """Project out orthonormal rows; twice, since the first pass leaves its own rounding."""
    for _ in range(2):
        vectors = torch.addmm(vectors, vectors @ basis.T, basis, alpha=-1)
    return vectors


def _run(
    multiply: Callable[[Tensor], Tensor],
    draw: Callable[[], Tensor],
    rank: int,
    tolerance: float,
    max_steps: int,
) -> tuple[Tensor, Tensor]:
    """Run block Lanczos once, from G times the noise that `draw` gives, (width, size)."""
    noise = draw()
    (width, size), eps = noise.shape, torch.finfo(noise.dtype).eps
    directions, lengths = _directions(finite(multiply(_directions(noise)[0])))
    block = directions[lengths > 4 * eps * lengths[0]]
    basis = noise.new_empty(min(size, _BLOCKS_KEPT * width), size)
    projected = basis.new_zeros(len(basis), len(basis), dtype=torch.float64)
    del noise, directions
    used = 0
    if not len(block):
        return projected[0, :0], block
    for step in range(1, max_steps + 1):
        start, used = used, used + len(block)
        basis[start:used] = block
        known, rest = basis[:used], finite(multiply(block))
        overlaps = rest @ known.T
        projected[start:used, :used] = overlaps  # eigh reads the lower triangle alone
        rest = torch.addmm(rest, overlaps, known, alpha=-1)
        rest -= (rest @ known.T) @ known
        values, ritz = (part.flip(-1) for part in torch.linalg.eigh(projected[:used, :used]))
        floor = _FLOOR * eps * values[0]
        count = int((values[:rank] > floor).sum())
        residuals = (ritz[start:, :count].T.to(rest) @ rest).norm(dim=1)
        if step == max_steps or (residuals <= tolerance * values[:count] + floor).all():
            break
        block, lengths = _directions(rest)
        block = block[lengths > floor][: size - used]
        if not len(block):
            break
        block = _directions(block - (block @ known.T) @ known)[0]
        if used + len(block) > len(basis):
            used = 2 * width
            basis[:used] = ritz[:, :used].T.to(basis) @ known
            projected.zero_().diagonal()[:used] = values[:used]
    return values[:count], ritz[:, :count].T.to(known) @ known


def lanczos_numbers(size: int, rank: int) -> int:
    """Return how many numbers `lanczos` and its products hold at their peak."""
    return (_BLOCKS_KEPT + 6) * _width(size, rank) * size


def _width(size: int, rank: int) -> int:
    return min(size, rank + max(4, rank // 10))


def _directions(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the right singular vectors of a wide matrix as rows, and its singular values."""
    orthonormal, triangle = torch.linalg.qr(vectors.T)
    rotation, lengths, _ = torch.linalg.svd(triangle.double())
    return rotation.T.to(vectors) @ orthonormal.T, lengths
