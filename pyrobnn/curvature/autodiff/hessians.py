"""The Hessian H_n of one row's negative log-likelihood with respect to the network's output."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class OutputHessian(Protocol):
    """Positive semi-definite matrices H_n, one for each row of an output of shape (N, *O)."""

    def multiply(self, output: Tensor, v: Tensor) -> Tensor:
        """Return H_n v for `v` of shape (V, N, *O), in the same shape."""

    def root(self, output: Tensor) -> Tensor:
        """Return columns r of shape (C, N, *O) with Σ_c r rᵀ = H_n."""

    def sample(self, output: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
        """Return random columns r of shape (count, N, *O) with E[Σ_c r rᵀ] = H_n."""


@dataclass(frozen=True)
class DiagonalHessian:
    """H_n = diag(weight(output)), for outputs that enter the likelihood one by one.

    Attributes:
        weight: Maps the output to non-negative numbers that broadcast to its shape.
    """

    weight: Callable[[Tensor], Tensor]

    def multiply(self, output: Tensor, v: Tensor) -> Tensor:
        """Return H_n v for `v` of shape (V, N, *O)."""
        return self._weight(output) * v

    def root(self, output: Tensor) -> Tensor:
        """Return one column for each of a row's K outputs: (K, N, *O)."""
        size = math.prod(output.shape[1:])
        eye = torch.eye(size, dtype=output.dtype, device=output.device)
        return eye.reshape(size, 1, *output.shape[1:]) * self._weight(output).sqrt()

    def sample(self, output: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
        """Return columns of random signs times √weight, which give H_n's diagonal exactly."""
        return _signs(output, count, generator) * self._weight(output).sqrt()

    def _weight(self, output: Tensor) -> Tensor:
        return self.weight(output).to(output).expand_as(output)


@dataclass(frozen=True)
class MatrixHessian:
    """H_n given outright.

    Attributes:
        matrix: Maps the output to the matrices (N, K, K), or to their diagonals (N, K) if they have
            no more.
    """

    matrix: Callable[[Tensor], Tensor]

    def multiply(self, output: Tensor, v: Tensor) -> Tensor:
        """Return H_n v for `v` of shape (V, N, *O)."""
        return _times(self.matrix(output).to(output), v)

    def root(self, output: Tensor) -> Tensor:
        """Return one column for each of a row's K outputs: (K, N, *O)."""
        size = math.prod(output.shape[1:])
        eye = torch.eye(size, dtype=output.dtype, device=output.device)
        return _times(self._root(output), eye.reshape(size, 1, *output.shape[1:]))

    def sample(self, output: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
        """Return the root times columns of random signs."""
        return _times(self._root(output), _signs(output, count, generator))

    def _root(self, output: Tensor) -> Tensor:
        matrix = self.matrix(output)
        if matrix.ndim == 2:
            return matrix.sqrt().to(output)
        values, vectors = torch.linalg.eigh(matrix.nan_to_num(0, 0, 0))
        broken = 0 * matrix.sum((1, 2), keepdim=True)  # passes NaN on, where `eigh` would raise
        return (vectors * values.clamp_min(0).sqrt()[:, None] + broken).to(output)


@dataclass(frozen=True)
class SoftmaxHessian:
    """H_n = diag(p) − p pᵀ with p the softmax of the output, at each position on its own.

    Attributes:
        class_dim: The axis of the output (N, *O) that holds the classes. Any other axis of O
            counts independent positions, such as pixels or tokens.
        class_weights: Gives the weights w, like its argument, if a label of class k counts w_k
            times. A weighted fit learns p_k ∝ w_k π_k, where π are the labels' real frequencies,
            so H is multiplied by the expected weight Σ π_k w_k = 1 / Σ (p_k / w_k).
    """

    class_dim: int
    class_weights: Callable[[Tensor], Tensor] | None = None

    def multiply(self, output: Tensor, v: Tensor) -> Tensor:
        """Return H_n v for `v` of shape (V, N, *O)."""
        dim = self._from_end(output)
        probs = output.softmax(dim)
        return self._weighted(probs * (v - (probs * v).sum(dim, keepdim=True)), output, 1)

    def root(self, output: Tensor) -> Tensor:
        """Return (classes − 1) × positions columns: the Cholesky factor of each position's H.

        With q_j = Σ_{i>j} p_i, column j is √(p_j q_j / q_{j−1}) times the vector that has 1 at
        j and −p_i / q_j at each i > j (Tanabe and Sagae, 1992). It has no subtraction, so it
        stays accurate when one class takes nearly all the probability.
        """
        dim = self._from_end(output)
        logits = output.movedim(dim, -1)
        classes, positions = logits.shape[-1], math.prod(logits.shape[1:-1])
        # Classes lead, so that every step runs along the rows. The floor keeps tails above zero.
        probs = logits.reshape(-1, classes).softmax(-1).T.contiguous()
        probs = probs.clamp_min(torch.finfo(output.dtype).tiny ** 0.5)
        tails = probs.flip(0).cumsum(0).flip(0)
        pivots = (probs[:-1] * (tails[1:] / tails[:-1])).sqrt()
        later = output.new_ones(classes - 1, classes).triu(1)
        columns = (later[:, :, None] * probs).mul_((-pivots / tails[1:])[:, None])
        columns.diagonal().copy_(pivots.T)
        columns = columns.mT.reshape(classes - 1, 1, len(output), positions, classes)
        if positions > 1:
            eye = torch.eye(positions, dtype=output.dtype, device=output.device)
            columns = columns * eye[:, None, :, None]
        columns = columns.reshape((classes - 1) * positions, *logits.shape).movedim(-1, dim)
        return self._weighted(columns, output, 0.5)

    def sample(self, output: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
        """Return columns (diag(√p) − p √pᵀ) ε with random signs ε.

        Drawing labels would be unbiased too, but far noisier for a confident classifier, whose
        curvature then hangs on a few rare draws.
        """
        dim = self._from_end(output)
        probs = output.softmax(dim)
        noise = _signs(output, count, generator) * probs.sqrt()
        return self._weighted(noise - probs * noise.sum(dim, keepdim=True), output, 0.5)

    def _weighted(self, columns: Tensor, output: Tensor, power: float) -> Tensor:
        if self.class_weights is None:
            return columns
        dim = self._from_end(output)
        inverse = output.movedim(dim, -1).softmax(-1) @ self.class_weights(output).reciprocal()
        return columns * inverse.unsqueeze(dim) ** -power

    def _from_end(self, output: Tensor) -> int:
        return self.class_dim - output.ndim if self.class_dim >= 0 else self.class_dim


def _times(matrix: Tensor, v: Tensor) -> Tensor:
    """Multiply columns (V, N or 1, *O) by each row's matrix or diagonal."""
    flat = v.reshape(*v.shape[:2], -1)
    product = matrix * flat if matrix.ndim == 2 else (matrix @ flat[..., None])[..., 0]
    return product.reshape(*product.shape[:2], *v.shape[2:])


def _signs(output: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    device = output.device if generator is None else generator.device
    # Rows lead in the draw, so that a row's signs do not depend on where a batch was cut.
    shape = (len(output), count, *output.shape[1:])
    bits = torch.randint(2, shape, generator=generator, device=device).to(output)
    return (2 * bits.transpose(0, 1) - 1) / math.sqrt(count)
