"""Random walks on the geometry of the generalised Gauss-Newton matrix (Roy et al., 2024).

Walks are in whitened coordinates, where the prior is a standard normal. With (U, λ) the leading
eigenpairs of G at the present position and ξ a standard normal, each of T steps adds T^(-1/2) times

    image:   Uᵀ (λ + 1)^(-1/2) U ξ
    kernel:  ξ - Uᵀ U ξ
    full:    the sum of the two, so that a single step is a draw from the Laplace approximation
"""

from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor

from pyrobnn.curvature.solvers.spectrum import Spectrum
from pyrobnn.errors import DivergenceError

Walk: TypeAlias = Literal["image", "kernel", "full"]

SLACK = 0.01  # nats a row
_PILOTS, _RANK_RESOLUTION = 8, 1.1
_SHORTEST = 1e-6  # of a walk's length


class Geometry(Protocol):
    """A model around its mode. An offset z of shape (P,) stands for mode + (prior's root) z.

    Attributes:
        origin: The offset of the mode, P zeros in the model's dtype and on its device.
        num_data: The number of rows that G sums over.
    """

    origin: Tensor
    num_data: float

    def spectrum(self, offset: Tensor, rank: int, generator: torch.Generator) -> Spectrum:
        """Return the whitened G's eigenpairs there: at least `rank`, if it has so many."""

    def drift(self, offset: Tensor) -> float:
        """Return KL(p(y | mode) ‖ p(y | offset)) in nats, averaged over training rows."""

    def values(self, offset: Tensor) -> dict[str, Tensor]:
        """Return every latent site's value there."""


def increment(spectrum: Spectrum, noise: Tensor, rank: int, walk: str) -> Tensor:
    """Turn standard normal `noise` (V, P) into the steps of walks that take just one."""
    gains = (spectrum.values[:rank] + 1).rsqrt()
    if walk == "image":
        return spectrum.filter(noise, gains)
    return noise - spectrum.filter(noise, 1 - gains if walk == "full" else torch.ones_like(gains))


def take_walk(
    geometry: Geometry,
    first: Spectrum,
    *,
    rank: int,
    num_steps: int,
    walk: str,
    generator: torch.Generator,
    length: float = 1.0,
) -> tuple[Tensor, list[float]]:
    """Walk from the mode, whose spectrum is `first`; return the end and each step's drift."""
    offset, drifts = geometry.origin, []
    for step in range(num_steps):
        spectrum = geometry.spectrum(offset, rank, generator) if step else first
        move = increment(spectrum, _noise(offset, 1, generator), rank, walk)[0]
        del spectrum  # or two would be alive at the next step
        offset = offset + move * (length * num_steps**-0.5)
        drifts.append(geometry.drift(offset))
        if not drifts[-1] < torch.inf:
            raise DivergenceError(
                f"At step {step + 1} of a walk, the model's output was no longer finite. Use a "
                f"narrower prior, or walk='image' with a lower rank."
            )
    return offset, drifts


def take_fitting_walk(
    geometry: Geometry, first: Spectrum, *, rank: int, num_steps: int, generator: torch.Generator
) -> tuple[Tensor, list[float], bool]:
    """Take an image walk that ends at a network that fits; also tell whether it had to back off.

    The rank that suits the mode can be too high further out. A walk that underfits or overflows is
    taken again with three quarters of the pairs, or at rank 1 with half the length.
    """
    length, attempt = 1.0, 0
    while True:
        try:
            settings: dict[str, Any] = {"rank": rank, "num_steps": num_steps, "length": length}
            end, drifts = take_walk(geometry, first, walk="image", generator=generator, **settings)
            if length < _SHORTEST or drifts[-1] <= _allowed_drift(first, end, geometry.num_data):
                return end, drifts, attempt > 0
        except DivergenceError:
            if length < _SHORTEST:
                raise
        rank, length = max(3 * rank // 4, 1), length if rank > 1 else length / 2
        attempt += 1


def _allowed_drift(first: Spectrum, end: Tensor, num_data: float) -> float:
    """Return `drift_limit`, or more where a linear model's walk would pass it by chance.

    That walk's drift is χ² / 2N, and χ²_k passes 2k + 42 with a chance below 1e-6.
    """
    limit = drift_limit(first.values, num_data)
    linear = float(first.filter(end[None], first.values)[0] @ end) / (2 * num_data)
    return max(limit, min(1.25 * linear, limit + 21 / num_data))


def linear_drift(values: Tensor, num_data: float) -> float:
    """Return the mean drift of a linear model's image walk on these eigenvalues."""
    return float((values / (values + 1)).sum()) / (2 * num_data)


def drift_limit(values: Tensor, num_data: float) -> float:
    """Return the drift beyond which samples underfit: thrice a linear model's, plus 0.05."""
    return 3 * linear_drift(values, num_data) + 0.05


def fitting_rank(
    geometry: Geometry, first: Spectrum, generator: torch.Generator, slack: float = SLACK
) -> int:
    """Return the most eigenpairs at which the image walk drifts about as a linear model would.

    Pairs with λ ≲ 1 get long steps, which carry the uncertainty away from the data, but also
    leave the region in which the network is linear. The trials are whole walks of one step, so
    they cost forward passes only, and they drift further than finer walks do. They may exceed
    the drift that the same steps would give a linear model by a quarter, plus `slack` nats.

    Where G has no kernel, the walk is the whole Laplace approximation, and a pair that is dropped
    leaves a direction with no variance at all. So all are kept, unless the trials underfit.
    """
    noise = _noise(geometry.origin, _PILOTS, generator)

    def fits(rank: int) -> bool:
        offsets = increment(first, noise, rank, "image")
        curved = noise * first.filter(noise, first.values[:rank] / (first.values[:rank] + 1))
        linear = float(curved.sum()) / (2 * geometry.num_data * _PILOTS)
        whole = rank == len(geometry.origin)
        limit = drift_limit(first.values, geometry.num_data) if whole else 0
        return sum(map(geometry.drift, offsets)) / _PILOTS <= max(1.25 * linear + slack, limit)

    low, high = 1, len(first.values)
    if high <= low or fits(high):
        return max(low, high)
    while high > max(low + 1, _RANK_RESOLUTION * low):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def kernel_share(values: Tensor, size: int) -> float:
    """Return the share of the whitened Laplace posterior's variance outside these eigenpairs."""
    outside = size - len(values)
    return outside / (outside + float((values + 1).reciprocal().sum()))


def _noise(like: Tensor, count: int, generator: torch.Generator) -> Tensor:
    return torch.randn(count, len(like), dtype=like.dtype, generator=generator).to(like.device)
