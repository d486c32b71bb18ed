"""What lets a saved posterior rebuild a built-in network by name."""

from typing import Any

from torch import nn

from pyrobnn.settings import Count, check


class BuiltIn(nn.Module):
    """A network that keeps its arguments: `sizes`, which are checked, and any `options`."""

    def __init__(self, sizes: dict[str, int], **options: Any) -> None:
        super().__init__()
        for name, size in sizes.items():
            check(name, size, Count)
        self._arguments = {name: int(size) for name, size in sizes.items()} | options

    def declaration(self) -> dict[str, Any]:
        """Return the class name and arguments that rebuild this architecture."""
        return {"type": type(self).__name__, **self._arguments}
