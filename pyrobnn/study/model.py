"""A declared model, which becomes a `BNN` once the data has given its sizes."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyrobnn.data.splits import Split
from pyrobnn.errors import IncompatibleError
from pyrobnn.models import BNN, Bernoulli, Heteroscedastic
from pyrobnn.models.declared import build_likelihood
from pyrobnn.models.nets import NETS
from pyrobnn.seeds import seeded
from pyrobnn.settings import build, check_choice, check_keys
from pyrobnn.study.carried import build_priors
from pyrobnn.study.timm_net import TIMM, timm_network
from pyrobnn.study.toml import construct, read_toml

_NETS: dict[str, Any] = {**NETS, TIMM: timm_network}
_LIKELIHOODS = {"regression": {"type": "Gaussian"}, "classification": {"type": "Categorical"}}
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
        net: A built-in network. Input and output sizes that are left out come from the data.
        prior: One prior, or patterns with a prior each. Left out, the one that the method needs.
        likelihood: Left out, `Gaussian` for regression and `Categorical` for classes.
    """

    name: str = ""
    net: Mapping[str, Any] = field(default_factory=lambda: {"type": "MLP"})
    prior: Mapping[str, Any] | None = None
    likelihood: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        check_choice("'type' in [net]", self.net.get("type"), _NETS)
        check_keys(self.net, ["type", *self._net_arguments], f"[net] ({self.net['type']})")
        if self.prior is not None:
            build_priors(self.prior, "[prior]")
        if self.likelihood is not None:
            build_likelihood(self.likelihood, "[likelihood]")
        if not self.name:
            object.__setattr__(self, "name", self.net["type"].lower())

    def build(self, split: Split, seed: int, weights: Mapping[str, Any] | None = None) -> BNN:
        """Size the network for `split`, and start it from `seed` or at the state `weights`."""
        likelihood = build_likelihood(self.likelihood or _LIKELIHOODS[split.task], "[likelihood]")
        kind, sizes = type(likelihood).__name__, dict(split.sizes)
        if likelihood.task != split.task:
            raise IncompatibleError(
                f"Model {self.name!r} has a {kind} likelihood, but the task is {split.task}. "
                f"Leave [likelihood] out, or set the task."
            )
        if isinstance(likelihood, Bernoulli):
            if sizes["out_features"] != 2:
                raise IncompatibleError(
                    f"Model {self.name!r} has a {kind} likelihood, but the data has "
                    f"{sizes['out_features']} classes. Use Categorical."
                )
            sizes |= {"out_features": 1, "num_classes": 1}
        if isinstance(likelihood, Heteroscedastic):
            sizes["out_features"] *= 2
        self._check_inputs(sizes)
        sizes = {name: size for name, size in sizes.items() if name in self._net_arguments}
        for name, size in sizes.items():
            if self.net.get(name, size) != size:
                raise IncompatibleError(
                    f"Model {self.name!r} sets {name} = {self.net[name]!r}, but the data needs "
                    f"{size}. Leave the key out to have it filled in."
                )
        with seeded(seed, "net"):
            net = build({**sizes, **self.net}, _NETS, f"[net] of model {self.name!r}")
        if weights is not None:
            net.load_state_dict(weights)
        prior = build_priors(self.prior or {"type": "Isotropic"}, "[prior]")
        return BNN(net, prior, likelihood=likelihood)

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
        return list(inspect.signature(_NETS[self.net["type"]]).parameters)


def read_model(entry: Any, folder: Path, where: str) -> Model:
    """Read a model from a table, or from the file that `entry` names relative to `folder`."""
    if isinstance(entry, str):
        path = folder / entry
        return construct(Model, {"name": path.stem, **read_toml(path)}, str(path))
    return construct(Model, entry, where)
