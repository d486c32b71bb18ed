"""Fresh starting weights for chains and ensemble members."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from pyrobnn.network.copying import private_copy
from pyrobnn.network.functional import Network


def fresh_weights(network: Network) -> dict[str, Tensor]:
    """Draw new weights from the global random stream, as the layers' constructors would.

    A parameter that no `reset_parameters` covers is redrawn from a normal with the mean and
    spread of its present values. A base stays as it is, and so LoRA's second factor starts at zero.
    """
    if not network.base.names:
        return _redrawn(network.template)
    weights = network.weights
    for prefix, layer in network.template.named_modules():
        own = dict(layer.named_parameters(prefix))
        kept = any(n not in weights or network.is_base(n, w) for n, w in own.items())
        if own and not kept and not any(layer.children()):
            weights |= zip(own, _redrawn(layer).values(), strict=True)
    zero = {
        n: w * 0 for n, w in weights.items() if {"lora_B", "lora_embedding_A"} & {*n.split(".")}
    }
    return weights | zero


def _redrawn(template: nn.Module) -> dict[str, Tensor]:
    scratch = private_copy(template)
    for parameter in filter(torch.is_floating_point, scratch.parameters()):
        parameter.fill_(torch.nan)
    for module in reversed(list(scratch.modules())):  # children first, as in construction
        for name in ("reset_parameters", "_reset_parameters"):
            if callable(reset := getattr(module, name, None)):
                with suppress(torch.linalg.LinAlgError):  # a parametrisation that met the NaN
                    reset()
                break
    weights = {}
    for (name, fresh), old in zip(
        scratch.named_parameters(), map(Tensor.detach, template.parameters()), strict=True
    ):
        if not old.is_floating_point():
            weights[name] = old
            continue
        redrawn = old.mean() + old.std(correction=0) * torch.randn_like(old)
        weights[name] = fresh.detach() if fresh.isfinite().all() else redrawn
    return weights
