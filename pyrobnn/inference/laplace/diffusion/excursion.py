"""A move outside the eigenpairs that a walk uses, after which the network is made to fit again.

A walk's rank is at most a few thousand, and nearly all of the doubt about unfamiliar inputs lies in
the other directions. In whitened coordinates, with U the walk's eigenvectors and K a Kronecker (or
on few weights, exact) approximation of the whole GGN, the move of length L ≤ 1 is

    δ = (I - UᵀU) ε,    ε ~ N(0, (3 K + I / L²)⁻¹)

K keeps it out of the curved directions that U misses. In a linear model whose U is complete, L = 1
adds the prior's variance along the kernel, which completes the exact posterior. A network's
predictions still change to second order. So Adam then minimises their KL divergence from those
before the move, on training rows: a projection that needs no matrix.
"""

import math

import torch
from torch import Tensor

from pyrobnn.curvature.solvers.spectrum import Spectrum
from pyrobnn.inference.laplace.diffusion.network import NetworkGeometry
from pyrobnn.inference.laplace.diffusion.walk import increment
from pyrobnn.inference.training.rules import Adam
from pyrobnn.posterior import GaussianPosterior

ALLOWED_DRIFT = 0.02  # nats a training row, between a sample and the end of its walk
_STIFFNESS = 3.0
_STEPS, _BATCH_SIZE, _RATE = 100, 64, 0.01  # the rate is a share of the move's root mean square
_TRIALS, _HALVINGS = 3, 8


class Excursion:
    """Takes the end of a walk further, along what the walk took for the kernel.

    Args:
        geometry: The network around its mode.
        laplace: A Laplace posterior at that mode and under the same prior, which holds K.
        spectrum: The eigenpairs at the mode, of which walks use the first `rank`.
    """

    def __init__(
        self, geometry: NetworkGeometry, laplace: GaussianPosterior, spectrum: Spectrum, rank: int
    ) -> None:
        self._geometry, self._laplace = geometry, laplace
        self._spectrum, self._rank = spectrum, rank

    def longest(self, generator: torch.Generator) -> float:
        """Return about the greatest length, up to 1, at which a move from the mode is allowed.

        Forward passes find where a bare move drifts thrice as far as is allowed. A few whole
        trials then correct that guess, taking the drift to grow as the length to the power 1.5.
        """
        origin, length = self._geometry.origin, 1.0
        for _ in range(_HALVINGS):
            if self._geometry.drift(self._move(length, generator)) <= 3 * ALLOWED_DRIFT:
                break
            length /= 2
        guesses = []
        for _ in range(_TRIALS):
            drift = self._returned(origin, self._move(length, generator), generator)[1]
            factor = min(max(ALLOWED_DRIFT / max(drift, 1e-12), 0.2), 5) ** (2 / 3)
            guesses.append(math.log(min(length * factor, 1.0)))
            length = math.exp(sum(guesses[-2:]) / len(guesses[-2:]))
        return float(f"{length:.2g}")

    def take(self, start: Tensor, length: float, generator: torch.Generator) -> Tensor:
        """Return where the move from `start` ends. One that drifts too far is made shorter."""
        for _ in range(_HALVINGS):
            end, drift = self._returned(start, self._move(length, generator), generator)
            if drift <= 3 * ALLOWED_DRIFT:
                return end
            length /= 2
        return start

    def _move(self, length: float, generator: torch.Generator) -> Tensor:
        damped = self._laplace.with_predictive(
            prior_scaling=length**-2, curvature_scaling=_STIFFNESS
        )
        noise = self._geometry.whiten(damped.covariance.sample(1, generator))
        return increment(self._spectrum, noise, self._rank, "kernel")[0]

    def _returned(
        self, start: Tensor, move: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, float]:
        """Return `start + move` after the projection, and its drift from `start`."""
        geometry, moved = self._geometry, start + move
        before = geometry.drift(moved, start)
        if not ALLOWED_DRIFT / 10 < before < math.inf:
            return moved, before
        rule, end, rate = Adam(), moved.clone(), _RATE * float(move.square().mean().sqrt())
        state, rows = rule.init(end), geometry.curved_rows(_STEPS * _BATCH_SIZE, generator)
        for step, batch in enumerate(rows.split(_BATCH_SIZE)):
            slope = geometry.drift_gradient(end, start, batch)
            rule.update(end, slope, state, step + 1, rate * (1 - step / _STEPS))
        after = geometry.drift(end, start)
        return (end, after) if after < before else (moved, before)
