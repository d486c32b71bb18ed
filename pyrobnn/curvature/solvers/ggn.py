"""Products with the generalised Gauss-Newton matrix, which is never formed."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import OutputHessian
from pyrobnn.curvature.autodiff.jacobians import times
from pyrobnn.curvature.autodiff.linearization import Linearization
from pyrobnn.data.inputs.arguments import Inputs

Batches: TypeAlias = Callable[[], Iterable[Inputs]]


class GGN:
    """G = Σ_n J_nᵀ H_n J_n: a sum over all rows, not a mean, which needs no labels.

    Args:
        lin: The linearised network, which gives J.
        batches: Returns a fresh iterable over batches of inputs.
        hessian: The output Hessians H.
    """

    def __init__(self, lin: Linearization, batches: Batches, hessian: OutputHessian) -> None:
        self.lin, self.batches, self.hessian = lin, batches, hessian

    @torch.no_grad()
    def multiply(self, vectors: Tensor) -> Tensor:
        """Return G v for each of `vectors` (V, P), in one pass over the data.

        A few vectors go forwards and backwards through the network. Once they outnumber about
        half of a row's outputs, the rows' Jacobians are found instead, after which a further
        vector costs a small part of a forward pass.
        """
        lin, vectors = self.lin, vectors.detach().to(self.lin.mode)
        total, matrices = torch.zeros_like(vectors), lin.layout.to_matrices(vectors)
        sums = [torch.zeros_like(matrix) for matrix in matrices]
        for x in self.batches():
            if lin.favours_rows(x, len(vectors)):
                self._add_by_rows(x, matrices, sums)
            else:
                total += lin.sandwich(x, vectors, self.hessian.multiply)
        return total.add_(lin.layout.from_matrices(sums))

    def _add_by_rows(self, x: Inputs, matrices: list[Tensor], sums: list[Tensor]) -> None:
        for tape in self.lin.tapes(x, width=2 * len(matrices[0])):
            for columns in self.hessian.root(tape.output).split(tape.max_columns):
                parts = [part.compact() for part in tape.jacobians(columns)]
                coefficients = times(parts, matrices)
                for total, part in zip(sums, parts, strict=True):
                    total += part.combine(coefficients)
