"""Coordinates in which a correlated Gaussian prior has independent entries.

If weights are mean + T z for such z, then the curvature in z is Tᵀ G T, and the prior's precision
is again one number for each block. So every structure and solver works under a learned prior.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.jacobians import Dense, Jacobian, scaled
from pyrobnn.curvature.kronecker import between
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.network import Block


@dataclass(frozen=True)
class KroneckerRoot:
    """The map Z -> left (scale ⊙ Z) rightᵀ on one block's matrices, (..., m, n).

    Attributes:
        left: (m, m), or `None` for the identity.
        right: (n, n), or `None` for the identity.
        scale: (m or 1, n or 1).
    """

    left: Tensor | None
    right: Tensor | None
    scale: Tensor

    @property
    def keeps_factors(self) -> bool:
        """Whether the map is one Kronecker product, so that Tᵀ (rows ⊗ columns) T is one too."""
        return 1 in self.scale.shape

    def push(self, matrices: Tensor) -> Tensor:
        """Apply the map."""
        return between(self.left, self.scale * matrices, self.right)

    def pull(self, matrices: Tensor) -> Tensor:
        """Apply its transpose."""
        return self.scale * between(self.left, matrices, self.right, transpose=True)

    def side_scales(self) -> tuple[Tensor, Tensor]:
        """Split a `scale` that keeps factors into float64 vectors for the rows and the columns."""
        scale = self.scale.double()
        one = scale.new_ones(1)
        return (scale[:, 0], one) if scale.shape[1] == 1 else (one, scale[0])

    def pull_factors(self, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors of Tᵀ (rows ⊗ columns) T. A factor with one axis is diagonal."""
        by_row, by_column = self.side_scales()
        return _congruent(rows, self.left, by_row), _congruent(columns, self.right, by_column)


@dataclass(frozen=True)
class DenseRoot:
    """The map z -> scale · matrix z on the flat weights of several blocks."""

    layout: BlockLayout
    matrix: Tensor
    scale: float

    def push(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        """Apply the map to one (..., m, n) for each block."""
        return self._times(matrices, self.matrix.T)

    def pull(self, matrices: Sequence[Tensor]) -> list[Tensor]:
        """Apply its transpose."""
        return self._times(matrices, self.matrix)

    def _times(self, matrices: Sequence[Tensor], matrix: Tensor) -> list[Tensor]:
        flat = self.layout.from_matrices(matrices)
        return self.layout.to_matrices(self.scale * flat @ matrix.to(flat))


@dataclass(frozen=True)
class Whitening:
    """The map T over a layout. Blocks that no root names are left as they are."""

    layout: BlockLayout
    single: dict[Block, KroneckerRoot]
    joint: tuple[DenseRoot, ...] = ()

    def keeps_factors(self, block: Block) -> bool:
        """Tell whether a block's curvature is still a Kronecker product in z."""
        if block in self.single:
            return self.single[block].keeps_factors
        return not any(block in root.layout.blocks for root in self.joint)

    def push(self, vectors: Tensor) -> Tensor:
        """Return T z for (..., P)."""
        return self._apply(vectors, KroneckerRoot.push, DenseRoot.push)

    def pull(self, vectors: Tensor) -> Tensor:
        """Return Tᵀ g for (..., P)."""
        return self._apply(vectors, KroneckerRoot.pull, DenseRoot.pull)

    def pull_jacobians(self, jacobians: dict[Block, Jacobian]) -> dict[Block, Jacobian]:
        """Turn J into J T. `jacobians` has all blocks of a joint root, or none."""
        pulled = dict(jacobians)
        for block in jacobians.keys() & self.single.keys():
            root = self.single[block]
            pulled[block] = scaled(jacobians[block].rotate(root.left, root.right), root.scale)
        for joint in self.joint:
            if (blocks := joint.layout.blocks)[0] in jacobians:
                matrices = joint.pull([jacobians[block].dense() for block in blocks])
                pulled |= dict(zip(blocks, map(Dense, matrices), strict=True))
        return pulled

    def _apply(
        self,
        vectors: Tensor,
        single: Callable[[KroneckerRoot, Tensor], Tensor],
        joint: Callable[[DenseRoot, Sequence[Tensor]], list[Tensor]],
    ) -> Tensor:
        matrices = dict(zip(self.layout.blocks, self.layout.to_matrices(vectors), strict=True))
        for block, root in self.single.items():
            matrices[block] = single(root, matrices[block].to(root.scale)).to(vectors)
        for dense in self.joint:
            blocks = dense.layout.blocks
            matrices |= dict(zip(blocks, joint(dense, [matrices[b] for b in blocks]), strict=True))
        return self.layout.from_matrices(list(matrices.values()))


def _congruent(factor: Tensor, basis: Tensor | None, scale: Tensor) -> Tensor:
    """Return diag(scale) basisᵀ factor basis diag(scale)."""
    if basis is None:
        return factor * (scale.square() if factor.ndim == 1 else torch.outer(scale, scale))
    basis = basis.double() * scale
    return (basis.T * factor if factor.ndim == 1 else basis.T @ factor) @ basis
