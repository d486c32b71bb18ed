"""The data sets that a study declares: named ones, their splits and their shifts."""

from pyrobnn.study.datasets.loading import load_split
from pyrobnn.study.datasets.settings import Data
from pyrobnn.study.datasets.split import Pair, Split

__all__ = ["Data", "Pair", "Split", "load_split"]
