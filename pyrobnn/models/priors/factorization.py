"""Factors A and B of a matrix W ≈ A Bᵀ. Every function keeps leading axes."""

import torch
from torch import Tensor


def rank_for_energy(matrix: Tensor, energy: float) -> int:
    """Return the least rank that holds the share `energy` of the squared singular values."""
    held = torch.linalg.svdvals(matrix).double().square().cumsum(-1)
    short = held < (energy - torch.finfo(matrix.dtype).eps) * held[..., -1:]
    return int(short.sum(-1).max()) + 1


def has_rank(matrix: Tensor, rank: int, generator: torch.Generator) -> bool:
    """Tell from rank + 8 random combinations of its columns whether it has at most this rank."""
    if rank >= min(matrix.shape[-2:]):
        return True
    sketch = matrix @ _noise(matrix, matrix.shape[-1], rank + 8, generator)
    values = torch.linalg.svdvals(sketch)
    return bool((values[..., rank] <= _resolution(matrix) * values[..., 0]).all())


def random_factors(matrix: Tensor, rank: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Draw entries of scale (v / rank)^¼, so that A Bᵀ has the mean square v of `matrix`."""
    scale = (matrix.square().mean((-2, -1), keepdim=True) / rank) ** 0.25
    a, b = (scale * _noise(matrix, side, rank, generator) for side in matrix.shape[-2:])
    return a, b


def svd_factors(matrix: Tensor, rank: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return U √Σ and V √Σ of the truncated SVD, the nearest product of this rank.

    Where the matrix has a lower rank, the spare columns are 0 in A but random in B. Both at 0
    would be a saddle point, which an optimiser never leaves.
    """
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    used = (values > _resolution(matrix) * values[..., :1])[..., None, :rank]
    root, count, columns = values[..., None, :rank].sqrt(), used.shape[-1], matrix.shape[-1]
    a = matrix.new_zeros(*matrix.shape[:-1], rank)
    b = _noise(matrix, columns, rank, generator) * columns**-0.5
    a[..., :count] = left[..., :rank] * root * used
    b[..., :count] = torch.where(used, right.mT[..., :rank] * root, b[..., :count])
    return a, b


def project(matrix: Tensor, cap: float) -> Tensor:
    """Return matrix · min(1, cap / ‖matrix‖₂)."""
    tall = matrix if matrix.shape[-2] >= matrix.shape[-1] else matrix.mT
    # A diverged state must come back as NaN, for its caller to report, and not fail in LAPACK.
    gram = (tall.mT @ tall).nan_to_num(0, 0, 0)
    square = torch.linalg.eigvalsh(gram)[..., -1, None, None]
    return matrix * (cap * square.clamp_min(cap**2).rsqrt())


def _noise(like: Tensor, rows: int, columns: int, generator: torch.Generator) -> Tensor:
    return torch.randn(*like.shape[:-2], rows, columns, generator=generator).to(like)


def _resolution(matrix: Tensor) -> float:
    """Return the singular value, as a share of the largest, that rounding can leave."""
    return 100 * torch.finfo(matrix.dtype).eps
