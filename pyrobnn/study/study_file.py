"""A study file: data × models × methods × seeds × shifts."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pyrobnn.diagnostics.scores.evaluation import LEVEL
from pyrobnn.errors import SettingError
from pyrobnn.inference.method import METHODS
from pyrobnn.settings import Count, Positive, Several, Share, Whole, suggest
from pyrobnn.study.arms import Arm, read_arm, read_method
from pyrobnn.study.datasets.named import IMAGES, TABLES
from pyrobnn.study.datasets.settings import NAMED_OOD, Data, check_distinct
from pyrobnn.study.model import Model, read_model
from pyrobnn.study.stages import Certify, Pretrain, Sweep, Transfer
from pyrobnn.study.timm_net import TIMM
from pyrobnn.study.toml import construct, read_toml
from pyrobnn.study.transfer_priors import names_earlier_task

_STAGES = {"pretrain": Pretrain, "sweep": Sweep, "transfer": Transfer, "certificate": Certify}


@dataclass(frozen=True, kw_only=True)
class Study:
    """A whole study file.

    Attributes:
        name: The reports' title; by default the file's stem.
        models: Left out, the default MLP.
        seeds: Each gives a run, from its own initial weights.
        rotations: Angles in degrees by which to rotate the test images, besides 0.
        permutations: Turn each image set into a sequence of this many tasks, all but the first
            with their pixels in a random order.
        temperatures: Also test each Laplace arm with networks sampled at these temperatures.
        steps: Arms that leave `epochs` out train for at least this many steps on every data set.
        choose_by: What judges a grid: the validation "nll" or "accuracy", or the "bound".
        num_samples: How many draws a prediction averages; left out, as in `Posterior.predict`.
        level: The probability of the intervals whose coverage and width are scored.
        report: Whether to write the HTML reports, which can cost more than a large model's fit.
    """

    name: str
    data: Sequence[Data]
    methods: Sequence[Arm]
    models: Sequence[Model] = (Model(),)
    seeds: Sequence[Whole] = (0,)
    rotations: Sequence[float] = ()
    permutations: Several | None = None
    temperatures: Sequence[Positive] = ()
    steps: Count | None = None
    choose_by: Literal["nll", "accuracy", "bound"] = "nll"
    transfer: Transfer | None = None
    certificate: Certify | None = None
    pretrain: Pretrain | None = None
    sweep: Sweep | None = None
    num_samples: Count | None = None
    level: Share = LEVEL
    report: bool = True

    def __post_init__(self) -> None:
        check_distinct("seeds", self.seeds)
        for key in ("data", "models", "methods"):
            check_names(key, [entry.name for entry in getattr(self, key)])
        arm_models = [arm.model for arm in self.methods if arm.model]
        for first in arm_models:
            if any(
                first.name == other.name and first != other for other in (*arm_models, *self.models)
            ):
                raise SettingError(f"Two models are called {first.name!r}; give one a 'name'.")
        if self.pretrain is None and (self.sweep or any(a.pretrained for a in self.methods)):
            raise SettingError("A sweep, or an arm with pretrained = true, needs [pretrain].")
        if self.choose_by == "bound" and self.certificate is None:
            raise SettingError('choose_by = "bound" needs a [certificate] table.')
        validates = self.choose_by != "bound" and any(arm.grid for arm in self.methods)
        for data in self.data:
            if (self.rotations or self.sweep or self.permutations) and not data.has_images:
                raise SettingError(
                    f"Rotations, permutations and sweeps need images, but {data.name} is a table."
                )
            if self.certificate and (data.normalize or not data.has_images):
                raise SettingError(
                    f"{data.name} is encoded by the statistics of its training rows, which voids a "
                    f"certificate on them. [certificate] needs an image set without normalize."
                )
            if validates and not data.has_valid:
                raise SettingError(
                    f"A grid is judged on validation rows; set valid_fraction for {data.name}."
                )
        self._check_sequence()
        self._check_transfer()
        self._check_timm()
        self._check_temperatures()
        for model, arm in self.pairs():
            self._check_arm(model, arm)

    @property
    def angles(self) -> list[float]:
        """The rotations of the test set, 0 first."""
        return list(dict.fromkeys([0, *self.rotations]))

    @property
    def tried(self) -> int:
        """The number of settings that each certificate's union bound covers."""
        count = sum(len(arm.candidates(model)) for model, arm in self.pairs()) * len(self.seeds)
        return max(count, self.certificate.tried if self.certificate else 1)

    def pairs(self) -> list[tuple[Model, Arm]]:
        """Pair each arm with its own model, or else with each of the study's."""
        shared = [(model, arm) for model in self.models for arm in self.methods if not arm.model]
        return shared + [(arm.model, arm) for arm in self.methods if arm.model]

    def _check_sequence(self) -> None:
        others = {
            name: getattr(self, name)
            for name in ("rotations", "temperatures", "certificate", "pretrain")
        }
        for name in ("ood", "augment"):
            others[name] = any(getattr(data, name) for data in self.data)
        for name, used in others.items():
            if used and self.permutations:
                raise SettingError(f"{name!r} does not go with 'permutations'; remove one.")

    def _check_transfer(self) -> None:
        if self.transfer is None:
            return
        if self.pretrain:
            raise SettingError("[pretrain] and [transfer] both say where to start; keep one.")
        origin = self.transfer.data
        for data in self.data:
            if not (data.has_images and origin.has_images):
                raise SettingError(
                    "[transfer] needs image sets, since each table is standardised by its own rows."
                )
            if data.source == origin.source and {data.half, origin.half} != {1, 2}:
                raise SettingError(
                    f"[transfer] and {data.name} could share rows of {data.source}. Give one "
                    f"half = 1 and the other half = 2."
                )

    def _check_timm(self) -> None:
        timm = [model.net["type"] == TIMM for model, _ in self.pairs()]
        if self.transfer and self.transfer.pretrained and not all(timm):
            raise SettingError(f"pretrained = true in [transfer] is for {TIMM} networks.")
        if any(timm) and self.certificate and not self.certificate.vouch:
            raise SettingError(
                f"A {TIMM} network was trained elsewhere, so [certificate] needs vouch = true."
            )
        if any(timm) and self.report and any(arm.model for arm in self.methods):
            raise SettingError(
                f"A report feeds all its arms the same inputs, and a {TIMM} network needs its "
                f"own. List the networks under 'models', or set report = false."
            )
        for data in (*self.data, *([self.transfer.data] if self.transfer else [])):
            changed = data.normalize or data.augment or self.rotations or self.permutations
            if any(timm) and (changed or not data.has_images):
                raise SettingError(
                    f"A {TIMM} network takes images as they are, and standardises them itself. "
                    f"So {data.name} must be an image set without normalize, augment, rotations "
                    f"or permutations."
                )

    def _check_temperatures(self) -> None:
        kinds = [METHODS[arm.method["type"]] for arm in self.methods]
        if self.temperatures and not any(kind.is_at_mode and kind.has_density for kind in kinds):
            raise SettingError("'temperatures' are for Laplace arms, and this study has none.")

    def _check_arm(self, model: Model, arm: Arm) -> None:
        if names_earlier_task(model.prior):
            raise SettingError(
                f"Model {model.name!r} names a Learned or Centered prior; move that to an arm. The "
                f"model's own prior serves the task that comes first."
            )
        if arm.progressive and not self.permutations:
            raise SettingError(f"{arm.name} is progressive, which needs 'permutations'.")
        earlier = (self.transfer and arm.transfer) or (self.permutations and not arm.progressive)
        if any(names_earlier_task(c.model.prior) for c in arm.candidates(model)) and not earlier:
            raise SettingError(
                f"{arm.name} has a Learned or Centered prior but no earlier task to take it from. "
                f"That is [transfer], or for one network the task before in 'permutations'."
            )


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
    for key, kind in _STAGES.items():
        if key in table:
            stage, where = table[key], f"[{key}] of {path}"
            if isinstance(stage, dict) and isinstance(stage.get("method"), str):
                stage["method"] = read_method(stage["method"], path.parent)
            if isinstance(stage, dict) and "data" in stage:
                stage["data"] = _read_data(stage["data"], path.parent, f"'data' in {where}")
            table[key] = construct(kind, stage, where)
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
