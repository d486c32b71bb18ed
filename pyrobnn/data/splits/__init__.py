"""A declared data set, cut into training, validation and test rows."""

from pathlib import Path

from pyrobnn.data import named
from pyrobnn.data.declared import Data
from pyrobnn.data.splits.images import split_images
from pyrobnn.data.splits.series import split_series
from pyrobnn.data.splits.split import Pair, Split
from pyrobnn.data.splits.table import read_source, split_table

__all__ = ["Pair", "Split", "load_split"]


def load_split(data: Data, split: int, folder: Path | None = None, *, test: bool = True) -> Split:
    """Load `data` and cut its split number `split`. Without `test`, a table keeps every row."""
    folder = named.data_folder(folder)
    if data.has_images:
        return split_images(data, split, folder)
    table, apart = read_source(data, data.source, folder)
    if data.window:
        return split_series(table, apart, data, split)
    return split_table(table, apart, data, split, folder, test)
