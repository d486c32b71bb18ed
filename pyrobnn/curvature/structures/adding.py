"""The curvature of two sets of rows together."""

import torch
from torch import Tensor

from pyrobnn.curvature import wide
from pyrobnn.curvature.structures.base import Curvature
from pyrobnn.curvature.structures.restore import restore_curvature


def add_curvatures(first: Curvature, second: Curvature, weight: float) -> Curvature:
    """Return first + weight · second, in their common structure.

    That is exact for "full" and "diag". A sum of Kronecker products becomes the product with the
    same two partial traces, which is exact if either factor is alike in both. "lowrank" keeps as
    many eigenpairs as the larger has.
    """
    old, new = first.tensors(), second.tensors()
    sums = {"dtype": old["dtype"]}
    for key in old:
        kind, _, block = key.partition("/")
        if kind in ("matrix", "diagonal"):
            sums[key] = old[key] + weight * new[key]
        elif kind == "rows":
            other = f"columns/{block}"
            a, b, c, d = old[key], old[other], new[key], new[other]
            rows = _weighted_sum(a, _trace(b), c, weight * _trace(d))
            total = _trace(rows).clamp_min(1e-300)
            columns = _weighted_sum(b, _trace(a) / total, d, weight * _trace(c) / total)
            sums |= {key: rows, other: columns}
        elif kind == "eigenvalues":
            pairs = ((old, 1.0), (new, weight))
            roots = [(w * t[key]).sqrt()[:, None] * t["eigenvectors"].double() for t, w in pairs]
            _, values, vectors = torch.linalg.svd(torch.cat(roots), full_matrices=False)
            rank = max(map(len, roots))
            sums |= {key: values[:rank].square(), "eigenvectors": vectors[:rank].to(first.dtype)}
    return restore_curvature(first.structure, sums, first.layout.blocks)


def rank_of(curvature: Curvature) -> int | None:
    """Return the `rank` that gives another curvature of the same form."""
    tensors = curvature.tensors()
    factors = (t for key, t in tensors.items() if key.startswith(("rows/", "columns/")))
    ranks = (len(factor) - 1 for factor in factors if wide.is_wide(factor))
    return len(tensors.get("eigenvalues", ())) or next(ranks, None)


def _weighted_sum(first: Tensor, a: Tensor, second: Tensor, b: Tensor) -> Tensor:
    return wide.weighted_sum(first, a, second, b) if wide.is_wide(first) else a * first + b * second


def _trace(factor: Tensor) -> Tensor:
    if wide.is_wide(factor):
        return wide.trace(factor)
    return factor.sum() if factor.ndim == 1 else factor.trace()
