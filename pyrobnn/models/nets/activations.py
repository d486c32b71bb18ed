"""Activation functions by name."""

from torch import nn

from pyrobnn.settings import check_choice

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "gelu": nn.GELU, "silu": nn.SiLU}


def activation_layer(name: str) -> nn.Module:
    """Return the layer that `name` stands for: "relu", "tanh", "gelu" or "silu"."""
    check_choice("activation", name, _ACTIVATIONS)
    return _ACTIVATIONS[name]()
