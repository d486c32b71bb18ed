"""A user's `nn.Module` as a pure function of its weights, and the views that others take of it."""

from pyrobnn.network.blocks import Block, find_blocks
from pyrobnn.network.frn import FRN
from pyrobnn.network.functional import Network
from pyrobnn.network.layout import Layout

__all__ = ["FRN", "Block", "Layout", "Network", "find_blocks"]
