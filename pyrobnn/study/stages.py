"""The optional tables of a study file: what is fitted before its arms, and what is done after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyrobnn.data.declared import Data
from pyrobnn.errors import SettingError
from pyrobnn.inference.methods import MAP, METHODS, Laplace
from pyrobnn.models.declared import build_priors
from pyrobnn.settings import build, check_count, check_fields, check_positive, check_share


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
        if not isinstance(build(self.method, METHODS, "'method'"), MAP):
            raise SettingError(f"The method must be MAP, not {self.method['type']}.")
        if self.prior is not None:
            build_priors(self.prior, "'prior'")


@dataclass(frozen=True, kw_only=True)
class Sweep:
    """The `[sweep]` table: last-layer Laplace on the pretrained networks, at every combination."""

    prior_precision: Sequence[float] = ()
    structure: Sequence[str] = ()
    link: Sequence[str] = ()
    likelihood_temperature: Sequence[float] = ()

    def __post_init__(self) -> None:
        if not self.grid:
            raise SettingError("List some values, as in prior_precision = [1, 10].")
        for name, values in self.grid.items():
            for value in values:
                if name == "prior_precision":
                    check_positive(name, value)
                else:
                    Laplace(**{name: value})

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

    confidence: float = 0.95
    num_samples: int = 1000
    tried: int = 1
    vouch: bool = False

    def __post_init__(self) -> None:
        check_fields(self, check_count, "num_samples", "tried")
        check_share("confidence", self.confidence)
