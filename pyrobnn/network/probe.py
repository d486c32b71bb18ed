"""What one forward pass tells about a network: its cost and which layer runs last."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyrobnn.data.inputs import Inputs, named_parts, num_rows
from pyrobnn.errors import DataError, PyroBNNError
from pyrobnn.network.functional import Network

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)
_ACTIVATION_BUDGET = 2**22  # numbers per forward pass; larger batches only fall out of the cache


@dataclass(frozen=True)
class Probe:
    """The findings of `probe`. Sizes are per row.

    Attributes:
        output: The output on the probed rows.
        activations: How many numbers the layers produce.
        multiplications: Roughly how many multiplications they do.
        last_layer: The last layer with a weight matrix to run.
        head: That module's name if it is a plain `Linear` that runs once and whose result is the
            network's output, so that the network is `head(features(x))`.
    """

    output: Tensor
    activations: int
    multiplications: int
    last_layer: str | None
    head: str | None

    @property
    def batch_size(self) -> int:
        """How many rows to put through the network at once when the choice is free."""
        budget = _ACTIVATION_BUDGET * (32 if self.output.is_cuda else 1)
        return max(8, min(budget // self.activations, 8192))


def probe(network: Network, x: Inputs) -> Probe:
    """Run a few rows through the network, raising `DataError` if it cannot take them."""
    calls: list[tuple[str, nn.Module, Any, int]] = []

    def watch(name: str, module: nn.Module) -> Any:
        def record(_: nn.Module, __: Any, result: Any) -> None:
            result = result[0] if isinstance(result, tuple) and result else result
            if isinstance(result, Tensor):
                calls.append((name, module, result, result._version))

        return module.register_forward_hook(record)

    hooks = [watch(name, module) for name, module in network.module.named_modules()]
    rows = num_rows(x)
    try:
        with torch.inference_mode(False), torch.no_grad():
            output = network({}, x)
    except (PyroBNNError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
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

    activations = sum(part.numel() for part in named_parts(x).values())
    multiplications, layers, holders = 0, [], []
    for name, module, result, version in calls:
        matrices = [p for p in module.parameters(recurse=False) if p.ndim >= 2]
        if matrices or not any(module.children()):
            activations += result.numel()
        # A container's hook fires after its children's, whenever it used a matrix of its own.
        if isinstance(module, _LAYERS) or (matrices and not any(module.children())):
            layers.append((name, module, result, version))
        elif matrices:
            holders.append((name, module, result, version))
        if not isinstance(module, nn.Embedding):
            multiplications += sum(result.numel() * p[0].numel() for p in matrices)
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
    )
