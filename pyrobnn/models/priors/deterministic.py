"""Weights that are not random."""

from dataclasses import dataclass

from torch import Tensor

from pyrobnn.models.priors.base import Prior
from pyrobnn.models.sites import Site
from pyrobnn.network import Block


@dataclass(frozen=True)
class Point(Prior):
    """Weights that are optimised, with no prior and no uncertainty.

    MAP and VI train them. Laplace and the samplers take them from a MAP stage and then hold
    them. Under plain Pyro they are `pyro.param` sites.
    """

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return []


@dataclass(frozen=True)
class Frozen(Prior):
    """Weights that keep the network's values under every method."""

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return []
