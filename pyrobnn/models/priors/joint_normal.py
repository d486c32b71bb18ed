"""One Gaussian over the weights of several layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.whitening import DenseRoot
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.learned import Source, fallback, has_shapes, white_name, white_sites
from pyrobnn.models.sites import Site
from pyrobnn.network import Block, Layout


@dataclass(frozen=True, eq=False, repr=False)
class JointNormal(Prior):
    """Flat weights are mean + root z, for a standard normal z: a full Laplace posterior as a prior.

    All its blocks get this one prior, with whitened sites as under `MatrixNormal`. Since `root` is
    lower triangular, a block depends only on the sites up to its own. The head comes last, so
    dropping it leaves exactly the marginal of the rest.

    Attributes:
        mean: The parameters' means by name, in the flat order.
        root: The Cholesky factor of their covariance, (P, P).
        source: The fit that it comes from.
    """

    mean: Mapping[str, Tensor]
    root: Tensor
    source: Source | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if not isinstance(self.root, Tensor):
            raise SettingError("A JointNormal comes from as_prior() of a full Laplace posterior.")
        object.__setattr__(self, "mean", dict(self.mean))  # a file holds it as pairs

    def __repr__(self) -> str:
        return f"JointNormal({len(self.root):,} weights, scale {self._spread:.3g})"

    def resolve(self, block: Block, weights: Mapping[str, Tensor], named: bool) -> Prior:
        return self if has_shapes(self.mean, block) else fallback(block, self.mean)

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return white_sites(block, self._spread, like)

    def assemble(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        layout = self._up_to(block)
        self._check([name for name in layout.shapes if white_name(name) in values], layout)
        white = layout.flatten({name: values[white_name(name)] for name in layout.shapes})
        weights = {}
        for name, shape in block.shapes.items():
            rows = self.root[layout.slices[name], : layout.size].to(white)
            offset = (white / self._spread) @ rows.T
            weights[name] = self.mean[name].to(white) + offset.reshape(white.shape[:-1] + shape)
        return weights

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        layout = self._up_to(block)
        flat = layout.flatten(weights)
        offset = (flat - layout.flatten(self.mean).to(flat)).double()
        root = self.root[: layout.size, : layout.size].to(offset)
        white = torch.linalg.solve_triangular(root, offset[..., None], upper=False)[..., 0]
        parts = layout.unflatten((white * self._spread).to(flat))
        return {white_name(name): parts[name] for name in block.shapes}

    def gaussian_scale(self, block: Block) -> float:
        return self._spread

    def center(self, block: Block) -> dict[str, Tensor]:
        """Return the mean as the block's parameters."""
        return {name: self.mean[name] for name in block.shapes}

    def root_over(self, blocks: Sequence[Block], like: Tensor) -> DenseRoot:
        """Return the map from sites to weights less their mean, for the blocks that have it."""
        order = list(self.mean)
        layout = BlockLayout(sorted(blocks, key=lambda block: order.index(block.weight)))
        self._check(list(layout.shapes), self._up_to(layout.blocks[-1]))
        matrix = self.root[: layout.size, : layout.size].to(like)
        return DenseRoot(layout, matrix, 1 / self._spread)

    def describe(self, block: Block) -> str:
        return repr(self)

    def declaration(self) -> dict[str, Any]:
        """Return the table that rebuilds this prior. It holds tensors."""
        return {"type": type(self).__name__, "mean": list(self.mean.items()), "root": self.root}

    @cached_property
    def _spread(self) -> float:
        return float(f"{float(self.root.double().norm()) / len(self.root) ** 0.5:.6g}")

    def _up_to(self, block: Block) -> Layout:
        names = list(self.mean)
        names = names[: max(map(names.index, block.shapes)) + 1]
        return Layout({name: self.mean[name].shape for name in names})

    def _check(self, present: list[str], needed: Layout) -> None:
        if present != list(needed.shapes):
            missing = [name for name in needed.shapes if name not in present] or present
            raise IncompatibleError(
                f"A prior from full Laplace ties its layers together, so {missing[0]!r} cannot "
                f"have another prior; only the head can. For layers that stand alone, fit the "
                f"source with structure='kron'."
            )
