"""What kind of numbers a network returns: whether they are probabilities, and what scales them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.network import scaling
from pyrobnn.network.derivatives import FAILURES, jittered
from pyrobnn.network.functional import Network

_TRIALS = 24


@torch.no_grad()
def gives_probabilities(network: Network, x: Inputs, output: Tensor, names: Sequence[str]) -> bool:
    """Tell whether the output stays within [0, 1] however far the parameters `names` move."""

    def within(values: Tensor) -> bool:
        return not ((values < 0) | (values > 1)).any()

    moved = (jittered(network, names, 3.0 + trial, trial) for trial in range(_TRIALS))
    try:
        return within(output) and all(within(network(weights, x)) for weights in moved)
    except FAILURES:
        return False


@torch.no_grad()
def scales_output(
    network: Network, x: Inputs, layers: Sequence[str], read: Callable[[Tensor], Tensor]
) -> bool:
    """Tell whether doubling these layers' weights and biases doubles the output, as `read`."""
    prefixes = [f"{layer}.".removeprefix(".") for layer in layers]
    weights = jittered(network, [p + key for p in prefixes for key in ("weight", "bias")])
    doubled, two = dict(weights), torch.full((1,), 2.0, device=network.device)
    for prefix in prefixes:
        scaling.scale_layer(doubled, prefix, 0 * two, two)
    return torch.allclose(read(2 * network(weights, x)), read(network(doubled, x)), 1e-3, 1e-5)
