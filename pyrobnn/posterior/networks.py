"""Putting drawn networks through inputs."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyrobnn.data.inputs.arguments import Inputs, in_batches, num_rows
from pyrobnn.models import BNN
from pyrobnn.models.head import Head
from pyrobnn.models.sites import Values
from pyrobnn.network.probe import Probe


def run_networks(
    model: BNN, chunks: Iterable[Values], x: Inputs, probe: Probe
) -> tuple[Tensor, Values]:
    """Return the drawn networks' outputs, (draws, rows, ...), and their named parameters."""
    network, size = model.network, probe.batch_size
    batches = in_batches(x, size)
    if model.only_head_is_random(probe):
        head = Head(model, probe)
        network, batches, size = head.model.network, [head.features(x)], num_rows(x) * 128
    # Mapping over draws pays only while the activations of several fit in the cache.
    together = size // min(size, num_rows(x))
    outputs, noise = [], []
    for values in chunks:
        weights = model.weights(values, factored=True)
        own = {site.name: values[site.name] for site in model.likelihood.sites(probe.output)}
        noise.append(own | model.parameters(values))
        count = len(next(iter(values.values()))) if values else 1
        for at in range(0, count, together):
            if together == 1 or count == 1 or not weights:
                one = {name: weight[at] for name, weight in weights.items()}
                output = torch.cat([network(one, batch) for batch in batches])
                outputs.append(output.expand(min(together, count - at), *output.shape))
            else:
                some = {name: weight[at : at + together] for name, weight in weights.items()}
                outputs.append(torch.cat([network.map(some, batch) for batch in batches], 1))
    return torch.cat(outputs), {name: torch.cat([v[name] for v in noise]) for name in noise[0]}
