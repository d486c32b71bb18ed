"""The parts of a data set, once it is cut."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.study.datasets.shifts import crop_and_flip, rotate

Pair = tuple[Any, Any]  # (DataFrame, Series) as the table has them, or (images, labels)


@dataclass(frozen=True, kw_only=True)
class Split:
    """The parts of a data set, in the forms that `fit` and the diagnostics take.

    Attributes:
        ood: Out-of-distribution inputs by name.
        sizes: Values for the size arguments of built-in networks, such as `in_features`.
        preprocessing: A table's encoding, learned from the training rows; None for images.
        normalization: The shift and scale, each (C, 1, 1), that images in [0, 1] went through.
        notes: Sentences on how the data was read.
        baselines: Scores on the test rows that need no model, such as "persistence_rmse".
        test_cells: The test rows as a table file has them, with all their columns.
    """

    train: Pair
    valid: Pair | None
    test: Pair
    ood: dict[str, Any]
    task: str
    sizes: dict[str, int]
    preprocessing: Preprocessing | None = None
    normalization: tuple[Tensor | float, Tensor | float] = (0.0, 1.0)
    notes: tuple[str, ...] = ()
    baselines: dict[str, float] = field(default_factory=dict)
    test_cells: Any = None

    def rotated(self, degrees: float) -> Pair:
        """Return the test rows with their images rotated."""
        if degrees == 0:
            return self.test
        return self._on_pixels(lambda x: rotate(x, degrees), self.test[0]), self.test[1]

    def augmented(self, batch_size: int) -> DataLoader:
        """Return a shuffling loader of training images, cropped and mirrored afresh each time."""

        def collate(rows: list[Pair]) -> Pair:
            x, y = default_collate(rows)
            return self._on_pixels(crop_and_flip, x), y

        return DataLoader(TensorDataset(*self.train), batch_size, shuffle=True, collate_fn=collate)

    def _on_pixels(self, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Apply `change` to the original pixels, so that what it pads with is black."""
        shift, scale = self.normalization
        return (change(x * scale + shift) - shift) / scale
