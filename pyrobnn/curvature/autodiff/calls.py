"""Watch a forward pass for the stock operations that use a block's parameters.

Watching operations rather than modules means that only a true `linear`, `conv`, `embedding` or
norm of the very parameter counts, whichever class called it and however often. Such a call gets
detached parameters, so any gradient that still reaches one reveals a use of another kind.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pyrobnn.network import Block

_CONV = ("conv", "input weight bias stride padding dilation groups")
_OPERATIONS: dict[Any, tuple[str, str]] = {
    F.linear: ("linear", "input weight bias"),
    F.conv1d: _CONV,
    F.conv2d: _CONV,
    F.conv3d: _CONV,
    F.embedding: (
        "embedding",
        "input weight padding_idx max_norm norm_type scale_grad_by_freq sparse",
    ),
    F.batch_norm: ("norm", "input running_mean running_var weight bias training momentum eps"),
    F.group_norm: ("norm", "input num_groups weight bias eps"),
    F.layer_norm: ("norm", "input normalized_shape weight bias eps"),
}


@dataclass(frozen=True)
class Call:
    """One watched operation.

    Attributes:
        kind: "linear", "conv", "embedding" or "norm".
        function: The operation.
        arguments: Its arguments by name, with a private copy of the input.
        weight: The block that it used as its weight (and as its bias, if the block has one).
        bias: The block that it used as its bias alone.
        shape: The shape of its output.
        edge: Where the gradient at its output arrives, whatever is done to it in place later.
    """

    kind: str
    function: Callable[..., Tensor]
    arguments: dict[str, Any]
    weight: Block | None
    bias: Block | None
    shape: torch.Size
    edge: GradientEdge | None

    @property
    def blocks(self) -> list[Block]:
        """The blocks that it used."""
        return [block for block in (self.weight, self.bias) if block is not None]

    def features_first(self, tensor: Tensor) -> Tensor:
        """View a tensor of the output's shape as (features, *positions)."""
        if self.function is F.layer_norm:
            return tensor.flatten(-len(self.blocks[0].shape)).movedim(-1, 0)
        if self.kind == "conv":
            return tensor.movedim(1 - self.arguments["weight"].ndim, 0)
        return tensor.movedim(1 if self.kind == "norm" else -1, 0)


class Recorder(TorchFunctionMode):
    """Collects the `calls` that use `blocks`, whose parameters are the tensors in `leaves`.

    Without `edges` it leaves the graph alone, for a pass that needs the calls' inputs only.
    """

    def __init__(
        self, blocks: Sequence[Block], leaves: Mapping[str, Tensor], *, edges: bool = True
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._blocks = {id(leaves[block.weight]): block for block in blocks}
        self._leaves = leaves
        self._edges = edges
        self._last: tuple[Tensor, int] | None = None

    def ends_in_linear(self, output: Tensor) -> bool:
        """Whether there was one call, a `linear` whose untouched result is `output`."""
        if self._last is None or [call.kind for call in self.calls] != ["linear"]:
            return False
        return output is self._last[0] and output._version == self._last[1]

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _OPERATIONS or (self._edges and not torch.is_grad_enabled()):
            return func(*args, **kwargs)
        kind, names = _OPERATIONS[func]
        arguments = dict(zip(names.split(), args, strict=False)) | kwargs
        weight, bias = self._match(kind, arguments)
        if weight is None and bias is None:
            return func(*args, **kwargs)
        if weight is not None:
            arguments["weight"] = arguments["weight"].detach()
        if bias is not None or (weight is not None and weight.bias is not None):
            arguments["bias"] = arguments["bias"].detach()
        arguments["input"] = arguments["input"].clone()
        output, edge = func(**arguments), None
        if self._edges:
            # Work done in place on a leaf would raise, and on a view would bypass the edge.
            if not output.requires_grad:
                output = output.detach().requires_grad_().clone()
            elif output._is_view():
                output = output.clone()
            edge = get_gradient_edge(output)
        self.calls.append(Call(kind, func, arguments, weight, bias, output.shape, edge))
        self._last = output, output._version
        return output

    def _match(self, kind: str, arguments: dict[str, Any]) -> tuple[Block | None, Block | None]:
        weight, bias = (self._blocks.get(id(arguments.get(key))) for key in ("weight", "bias"))
        if arguments.get("max_norm") is not None or arguments.get("scale_grad_by_freq"):
            return None, None
        if kind == "linear" and arguments["weight"].ndim != 2:
            return None, None
        if weight is not None and weight.bias is not None:
            folds = (
                kind in ("linear", "conv") and arguments.get("bias") is self._leaves[weight.bias]
            )
            weight = weight if folds else None
        if bias is not None:
            features = arguments["weight"].shape[:1] if kind != "norm" else bias.shape
            bias = bias if bias.bias is None and bias.shape == features else None
        return weight, bias
