"""The general way to run a module at given weights: as its own training loop would.

The weights are real parameters of layers that no other call uses while the graph lives, the inputs
require gradients, and the backward pass is a plain `backward()`. So the module may differentiate
inside `forward`, recompute in the backward pass, or call itself from there. The price is speed,
and second derivatives.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pyrobnn.data.inputs.arguments import Inputs, map_inputs, named_parts
from pyrobnn.errors import IncompatibleError

Forward = Callable[[dict[str, Tensor], Inputs, Any], Tensor]


class SecondDerivativeError(IncompatibleError, RuntimeError):
    """It is a `RuntimeError` as torch's own is, so that callers take another route."""


def run_apart(forward: Forward, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
    """Return `forward(weights, x, owner)`, which must keep its weights while `owner` lives."""
    tracked = [part for part in named_parts(x).values() if part.requires_grad]
    return _Apart.apply(forward, list(weights), x, *weights.values(), *tracked)


@contextmanager
def differentiating(x: Inputs) -> Iterator[Inputs]:
    """Let a forward pass take gradients; yield `x` as leaves that it may take them for."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = map_inputs(lambda part: _leaf(part, part.is_floating_point()), x)
        with _KeepGraph():
            yield leaves


def ordinary(tensor: Tensor) -> Tensor:
    """Return a tensor's values, outside any graph and fit to enter one."""
    return (
        tensor.clone() if tensor.is_inference() or tensor.storage_offset() % 2 else tensor.detach()
    )


def _leaf(part: Tensor, tracked: bool) -> Tensor:
    return ordinary(part).requires_grad_(tracked)


class _KeepGraph(TorchFunctionMode):
    """Keeps gradients that a network takes differentiable, which many do in training mode only."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.autograd.grad:
            kwargs = kwargs | {"create_graph": True, "retain_graph": True}
        elif func == Tensor.requires_grad.__set__ and args[1] and args[0].requires_grad:  # type: ignore[attr-defined]
            return None  # torch allows this on leaves alone, even where it changes nothing
        return func(*args, **kwargs)


class _Apart(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, forward: Forward, names: list[str], x: Inputs, *tensors: Tensor
    ) -> Tensor:
        needed = context.needs_input_grad[3:]
        weights: dict[str, Tensor] = {
            name: nn.Parameter(ordinary(tensor), need)
            for name, tensor, need in zip(names, tensors, needed, strict=False)
        }
        context.owner = _Owner()
        with differentiating(x) as leaves:
            context.output = forward(weights, leaves, context.owner)
        pairs = zip(named_parts(x).values(), named_parts(leaves).values(), strict=True)
        context.leaves = [*weights.values(), *(leaf for part, leaf in pairs if part.requires_grad)]
        context.anchors = [tensor for tensor in tensors if tensor.requires_grad]
        return context.output.detach().clone()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        if context.output.requires_grad:
            backward = partial(context.output.backward, slope.detach(), retain_graph=True)
            try:
                backward()
            except RuntimeError:
                # A reentrant checkpoint refuses to run in a thread that is inside `autograd.grad`.
                for leaf in context.leaves:
                    leaf.grad = None
                with ThreadPoolExecutor(1) as other:
                    other.submit(backward).result()
        slopes = []
        for leaf in context.leaves:
            gradient, leaf.grad = leaf.grad, None
            if gradient is not None and torch.is_grad_enabled():
                gradient = _Final.apply(gradient, slope, *context.anchors)
            slopes.append(gradient)
        return None, None, None, *slopes


class _Owner:
    """Lives as long as the graph of one call."""


class _Final(torch.autograd.Function):
    """Raises where a second derivative is asked for, which would otherwise come out as zero."""

    @staticmethod
    def forward(context: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> Any:
        raise SecondDerivativeError(
            "This network takes gradients or recomputes itself, so it has no second derivatives "
            "here, and a linearised prediction has no gradient in x. Use a sampler, VI or "
            "LaplaceDiffusion() for that."
        )
