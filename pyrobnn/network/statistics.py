"""The running statistics of BatchNorm and its kin, which must match the weights."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs, call_with
from pyrobnn.network.copying import attributes_of, replica
from pyrobnn.network.derivatives import FAILURES
from pyrobnn.network.functional import Network


def norms(
    net: nn.Module, frozen: Collection[str] = ()
) -> dict[str, nn.modules.batchnorm._NormBase]:
    """Return the layers that keep running statistics, apart from `frozen` ones."""
    return {
        name: layer
        for name, layer in net.named_modules()
        if isinstance(layer, nn.modules.batchnorm._NormBase)
        and layer.running_mean is not None
        and name not in frozen
    }


def has_untrained(net: nn.Module, frozen: Collection[str] = ()) -> bool:
    """Tell whether some such layer has never seen data."""
    return any(not layer.running_mean.any() for layer in norms(net, frozen).values())  # type: ignore[union-attr]


@torch.no_grad()
def measure(
    network: Network,
    weights: Mapping[str, Tensor],
    batches: Iterable[Inputs],
    frozen: Collection[str] = (),
) -> dict[str, Tensor]:
    """Return the means and variances, by buffer, that these batches have at these weights."""
    trial = network.holding({})
    layers = norms(trial.module, frozen)
    for layer in layers.values():
        layer.reset_running_stats()
        layer.train()
    for count, x in enumerate(batches, 1):
        for layer in layers.values():
            layer.momentum = 1 / count
        trial(weights, x)
    keys = ("running_mean", "running_var")
    return {f"{name}.{key}": getattr(layer, key) for name, layer in layers.items() for key in keys}


@torch.no_grad()
def unregistered_state(network: Network, x: Inputs) -> str | None:
    """Name a plain tensor attribute that training replaces and that predictions then read."""
    held = attributes_of(network.template)
    if not held:
        return None
    clones = {id(tensor): tensor.clone() for tensor in held.values()}
    trained = replica(network.holding({}).template, clones).train()
    with seeds.seeded(0, "state"), suppress(*FAILURES):  # other faults are the probe's to explain
        call_with(trained, x)
        plain = network({}, x)
        for name, new in attributes_of(trained).items():
            if name in held and new is not clones[id(held[name])]:
                trial = network.holding({})
                owner, _, key = name.rpartition(".")
                setattr(trial.template.get_submodule(owner), key, new)
                if not torch.allclose(trial({}, x), plain, equal_nan=True):
                    return name
    return None
