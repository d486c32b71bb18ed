"""A declared model, which becomes a `BNN` or a Pyro model once the data has given its sizes."""

import functools
import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from pyrobnn.errors import FormatError, IncompatibleError, SettingError
from pyrobnn.inference.auto.table_model import usual_likelihood
from pyrobnn.models import BNN, Categorical, Gaussian, Likelihood
from pyrobnn.models.nets import NETS
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.pyro_model.grouped import arguments_of, group_span
from pyrobnn.posterior import Posterior, load
from pyrobnn.posterior.io import packing
from pyrobnn.seeds import seeded
from pyrobnn.settings import build, check_choice, check_keys
from pyrobnn.study.code import HINT, LOADED, own
from pyrobnn.study.datasets import Split
from pyrobnn.study.timm_net import TIMM, timm_network
from pyrobnn.study.toml import construct, read_toml
from pyrobnn.study.transfer_priors import build_likelihood, build_priors

_NETS: dict[str, Any] = {**NETS, TIMM: timm_network}
_INPUTS = {  # what a network takes, by the size that only such data has
    "in_channels": "images",
    "step_features": "the windows of a series, which the data's 'window' asks for",
    "vocabulary_size": "text, whose column the data's 'text' names",
}


@dataclass(frozen=True, kw_only=True)
class Model:
    """A file of models/, or the same keys inline.

    Attributes:
        name: What results call it; by default the file's stem, or else the network's type.
        net: A network, built in or from `--code`. Sizes that are left out come from the data.
        prior: One prior, or patterns with a prior each. Left out, the one that the method needs.
        likelihood: Left out, `Gaussian` for regression and `Categorical` for classes.
        pyro: In place of those three, a Pyro model from `--code`, or what builds one.
    """

    name: str = ""
    net: Mapping[str, Any] = field(default_factory=lambda: {"type": "MLP"})
    prior: Mapping[str, Any] | None = None
    likelihood: Mapping[str, Any] | None = None
    pyro: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.pyro is not None:
            if self.net != {"type": "MLP"} or self.prior or self.likelihood:
                raise SettingError("A [pyro] model has its own network, priors and likelihood.")
            check_choice("'type' in [pyro]", self.pyro.get("type"), own())
            object.__setattr__(self, "name", self.name or self.pyro["type"].lower())
        check_choice("'type' in [net]", self.net.get("type"), _nets())
        check_keys(self.net, ["type", *self._net_arguments], f"[net] ({self.net['type']})")
        if self.prior is not None:
            build_priors(self.prior, "[prior]")
        if self.likelihood is not None:
            build_likelihood(self.likelihood, "[likelihood]")
        if not self.name:
            object.__setattr__(self, "name", self.net["type"].lower())

    def build(self, split: Split, seed: int, weights: Mapping[str, Any] | None = None) -> Any:
        """Size the network for `split`, and start it from `seed` or at the state `weights`."""
        with seeded(seed, "net"):
            net = _build(self._sized(split), f"model {self.name!r}")
        if self.pyro is not None:
            return net
        if weights is not None:
            net.load_state_dict(weights)
        prior = build_priors(self.prior or {"type": "Isotropic"}, "[prior]")
        return BNN(net, prior, likelihood=self._likelihood(split))

    def save(self, post: Posterior, split: Split, path: Path, row_hashes: bool = False) -> None:
        """Save a posterior of this model, with what `load_declared` needs to build it again."""
        post.record = replace(post.record, model=self._sized(split))
        post.save(path, row_hashes=row_hashes)

    def _likelihood(self, split: Split) -> Likelihood:
        if self.likelihood:
            return build_likelihood(self.likelihood, "[likelihood]")
        if split.preprocessing is None:
            return Gaussian() if split.task == "regression" else Categorical()
        return usual_likelihood(split.preprocessing, Gaussian())

    def _sized(self, split: Split) -> dict[str, Any]:
        """Return the table "net" or "pyro", with the sizes that it asks of the data."""
        if self.pyro is not None:
            asked, sizes = arguments_of(own()[self.pyro["type"]]), dict(split.sizes)
            if "num_groups" in asked and split.preprocessing is not None:
                sizes["num_groups"] = len(group_span(split.preprocessing))
                sizes["in_features"] -= sizes["num_groups"]
            return {
                "pyro": {name: n for name, n in sizes.items() if name in asked} | dict(self.pyro)
            }
        likelihood = self._likelihood(split)
        kind, sizes = type(likelihood).__name__, dict(split.sizes)
        if likelihood.task != split.task:
            raise IncompatibleError(
                f"Model {self.name!r} has a {kind} likelihood, but the task is {split.task}. "
                f"Leave [likelihood] out, or set the task."
            )
        if kind in own(Likelihood) and "out_features" in self.net:
            sizes.pop("out_features")  # only a likelihood's author knows how many outputs it takes
        for name in sizes.keys() & {"out_features", "num_classes"}:
            sizes[name] = likelihood.num_outputs(sizes[name])
        self._check_inputs(sizes)
        sizes = {name: size for name, size in sizes.items() if name in self._net_arguments}
        for name, size in sizes.items():
            if self.net.get(name, size) != size:
                raise IncompatibleError(
                    f"Model {self.name!r} sets {name} = {self.net[name]!r}, but the data needs "
                    f"{size}. Leave the key out to have it filled in."
                )
        return {"net": {**sizes, **self.net}}

    def _check_inputs(self, sizes: Mapping[str, int]) -> None:
        if "vocabulary_size" in sizes and "vocabulary_size" not in self._net_arguments:
            raise IncompatibleError(
                f"Model {self.name!r} cannot read text; use a TransformerClassifier."
            )
        for size, inputs in _INPUTS.items():
            if size in self._net_arguments and size not in sizes:
                raise IncompatibleError(
                    f"Model {self.name!r} takes {inputs}; for a plain table, use an MLP."
                )

    @property
    def _net_arguments(self) -> list[str]:
        return list(inspect.signature(_nets()[self.net["type"]]).parameters)


def load_declared(path: Path, device: str | None) -> Posterior:
    """Open a posterior that `Model.save` wrote, with any of its parts that `--code` defines."""
    sized = (
        packing.read(path)[0]["record"].get("model") or {}
        if LOADED.names and path.is_file()
        else {}
    )
    is_own = any(table["type"] in LOADED.names for table in sized.values())
    with seeded(0, "net"):
        net = _build(sized, "the saved model") if is_own else None
    try:
        return load(path, net, classes=own(Prior) | own(Likelihood), device=device)
    except FormatError as error:
        needs_code = "load(path" in str(error) or "your own" in str(error)
        raise FormatError(
            f"{error} In a command, pass its file as --code FILE.py." if needs_code else str(error)
        ) from None


def _nets() -> dict[str, Any]:
    return _NETS | own(nn.Module)


def _build(sized: Mapping[str, Any], name: str) -> Any:
    """Build the network or the Pyro model of `Model._sized`."""
    if "net" in sized:
        return build(sized["net"], _nets(), f"[net] of {name}")
    table, where = dict(sized["pyro"]), f"[pyro] of {name}"
    check_choice(f"'type' in {where}", table["type"], own())
    if "y" not in (arguments := arguments_of(named := own()[table["type"]])):
        return build(table, own(), where)
    del table["type"]  # it is the model itself, and its other arguments are settings
    check_keys(table, arguments, where)
    return functools.update_wrapper(partial(named, **table), named, updated=()) if table else named


@contextmanager
def hinting() -> Iterator[None]:
    """Point to `--code` where a table names an unknown class."""
    try:
        yield
    except SettingError as error:
        is_unknown = re.search(r"('type' in .*|kernel=\.\.\.\)) cannot be", str(error))
        if LOADED.path or not is_unknown or HINT in str(error):
            raise
        raise SettingError(f"{error} {HINT}") from None


@hinting()
def read_model(entry: Any, folder: Path, where: str) -> Model:
    """Read a model from a table, or from the file that `entry` names relative to `folder`."""
    if isinstance(entry, str):
        path = folder / entry
        return construct(Model, {"name": path.stem, **read_toml(path)}, str(path))
    return construct(Model, entry, where)
