"""Bounds on norms that hold at any weights.

Torch divides W by uᵀ W v, where power iteration keeps u and v near W's top singular vectors as it
trains. For a W drawn from a posterior they are stale, so here W is divided by its exact norm.
An embedding's `max_norm` shrinks its table in place, so here it shrinks a copy.
"""

import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm


def make_exact(net: nn.Module) -> None:
    """Switch both of torch's forms of `spectral_norm` to the exact norm, and `max_norm` too."""
    for layer in net.modules():
        if type(layer) in (nn.Embedding, nn.EmbeddingBag) and layer.max_norm is not None:
            layer.forward = partial(_look_up_bounded, layer)
    for norm, _, _ in _norms(net):
        if isinstance(norm, SpectralNorm):
            vars(norm)["compute_weight"] = partial(_from_module, norm.name, norm.dim)
        else:
            norm.forward = partial(_normalized, norm.dim)


def singular_vectors(net: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the buffers u and v under which the user's own network is exact at `state`."""
    vectors: dict[str, Tensor] = {}
    for norm, weight, prefix in _norms(net):
        if {"forward", "compute_weight"} & vars(norm).keys() and weight in state:
            u, _, v = torch.linalg.svd(_matrix(state[weight], norm.dim), full_matrices=False)
            vectors |= {f"{prefix}_u": u[:, 0].clone(), f"{prefix}_v": v[0].clone()}
    return vectors


def _norms(net: nn.Module) -> Iterator[tuple[Any, str, str]]:
    """Yield each norm, with the name of its raw weight and the start of its buffers' names."""
    for name, layer in net.named_modules():
        if isinstance(layer, _SpectralNorm) and hasattr(layer, "_u"):
            yield layer, f"{name.rpartition('.')[0]}.original", f"{name}."
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight = f"{name}.{hook.name}".removeprefix(".")
                yield hook, f"{weight}_orig", weight


def _look_up_bounded(layer: Any, *args: Any, **kwargs: Any) -> Tensor:
    twin, table = copy.copy(layer), layer.weight.renorm(layer.norm_type, 0, layer.max_norm)
    vars(twin).update(max_norm=None, _parameters={"weight": table})
    return type(layer).forward(twin, *args, **kwargs)


def _from_module(name: str, dim: int, module: nn.Module, do_power_iteration: bool) -> Tensor:
    return _normalized(dim, getattr(module, f"{name}_orig"))


def _normalized(dim: int, weight: Tensor) -> Tensor:
    return weight / torch.linalg.matrix_norm(_matrix(weight, dim), 2)


def _matrix(weight: Tensor, dim: int) -> Tensor:
    return weight.movedim(dim, 0).flatten(1)
