"""A study file: data × models × methods × seeds × shifts."""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyrobnn.data.declared import NAMED_OOD, Data, check_distinct_counts
from pyrobnn.data.named import IMAGES, TABLES
from pyrobnn.diagnostics.scores import LEVEL
from pyrobnn.errors import SettingError
from pyrobnn.inference import METHODS
from pyrobnn.inference.methods import MAP, Laplace
from pyrobnn.models.declared import build_priors
from pyrobnn.settings import build, check_count, check_fields, check_positive, suggest
from pyrobnn.study.arms import Arm, read_arm, read_method
from pyrobnn.study.model import Model, read_model
from pyrobnn.study.toml import construct, read_toml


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
class Study:
    """A whole study file.

    Attributes:
        name: The reports' title; by default the file's stem.
        models: Left out, the default MLP.
        seeds: Each gives a run, from its own initial weights.
        rotations: Angles in degrees by which to rotate the test images, besides 0.
        num_samples: How many draws a prediction averages; left out, as in `Posterior.predict`.
        level: The probability of the intervals whose coverage and width are scored.
        report: Whether to write the HTML reports, which can cost more than a large model's fit.
    """

    name: str
    data: Sequence[Data]
    methods: Sequence[Arm]
    models: Sequence[Model] = (Model(),)
    seeds: Sequence[int] = (0,)
    rotations: Sequence[float] = ()
    pretrain: Pretrain | None = None
    sweep: Sweep | None = None
    num_samples: int | None = None
    level: float = LEVEL
    report: bool = True

    def __post_init__(self) -> None:
        check_distinct_counts("seeds", self.seeds)
        check_fields(self, check_count, "num_samples")
        if not 0 < self.level < 1:
            raise SettingError(f"level must lie between 0 and 1, as in 0.95, not {self.level!r}.")
        for key in ("data", "models", "methods"):
            check_names(key, [entry.name for entry in getattr(self, key)])
        own = [arm.model for arm in self.methods if arm.model]
        for first in own:
            if any(first.name == other.name and first != other for other in (*own, *self.models)):
                raise SettingError(f"Two models are called {first.name!r}; give one a 'name'.")
        if self.pretrain is None and (self.sweep or any(a.pretrained for a in self.methods)):
            raise SettingError("A sweep, or an arm with pretrained = true, needs [pretrain].")
        for data in self.data:
            if (self.rotations or self.sweep) and not data.has_images:
                raise SettingError(f"Rotations and sweeps need images, but {data.name} is a table.")
            if not data.has_valid and any(arm.grid for arm in self.methods):
                raise SettingError(
                    f"A grid is judged on validation rows; set valid_fraction for {data.name}."
                )
        for model, arm in self.pairs():
            arm.candidates(model)

    @property
    def angles(self) -> list[float]:
        """The rotations of the test set, 0 first."""
        return list(dict.fromkeys([0, *self.rotations]))

    def pairs(self) -> list[tuple[Model, Arm]]:
        """Pair each arm with its own model, or else with each of the study's."""
        shared = [(model, arm) for model in self.models for arm in self.methods if not arm.model]
        return shared + [(arm.model, arm) for arm in self.methods if arm.model]


def read_study(path: str | os.PathLike[str], *, seeds: Sequence[int] | None = None) -> Study:
    """Read and check a study file and the files that it names, which are relative to it.

    `seeds`, if given, replace the file's.
    """
    path = Path(path)
    table = {"name": path.stem, **read_toml(path), **({"seeds": seeds} if seeds else {})}
    for key, read in {"data": _read_data, "models": read_model, "methods": read_arm}.items():
        if key in table:
            entries = table[key] if isinstance(table[key], list) else [table[key]]
            table[key] = [
                read(entry, path.parent, f"entry {number} of {key!r} in {path}")
                for number, entry in enumerate(entries, 1)
            ]
    if "pretrain" in table:
        stage = table["pretrain"]
        if isinstance(stage, dict) and isinstance(stage.get("method"), str):
            stage["method"] = read_method(stage["method"], path.parent)
        table["pretrain"] = construct(Pretrain, stage, f"[pretrain] of {path}")
    if "sweep" in table:
        table["sweep"] = construct(Sweep, table["sweep"], f"[sweep] of {path}")
    return construct(Study, table, str(path))


def check_names(kind: str, names: Sequence[str]) -> None:
    """Raise unless there are names, all different and all fit to name a file."""
    if not names:
        raise SettingError(f"{kind!r} needs at least one entry.")
    for name, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            raise SettingError(f"Two entries of {kind!r} are called {name!r}; rename one.")
        if not name.strip(". ") or set(name) & set('/\\:*?"<>|'):
            raise SettingError(f"{name!r} in {kind!r} cannot name a file; choose a plainer name.")


def _read_data(entry: Any, folder: Path, where: str) -> Data:
    table = {"source": entry} if isinstance(entry, str) else entry
    source = table.get("source") if isinstance(table, dict) else None
    if isinstance(source, str) and source not in (*TABLES, *IMAGES):
        if not (folder / source).is_file():
            raise SettingError(
                f"{source!r}, {where}, is neither a named data set nor a file in "
                f"{folder.resolve()}. {suggest(source, (*TABLES, *IMAGES))}"
            )
        table = {**table, "source": str((folder / source).resolve())}
    data = construct(Data, table, where)
    if data.has_images:
        return data
    ood = [name if name in NAMED_OOD else str((folder / name).resolve()) for name in data.ood]
    return dataclasses.replace(data, ood=ood)
