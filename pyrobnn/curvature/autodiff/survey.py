"""A trial run on five rows, which finds out how a network uses its blocks and its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pyrobnn.curvature.autodiff.calls import Call, Recorder
from pyrobnn.curvature.autodiff.function import BlockFunction, gradients, pull_back
from pyrobnn.curvature.autodiff.layers import RowAxis
from pyrobnn.data.inputs.arguments import Inputs, named_parts, num_rows, take
from pyrobnn.data.inputs.collated import Collated
from pyrobnn.errors import IncompatibleError
from pyrobnn.network import Block
from pyrobnn.network.derivatives import choose_path, jittered

TRIAL_ROWS = 5
_SELECTIONS = {"sort", "argsort", "topk", "nonzero", "argwhere", "masked_select", "unique"}


@dataclass(frozen=True)
class Survey:
    """What the trial run showed.

    Attributes:
        rows: How many different rows it had.
        watched: The blocks whose every use is a stock operation with a known row axis. The
            others are differentiated row by row.
        factored: The watched blocks that have Kronecker factors.
        axes: For each call on a watched block, in order, its blocks and its row axis.
        head: Whether the only block is a linear layer whose output is the network's.
        selects: Whether the network sorts or picks entries by their values. Rows may then land
            anywhere in another batch, so each must be run alone.
        forward_mode: Whether forward-mode derivatives agree with backward ones.
        outputs: The number of outputs of a row.
        inputs: The number of inputs of a row.
        activations: The numbers that a row's forward pass creates.
        patches: The numbers in a row's layer inputs and patches.
        grads: The numbers that one cotangent of a row leaves at the blocks.
    """

    rows: int
    watched: tuple[Block, ...]
    factored: frozenset[Block]
    axes: tuple[tuple[list[Block], RowAxis], ...]
    head: bool
    selects: bool
    forward_mode: bool
    outputs: int
    inputs: int
    activations: int
    patches: int
    grads: int


def survey(function: BlockFunction, x: Inputs) -> Survey:
    """Run `function` forwards and backwards on a few rows of `x`.

    Raises:
        IncompatibleError: If a row's output depends on the other rows, or on chance.
    """
    blocks, rows, network = function.layout.blocks, num_rows(x), function.network
    with function.running(grad=True):
        # Spread over the batch and out of order, in case the data are sorted.
        x = take(x, torch.tensor([3, 0, 4, 1, 2]) * rows // TRIAL_ROWS)
        choose_path(network, take(x, slice(2)), function.layout.shapes)
        function.maps_rows &= not network.findings.general
        readable = _readable(function, take(x, slice(2)))
        leaves = function.leaves(blocks)
        with _Meter() as meter, Recorder(readable, leaves) as recorder:
            output = function(leaves, x)
        calls = recorder.calls
        noise = _noise(output)
        scales = 2.0 ** torch.arange(TRIAL_ROWS).to(output)
        edges = [call.edge for call in calls]
        plain = pull_back(output, [*edges, *leaves.values()], noise)
        scaled = pull_back(output, edges, (noise.movedim(0, -1) * scales).movedim(-1, 0))
    reached = {name for name, g in zip(leaves, plain[len(calls) :], strict=True) if g is not None}
    unwatched = {b for b in blocks if reached & b.shapes.keys() or b not in readable}
    axes = [_row_axis(*trial, scales) for trial in zip(calls, plain, scaled, strict=False)]
    # Graphs of one size look like a regular array, and others may fill a batch to the same length.
    meter.selects |= isinstance(x, Collated)
    if not meter.selects:
        unwatched |= {b for c, a in zip(calls, axes, strict=True) if a is None for b in c.blocks}
    _check_rows_apart(function, x, output.detach())
    kept = [
        ([block for block in call.blocks if block not in unwatched], axis)
        for call, axis in zip(calls, axes, strict=True)
    ]
    watched = tuple(block for block in blocks if block not in unwatched)
    factored = frozenset(block for block in watched if _has_factors(block, calls))
    head = len(blocks) == len(factored) == 1 and recorder.ends_in_linear(output)
    patches = sum(_patch_count(call) for call in calls)
    dense = sum(block.size for block in blocks if block in unwatched or _is_mixed(block, calls))
    return Survey(
        rows=min(rows, TRIAL_ROWS),
        watched=watched,
        factored=factored,
        axes=tuple((used, axis) for used, axis in kept if used and axis is not None),
        head=head,
        selects=meter.selects and not head,
        forward_mode=meter.forward_mode and not network.findings.general,
        outputs=output[0].numel(),
        inputs=row_size(x),
        activations=meter.created // TRIAL_ROWS,
        patches=patches // TRIAL_ROWS,
        grads=sum(call.shape.numel() for call in calls) // TRIAL_ROWS + dense,
    )


def row_size(x: Inputs) -> int:
    """Return the number of inputs in one row."""
    return sum(math.prod(part.shape[1:]) for part in named_parts(x).values())


def position_shape(call: Call) -> torch.Size:
    """Return the lengths of the axes of a call's output, less its features."""
    return call.features_first(torch.empty(call.shape, device="meta")).shape[1:]


class _Meter(TorchFunctionMode):
    """Counts the numbers that a forward pass creates, and notes operations that need care."""

    def __init__(self) -> None:
        super().__init__()
        self.created, self.selects, self.forward_mode = 0, False, True

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        self.selects |= name in _SELECTIONS or (name == "where" and len(args) + len(kwargs) == 1)
        if name == "__getitem__":
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            self.selects |= any(isinstance(i, Tensor) and i.dtype == torch.bool for i in index)
        # Forward mode sees through no_grad, and moves an embedding's padding row.
        padded = func is F.embedding and kwargs.get("padding_idx") is not None
        self.forward_mode &= torch.is_grad_enabled() and not padded
        if name not in ("clone", "detach", "requires_grad_"):
            for part in result if isinstance(result, tuple) else (result,):
                if (
                    isinstance(part, Tensor)
                    and not part._is_view()
                    and part.layout == torch.strided
                ):
                    self.created += part.numel()
        if func is F.multi_head_attention_forward:  # its projections and scores are hidden
            query, key, heads = args[0], args[1], args[4]
            self.created += 6 * query.numel() + 3 * heads * query[..., 0].numel() * len(key)
        return result


def _readable(function: BlockFunction, x: Inputs) -> list[Block]:
    """List the blocks whose gradient, read off their watched calls, is autograd's own.

    It is not where the network differentiates through a call, for one. This runs once a network.
    """
    network, blocks = function.network, function.layout.blocks
    known: dict[Block, bool] = network.findings.passed.setdefault("readable", {})
    if new := [block for block in blocks if block not in known and not network.findings.general]:
        names = [name for block in new for name in block.shapes]
        leaves = {name: w.requires_grad_() for name, w in jittered(network, names).items()}
        output = function(leaves, x)
        noise = _noise(output)
        expected = gradients(output, leaves, noise)
        try:
            read = _read_gradients(function, new, leaves, x, noise)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:
            read = {name: torch.full_like(leaf, torch.inf) for name, leaf in leaves.items()}
        size = max(float(gradient.norm()) for gradient in expected.values())
        for block in new:
            errors = (
                (read[n] - expected[n]).norm() - 1e-3 * expected[n].norm() for n in block.shapes
            )
            known[block] = not any(error > 1e-5 * size for error in errors)
    return [block for block in blocks if not network.findings.general and known[block]]


def _read_gradients(
    function: BlockFunction,
    blocks: Sequence[Block],
    leaves: dict[str, Tensor],
    x: Inputs,
    cotangent: Tensor,
) -> dict[str, Tensor]:
    """Add up what each watched call gives its blocks, and what reaches them in other ways."""
    with Recorder(blocks, leaves) as recorder:
        output = function(leaves, x)
    total = gradients(output, leaves, cotangent)
    at_calls = pull_back(output, [call.edge for call in recorder.calls], cotangent)
    for call, slope in zip(recorder.calls, at_calls, strict=True):
        names = dict(
            zip(("weight", "bias"), call.weight.shapes if call.weight else (), strict=False)
        )
        names |= {"bias": call.bias.weight} if call.bias else {}
        parameters = {key: leaves[name] for key, name in names.items()}
        if slope is not None:
            result = call.function(**call.arguments | parameters)
            for key, gradient in gradients(result, parameters, slope).items():
                total[names[key]] = total[names[key]] + gradient
    return total


def _noise(output: Tensor) -> Tensor:
    return torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)


def _row_axis(
    call: Call, plain: Tensor | None, scaled: Tensor | None, scales: Tensor
) -> RowAxis | None:
    """Find the axis along which scaling a row's cotangent scales the call's gradient."""
    positions = position_shape(call)
    options = [
        RowAxis(axis, part)
        for axis in range(len(positions))
        for part in ("whole", "outer", "inner")
    ]
    options = [option for option in options if option.fits(positions, TRIAL_ROWS)]
    if plain is not None and scaled is not None:
        plain, scaled = call.features_first(plain), call.features_first(scaled)
        tolerance = torch.finfo(plain.dtype).eps ** 0.5 * scaled.norm()

        def error(option: RowAxis) -> Tensor:
            before, after = (option.rows_first(g, 1, TRIAL_ROWS) for g in (plain, scaled))
            return (before.movedim(1, -1) * scales - after.movedim(1, -1)).norm()

        options = [option for option in options if error(option) <= tolerance]
    return options[0] if len(options) == 1 else None


def _check_rows_apart(function: BlockFunction, x: Inputs, output: Tensor) -> None:
    with function.running(grad=False):
        fewer = function({}, take(x, slice(2)))
    tolerance = (0.1 if function.network.is_coarse else 0.01) * output.norm()
    if fewer.shape != output[:2].shape or (fewer - output[:2]).norm() > tolerance:
        raise IncompatibleError(
            "A row's output changes with the other rows of its batch, or from call to call, so "
            "it has no curvature of its own. Look for a norm layer without running statistics, "
            "or for dropout that stays on in eval mode."
        )


def _kinds(block: Block, calls: Sequence[Call]) -> set[str]:
    return {
        call.kind if block is call.weight and call.arguments.get("groups", 1) == 1 else "dense"
        for call in calls
        if block in call.blocks
    }


def _has_factors(block: Block, calls: Sequence[Call]) -> bool:
    return _kinds(block, calls) in ({"linear"}, {"conv"}, {"embedding"})


def _is_mixed(block: Block, calls: Sequence[Call]) -> bool:
    return bool(_kinds(block, calls)) and not _has_factors(block, calls)


def _patch_count(call: Call) -> int:
    if call.kind != "conv":
        return call.arguments["input"].numel()
    columns = call.arguments["weight"][0].numel() * call.arguments.get("groups", 1)
    return columns * position_shape(call).numel()
