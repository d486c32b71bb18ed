"""A network's inputs: one tensor, a tuple (positional) or a dict (keywords), rows first."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pyrobnn.errors import DataError

Inputs: TypeAlias = Tensor | tuple[Tensor, ...] | dict[str, Tensor]


def as_tensor(value: Any, name: str) -> Tensor:
    """Convert an array, a frame or nested lists to a tensor. `name` is for error messages."""
    if not isinstance(value, Tensor):
        try:
            array = np.asarray(value)
            if array.dtype == object:
                array = array.astype(np.float64)
            value = torch.from_numpy(np.array(array, order="C"))
        except (TypeError, ValueError) as error:
            raise DataError(
                f"{name} must hold numbers in a regular array; encode text and categories "
                f"as numbers first ({error})."
            ) from None
    if value.ndim == 0 or value.is_complex():
        raise DataError(f"{name} must be real, with rows along its first axis; got {value!r}.")
    return value


def as_inputs(x: Any) -> Inputs:
    """Convert `x` to tensors, and check that its parts agree on the number of rows."""
    inputs: Inputs
    if isinstance(x, Mapping):
        inputs = {key: as_tensor(part, f"x[{key!r}]") for key, part in x.items()}
    elif isinstance(x, tuple):
        inputs = tuple(as_tensor(part, f"x[{index}]") for index, part in enumerate(x))
    else:
        inputs = as_tensor(x, "x")
    sizes = {name: len(part) for name, part in named_parts(inputs).items()}
    if len(set(sizes.values())) != 1:
        raise DataError(f"The parts of x must have one number of rows; they have {sizes}.")
    return inputs


def named_parts(x: Inputs) -> dict[str, Tensor]:
    """Return the tensors of `x` under the names that messages use."""
    if isinstance(x, Tensor):
        return {"x": x}
    pairs = x.items() if isinstance(x, dict) else enumerate(x)
    return {f"x[{key!r}]": part for key, part in pairs}


def map_inputs(function: Callable[[Tensor], Tensor], x: Inputs) -> Inputs:
    """Apply `function` to every tensor of `x`."""
    if isinstance(x, Tensor):
        return function(x)
    if isinstance(x, tuple):
        return tuple(function(part) for part in x)
    return {key: function(part) for key, part in x.items()}


def num_rows(x: Inputs) -> int:
    """Return the length of the first axis."""
    return len(x if isinstance(x, Tensor) else next(iter(named_parts(x).values())))


def wants_graph(x: Inputs) -> bool:
    """Tell whether results for `x` should be differentiable in it."""
    return torch.is_grad_enabled() and any(p.requires_grad for p in named_parts(x).values())


def take(x: Inputs, rows: int | slice | Tensor) -> Inputs:
    """Select rows from every tensor of `x`."""
    return map_inputs(lambda part: part[rows], x)


def in_batches(x: Inputs, size: int) -> list[Inputs]:
    """Cut `x` into views of `size` rows; the last may be shorter."""
    return [take(x, slice(at, at + size)) for at in range(0, num_rows(x), size)]


def concatenate(batches: Sequence[Any]) -> Inputs:
    """Join batches of inputs along their rows."""
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.cat(list(batches))
    if isinstance(first, tuple):
        return tuple(torch.cat(parts) for parts in zip(*batches, strict=True))
    return {key: torch.cat([batch[key] for batch in batches]) for key in first}


def place(part: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Move a tensor to `device`; floats take `dtype`, and integers stay as they are."""
    copy = part.is_inference()  # such a tensor could not enter autograd
    return part.to(device, dtype if part.is_floating_point() else part.dtype, copy=copy)


def check_finite(parts: Mapping[str, Tensor], first_row: int = 0) -> None:
    """Raise `DataError` naming the first row, counted from `first_row`, with NaN or infinity."""
    for name, part in parts.items():
        if part.is_floating_point() and not part.sum().isfinite():
            bad = (~part.isfinite()).nonzero()
            if len(bad):
                row, *position = bad[0].tolist()
                value = part[tuple(bad[0])].item()
                at = f", column {position[0]}" if len(position) == 1 else ""
                raise DataError(
                    f"{name} has {'NaN' if value != value else value} in row {first_row + row}{at} "
                    f"(counting from 0). Drop or fill such rows first."
                )
