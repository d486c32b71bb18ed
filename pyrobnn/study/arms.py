"""An arm of a comparison: a method, with any model, prior and candidate settings of its own."""

import copy
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyrobnn.errors import SettingError
from pyrobnn.inference.methods import METHODS, NAMED_METHODS, Method
from pyrobnn.settings import build, check_keys, declare, suggest
from pyrobnn.study.carried import build_priors
from pyrobnn.study.model import Model, read_model
from pyrobnn.study.toml import construct, read_toml

# The prior that a method needs, by command-line name, as a [prior] table. A model that declares
# no prior gets it; under a method that is not listed, it gets Isotropic.
NEEDED_PRIORS: dict[str, Mapping[str, Any]] = {
    "px-sghmc": {"type": "Expanded"},
    "low-rank-vi": {"type": "LowRank"},
}


@dataclass(frozen=True)
class Candidate:
    """One point of an arm's grid: what to fit, and the grid's values there as text."""

    model: Model
    method: Method
    choice: str


@dataclass(frozen=True, kw_only=True)
class Arm:
    """One `[[methods]]` table of a study.

    Attributes:
        method: The method's table. In TOML, also a file of inference/ or a command-line name.
        name: What results call it; by default the file's stem or the method's name.
        model: A model of its own, in place of each of the study's.
        prior: A prior of its own, in place of the model's.
        pretrained: Start from the network that the study's `[pretrain]` stage fitted.
        transfer: False keeps the arm from starting at the weights of the `[transfer]` stage.
        progressive: Give each task of a sequence a new column, as `fit_progressive` does.
        use_valid: Hand the validation rows, if there are any, to `fit` as `valid=`.
        grid: Lists of values under `method` and `prior`. The combination with the lowest NLL
            on the validation rows is the one that is tested.
    """

    method: Mapping[str, Any]
    name: str = ""
    model: Model | None = None
    prior: Mapping[str, Any] | None = None
    pretrained: bool = False
    transfer: bool = True
    progressive: bool = False
    use_valid: bool = True
    grid: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        method = build(self.method, METHODS, "'method'")
        if self.prior is not None:
            build_priors(self.prior, "'prior'")
        check_keys(self.grid, ("method", "prior"), "'grid'")
        if not self.name:
            object.__setattr__(self, "name", method.name)

    def candidates(self, model: Model) -> list[Candidate]:
        """List what to fit for `model`: one candidate, or one for each point of the grid."""
        name = build(self.method, METHODS, "'method'").name
        needed = NEEDED_PRIORS.get(self.name) or NEEDED_PRIORS.get(name)
        prior = self.prior or model.prior or needed or {"type": "Isotropic"}
        axes, found = dict(_axes(self.grid, ())), []
        for values in itertools.product(*axes.values()):
            tables = copy.deepcopy({"method": self.method, "prior": prior})
            for path, value in zip(axes, values, strict=True):
                _assign(tables, path, value)
            where = f"the grid of {self.name!r}"
            build_priors(tables["prior"], where)
            method = build(tables["method"], METHODS, where)
            choice = ", ".join(f"{'.'.join(p)}={v}" for p, v in zip(axes, values, strict=True))
            found.append(
                Candidate(dataclasses.replace(model, prior=tables["prior"]), method, choice)
            )
        return found


def read_arm(entry: Any, folder: Path, where: str) -> Arm:
    """Read an arm's table, or a bare method: a name, a file relative to `folder`, or a table."""
    if not isinstance(entry, Mapping) or "type" in entry:
        entry = {"method": entry}
    table = dict(entry)
    if isinstance(table.get("method"), str):
        table.setdefault("name", Path(table["method"]).stem)
        table["method"] = read_method(table["method"], folder)
    if "model" in table:
        table["model"] = read_model(table["model"], folder, f"'model' in {where}")
    return construct(Arm, table, where)


def read_method(entry: str, folder: Path) -> dict[str, Any]:
    """Return the table of the method that `entry` names, or of the file that it names."""
    if entry in NAMED_METHODS:
        return declare(NAMED_METHODS[entry])
    path = folder / entry
    if path.suffix != ".toml" and not path.is_file():
        raise SettingError(
            f"{entry!r} is neither a method nor a TOML file. {suggest(entry, NAMED_METHODS)}"
        )
    table = read_toml(path)
    build(table, METHODS, str(path))
    return table


def _axes(grid: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], list[Any]]]:
    if isinstance(grid, Mapping):
        for key, part in grid.items():
            yield from _axes(part, (*path, key))
    elif isinstance(grid, list) and grid:
        yield path, grid
    else:
        raise SettingError(f"{'.'.join(path)} in a grid must list its values, not be {grid!r}.")


def _assign(tables: Any, path: tuple[str, ...], value: Any) -> None:
    for depth, key in enumerate(path[:-1], 1):
        tables = tables.get(key)
        if not isinstance(tables, dict):
            raise SettingError(
                f"A grid varies {'.'.join(path)}, but {'.'.join(path[:depth])} is not a table. "
                f"Declare it, with its type, in the method or the prior."
            )
    tables[path[-1]] = copy.deepcopy(value)
