"""Priors that a study declares before the posterior that they come from exists."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyrobnn.models import Isotropic, Prior, declared
from pyrobnn.models.plan import Priors
from pyrobnn.models.priors import PRIORS
from pyrobnn.models.sites import Site
from pyrobnn.network import Block
from pyrobnn.settings import check_fields, check_positive


class Carried(Prior):
    """Stands for a prior from the earlier task. Until then it passes checks as a Gaussian does."""

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return Isotropic().sites(block, like)

    def gaussian_scale(self, block: Block) -> float:
        return Isotropic().gaussian_scale(block)


@dataclass(frozen=True)
class Learned(Carried):
    """The earlier task's `posterior.as_prior(temperature)`."""

    temperature: float | None = None

    def __post_init__(self) -> None:
        check_fields(self, check_positive, "temperature")


@dataclass(frozen=True)
class Centered(Carried):
    """`centered_prior(posterior, scale)`: N(the earlier task's weights, scale²)."""

    scale: float

    def __post_init__(self) -> None:
        check_fields(self, check_positive, "scale")


def build_priors(table: Any, where: str) -> Priors:
    """Build a study's `prior` table, which may also name `Learned` and `Centered`."""
    return declared.build_priors(table, where, PRIORS | {"Learned": Learned, "Centered": Centered})
