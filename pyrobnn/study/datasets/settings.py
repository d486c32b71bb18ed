"""A declared data set: where it comes from, and which of its rows play which part."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pyrobnn.data.tables.reading.table import TableOptions
from pyrobnn.errors import SettingError
from pyrobnn.settings import Count, Several, Share, Whole
from pyrobnn.study.datasets.named import BEIJING, IMAGES, PYTHON_DOCS, SINUSOID, SST2, TABLES, UCI
from pyrobnn.study.datasets.subgroups import check_subgroup

HELD_OUT = "held-out"
ROLES = ("weight", "exposure", "event", "censored")
NAMED_OOD = (HELD_OUT, PYTHON_DOCS)  # the OOD sets of a table that are not files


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
        per_class: Keep exactly this many training rows of each class, in place of `train_rows`.
        half: Train and validate on half 1 or half 2 of the training rows. The halves have the
            classes in proportion, share no row, and for images are the same in every split.
        test_rows: Keep at most this many rows of the test set and of each OOD set.
        classes: Keep only these classes, by label or, for images, by number.
        threshold: Turn a numeric target into two classes: below this, and this and up.
        subgroup: Rows to neither train nor test on: those whose `column` has one of `values`, or
            lies below `below` or above `above`.
        ood: Out-of-distribution inputs: "held-out" for the subgroup or the test rows of the
            classes left out, other named image sets, table files with the same columns, or for
            text "python-docs".
        window: Forecast each target from this many rows before it, and split by time.
        time: A table file's column of dates or numbers that orders the rows, of which the latest
            are tested on. Left out, it is a column of dates, if there is one.
        group: A table file's column that names groups of rows, so that known and new groups are
            tested apart. Left out, it is looked for.
        weight: A table file's column of relative weights for the training rows.
        exposure: Its column that a count's mean is proportional to, such as years at risk.
        event: Its column that is true for an exact target, and false for a lower bound.
        censored: Likewise, a column that is true where the target is a lower bound.
        split: "random" looks for neither, and draws the test rows at random.
        text: A table file's column of texts, which is then the only input.
        max_tokens: Cut texts to this many words; by default the longest training text's.
        image_size: Resize images to this height and width.
        normalize: Standardise each channel of images, whose pixels otherwise lie in [0, 1].
        augment: Train on random crops (4 pixels of padding) and mirror images.
    """

    source: str
    name: str = ""
    target: str | None = None
    splits: Sequence[Whole] = (0,)
    test_fraction: Share | None = None
    valid_fraction: Share | None = None
    train_rows: Several | None = None
    per_class: Count | None = None
    half: Literal[1, 2] | None = None
    test_rows: Several | None = None
    classes: Sequence[int | str] = ()
    threshold: float | None = None
    subgroup: Mapping[str, Any] | None = None
    ood: Sequence[str] = ()
    window: Count | None = None
    time: str | None = None
    group: str | None = None
    weight: str | None = None
    exposure: str | None = None
    event: str | None = None
    censored: str | None = None
    split: Literal["random"] | None = None
    text: str | None = None
    max_tokens: Count | None = None
    image_size: Several | None = None
    normalize: bool = False
    augment: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.per_class and self.train_rows:
            raise SettingError("'per_class' and 'train_rows' both size the training set; keep one.")
        if self.subgroup is not None:
            check_subgroup(self.subgroup)
        check_distinct("splits", self.splits)
        if not self.name:
            object.__setattr__(self, "name", Path(self.source).name.split(".")[0])
        self._refuse_idle_keys()
        self._check_needed_keys()
        self._check_ood()

    @property
    def is_file(self) -> bool:
        """Whether the source is a table file and no named set."""
        return self.source not in (*TABLES, *IMAGES)

    @property
    def roles(self) -> dict[str, Any]:
        """The columns that are named for one of `ROLES`."""
        return {role: name for role in ROLES if (name := getattr(self, role))}

    @property
    def has_images(self) -> bool:
        """Whether the inputs are images."""
        return self.source in IMAGES

    @property
    def has_text(self) -> bool:
        """Whether the inputs are texts."""
        return self.source == SST2 or self.text is not None

    @property
    def has_valid(self) -> bool:
        """Whether there are validation rows."""
        return self.source == SST2 or self.valid_fraction is not None

    def _refuse_idle_keys(self) -> None:
        images = ["image_size", "normalize", "augment"]
        idle = ["threshold", "subgroup"] if self.has_images else images
        if not self.is_file:
            idle += ["target", "time", "group", "split", "text", *ROLES]
            idle += [field.name for field in dataclasses.fields(TableOptions)]
            idle += [] if self.source == BEIJING else ["window"]
        if self.source in (*UCI, *IMAGES, SINUSOID, SST2):
            idle.append("test_fraction")
        if self.source == SST2:
            idle.append("valid_fraction")
        if not self.has_text:
            idle.append("max_tokens")
        if self.window or self.text:
            idle += ROLES
        if self.window:
            idle += ["classes", "per_class", "half", "threshold", "text", "group", "split"]
        for field in dataclasses.fields(self):
            if field.name in idle and getattr(self, field.name) != field.default:
                kind = "windows of " if self.window and field.name != "window" else ""
                raise SettingError(
                    f"{field.name!r} does not apply to {kind}{self.source}; remove it."
                )

    def _check_needed_keys(self) -> None:
        if self.is_file and not self.target:
            raise SettingError(f"Name the column of {self.source} to predict with 'target'.")
        if not self.window and self.source == BEIJING:
            raise SettingError(
                f"{self.source} is a time series; set 'window' to the number of past rows to "
                f"forecast from, as in window = 24."
            )
        if self.window and self.is_file and not self.time:
            raise SettingError(f"'window' needs 'time', the column that orders {self.source}.")

    def _check_ood(self) -> None:
        if self.classes and self.subgroup:
            raise SettingError("'classes' and 'subgroup' both hold rows out; give one.")
        if HELD_OUT in self.ood and not (self.classes or self.subgroup):
            raise SettingError(
                f"The OOD set {HELD_OUT!r} needs 'classes', the ones to train on, or a 'subgroup'."
            )
        for name in set(self.ood) - {HELD_OUT}:
            if name == PYTHON_DOCS and not self.has_text:
                raise SettingError(f"The OOD set {name!r} is text, and {self.source} is not.")
            if self.source == BEIJING:
                raise SettingError(f"{BEIJING} has one OOD set, a 'subgroup' as {HELD_OUT!r}.")
            if (name in IMAGES) != self.has_images or name in TABLES:
                allowed = f"one of {', '.join(IMAGES)}" if self.has_images else "a table file"
                raise SettingError(f"An OOD set must be {HELD_OUT!r} or {allowed}, not {name!r}.")


def check_distinct(name: str, values: Sequence[int]) -> None:
    """Raise unless `values` lists one or more numbers, all different."""
    if not values or len(set(values)) < len(values):
        raise SettingError(f"{name} must list different numbers, such as [0, 1, 2]; got {values}.")
