"""A declared data set, cut into training, validation and test rows."""

from pathlib import Path

from pyrobnn.study.datasets import named
from pyrobnn.study.datasets.images import split_images
from pyrobnn.study.datasets.series import split_series
from pyrobnn.study.datasets.settings import Data
from pyrobnn.study.datasets.split import Split
from pyrobnn.study.datasets.tables import read_source, split_table


def load_split(data: Data, split: int, folder: Path | None = None, *, test: bool = True) -> Split:
    """Load `data` and cut its split number `split`. Without `test`, a table keeps every row."""
    folder = named.data_folder(folder)
    if data.has_images:
        return split_images(data, split, folder)
    table, apart = read_source(data, data.source, folder)
    if data.window:
        return split_series(table, apart, data, split)
    return split_table(table, apart, data, split, folder, test)
