"""Any posterior as a JSON header and tensors, and back. docs/saving.md gives the format."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.labels import Labels
from pyrobnn.data.rows.provenance import Provenance, seal
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.errors import FormatError
from pyrobnn.models import BNN, Frozen
from pyrobnn.models.likelihoods import LIKELIHOODS
from pyrobnn.models.priors import PRIORS
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.sites import Values
from pyrobnn.network import find_blocks
from pyrobnn.posterior.io import architecture
from pyrobnn.posterior.io.attachments import attach, detach, find_copies
from pyrobnn.posterior.io.pyro_models import pack_model, restore_model
from pyrobnn.posterior.record import Record
from pyrobnn.settings import build, declare
from pyrobnn.tensor_files import Format

_WRAPPER = re.compile(r"\._orig_mod|_orig_mod\.?")
_FORMAT_1_LIKELIHOODS = (
    "Gaussian",
    "Heteroscedastic",
    "StudentT",
    "Poisson",
    "Categorical",
    "Bernoulli",
)


def _from_format_1(header: Any, tensors: Values) -> tuple[Any, Values]:
    """Format 1 named a compiled network's tensors after its wrapper, and shared none.

    It did not mark a user's likelihood, whose name may since have become a built-in one's.
    """

    def marked(table: dict[str, Any]) -> dict[str, Any]:
        kind = table["likelihood"]["type"] if "priors" in table and "likelihood" in table else None
        return table | {"own_likelihood": kind not in _FORMAT_1_LIKELIHOODS} if kind else table

    header = json.loads(_WRAPPER.sub("", json.dumps(header)), object_hook=marked) | {"copies": {}}
    return header, {_WRAPPER.sub("", name): tensor for name, tensor in tensors.items()}


FORMAT = Format("posterior", "pyrobnn_format", 2, {1: _from_format_1})


def write(path: str | os.PathLike[str], header: dict[str, Any], tensors: Values) -> None:
    """Write what `pack` returns, atomically. Weights that several members froze go in once."""
    copies = find_copies({name: part for name, part in tensors.items() if "/network/" in name})
    header, attached = detach(header | {"copies": copies})
    FORMAT.write(path, header, {n: t for n, t in tensors.items() if n not in copies} | attached)


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Values]:
    """Reverse `write`."""
    header, tensors = FORMAT.read(path)
    header = attach(header, tensors)
    return header, tensors | {name: tensors[first] for name, first in header["copies"].items()}


def pack(
    posterior: Any, row_hashes: bool, frozen: bool | None = None
) -> tuple[dict[str, Any], Values]:
    """Return a `Posterior`'s own state, with its parts or else its model."""
    model = posterior.model
    preprocessing, provenance = posterior.preprocessing, model.provenance
    if not row_hashes:
        preprocessing = preprocessing and replace(preprocessing, seen="")
        provenance = provenance and provenance.without_hashes()
    state, state_tensors = posterior.state()
    header = {
        "form": posterior.form,
        "state": state,
        "record": asdict(posterior.record) | {"data_digest": seal(posterior.record.data_digest)},
        "preprocessing": declare(preprocessing),
        "provenance": declare(provenance),
        "labels": declare(model.labels),
    }
    tensors = nest("state", state_tensors) | nest("sample_stats", posterior.sample_stats)
    if parts := [pack(part, row_hashes, frozen) for part in posterior.parts]:
        for index, (_, held) in enumerate(parts):
            tensors |= nest(f"members/{index}", held)
        return header | {"members": [member for member, _ in parts]}, tensors
    header |= {"target_shape": posterior.target_shape, "has_chains": posterior.has_chains}
    if isinstance(model, PyroModel):
        header["pyro_model"], held = pack_model(model)
        return header, tensors | nest("pyro_model", held)
    model.network.base.check(model.network.template)
    network = architecture.tensors_of(model.network.holding({}).template)
    if frozen is False or (frozen is None and model.network.has_adapters):
        free = set(model.free_names())
        names = [name for name in model.network.weights if name not in free]
        left_out = {name: network.pop(name) for name in names}
        header["frozen"] = {"names": names, "crc32": architecture.digest_of_frozen(left_out)}
    header |= {
        "network": architecture.describe_network(model.network),
        "priors": [
            {"weight": block.weight, "bias": block.bias, "prior": declare(prior)}
            for block, prior in model.plan.items()
        ],
        "likelihood": declare(model.likelihood),
        "own_likelihood": type(model.likelihood) not in LIKELIHOODS.values(),
        "products": {name: network.pop(name).shape for name in posterior.derived_weights},
    }
    attributes = architecture.attributes_of(model.network.template)
    return header, tensors | nest("network", network) | nest("attributes", attributes)


def nest(folder: str, tensors: Mapping[str, Tensor]) -> Values:
    """Put `folder/` before each name."""
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Saved:
    """A posterior as its file holds it, for its form to restore.

    Attributes:
        net: What was passed to `load`.
        forms: The forms that the file may name.
        classes: Likewise, the priors, and the user's own likelihoods.
    """

    header: dict[str, Any]
    contents: Values
    net: Any
    forms: Mapping[str, Any]
    classes: Mapping[str, Any]
    device: torch.device

    @property
    def state(self) -> dict[str, Any]:
        """The JSON that the form's `state` returned."""
        return self.header["state"]

    @property
    def target_shape(self) -> tuple[int, ...]:
        """The shape of one row's targets."""
        return tuple(self.header["target_shape"])

    def tensors(self, folder: str = "", *, on_device: bool = True) -> Values:
        """Return the tensors that the form's `state` returned, or those that it put in `folder`."""
        return self._within(f"state/{folder}".removesuffix("/"), on_device)

    @cached_property
    def model(self) -> BNN:
        """The model, with the network's saved weights and buffers."""
        if "pyro_model" in self.header:
            parts = self.header["pyro_model"], self._within("pyro_model")
            return restore_model(*parts, self.one_net())
        if not isinstance(self.one_net(), nn.Module | None):
            raise FormatError("The file is for a BNN, so it takes a network and no Pyro model.")
        weights, header = self._within("network"), self.header
        for name, shape in header.get("products", {}).items():
            weights[name] = next(iter(self.tensors().values())).new_zeros(shape)
        attributes = self._within("attributes")
        given = weights, attributes, self.one_net(), header.get("frozen")
        network = architecture.restore(header["network"], *given)
        blocks = {}
        for block in find_blocks(network.module):
            for part in (block, *(block.split() if block.bias else ())):
                blocks[part.weight, part.bias] = part
        plan = {
            blocks[one["weight"], one["bias"]]: build(one["prior"], self.classes, "a saved prior")
            for one in header["priors"]
        }
        own = {
            n: kind
            for n, kind in self.classes.items()
            if kind not in (*LIKELIHOODS.values(), *PRIORS.values())
        }
        kinds = own if header.get("own_likelihood") else LIKELIHOODS
        likelihood = build(header["likelihood"], kinds, "the saved likelihood")
        model = BNN(nn.Linear(1, 1, device="meta"), Frozen(), likelihood=likelihood)
        return model.replace(network=network, plan=plan)

    def one_net(self) -> nn.Module | None:
        """Return `net`, unless it is the dict that only a stack takes."""
        if isinstance(self.net, Mapping):
            raise FormatError("The file holds no stack, so net must be one network and not a dict.")
        return self.net

    def part(self, index: int, net: Any) -> Any:
        """Restore one of the posterior's `parts`, on this network."""
        header, contents = self.header["members"][index], self._within(f"members/{index}", False)
        return replace(self, header=header, contents=contents, net=net).restore()

    def restore(self) -> Any:
        """Have the form restore itself, and give it all that every posterior has."""
        header, record = self.header, self.header["record"]
        if header["form"] not in self.forms:
            raise FormatError(
                f"The file holds a {header['form']!r} posterior. If that form is your own, import "
                f"its class first; otherwise it needs a newer pyrobnn."
            )
        posterior = self.forms[header["form"]].restore(self)
        if header.get("products"):
            posterior.model = posterior.model.with_weights(posterior.start(0))
        posterior.has_chains = header.get("has_chains", False)
        posterior.sample_stats = self._within("sample_stats", False)
        posterior.model.labels = Labels.from_declaration(header.get("labels"))
        if header.get("provenance") is not None:
            posterior.model.provenance = Provenance.from_declaration(header["provenance"])
        texts = {key: tuple(record[key]) for key in ("notes", "warnings")}
        posterior.record = Record(**record | texts)
        if header["preprocessing"] is not None:
            posterior.preprocessing = Preprocessing.from_declaration(header["preprocessing"])
        return posterior

    def _within(self, folder: str, on_device: bool = True) -> Values:
        prefix, device = f"{folder}/", self.device if on_device else None
        inside = (name for name in self.contents if name.startswith(prefix))
        return {name.removeprefix(prefix): self.contents[name].to(device) for name in inside}
