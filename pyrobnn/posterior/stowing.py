"""Tensors inside a saved posterior's header, such as a learned prior's, which JSON cannot hold."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

_MARK = "__tensor__"


def stow(header: Any) -> tuple[Any, dict[str, Tensor]]:
    """Replace each tensor by a name; return the plain header and the tensors, each just once."""
    found: dict[int, tuple[str, Tensor]] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {_MARK: found.setdefault(id(value), (f"header/{len(found)}", value))[0]}
        if isinstance(value, Mapping):
            return {key: visit(item) for key, item in value.items()}
        return [visit(item) for item in value] if isinstance(value, list | tuple) else value

    return visit(header), dict(found.values())


def unstow(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Put the tensors back into a header that `stow` made plain."""
    if isinstance(value, Mapping):
        if _MARK in value:
            return tensors[value[_MARK]]
        return {key: unstow(item, tensors) for key, item in value.items()}
    return [unstow(item, tensors) for item in value] if isinstance(value, list) else value
