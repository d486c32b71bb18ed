"""A Gaussian over one layer, with correlated rows and correlated columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.whitening import KroneckerRoot
from pyrobnn.curvature.structures import kronecker_sums
from pyrobnn.errors import SettingError
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.learned import Source, as_numbers, fallback, white_name, white_sites
from pyrobnn.models.sites import Site
from pyrobnn.network import Block


@dataclass(frozen=True, eq=False, repr=False)
class MatrixNormal(Prior):
    """[W, b] = mean + left (scale ⊙ Z) rightᵀ, where Z has standard normal entries.

    `Posterior.as_prior` makes one for each layer. With a scalar `scale`, the rows have the
    covariance left leftᵀ and the columns right rightᵀ. `fit` starts at the mean and never retunes
    the prior. On a last layer of another shape it gives way to `Isotropic()`.

    The prior is whitened: its sites, "<parameter>_white", are Z times the root mean square of the
    weights' standard deviations. That one number keeps them in the units of weights, so rates and
    step sizes mean what they do under any other prior.

    Attributes:
        mean: The block's matrix, (m, n): a row for each output, with a kernel flattened and the
            bias as the last column.
        scale: A positive number, or a tensor of shape (m, 1), (1, n) or (m, n).
        left: An invertible (m, m) matrix. Left out, the identity.
        right: An invertible (n, n) matrix. Left out, the identity.
        source: The fit that it comes from, which `as_prior` fills in.
    """

    mean: Any
    scale: Any = 1.0
    left: Any = None
    right: Any = None
    source: Source | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("mean", "scale", "left", "right"):
            if (value := getattr(self, name)) is not None or name in ("mean", "scale"):
                object.__setattr__(self, name, as_numbers(f"MatrixNormal({name}=...)", value))
        if not isinstance(self.source, Source | None):
            raise SettingError("MatrixNormal(source=...) is for as_prior to fill in; leave it out.")
        if self.mean.ndim != 2:
            raise SettingError(
                f"MatrixNormal(mean=...) must be the matrix [W, b], not of shape "
                f"{tuple(self.mean.shape)}. Flatten a kernel, and make a vector one column."
            )
        m, n = self.mean.shape
        allowed = {
            "scale": [(), (1, 1), (m, 1), (1, n), (m, n)],
            "left": [(m, m)],
            "right": [(n, n)],
        }
        for name, shapes in allowed.items():
            if (value := getattr(self, name)) is not None and value.shape not in shapes:
                raise SettingError(
                    f"With a mean of shape {(m, n)}, MatrixNormal({name}=...) must have the shape "
                    f"{' or '.join(map(str, shapes))}, not {tuple(value.shape)}."
                )
        if not (self.scale > 0).all():
            raise SettingError("MatrixNormal(scale=...) must be positive.")

    def __repr__(self) -> str:
        m, n = self.mean.shape
        plain = self.left is None and self.right is None
        form = "correlated" if not plain else "diagonal" if self.scale.numel() > 1 else "isotropic"
        return f"MatrixNormal({m}×{n}, {form}, scale {self._spread:.3g})"

    @classmethod
    def from_precision(cls, mean: Any, terms: Sequence[tuple[Tensor, Tensor]]) -> "MatrixNormal":
        """Return the Gaussian whose precision is the sum of one or two (rows, columns) products."""
        root = kronecker_sums.root_of_sum(terms)
        return cls(mean, root.scale, root.left, root.right)

    def kl_divergence(self, other: "MatrixNormal") -> float:
        """Return KL(self ‖ other) in nats, without forming a Kronecker product."""
        if not isinstance(other, MatrixNormal) or other.mean.shape != self.mean.shape:
            raise SettingError(f"The KL needs a MatrixNormal shaped like {self}, not {other!r}.")
        roots = (KroneckerRoot(p.left, p.right, torch.atleast_2d(p.scale)) for p in (self, other))
        shift = self.mean.double() - other.mean.double()
        return kronecker_sums.kl_divergence(next(roots), next(roots), shift)

    def resolve(self, block: Block, weights: Mapping[str, Tensor], named: bool) -> Prior:
        return self if self.mean.shape == block.matrix_shape else fallback(block, self.mean)

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return white_sites(block, self._spread, like)

    def assemble(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        white = block.to_matrix({name: values[white_name(name)] for name in block.shapes})
        mean, root = self._cast(white)
        return block.from_matrix(mean + root.push(white))

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        matrix = block.to_matrix(weights)
        mean, root = self._cast(matrix)
        white = (matrix - mean).double()
        if white.any():
            left, right = self._inverses
            white = white if left is None else left.to(white) @ white
            white = white if right is None else white @ right.to(white).T
        parts = block.from_matrix((white / root.scale).to(matrix))
        return {white_name(name): part for name, part in parts.items()}

    def gaussian_scale(self, block: Block) -> float:
        return self._spread

    def center(self, block: Block) -> dict[str, Tensor]:
        """Return the mean as the block's parameters."""
        return block.from_matrix(self.mean)

    def root(self, like: Tensor) -> KroneckerRoot:
        """Return the map from sites to centred weights, in the dtype and place of `like`."""
        return self._cast(like)[1]

    def describe(self, block: Block) -> str:
        return repr(self)

    def declaration(self) -> dict[str, Any]:
        """Return the table that rebuilds this prior. It holds tensors."""
        names = ("mean", "scale", "left", "right")
        return {"type": type(self).__name__, **{name: getattr(self, name) for name in names}}

    @cached_property
    def _spread(self) -> float:
        """The root mean square of the weights' standard deviations."""
        variances = self.scale.double().square().expand(self.mean.shape)
        if self.left is not None:
            variances = variances * self.left.square().sum(0).to(variances)[:, None]
        if self.right is not None:
            variances = variances * self.right.square().sum(0).to(variances)
        return float(f"{float(variances.mean().sqrt()):.6g}")  # the same on every device

    @cached_property
    def _inverses(self) -> list[Tensor | None]:
        inverses: list[Tensor | None] = []
        for name, factor in (("left", self.left), ("right", self.right)):
            inverse, failed = (None, 0) if factor is None else torch.linalg.inv_ex(factor.double())
            if failed:
                raise SettingError(f"MatrixNormal({name}=...) is singular; it must be invertible.")
            inverses.append(inverse)
        return inverses

    @cached_property
    def _casts(self) -> dict[Any, tuple[Tensor, KroneckerRoot]]:
        return {}

    def _cast(self, like: Tensor) -> tuple[Tensor, KroneckerRoot]:
        key = like.device, like.dtype
        if key not in self._casts:
            with torch.inference_mode(False):
                left, right = (None if f is None else f.to(*key) for f in (self.left, self.right))
                scale = (torch.atleast_2d(self.scale).double() / self._spread).to(*key)
                self._casts[key] = self.mean.to(*key), KroneckerRoot(left, right, scale)
        return self._casts[key]
