"""Fresh starting weights for chains and ensemble members."""

import torch
from torch import Tensor

from pyrobnn.network.functional import Network


def fresh_weights(network: Network) -> dict[str, Tensor]:
    """Draw new weights from the global random stream, as the layers' constructors would.

    A parameter that no `reset_parameters` covers is redrawn from a normal with the mean and
    spread of its present values. The network is not changed.
    """
    scratch = Network(network.module).module
    for parameter in scratch.parameters():
        parameter.fill_(torch.nan)
    for module in reversed(list(scratch.modules())):  # children first, as in construction
        for name in ("reset_parameters", "_reset_parameters"):
            if callable(reset := getattr(module, name, None)):
                reset()
                break
    weights = {}
    for (name, fresh), old in zip(
        scratch.named_parameters(), network.weights.values(), strict=True
    ):
        redrawn = old.mean() + old.std(correction=0) * torch.randn_like(old)
        weights[name] = fresh.detach() if fresh.isfinite().all() else redrawn
    return weights
