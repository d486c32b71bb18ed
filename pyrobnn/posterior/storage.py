"""Posteriors as safetensors files; docs/saving.md gives the format."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.curvature import restore_curvature
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.data.provenance import Provenance
from pyrobnn.errors import FormatError, SettingError
from pyrobnn.models import BNN, Frozen, LastLayer, Likelihood, Prior
from pyrobnn.models.likelihoods import LIKELIHOODS
from pyrobnn.models.plan import Priors
from pyrobnn.models.priors import PRIORS
from pyrobnn.network import Network, find_blocks
from pyrobnn.network.factored import factor_names
from pyrobnn.posterior import architecture
from pyrobnn.posterior.base import Posterior, Values
from pyrobnn.posterior.correlated import CorrelatedPosterior
from pyrobnn.posterior.draws import DrawsPosterior
from pyrobnn.posterior.gaussian import GaussianPosterior, Predictive
from pyrobnn.posterior.mean_field import MeanFieldPosterior
from pyrobnn.posterior.mixture import MixturePosterior
from pyrobnn.posterior.progressive import ProgressivePosterior
from pyrobnn.posterior.record import Record
from pyrobnn.posterior.stacked import StackedPosterior
from pyrobnn.posterior.stowing import stow, unstow
from pyrobnn.settings import build, declare
from pyrobnn.tensor_files import Format

FORMAT_VERSION = 1
_FORMAT = Format("posterior", "pyrobnn_format", FORMAT_VERSION)


def save(posterior: Posterior, path: str | os.PathLike[str]) -> None:
    """Write `posterior` to `path`, atomically."""
    header, parts = _pack(posterior)
    header, stowed = stow(header)
    _FORMAT.write(path, header, parts | stowed)


def load(
    path: str | os.PathLike[str],
    net: nn.Module | Mapping[str, nn.Module] | None = None,
    *,
    prior: Priors | None = None,
    likelihood: Likelihood | None = None,
    device: torch.device | str | None = None,
) -> Posterior:
    """Open a saved posterior. Nothing is unpickled, and nothing that the file names is imported.

    Args:
        path: A file that `Posterior.save` wrote.
        net: The architecture, unless it is a built-in one. Its weights play no part. For a
            progressive network whose tasks differ in it, a `ModuleList` with each task's; for
            a stack of several networks, a dict by the members' names.
        prior: Supplies the classes of any priors of your own. Their settings come from the file.
        likelihood: Likewise, for a likelihood of your own.
        device: Where to predict. Left out, it is the device of `net`, or the CPU.

    Raises:
        FormatError: If the file is damaged, foreign or too new, or is for another network.
    """
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {os.fspath(path)!r}.")
    header, tensors = _FORMAT.read(path)
    if device is None:
        nets = net.values() if isinstance(net, Mapping) else [] if net is None else [net]
        device = next((p.device for one in nets for p in one.parameters()), "cpu")
    own = prior.values() if isinstance(prior, Mapping) else [prior]
    given = [item.prior if isinstance(item, LastLayer) else item for item in (*own, likelihood)]
    classes = {
        type(item).__name__: type(item) for item in given if isinstance(item, Prior | Likelihood)
    }
    try:
        header = unstow(header, tensors)
        return _unpack(header, tensors, net, classes | PRIORS | LIKELIHOODS, torch.device(device))
    except SettingError as error:
        raise FormatError(
            f"{path} cannot be rebuilt. {error} If it uses a class of your own, pass one as "
            f"prior= or likelihood=; otherwise a newer pyrobnn wrote it."
        ) from None


def _pack(posterior: Posterior) -> tuple[dict[str, Any], Values]:
    model = posterior.model
    state, own = posterior.state()
    header = {
        "form": posterior.form,
        "state": state,
        "record": asdict(posterior.record),
        "preprocessing": declare(posterior.preprocessing),
        "provenance": declare(model.provenance),
    }
    if isinstance(posterior, MixturePosterior | ProgressivePosterior | StackedPosterior):
        held = (
            posterior.columns if isinstance(posterior, ProgressivePosterior) else posterior.members
        )
        members = [_pack(member) for member in (held.values() if isinstance(held, dict) else held)]
        tensors: Values = {}
        for index, (_, part) in enumerate(members):
            tensors |= _nest(f"members/{index}", part)
        return header | {"members": [member for member, _ in members]}, tensors
    header |= {
        "network": architecture.describe(model.network.module),
        "priors": [
            {"weight": block.weight, "bias": block.bias, "prior": declare(prior)}
            for block, prior in model.plan.items()
        ],
        "likelihood": declare(model.likelihood),
        "target_shape": posterior.target_shape,
        "has_chains": posterior.has_chains,
    }
    network = architecture.tensors_of(model.network.module)
    if isinstance(posterior, MeanFieldPosterior | CorrelatedPosterior):
        # The product of the factors' means would be many times the size of the posterior.
        products = [b for b in model.plan if f"loc/{factor_names(b.weight)[0]}" in own]
        header["products"] = {block.weight: network.pop(block.weight).shape for block in products}
    tensors = _nest("network", network)
    tensors |= _nest("attributes", architecture.attributes_of(model.network.module))
    return header, tensors | _nest("state", own) | _nest("sample_stats", posterior.sample_stats)


def _unpack(
    header: dict[str, Any],
    tensors: Values,
    net: Any,
    classes: Mapping[str, Any],
    device: torch.device,
) -> Posterior:
    posterior: Posterior
    if header["form"] == StackedPosterior.form:
        members = {}
        for index, name in enumerate(header["state"]["names"]):
            given = net.get(name) if isinstance(net, Mapping) else net
            saved = header["members"][index], _within(f"members/{index}", tensors)
            try:
                members[name] = _unpack(*saved, given, classes, device)
            except FormatError as error:
                raise FormatError(
                    f"In the member {name!r}: {error} Give members their own as {{{name!r}: net}}."
                ) from None
        posterior = StackedPosterior(members, header["state"]["shares"])
    elif isinstance(net, Mapping):
        raise FormatError("The file holds no stack, so net must be one network and not a dict.")
    elif header["form"] == MixturePosterior.form:
        posterior = MixturePosterior(
            [
                _unpack(member, _within(f"members/{index}", tensors), net, classes, device)
                for index, member in enumerate(header["members"])
            ]
        )
    elif header["form"] == ProgressivePosterior.form:
        members = header["members"]
        columns = architecture.columns([member["network"] for member in members], net)
        posterior = ProgressivePosterior(
            [
                _unpack(members[at], _within(f"members/{at}", tensors), column, classes, device)
                for at, column in enumerate(columns)
            ]
        )
    else:
        own, attributes = (_within(folder, tensors, device) for folder in ("network", "attributes"))
        products = header.get("products", {})
        for name, shape in products.items():
            own[name] = tensors[f"state/loc/{factor_names(name)[0]}"].new_zeros(shape).to(device)
        model = _model(
            header, architecture.restore(header["network"], own, attributes, net), classes
        )
        posterior = _form(header, model, _within("state", tensors))
        if products:
            posterior.model = model.with_weights(posterior.start(0))
        posterior.has_chains = header["has_chains"]
        posterior.sample_stats = _within("sample_stats", tensors)
    posterior.model.provenance = Provenance.from_declaration(header.get("provenance"))
    record = header["record"]
    posterior.record = Record(**record | {key: tuple(record[key]) for key in ("notes", "warnings")})
    if header["preprocessing"] is not None:
        posterior.preprocessing = Preprocessing.from_declaration(header["preprocessing"])
    return posterior


def _model(header: dict[str, Any], network: Network, classes: Mapping[str, Any]) -> BNN:
    likelihood = build(header["likelihood"], classes, "the saved likelihood")
    blocks = {}
    for block in find_blocks(network.module):
        for part in (block, *(block.split() if block.bias else ())):
            blocks[part.weight, part.bias] = part
    plan = {
        blocks[entry["weight"], entry["bias"]]: build(entry["prior"], classes, "a saved prior")
        for entry in header["priors"]
    }
    return BNN(network.module, Frozen(), likelihood=likelihood).replace(plan=plan)


def _form(header: dict[str, Any], model: BNN, tensors: Values) -> Posterior:
    form, state, target_shape = header["form"], header["state"], tuple(header["target_shape"])
    device = model.network.device
    if form == DrawsPosterior.form:
        return DrawsPosterior(model, target_shape, tensors, **state)
    if form in (MeanFieldPosterior.form, CorrelatedPosterior.form):
        loc, scale = _within("loc", tensors, device), _within("scale", tensors, device)
        normals = MeanFieldPosterior(model, target_shape, tuple(state["output_shape"]), loc, scale)
        if form == MeanFieldPosterior.form:
            return normals
        coupling = tensors["coupling"].to(device)
        return CorrelatedPosterior(normals, state["order"], coupling, state["triangular"])
    if form == GaussianPosterior.form:
        factors = _within("curvature", tensors, device)
        return GaussianPosterior(
            model,
            target_shape,
            curvature=restore_curvature(state["structure"], factors, model.random_blocks()),
            curvature_scale=state["curvature_scale"],
            values=_within("values", tensors, device),
            log_evidence=state["log_evidence"],
            predictive=Predictive(**state["predictive"]),
        )
    raise FormatError(f"The file holds a {form!r} posterior, which needs a newer pyrobnn.")


def _nest(folder: str, tensors: Mapping[str, Tensor]) -> Values:
    return {f"{folder}/{name}": tensor for name, tensor in tensors.items()}


def _within(folder: str, tensors: Values, device: torch.device | None = None) -> Values:
    prefix = f"{folder}/"
    return {
        n.removeprefix(prefix): t.to(device) for n, t in tensors.items() if n.startswith(prefix)
    }
