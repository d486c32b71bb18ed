"""The doubt that an ensemble's members lack: on many rows, they learn much the same function."""

import torch
from torch import Tensor

from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models.nets import TableNet
from pyrobnn.network import scaling

_PAIRS, _MOST_ROWS, _BATCH = 2, 20_000, 2048
_LAYERS = ("output.weight", "linear.weight", "linear.bias")


def last_layer_offsets(
    target: DirectTarget, position: Tensor, generator: torch.Generator
) -> Tensor:
    """Return random offsets from one `TableNet`'s weights, (2, size).

    They are from a Laplace approximation in the weights that the means or logits are linear in. Its
    curvature is the empirical Fisher information, averaged over those outputs. For H last hidden
    units and D inputs, it costs (H + D)² for each of up to 20,000 rows.
    """
    net, likelihood = target.model.network.module, target.model.likelihood
    assert isinstance(net, TableNet)
    values, count = target.constrain(position), int((net.is_shape == 0).sum())
    layers, skip = net.dense_layers(values)
    # The factors from these weights to the layers' are the layers that weights of 1 give.
    ones = net.dense_layers(values | {name: torch.ones_like(values[name]) for name in _LAYERS})
    factors = torch.cat([ones[0][-1][0], ones[1][0], ones[1][1][:, None]], 1)[:count]
    typical, curvature, seen = factors.mean(0), torch.zeros(()), 0
    for x, y in target.rows.some_batches(_MOST_ROWS, _BATCH):
        assert isinstance(x, Tensor)
        x, offset = scaling.without_exposure(net, x)
        hidden = net.last_hidden(layers, x)
        output = hidden @ layers[-1][0].T + x @ skip[0].T + skip[1] + offset
        own = target.likelihood_values(values, 1)
        y = likelihood.align(output, y)
        slopes = likelihood.gradient(output, y, own, 1.0)[0][:, :count]
        if (repeats := likelihood.label_weights(output, y)) is not None:
            slopes = slopes / repeats.reshape(len(y), -1).clamp_min(1e-12).sqrt()
        # Between K logits, independent draws would count each difference K / (K - 1) times.
        weights = slopes.square().sum(1, keepdim=True) / max(count - 1, 1)
        rows = (torch.cat([hidden, x, torch.ones_like(x[:, :1])], 1) * typical).double()
        curvature, seen = curvature + rows.T @ (weights * rows), seen + len(x)
    priors = target.layout.unflatten(target.precision)
    prior = torch.cat([priors[name][0].flatten() for name in _LAYERS])
    root = torch.linalg.cholesky(curvature * (len(target.rows) / seen) + prior.diag())
    noise = torch.randn(len(root), _PAIRS * count, generator=generator, dtype=root.dtype)
    steps = torch.linalg.solve_triangular(root.T, noise.to(root), upper=True).T.to(position)
    steps = steps.reshape(_PAIRS, count, -1) * typical / factors
    offsets = position.new_zeros(_PAIRS, len(position))
    views, widths = target.layout.unflatten(offsets), [len(priors[n][0].flatten()) for n in _LAYERS]
    for name, part in zip(_LAYERS, steps.split(widths, -1), strict=True):
        views[name][:, :count] = part.reshape(views[name][:, :count].shape)
    return offsets
