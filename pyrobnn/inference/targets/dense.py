"""Backpropagation by hand through a plain stack of dense layers.

For the small networks that suit sampling best, autograd's bookkeeping costs more than the
arithmetic. Only stacks whose structure is certain from their classes come this way.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.models.nets import MLP
from pyrobnn.network import Network
from pyrobnn.network.factored import factor_names
from pyrobnn.network.scaling import EXPOSURE, is_scaling, units
from pyrobnn.private_torch import relu_backward, silu_backward, tanh_backward


@dataclass(frozen=True)
class _Activation:
    """`forward(z)` may overwrite z if `backward(slope, z, forward(z))` does not read it."""

    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor, Tensor], Tensor]


_ACTIVATIONS: dict[type, _Activation] = {
    nn.ReLU: _Activation(torch.relu_, relu_backward),
    nn.Tanh: _Activation(torch.tanh_, tanh_backward),
    nn.SiLU: _Activation(nn.functional.silu, silu_backward),
}


def dense_layers(network: Network) -> list[tuple[str, _Activation | None]] | None:
    """List each `Linear`'s name prefix and the activation after it, if that is all there is."""
    net = network.module
    modules = dict(net.named_modules(remove_duplicate=False))
    tables = ((m._forward_hooks, m._forward_pre_hooks, m._backward_hooks) for m in modules.values())
    hooked = any(
        not is_scaling(hook) for of_layer in tables for t in of_layer for hook in t.values()
    )
    tied = len(list(net.named_parameters(remove_duplicate=False))) > len(network.weights)
    hooked |= EXPOSURE in net._buffers
    if hooked or tied or any("forward" in vars(module) for module in modules.values()):
        return None
    if type(net) is MLP:
        hidden = [[f"hidden.{index}", "activation"] for index in range(len(net.hidden))]
        order = [name for pair in hidden for name in pair] + ["output"]
    else:
        order = [name for name, module in modules.items() if type(module) is not nn.Sequential]
    layers: list[tuple[str, _Activation | None]] = []
    for name in order:
        kind = type(modules[name])
        if kind is nn.Linear:
            layers.append((f"{name}." if name else "", None))
        elif kind in _ACTIVATIONS and layers and layers[-1][1] is None:
            layers[-1] = (layers[-1][0], _ACTIVATIONS[kind])
        else:
            return None
    # Changes of units may stand before the first layer and right after the last, and nowhere else.
    ends = {"input": order[0], "output": order[-1]}
    moved = (units(m, kind) and n != ends[kind] for n, m in modules.items() for kind in ends)  # type: ignore[arg-type]
    return None if any(moved) or units(net, "result") else layers


class DenseStack:
    """The forward and backward pass of `dense_layers`, for one chain or for several at once.

    Activations are held as (chains, features, rows), which suits narrow layers. A weight that is
    given as factors makes two layers, Bᵀ and then A.

    Args:
        layers: From `dense_layers`.
        weights: Every parameter; those of several chains lead with an axis for them.
        gradients: Where to write the gradient of each parameter that needs one.
        chains: How many there are.
        net: The module, whose changes of units apply.
    """

    def __init__(
        self,
        layers: list[tuple[str, _Activation | None]],
        weights: Mapping[str, Tensor],
        gradients: Mapping[str, Tensor],
        chains: int,
        net: nn.Module,
    ) -> None:
        first, last = (net.get_submodule(layers[at][0].removesuffix(".")) for at in (0, -1))
        self._before, self._after = units(first, "input"), units(last, "output")
        self._chains = chains
        self._layers: list[tuple[Any, ...]] = []
        self._product: Callable[..., Tensor] = torch.mm if chains == 1 else torch.bmm
        lead = () if chains == 1 else (chains,)
        for prefix, activation in layers:
            name, (a, b) = f"{prefix}weight", factor_names(f"{prefix}weight")
            if a in weights:
                name = a
                self._layers.append((weights[b].mT, weights[b], None, None, gradients[b].mT, None))
            weight, bias = weights[name], weights.get(f"{prefix}bias")
            weight = weight.expand(*lead, *weight.shape[-2:])
            column = None if bias is None else bias.unsqueeze(-1)
            slopes = gradients.get(name), gradients.get(f"{prefix}bias")
            self._layers.append((weight, weight.mT, column, activation, *slopes))
        needed = [any(slope is not None for slope in layer[4:]) for layer in self._layers]
        self._first = needed.index(True) if any(needed) else len(needed)
        self._saved: list[tuple[Tensor, Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        """Map (rows, inputs), or (chains, rows, inputs), to (*chains, rows, outputs)."""
        if self._before is not None:
            x = torch.sub(x, self._before[0]).div_(self._before[1])
        signal = x.mT if self._chains == 1 or x.ndim == 3 else x.mT.expand(self._chains, -1, -1)
        self._saved = []
        for weight, _, bias, activation, _, _ in self._layers:
            before, linear = signal, self._product(weight, signal)
            if bias is not None:
                linear += bias
            signal = linear if activation is None else activation.forward(linear)
            self._saved.append((before, linear, signal))
        if self._after is not None:
            return torch.addcmul(self._after[0], signal.mT, self._after[1])
        return signal.mT

    def backward(self, slope: Tensor) -> None:
        """Write the gradients, given that with respect to the last output, which is used up."""
        slope = (slope if self._after is None else slope.mul_(self._after[1])).mT
        for index in range(len(self._layers) - 1, self._first - 1, -1):
            _, transposed, _, activation, weight_slope, bias_slope = self._layers[index]
            before, linear, after = self._saved[index]
            if activation is not None:
                slope = activation.backward(slope, linear, after)
            if weight_slope is not None and 2 * before.shape[-2] < slope.shape[-2]:
                # A product with few columns takes several times as long as its transpose.
                weight_slope.copy_(self._product(before, slope.mT).mT)
            elif weight_slope is not None and self._chains == 1:
                torch.mm(slope, before.mT, out=weight_slope)
            elif weight_slope is not None:  # bmm is slow to write into a strided buffer
                weight_slope.copy_(torch.bmm(slope, before.mT))
            if bias_slope is not None:
                torch.sum(slope, -1, out=bias_slope)
            if index > self._first:
                outer = slope.shape[-2] == 1
                slope = transposed * slope if outer else self._product(transposed, slope)
