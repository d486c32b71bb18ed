"""Blocks: the parameters that share a prior and a Kronecker factorisation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor, nn

from pyrobnn.network.frn import FRN

Kind = Literal["linear", "conv", "embedding", "frn", "matrix", "vector"]

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NORMS = (nn.LayerNorm, nn.RMSNorm)


@dataclass(frozen=True)
class Block:
    """A weight with the bias that belongs to it, seen as one matrix [W, b].

    The matrix has a row for each entry of the weight's first axis. A conv kernel's other axes
    are flattened in torch's order (channel, then taps), and the bias is the last column. An
    embedding's matrix is its table, (tokens, width). A vector is a single column.

    Attributes:
        weight: The parameter's name, as in `named_parameters`.
        bias: The bias's name, or `None` if there is none or it has a prior of its own.
        shape: The weight's shape.
        module: The name of the module that owns the weight.
        kind: "linear", "conv", "embedding" and "frn" are the `weight` of such a layer. "matrix"
            is any other weight with two or more axes (LSTM gates, attention inputs), and
            "vector" is the rest (norm layers, lone biases).
        fan_in: How many inputs feed one output of the layer.
        aliases: Other names under which the weight or the bias is tied into the network.
        first: Whether it is the first dense, conv or embedding layer that the network registers.
        last: Whether it is the last.
    """

    weight: str
    bias: str | None
    shape: tuple[int, ...]
    module: str
    kind: Kind
    fan_in: int
    aliases: tuple[str, ...] = ()
    first: bool = field(default=False, compare=False)
    last: bool = field(default=False, compare=False)

    @property
    def name(self) -> str:
        """The layer's name where the block is its main weight, else the parameter's name."""
        return (
            self.module if self.module and self.weight == f"{self.module}.weight" else self.weight
        )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The block's parameters and their shapes, weight first."""
        return {self.weight: self.shape} | ({self.bias: self.shape[:1]} if self.bias else {})

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """The rows and columns of [W, b]."""
        return math.prod(self.shape[:1]), math.prod(self.shape[1:]) + (self.bias is not None)

    @property
    def size(self) -> int:
        """The number of entries."""
        return math.prod(self.matrix_shape)

    def to_matrix(self, weights: Mapping[str, Tensor]) -> Tensor:
        """Gather [W, b], of shape (*lead, rows, columns), from tensors with leading axes."""
        weight = weights[self.weight]
        lead = weight.shape[: weight.ndim - len(self.shape)]
        matrix = weight.reshape(*lead, self.matrix_shape[0], math.prod(self.shape[1:]))
        if self.bias is None:
            return matrix
        return torch.cat([matrix, weights[self.bias].unsqueeze(-1)], dim=-1)

    def from_matrix(self, matrix: Tensor) -> dict[str, Tensor]:
        """Split (*lead, rows, columns) into the block's parameters."""
        shape = (*matrix.shape[:-2], *self.shape)
        if self.bias is None:
            return {self.weight: matrix.reshape(shape)}
        return {self.weight: matrix[..., :-1].reshape(shape), self.bias: matrix[..., -1]}

    def split(self) -> tuple["Block", "Block"]:
        """Return the weight and the bias as blocks of their own."""
        assert self.bias is not None
        bias = replace(self, weight=self.bias, bias=None, shape=self.shape[:1], kind="vector")
        return replace(self, bias=None), bias


def find_blocks(net: nn.Module) -> list[Block]:
    """Group the parameters of `net` into blocks, in the order of `named_parameters`."""
    names: dict[int, list[str]] = {}
    layers = []
    for name, parameter in net.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
        owner, _, local = name.rpartition(".")
        if _kind(net.get_submodule(owner), local, parameter) in ("linear", "conv", "embedding"):
            layers.append(name)
    parameters = dict(net.named_parameters())
    blocks, folded = [], set()
    for name, parameter in parameters.items():
        owner, _, local = name.rpartition(".")
        module = net.get_submodule(owner)
        kind = _kind(module, local, parameter)
        bias_name = name.removesuffix(local) + local.replace("weight", "bias")
        bias = parameters.get(bias_name) if "weight" in local else None
        aliases = names[id(parameter)][1:]
        has_bias = (
            bias is not None
            and kind not in ("vector", "embedding")
            and not isinstance(module, _TRANSPOSED)
            and bias.shape == parameter.shape[:1]
        )
        if has_bias:
            folded.add(bias_name)
            aliases = aliases + names[id(bias)][1:]
        blocks.append(
            Block(
                weight=name,
                bias=bias_name if has_bias else None,
                shape=tuple(parameter.shape),
                module=owner,
                kind=kind,
                fan_in=_fan_in(module, kind, parameter),
                aliases=tuple(aliases),
                first=[name] == layers[:1],
                last=[name] == layers[-1:],
            )
        )
    return [block for block in blocks if block.weight not in folded]


def _kind(module: nn.Module, local: str, parameter: Tensor) -> Kind:
    if parameter.ndim < 2 or isinstance(module, _NORMS):
        return "vector"
    if local == "weight":
        if isinstance(module, nn.Linear):
            return "linear"
        if isinstance(module, _CONVOLUTIONS):
            return "conv"
        if isinstance(module, nn.Embedding):
            return "embedding"
        if isinstance(module, FRN):
            return "frn"
    return "matrix"


def _fan_in(module: nn.Module, kind: Kind, parameter: Tensor) -> int:
    if kind in ("vector", "embedding", "frn") or isinstance(module, nn.EmbeddingBag):
        return 1
    if isinstance(module, _TRANSPOSED):
        return module.in_channels // module.groups * math.prod(module.kernel_size)
    return max(1, math.prod(parameter.shape[1:]))
