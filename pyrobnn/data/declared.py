"""A declared data set: where it comes from, and which of its rows play which part."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pyrobnn.data.named import IMAGES, TABLES, UCI
from pyrobnn.data.tables import TableOptions
from pyrobnn.errors import SettingError
from pyrobnn.settings import check_count, check_fields, check_positive

HELD_OUT = "held-out"


@dataclass(frozen=True, kw_only=True)
class Data(TableOptions):
    """One `[[data]]` table of a study. A table file also takes the keys of `TableOptions`.

    Attributes:
        source: A named set, or the path of a table file.
        name: What results call it; by default the set's name or the file's stem.
        target: A table file's target column.
        splits: Each gives a run. UCI sets use their standard split of that number. Elsewhere it
            seeds the choice of rows, and image sets keep their own test images.
        test_fraction: The share of a table to test on, if it has no standard splits; 0.2 if unset.
        valid_fraction: The share of the training rows set aside for validation.
        train_rows: Keep at most this many training rows, after the validation rows are cut.
        test_rows: Keep at most this many rows of the test set and of each OOD set.
        classes: Keep only these classes, by label or, for images, by number.
        ood: Out-of-distribution inputs: "held-out" for the test rows of the classes left out,
            other named image sets, or table files with the same columns.
        image_size: Resize images to this height and width.
        normalize: Standardise each channel of images, whose pixels otherwise lie in [0, 1].
        augment: Train on random crops (4 pixels of padding) and mirror images.
    """

    source: str
    name: str = ""
    target: str | None = None
    splits: Sequence[int] = (0,)
    test_fraction: float | None = None
    valid_fraction: float | None = None
    train_rows: int | None = None
    test_rows: int | None = None
    classes: Sequence[int | str] = ()
    ood: Sequence[str] = ()
    image_size: int | None = None
    normalize: bool = False
    augment: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, check_count, "train_rows", "test_rows", "image_size", minimum=2)
        for name in ("test_fraction", "valid_fraction"):
            if (fraction := getattr(self, name)) is not None:
                check_positive(name, fraction)
                if fraction >= 1:
                    raise SettingError(f"{name} must be below 1, as in 0.2, not {fraction!r}.")
        check_distinct_counts("splits", self.splits)
        if not self.name:
            object.__setattr__(self, "name", Path(self.source).name.split(".")[0])
        self._check_combination()

    @property
    def is_file(self) -> bool:
        """Whether the source is a table file and no named set."""
        return self.source not in (*TABLES, *IMAGES)

    @property
    def has_images(self) -> bool:
        """Whether the inputs are images."""
        return self.source in IMAGES

    def _check_combination(self) -> None:
        idle = [] if self.has_images else ["image_size", "normalize", "augment"]
        if not self.is_file:
            idle += ["target", *(field.name for field in dataclasses.fields(TableOptions))]
        if self.source in (*UCI, *IMAGES):
            idle.append("test_fraction")
        for field in dataclasses.fields(self):
            if field.name in idle and getattr(self, field.name) != field.default:
                raise SettingError(f"{field.name!r} does not apply to {self.source}; remove it.")
        if self.is_file and not self.target:
            raise SettingError(f"Name the column of {self.source} to predict with 'target'.")
        if HELD_OUT in self.ood and not self.classes:
            raise SettingError(f"The OOD set {HELD_OUT!r} needs 'classes', the ones to train on.")
        for name in set(self.ood) - {HELD_OUT}:
            if (name in IMAGES) != self.has_images or name in TABLES:
                allowed = f"one of {', '.join(IMAGES)}" if self.has_images else "a table file"
                raise SettingError(f"An OOD set must be {HELD_OUT!r} or {allowed}, not {name!r}.")


def check_distinct_counts(name: str, values: Sequence[int]) -> None:
    """Raise unless `values` lists one or more different whole numbers, none negative."""
    for value in values:
        check_count(f"Each of {name}", value, minimum=0)
    if not values or len(set(values)) < len(values):
        raise SettingError(f"{name} must list different numbers, such as [0, 1, 2]; got {values}.")
