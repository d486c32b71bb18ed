"""One block's share of a Jacobian, in four forms with the same operations.

Each form stands for J of shape (N, C, rows, columns): for N data rows and C cotangents, the
gradient with respect to the block's matrix [W, b].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from pyrobnn.curvature.memory import budget, slices


@dataclass(frozen=True)
class Dense:
    """J itself, of shape (N, C, rows, columns)."""

    values: Tensor

    def dense(self) -> Tensor:
        """Return J."""
        return self.values

    def take(self, run: slice) -> "Dense":
        """Return J for a run of the data rows."""
        return Dense(self.values[run])

    def compact(self) -> "Dense":
        """Return the form that takes the least memory."""
        return self

    def double(self) -> "Dense":
        """Return J in float64."""
        return Dense(self.values.double())

    def rotate(self, left: Tensor | None, right: Tensor | None) -> "Dense":
        """Return leftᵀ J right, where `None` is the identity."""
        return Dense(_rotate_rows(_rotate_columns(self.values, right), left))

    def square_sum(self) -> Tensor:
        """Return Σ_n Σ_c J², of shape (rows, columns)."""
        return self.values.square().sum((0, 1))

    def gram(self, weights: Tensor) -> Tensor:
        """Return Σ_ij J_cij weights_ij J_dij in float64, (N, C, C)."""
        return _gram(self.values.flatten(2), weights.flatten())

    def times(self, matrices: Tensor) -> Tensor:
        """Return the inner products with matrices (V, rows, columns), of shape (N, C, V)."""
        return self.values.flatten(2) @ matrices.flatten(1).T

    def combine(self, coefficients: Tensor) -> Tensor:
        """The transpose of `times`: turn (N, C, V) into (V, rows, columns)."""
        return torch.tensordot(coefficients, self.values, dims=([0, 1], [0, 1]))


@dataclass(frozen=True)
class Factored:
    """J_nc = Σ_t g_nct a_ntᵀ, for a linear map applied at T positions of each row.

    The methods are those of `Dense`.

    Attributes:
        grads: The gradients g at the layer's output, (N, C, rows, T). Where all data rows have
            the same, as at a final layer, the axis N may have length one.
        inputs: The layer's inputs or patches a, with a one for the bias, (N, T, columns).
    """

    grads: Tensor
    inputs: Tensor

    def dense(self) -> Tensor:
        if self.grads.shape[-1] == 1:
            return self.grads * self.inputs[:, None]
        return (self.grads.flatten(1, 2) @ self.inputs).unflatten(1, self.grads.shape[1:3])

    def take(self, run: slice) -> "Factored":
        return Factored(self._every_row()[run], self.inputs[run])

    def compact(self) -> "Dense | Factored":
        count, rows, positions, columns = self._sizes()
        smaller = count * rows * columns < positions * (count * rows + columns)
        return Dense(self.dense()) if smaller else self

    def double(self) -> "Factored":
        return Factored(self.grads.double(), self.inputs.double())

    def rotate(self, left: Tensor | None, right: Tensor | None) -> "Dense | Factored":
        count, rows, positions, columns = self._sizes()
        if count * rows * columns * (rows + columns) < positions * (count * rows**2 + columns**2):
            return Dense(self.dense()).rotate(left, right)
        return Factored(_rotate_rows(self.grads, left), _rotate_columns(self.inputs, right))

    def square_sum(self) -> Tensor:
        if self.grads.shape[-1] > 1:
            parts = (piece.values.square_().flatten(0, 1).sum(0) for _, piece in self._pieces())
            return sum(parts, next(parts))
        grads = self._every_row().square().sum(1).mT.flatten(0, 1)
        return grads.T @ self.inputs.square().flatten(0, 1)

    def gram(self, weights: Tensor) -> Tensor:
        if self.grads.shape[-1] != 1:
            return torch.cat([piece.gram(weights) for _, piece in self._pieces()])
        spread = (self.inputs[:, 0].square() @ weights.T).double()
        grads = self.grads[..., 0].double()
        return _gram(grads, spread[:, None])

    def times(self, matrices: Tensor) -> Tensor:
        if self._cheaper_dense(len(matrices)):
            return torch.cat([piece.times(matrices) for _, piece in self._pieces()])
        grads, parts = self.grads.mT.flatten(2), []
        for run in self._runs(len(matrices)):
            moved = self.inputs @ matrices[run].flatten(0, 1).T
            moved = moved.unflatten(2, matrices[run].shape[:2]).transpose(1, 2)
            parts.append(grads @ moved.flatten(2).mT)
        return torch.cat(parts, dim=-1)

    def combine(self, coefficients: Tensor) -> Tensor:
        if self._cheaper_dense(coefficients.shape[-1]):
            parts = (piece.combine(coefficients[run]) for run, piece in self._pieces())
            return sum(parts, next(parts))
        _, rows, positions, _ = self._sizes()
        grads, totals = self.grads.mT.flatten(2), []
        for run in self._runs(coefficients.shape[-1]):
            mixed = (coefficients[..., run].mT @ grads).unflatten(2, (positions, rows))
            totals.append(torch.tensordot(mixed, self.inputs, dims=([0, 2], [0, 1])))
        return torch.cat(totals)

    def _sizes(self) -> tuple[int, ...]:
        """C, rows, T and columns."""
        return *self.grads.shape[1:], self.inputs.shape[-1]

    def _every_row(self) -> Tensor:
        return self.grads.expand(len(self.inputs), -1, -1, -1)

    def _cheaper_dense(self, vectors: int) -> bool:
        # Multiply-adds, with a pass through memory counted as 16 of them.
        count, _, positions, columns = self._sizes()
        factored = vectors * positions * (columns + count + 16)
        return count * columns * (vectors + positions + 16) < factored

    def _runs(self, vectors: int) -> list[slice]:
        each = len(self.inputs) * self.grads[0, 0].nbytes
        return slices(vectors, 4 * each, budget(self.grads.device))

    def _pieces(self) -> Iterator[tuple[slice, Dense]]:
        """Yield J for runs of the data rows, each small enough to stay in the cache."""
        count, rows, _, columns = self._sizes()
        each = count * rows * columns * self.grads.element_size()
        for run in slices(len(self.inputs), each, budget(self.grads.device) / 64):
            yield run, Dense(self.take(run).dense())


@dataclass(frozen=True)
class Lookup:
    """J_nc = Σ_t e(id_nt) g_nctᵀ, for an embedding table. The methods are those of `Dense`.

    Attributes:
        grads: The gradients g at the looked-up vectors, (N, C, T, width); zero at padding.
        ids: The table's rows that were looked up, (N, T).
        counted: Which positions are not padding, (N, T).
        tokens: The number of rows in the table.
    """

    grads: Tensor
    ids: Tensor
    counted: Tensor
    tokens: int

    def dense(self) -> Tensor:
        return self._scatter(self.ids, self.tokens)

    def take(self, run: slice) -> "Lookup":
        return Lookup(self.grads[run], self.ids[run], self.counted[run], self.tokens)

    def compact(self) -> "Lookup":
        return self

    def double(self) -> "Lookup":
        return replace(self, grads=self.grads.double())

    def rotate(self, left: Tensor | None, right: Tensor | None) -> "Dense | Lookup":
        if left is not None:
            return Dense(self.dense()).rotate(left, right)
        return self if right is None else replace(self, grads=self.grads @ right)

    def square_sum(self) -> Tensor:
        squares = self._merged().square().sum(1).flatten(0, 1)
        table = squares.new_zeros(self.tokens, squares.shape[-1])
        return table.index_add_(0, self.ids.flatten(), squares)

    def gram(self, weights: Tensor) -> Tensor:
        return _gram(self._merged().flatten(2), weights[self.ids].flatten(1)[:, None])

    def times(self, matrices: Tensor) -> Tensor:
        grads = self.grads.flatten(2)
        looked_up = (matrices[run][:, self.ids] for run in self._runs(len(matrices)))
        return torch.cat([grads @ part.flatten(2).permute(1, 2, 0) for part in looked_up], dim=-1)

    def combine(self, coefficients: Tensor) -> Tensor:
        tables = self.grads.new_zeros(coefficients.shape[-1], self.tokens, self.grads.shape[-1])
        for run in self._runs(len(tables)):
            mixed = torch.einsum("ncv,nctw->vntw", coefficients[..., run], self.grads)
            tables[run].index_add_(1, self.ids.flatten(), mixed.flatten(1, 2))
        return tables

    def _runs(self, vectors: int) -> list[slice]:
        return slices(vectors, 2 * self.grads[:, 0].nbytes, budget(self.grads.device))

    def _merged(self) -> Tensor:
        """Move the gradients of a token that a row repeats to one of its positions."""
        ordered, order = self.ids.sort()
        first = order.gather(1, torch.searchsorted(ordered, self.ids.contiguous()))
        return self._scatter(first, self.ids.shape[1])

    def _scatter(self, index: Tensor, size: int) -> Tensor:
        zeros = self.grads.new_zeros(*self.grads.shape[:2], size, self.grads.shape[-1])
        return zeros.scatter_add(2, index[:, None, :, None].expand_as(self.grads), self.grads)


@dataclass(frozen=True)
class Scaled:
    """A `Factored` J times a number for each weight, (rows, columns). Methods are as in `Dense`."""

    inner: Factored
    scale: Tensor

    def dense(self) -> Tensor:
        return self.inner.dense() * self.scale

    def take(self, run: slice) -> "Scaled":
        return Scaled(self.inner.take(run), self.scale)

    def compact(self) -> "Jacobian":
        return scaled(self.inner.compact(), self.scale)

    def double(self) -> "Scaled":
        return Scaled(self.inner.double(), self.scale.double())

    def rotate(self, left: Tensor | None, right: Tensor | None) -> "Dense | Scaled":
        return self if left is None and right is None else Dense(self.dense()).rotate(left, right)

    def square_sum(self) -> Tensor:
        return self.inner.square_sum() * self.scale.square()

    def gram(self, weights: Tensor) -> Tensor:
        return self.inner.gram(weights * self.scale.square())

    def times(self, matrices: Tensor) -> Tensor:
        return self.inner.times(matrices * self.scale)

    def combine(self, coefficients: Tensor) -> Tensor:
        return self.inner.combine(coefficients) * self.scale


Jacobian: TypeAlias = Dense | Factored | Lookup | Scaled


def scaled(jacobian: Jacobian, scale: Tensor) -> Jacobian:
    """Return J ⊙ scale, for a scale of shape (rows or 1, columns or 1)."""
    if isinstance(jacobian, Lookup):
        by_token = scale.expand(jacobian.tokens, -1)[jacobian.ids]
        return replace(jacobian, grads=jacobian.grads * by_token[:, None])
    if not isinstance(jacobian, Factored):
        return Dense(jacobian.dense() * scale)
    if scale.shape[1] == 1:
        return replace(jacobian, grads=jacobian.grads * scale)
    if scale.shape[0] == 1:
        return replace(jacobian, inputs=jacobian.inputs * scale)
    return Scaled(jacobian, scale)


def times(jacobians: Sequence[Jacobian], matrices: Sequence[Tensor]) -> Tensor:
    """Return J v, (N, C, V), from each block's Jacobian and its (V, rows, columns) share of v."""
    products = (part.times(matrix) for part, matrix in zip(jacobians, matrices, strict=True))
    return sum(products, next(products))


def _rotate_rows(matrices: Tensor, basis: Tensor | None) -> Tensor:
    if basis is None:
        return matrices
    if not isinstance(basis, Tensor) or matrices.shape[-1] < len(basis):
        return (matrices.mT.contiguous() @ basis).mT
    flat = matrices.flatten(0, 1)
    return torch.bmm(basis.T.contiguous().expand(len(flat), -1, -1), flat).view(matrices.shape)


def _rotate_columns(matrices: Tensor, basis: Tensor | None) -> Tensor:
    return matrices if basis is None else matrices @ basis


def _gram(values: Tensor, weights: Tensor) -> Tensor:
    return ((values * weights) @ values.mT).double()
