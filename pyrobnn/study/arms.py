"""An arm of a comparison: a method, with any model, prior and candidate settings of its own."""

import ast
import copy
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyrobnn.errors import SettingError
from pyrobnn.inference.method import METHODS, Method
from pyrobnn.inference.methods import NAMED_METHODS
from pyrobnn.settings import build, check_keys, declare, suggest
from pyrobnn.study.model import Model, hinting, read_model
from pyrobnn.study.toml import construct, read_toml
from pyrobnn.study.transfer_priors import build_priors

_CALL = re.compile(r"\w+\(.*\)")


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
        needed = build(self.method, METHODS, "'method'").default_prior
        prior = self.prior or model.prior or needed
        axes, candidates = dict(_axes(self.grid, ())), []
        for values in itertools.product(*axes.values()):
            tables = copy.deepcopy({"method": self.method, "prior": prior})
            for path, value in zip(axes, values, strict=True):
                _assign(tables, path, value)
            where = f"the grid of {self.name!r}"
            build_priors(tables["prior"], where)
            if model.pyro is not None and (self.prior or "prior" in self.grid):
                raise SettingError(f"{self.name} has a prior, but a [pyro] model has its own.")
            method = build(tables["method"], METHODS, where)
            choice = ", ".join(f"{'.'.join(p)}={v}" for p, v in zip(axes, values, strict=True))
            whole = model if model.pyro else dataclasses.replace(model, prior=tables["prior"])
            candidates.append(Candidate(whole, method, choice))
        return candidates


@hinting()
def read_arm(entry: Any, folder: Path, where: str) -> Arm:
    """Read an arm's table, or a bare method: a name, a file relative to `folder`, or a table."""
    if not isinstance(entry, Mapping) or "type" in entry:
        entry = {"method": entry}
    table = dict(entry)
    if isinstance(table.get("method"), str):
        if not _CALL.fullmatch(table["method"]):
            table.setdefault("name", Path(table["method"]).stem)
        table["method"] = read_method(table["method"], folder)
    if "model" in table:
        table["model"] = read_model(table["model"], folder, f"'model' in {where}")
    return construct(Arm, table, where)


def read_method(entry: str, folder: Path) -> dict[str, Any]:
    """Return the table of a method that is given by name, as a call, or as a file."""
    if entry in NAMED_METHODS:
        return declare(NAMED_METHODS[entry])
    if _CALL.fullmatch(entry):
        try:
            table = _declared(ast.parse(entry, mode="eval").body)
        except (SyntaxError, ValueError):
            raise SettingError(
                f"{entry!r} must give plain values by name, as in SGHMC(num_samples=300)."
            ) from None
        build(table, METHODS, repr(entry))
        return table
    path = folder / entry
    if path.suffix != ".toml" and not path.is_file():
        raise SettingError(
            f"{entry!r} is neither a method nor a TOML file. {suggest(entry, NAMED_METHODS)}"
        )
    table = read_toml(path)
    build(table, METHODS, str(path))
    return table


def _declared(node: ast.expr) -> Any:
    """Turn a call into its table. Nothing is run."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
        return ast.literal_eval(node)
    return {"type": node.func.id} | {str(one.arg): _declared(one.value) for one in node.keywords}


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
