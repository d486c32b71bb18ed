"""What a prior must do."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from pyrobnn.models.sites import Site
from pyrobnn.network import Block
from pyrobnn.settings import declare


class Prior(ABC):
    """A distribution over the parameters of a block. Subclasses are frozen dataclasses.

    A prior declares sites, assembles weights from them, initialises them from weights, and
    states its structure. The defaults suit a prior whose sites are the parameters themselves.

    Attributes:
        merges: Whether stored draws hold the assembled parameters in place of the sites.
    """

    merges: ClassVar[bool] = False

    def resolve(self, block: Block, weights: Mapping[str, Tensor], named: bool) -> "Prior":
        """Settle what depends on the network's weights, or on a pattern naming the block."""
        return self

    def for_trained(self) -> "Prior":
        """Return the prior for a fit whose start is trained, which `initialize` must then keep."""
        return self

    @abstractmethod
    def sites(self, block: Block, like: Tensor) -> list[Site]:
        """Declare the block's sites, in the dtype and on the device of `like`."""

    def assemble(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Compute the block's parameters from its sites' values, keeping any leading axes."""
        return {name: values[name] for name in block.shapes}

    def factored(self, block: Block, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Like `assemble`, but a weight may come as two factors, which a `Network` also takes."""
        return self.assemble(block, values)

    def initialize(self, block: Block, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return values of the sites that assemble to the block's parameters in `weights`."""
        return {name: weights[name] for name in block.shapes}

    def gaussian_scale(self, block: Block) -> float | None:
        """Return s if the parameters are independent N(0, s²), which Laplace needs, else `None`."""
        return None

    def describe(self, block: Block) -> str:
        """Say what this block gets, for `print(model)`."""
        arguments = declare(self)
        return f"{arguments.pop('type')}({', '.join(f'{k}={v}' for k, v in arguments.items())})"

    def describe_bias(self, block: Block) -> str:
        """Likewise, for the block's bias."""
        return self.describe(block)
