"""What one forward pass tells about a network: its cost and which layer runs last."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs.arguments import Inputs, named_parts, num_rows
from pyrobnn.errors import DataError, IncompatibleError, PyroBNNError
from pyrobnn.network.derivatives import FAILURES
from pyrobnn.network.functional import Network

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_SIDE_BUDGET = 5 * 10**9  # multiplications
_ACTIVATION_BUDGET = 2**22  # numbers per forward pass; larger batches only fall out of the cache


@dataclass(frozen=True)
class Probe:
    """The findings of `probe_network`. Sizes are per row.

    Attributes:
        output: The output on the probed rows.
        activations: How many numbers the layers produce.
        multiplications: Roughly how many multiplications they do.
        last_layer: The last layer with a weight matrix to run.
        head: That module's name if it is a plain `Linear` that runs once and whose result is the
            network's output, so that the network is `head(features(x))`.
        weights: How many the whole network has.
    """

    output: Tensor
    activations: int
    multiplications: int
    last_layer: str | None
    head: str | None
    weights: int = 0

    @property
    def batch_size(self) -> int:
        """How many rows to put through the network at once when the choice is free."""
        budget = _ACTIVATION_BUDGET * (32 if self.output.is_cuda else 1)
        return max(8, min(budget // self.activations, 8192))

    @property
    def forward_size(self) -> int:
        """Likewise with no graph to keep. Each pass reads all weights, which needs rows to pay."""
        return max(self.batch_size, min(2 * self.weights // self.activations, 256))

    def affordable(self, wanted: int) -> int:
        """Cut the rows of a side measurement, to an eighth at most, if the network is large."""
        return min(wanted, max(wanted // 8, 16, _SIDE_BUDGET // max(1, self.multiplications)))


def probe_network(network: Network, x: Inputs) -> Probe:
    """Run a few rows through the network, raising `DataError` if it cannot take them."""
    try:
        return _probe(network, x)
    except DataError as error:
        if network.findings.general or error.__cause__ is None:
            raise
    trial = network.holding({})  # it may need gradients to run at all
    trial.findings = replace(network.findings, general=True)
    probe = _probe(trial, x)
    network.findings.general = True
    return probe


def last_layers(network: Network, x: Inputs, probe: Probe) -> list[str]:
    """List the layers with a weight matrix that reach the output, and feed no other such layer.

    Each one's result is cut from the graph and given a mark of its own. The marks that a tensor's
    graph leads back to are then the layers right behind it.
    """
    if probe.head or probe.last_layer is None:
        return [] if probe.last_layer is None else [probe.last_layer]
    marks: dict[Tensor, str] = {}
    feeding: set[Tensor] = set()

    def watch(name: str, module: nn.Module) -> Any:
        def mark(_: nn.Module, __: Any, result: Any) -> Any:
            first = result[0] if isinstance(result, tuple) and result else result
            if not isinstance(first, Tensor) or not first.is_floating_point():
                return None
            feeding.update(_leaves(first))
            marks[marker := first.new_zeros((), requires_grad=True)] = name
            return (
                first.detach() + marker
                if first is result
                else (first.detach() + marker, *result[1:])
            )

        return module.register_forward_hook(mark)

    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        for name, module in network.module.named_modules():
            if _is_layer(module):
                stack.enter_context(watch(name, module))
        try:
            last = _leaves(network({}, x)) - feeding
        except FAILURES:
            last = set()
    return list(dict.fromkeys(marks[m] for m in marks if m in last)) or [probe.last_layer]


def _leaves(tensor: Tensor) -> set[Tensor]:
    seen, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack.extend(following for following, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


def _is_layer(module: nn.Module) -> bool:
    """A container's hook fires after its children's, whenever it used a matrix of its own."""
    matrices = any(p.ndim >= 2 for p in module.parameters(recurse=False))
    return isinstance(module, _LAYERS) or (matrices and not any(module.children()))


def _probe(network: Network, x: Inputs) -> Probe:
    calls: list[tuple[str, nn.Module, Any, int]] = []

    def watch(name: str, module: nn.Module) -> Any:
        def record(_: nn.Module, __: Any, result: Any) -> None:
            result = result[0] if isinstance(result, tuple) and result else result
            if isinstance(result, Tensor):
                calls.append(
                    (name, module, result, 0 if result.is_inference() else result._version)
                )

        return module.register_forward_hook(record)

    hooks = [watch(name, module) for name, module in network.module.named_modules()]
    rows = num_rows(x)
    try:
        with torch.inference_mode(False), torch.no_grad():
            output = network({}, x)
    except (PyroBNNError, torch.OutOfMemoryError):
        raise
    except (*FAILURES, KeyError) as error:
        given = ", ".join(
            f"{name} of shape (rows{''.join(f', {n}' for n in part.shape[1:])}) and {part.dtype}"
            for name, part in named_parts(x).items()
        )
        raise DataError(f"The network cannot take {given}: {error}") from error
    finally:
        for hook in hooks:
            hook.remove()
    if output.ndim == 0 or len(output) != rows:
        raise DataError(
            f"The network turned {rows} rows into an output of shape {tuple(output.shape)}; its "
            f"first axis must be the rows. A table with one column has shape (rows, 1)."
        )

    if not output.is_floating_point():
        raise IncompatibleError(
            f"The network returns {output.dtype}, but a likelihood needs real numbers that change "
            f"smoothly with the weights, such as means or logits."
        )
    activations = sum(part.numel() for part in named_parts(x).values())
    multiplications, layers, holders = 0, [], []
    for name, module, result, version in calls:
        matrices = [p for p in module.parameters(recurse=False) if p.ndim >= 2]
        if matrices or not any(module.children()):
            activations += result.numel()
        if _is_layer(module):
            layers.append((name, module, result, version))
        elif matrices:
            holders.append((name, module, result, version))
        if not isinstance(module, nn.Embedding):
            multiplications += sum(result.numel() * p[0].numel() for p in matrices)
    for layer in set(network.module.modules()) - {module for _, module, _, _ in calls}:
        if type(layer) is nn.Linear:  # its owner uses its weights without calling it
            activations += rows * layer.out_features
            multiplications += rows * layer.in_features * layer.out_features
    last_layer = head = None
    if layers := layers or holders:
        last_layer, module, result, version = layers[-1]
        once = sum(other is module for _, other, _, _ in layers) == 1
        untouched = result is output and result._version == version
        if type(module) is nn.Linear and once and untouched and not module._forward_hooks:
            head = last_layer
    return Probe(
        output=output,
        activations=max(1, activations // rows),
        multiplications=max(multiplications, activations) // rows,
        last_layer=last_layer,
        head=head,
        weights=sum(weight.numel() for weight in network.template.parameters()),
    )
