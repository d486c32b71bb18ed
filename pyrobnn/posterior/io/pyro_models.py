"""A Pyro model in a saved posterior: what trial runs showed of it, and none of its code."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from pyrobnn.data.inputs.arguments import map_inputs
from pyrobnn.errors import FormatError, PyroBNNError
from pyrobnn.models.likelihoods.observed import Observed, likelihood_of
from pyrobnn.models.pyro_model.grouped import Grouped
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.pyro_model.program import LATENTS, Program, Variable
from pyrobnn.models.pyro_model.tracing import Trace
from pyrobnn.models.sites import Values
from pyrobnn.network.copying import attributes_of
from pyrobnn.network.derivatives import FAILURES
from pyrobnn.posterior.io import architecture

_ADVICE = "Pass the model that it was fitted with: load(path, model)."


def pack_model(model: PyroModel) -> tuple[dict[str, Any], Values]:
    """Return a header and tensors. They hold made-up inputs, and no row of the data."""
    program, example = model.program, model.program.example
    function = program.function
    header: dict[str, Any] = {
        "observed": program.observed,
        "target_shape": program.target_shape,
        "variables": [[name, asdict(variable)] for name, variable in program.variables.items()],
        "example": example,
        "group": [function.start, function.stop] if isinstance(function, Grouped) else None,
        "likelihood": _family(model),
    }
    tensors = {f"flat/{n}": t for n, t in architecture.tensors_of(model.conditioned).items()}
    tensors |= {f"prior/{name}": draws for name, draws in program.prior_draws.items()}
    for at, (name, network) in enumerate(program.networks.items()):
        module, free = network.network.template, network.free_names()
        held = architecture.tensors_of(module) | attributes_of(module)
        tensors |= {f"{at}/network/{n}": t for n, t in held.items() if n not in free}
        header.setdefault("networks", []).append(name)
    return header, tensors | {"check": _check_value(model)}


def restore_model(header: Mapping[str, Any], tensors: Values, function: Any) -> PyroModel:
    """Reverse `pack_model`, with the user's model; raise unless it computes what it did."""
    if function is None:
        raise FormatError(f"The file is for a Pyro model. {_ADVICE}")

    def folder(name: str) -> Values:
        return {n.removeprefix(name): t for n, t in tensors.items() if n.startswith(name)}

    flat, like = folder("flat/"), tensors["check"]
    example = header["example"]
    example = map_inputs(
        lambda part: part.to(like.device), tuple(example) if isinstance(example, list) else example
    )
    variables = {
        name: Variable(
            tuple(v["shape"]),
            v["role"],
            None if v["dims"] is None else tuple(v["dims"]),
            v["prior"],
        )
        for name, v in header["variables"]
    }
    program = Program(
        function=Grouped(function, *header["group"]) if header["group"] else function,
        observed=header["observed"],
        target_shape=tuple(header["target_shape"]),
        variables=variables,
        networks={},
        example=example,
        prior_draws=folder("prior/"),
    )
    start = {name: like.new_zeros(variable.shape) for name, variable in variables.items()}
    try:
        trace = Trace(
            lambda site, _: start[site["name"]], program.networks, program.observed, like.device
        )
        trace.run(program.function, example, None)
        for at, name in enumerate(header.get("networks", ())):
            program.networks[name] = network = program.networks[name].with_weights(
                held := folder(f"{at}/network/")
            )
            for key in attributes_of(module := network.network.template):
                owner, _, local = key.rpartition(".")
                setattr(module.get_submodule(owner), local, held[key])
        model = PyroModel(program, start, likelihood_of(trace.sites[program.observed]["fn"]))
        model = model.with_weights(flat)
        same = _family(model) == header["likelihood"]
        value = _check_value(model)
    except (*FAILURES, KeyError, PyroBNNError) as error:
        raise FormatError(
            f"The file is for another model; this one fails on its sites, at {error}. {_ADVICE}"
        ) from error
    if not same or value.shape != like.shape or not value.allclose(like, 1e-3, 1e-4, True):
        raise FormatError(
            f"The file is for another model: this one predicts otherwise from its draws. {_ADVICE}"
        )
    return model


def _family(model: PyroModel) -> str:
    likelihood = model.likelihood
    return (likelihood.family if isinstance(likelihood, Observed) else type(likelihood)).__name__


def _check_value(model: PyroModel) -> Tensor:
    """Return the model's output on its made-up inputs, a little way from its own weights."""
    latents = model.network.weights[LATENTS]
    moved = (
        latents + 0.1 * torch.arange(1, len(latents) + 1, device=latents.device).to(latents).sin()
    )
    return model.network({LATENTS: moved}, model.program.example)
