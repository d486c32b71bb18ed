"""The square factors of an `Expanded` prior."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.models.sites import Site, normal_site


class Factor(NamedTuple):
    """A `size` × `size` matrix F: full if `rank` is `None`, and else diag(u) + AᵀB.

    The site `name` holds the full matrix or u. A and B, of shape (rank, size), are "<name>_a" and
    "<name>_b". Without a given scale, the entries' scales make E[F Fᵀ] = I.
    """

    name: str
    size: int
    rank: int | None

    def sites(self, scale: float | None, like: Tensor) -> list[Site]:
        """Declare the sites, with N(0, scale²) entries."""
        return [
            normal_site(name, shape, scale or default, like, "expansion")
            for name, (shape, default) in self._parts().items()
        ]

    def identity(self, scale: float | None, like: Tensor) -> dict[str, Tensor]:
        """Return values of the sites at which F = I."""
        if self.rank is None:
            return {self.name: torch.eye(self.size, dtype=like.dtype, device=like.device)}
        values = {self.name: like.new_ones(self.size)}
        if self.rank:
            # A = B = 0 is a saddle point, which an optimiser would never leave.
            shape, default = self._parts()[f"{self.name}_b"]
            noise = torch.randn(shape, generator=seeds.generator(0, self.name)).to(like)
            values[f"{self.name}_a"] = like.new_zeros(shape)
            values[f"{self.name}_b"] = noise * min(scale or default, self.size**-0.5)
        return values

    def before(self, matrix: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Return F @ matrix, keeping leading axes."""
        if self.rank is None:
            return values[self.name] @ matrix
        product = values[self.name].unsqueeze(-1) * matrix
        if not self.rank:
            return product
        return product + values[f"{self.name}_a"].mT @ (values[f"{self.name}_b"] @ matrix)

    def after(self, matrix: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Return matrix @ F, keeping leading axes."""
        if self.rank is None:
            return matrix @ values[self.name]
        product = matrix * values[self.name].unsqueeze(-2)
        if not self.rank:
            return product
        return product + (matrix @ values[f"{self.name}_a"].mT) @ values[f"{self.name}_b"]

    def _parts(self) -> dict[str, tuple[tuple[int, ...], float]]:
        """Return each site's shape and default scale."""
        if self.rank is None:
            return {self.name: ((self.size, self.size), self.size**-0.5)}
        if not self.rank:
            return {self.name: ((self.size,), 1.0)}
        # The diagonal and the low-rank term supply half of the variance each.
        thin = (self.rank, self.size), (2 * self.rank * self.size) ** -0.25
        return {self.name: ((self.size,), 0.5**0.5), f"{self.name}_a": thin, f"{self.name}_b": thin}
