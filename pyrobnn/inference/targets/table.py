"""Backpropagation through a `TableNet` for several chains at once, on features computed once."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import silu

from pyrobnn.models.nets import TableNet
from pyrobnn.network import Network, scaling
from pyrobnn.private_torch import silu_backward


def is_plain_table_net(network: Network) -> bool:
    """Tell whether the network is a `TableNet` as it was built."""
    net = network.module
    hooked = any(m._forward_hooks or m._forward_pre_hooks for m in net.modules())
    units = scaling.among(network.state_dict({})).keys() - {scaling.EXPOSURE}
    return type(net) is TableNet and not hooked and not units


class TableStack:
    """`DenseStack`'s two passes for a `TableNet`. Autograd only folds the scales into the layers.

    The arguments are those of `DenseStack`.
    """

    def __init__(
        self,
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        chains: int,
        net: TableNet,
    ) -> None:
        self._net, self._chains = net, chains
        self._leaves = {
            name: weights[name].detach().expand(chains, *own.shape).requires_grad_()
            for name, own in net.named_parameters()
        }
        self._gradients = {name: gradients[name] for name in self._leaves if name in gradients}
        self._x: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, inputs), or (chains, rows, inputs), to (*chains, rows, outputs)."""
        if x is not self._x:
            self._x, (x, self._offset) = x, scaling.without_exposure(self._net, x)
            flat = self._net.features(x.flatten(0, -2).mT)
            features = flat.unflatten(1, x.shape[:-1]).movedim(0, -2)
            self._inputs = [part.expand(self._chains, -1, -1) for part in (features, x.mT)]
        with torch.enable_grad():
            self._layers, self._skip = self._net.dense_layers(self._leaves)
        signal, self._saved = self._inputs[0], []
        with torch.no_grad():
            for weight, bias in self._layers[:-1]:
                assert bias is not None
                before, linear = signal, torch.bmm(weight, signal).add_(bias.unsqueeze(-1))
                self._saved.append((before, linear))
                signal = silu(linear)
            self._last = signal
            output = torch.bmm(self._skip[0], self._inputs[1]).add_(self._skip[1].unsqueeze(-1))
            output = output.baddbmm_(self._layers[-1][0], signal).mT
            output = output + self._offset if isinstance(self._offset, Tensor) else output
        return output[0] if self._chains == 1 else output

    @torch.no_grad()
    def backward(self, slope: Tensor) -> None:
        """Write the gradients, given that with respect to the last output."""
        slope = slope.mT.expand(self._chains, -1, -1)
        above = self._layers[-1][0]
        pairs = [(self._skip[0], _outer(slope, self._inputs[1])), (self._skip[1], slope.sum(-1))]
        pairs.append((above, _outer(slope, self._last)))
        for (weight, bias), (before, linear) in zip(
            self._layers[-2::-1], self._saved[::-1], strict=True
        ):
            assert bias is not None
            slope, above = silu_backward(torch.bmm(above.mT, slope), linear, linear), weight
            pairs += [(weight, _outer(slope, before)), (bias, slope.sum(-1))]
        roots, cotangents = zip(*pairs, strict=True)
        parts = torch.autograd.grad(roots, [self._leaves[n] for n in self._gradients], cotangents)
        for out, part in zip(self._gradients.values(), parts, strict=True):
            out.copy_(part.view_as(out))


def _outer(slope: Tensor, signal: Tensor) -> Tensor:
    """Sum the rows' outer products. One with few columns takes longer than its transpose."""
    if signal.shape[-2] < slope.shape[-2]:
        return torch.bmm(signal, slope.mT).mT
    return torch.bmm(slope, signal.mT)
