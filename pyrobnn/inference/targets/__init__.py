"""Targets: a model and its data as a density over one flat vector."""

from pyrobnn.inference.targets.base import Gradients, Target
from pyrobnn.inference.targets.direct import DirectTarget
from pyrobnn.inference.targets.traced import TracedTarget

__all__ = ["DirectTarget", "Gradients", "Target", "TracedTarget"]
