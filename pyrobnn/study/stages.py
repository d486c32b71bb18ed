"""The optional tables of a study file: what is fitted before its arms, and what is done after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyrobnn.errors import SettingError
from pyrobnn.inference.laplace.structure import Structure
from pyrobnn.inference.method import METHODS
from pyrobnn.models.declared import build_priors
from pyrobnn.posterior.predictions.links import Link
from pyrobnn.settings import Count, Positive, Share, build
from pyrobnn.study.datasets import Data


@dataclass(frozen=True, kw_only=True)
class Pretrain:
    """The `[pretrain]` table: one MAP fit for each data set, split, model and seed.

    Attributes:
        method: A MAP method's table. In TOML, also a file of inference/ or "map".
        prior: The prior to train under, in place of the model's.
    """

    method: Mapping[str, Any]
    prior: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not build(self.method, METHODS, "'method'").is_point_estimate:
            raise SettingError(f"The method must be MAP, not {self.method['type']}.")
        if self.prior is not None:
            build_priors(self.prior, "'prior'")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The `[sweep]` table: last-layer Laplace on the pretrained networks, at every combination."""

    prior_precision: Sequence[Positive] = ()
    structure: Sequence[Structure] = ()
    link: Sequence[Link] = ()
    likelihood_temperature: Sequence[Positive] = ()

    def __post_init__(self) -> None:
        if not self.grid:
            raise SettingError("List some values, as in prior_precision = [1, 10].")

    @property
    def grid(self) -> dict[str, list[Any]]:
        """The axes that have values."""
        return {name: list(values) for name, values in vars(self).items() if values}


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """The `[transfer]` table: one fit on a source task for each model and seed.

    Attributes:
        data: The source task, with one split.
        method: Its method's table. In TOML, also a file of inference/ or a method's name.
        prior: The prior to fit it under, in place of the model's.
        pretrained: Keep a timm network's weights and head as the mode. The labels of `data` are
            not read: the network's own predictions stand in for them.
    """

    data: Data
    method: Mapping[str, Any]
    prior: Mapping[str, Any] | None = None
    pretrained: bool = False

    def __post_init__(self) -> None:
        build(self.method, METHODS, "'method'")
        if self.prior is not None:
            build_priors(self.prior, "'prior'")
        if len(self.data.splits) > 1:
            raise SettingError("Every run shares one source fit, so its data takes one split.")
        if self.pretrained and self.data.has_valid:
            raise SettingError("pretrained = true reads no labels; remove valid_fraction.")


@dataclass(frozen=True, kw_only=True)
class Certify:
    """The `[certificate]` table: the arguments of `diagnostics.certify`.

    Attributes:
        tried: The union bound covers at least this many settings, and always every candidate of
            the study. Raise it to count those of earlier versions of the file.
    """

    confidence: Share = 0.95
    num_samples: Count = 1000
    tried: Count = 1
    vouch: bool = False
