"""A posterior density over one flat, unconstrained vector."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.distributions import Transform

from pyrobnn.network import Layout


class Gradients(Protocol):
    """The gradient of the potential at a position buffer that the caller updates in place."""

    def __call__(self) -> Tensor:
        """Take the next batch and return the gradient, (chains, size), in a reused buffer."""

    def potential(self, dtype: torch.dtype | None = None) -> Tensor:
        """Estimate each chain's potential from the last batch, (chains,), summed in `dtype`."""


class Target(ABC):
    """The potential U(z) = -log p(data, T(z)) - log |det T'(z)|, T mapping onto the supports.

    On a batch, the likelihood is scaled up to all rows, and the prior is not scaled.

    Attributes:
        layout: Where each site lies in z, in its unconstrained shape.
        transforms: T, for the sites where it is not the identity.
        roles: What each site is for.
        num_data: The number of rows, or 0 if it is not known.
    """

    layout: Layout
    transforms: dict[str, Transform]
    roles: Mapping[str, str]
    num_data: float = 0

    @abstractmethod
    def batches(self, size: int | None, generator: torch.Generator) -> Iterator[Any]:
        """Yield batches for `potential` for ever; `None` asks for all rows."""

    @abstractmethod
    def potential(self, position: Tensor, batch: Any) -> Tensor:
        """Return U at one position, (size,), as a twice differentiable scalar."""

    @abstractmethod
    def gradients(
        self, position: Tensor, batch_size: int | None, generators: Sequence[torch.Generator]
    ) -> Gradients:
        """Prepare the hot loop for `position`, (chains, size), with a generator for each chain."""

    @property
    def hidden_units(self) -> list[slice]:
        """Where the sites lie whose entries trade roles, as a network's with hidden layers do."""
        return weight_slices(self.layout, self.roles)

    def has_role(self, role: str) -> Tensor:
        """Mark the entries of z whose site has this role: (size,), on the CPU."""
        mask = torch.zeros(self.layout.size, dtype=torch.bool)
        for name, where in self.layout.slices.items():
            mask[where] = self.roles[name] == role
        return mask

    def constrain(self, position: Tensor) -> dict[str, Tensor]:
        """Turn (*lead, size) into the sites' values."""
        values = self.layout.unflatten(position)
        return values | {name: move(values[name]) for name, move in self.transforms.items()}

    def free_sites(self, position: Tensor) -> dict[str, Tensor]:
        """Return the unconstrained value of each site of the model's trace."""
        return self.layout.unflatten(position)

    def position_of(self, values: Mapping[str, Tensor]) -> Tensor:
        """Return the position at which the sites of the model's trace have these values."""
        return self.unconstrain(values)

    def unconstrain(self, values: Mapping[str, Tensor]) -> Tensor:
        """Turn the sites' values into a new tensor of shape (*lead, size)."""
        free = {name: move.inv(values[name]) for name, move in self.transforms.items()}
        return self.layout.flatten({**values, **free}).detach()


def weight_slices(layout: Layout, roles: Mapping[str, str]) -> list[slice]:
    """Return where the layers' sites lie, if more than one of them is a matrix."""
    names = [name for name in layout.shapes if roles[name] != "parameter"]
    is_deep = sum(len(layout.shapes[name]) > 1 for name in names) > 1
    return [layout.slices[name] for name in names] * is_deep
