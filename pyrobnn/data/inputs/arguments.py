"""A network's inputs: one tensor, a tuple (positional) or a dict (keywords), rows first.

Or else a `Collated` batch, whose tensors need not have the rows first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyrobnn.data.inputs.collated import Collated, map_tensors
from pyrobnn.data.inputs.containers import as_tensor, is_masked
from pyrobnn.errors import DataError

Inputs: TypeAlias = Tensor | tuple[Tensor, ...] | dict[str, Tensor] | Collated


def as_inputs(x: Any) -> Inputs:
    """Convert `x` to tensors, and check that its parts agree on the number of rows."""
    inputs: Inputs
    if isinstance(x, Collated):
        return x
    if isinstance(x, Mapping):
        inputs = {key: _as_input(part, f"x[{key!r}]") for key, part in x.items()}
    elif isinstance(x, tuple):
        inputs = tuple(_as_input(part, f"x[{index}]") for index, part in enumerate(x))
    else:
        inputs = _as_input(x, "x")
    sizes = {name: len(part) for name, part in named_parts(inputs).items()}
    if len(set(sizes.values())) != 1:
        raise DataError(
            f"The parts of x must have one number of rows; they have {sizes}. Give graphs and "
            f"other ragged batches as a DataLoader with a collate_fn."
        )
    return inputs


def _as_input(value: Any, name: str) -> Tensor:
    if is_masked(value):
        raise DataError(f"{name} has masked entries. Drop or fill them first.")
    return as_tensor(value, name)


def named_parts(x: Inputs) -> dict[str, Tensor]:
    """Return the tensors of `x` under the names that messages use."""
    if isinstance(x, Tensor):
        return {"x": x}
    if isinstance(x, Collated):
        return {f"tensor {at} of x": part for at, part in enumerate(x.tensors())}
    pairs = x.items() if isinstance(x, dict) else enumerate(x)
    return {f"x[{key!r}]": part for key, part in pairs}


def map_inputs(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    """Apply `function` to every tensor of `x`. To select rows, use `take`."""
    if isinstance(x, Tensor):
        return function(x)
    if isinstance(x, Collated):
        return x.map(function)
    if isinstance(x, tuple):
        return tuple(function(part) for part in x)
    return {key: function(part) for key, part in x.items()}


def call_with(function: Callable[..., Any], x: Inputs) -> Any:
    """Call a network with copies of `x` as its arguments, since a first layer may work in place."""
    if isinstance(x, Tensor):
        return function(x.clone())
    copies = map_tensors(torch.clone, x.arguments if isinstance(x, Collated) else x)
    return function(*copies) if isinstance(copies, tuple) else function(**copies)


def num_rows(x: Inputs) -> int:
    """Return the length of the first axis."""
    if isinstance(x, Collated):
        return len(x)
    first = x if isinstance(x, Tensor) else next(iter(named_parts(x).values()))
    return first.shape[0]  # under torch.export, `len` would fix the number


def wants_graph(x: Inputs) -> bool:
    """Tell whether results for `x` should be differentiable in it."""
    return torch.is_grad_enabled() and any(p.requires_grad for p in named_parts(x).values())


def take(x: Inputs, rows: int | slice | Tensor) -> Inputs:
    """Select rows from every tensor of `x`."""
    return x[rows] if isinstance(x, Collated) else map_inputs(lambda part: part[rows], x)


def hashable(x: Inputs) -> Inputs:
    """Return tensors with the rows first, in which each row stands for that of `x` alone."""
    return x.hashes() if isinstance(x, Collated) else x


def in_batches(x: Inputs, size: int) -> list[Inputs]:
    """Cut `x` into views of `size` rows; the last may be shorter."""
    return [take(x, slice(at, at + size)) for at in range(0, num_rows(x), size)]


def concatenate(batches: Sequence[Any]) -> Inputs:
    """Join batches of inputs along their rows."""
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.cat(list(batches))
    if isinstance(first, Collated):
        return Collated.concatenate(batches)
    if isinstance(first, tuple):
        return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))
    return {key: torch.cat([batch[key] for batch in batches]) for key in first}


def cast_floats(part: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move a tensor to `device`; floats take `dtype`, and integers stay as they are."""
    copy = part.is_inference()  # such a tensor could not enter autograd
    return part.to(device, dtype if part.is_floating_point() else part.dtype, copy=copy)


def check_finite(
    parts: Mapping[str, Tensor], first_row: int = 0, remedy: str = "Drop or fill such rows first."
) -> None:
    """Raise `DataError` naming the first row, counted from `first_row`, with NaN or infinity."""
    for name, part in parts.items():
        if part.is_floating_point() and not math.isfinite(part.sum()):
            bad = (~part.isfinite()).nonzero()
            if len(bad):
                row, *position = bad[0].tolist()
                value = part[tuple(bad[0])].item()
                at = f", column {position[0]}" if len(position) == 1 else ""
                raise DataError(
                    f"{name} has {'NaN' if value != value else value} in row {first_row + row}{at} "
                    f"(counting from 0). {remedy}"
                )
