"""A declared data set, cut into training, validation and test rows."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset, default_collate

from pyrobnn.data import named, subgroups, windows, words
from pyrobnn.data.columns import Column, find_column, label, listing, loose
from pyrobnn.data.declared import HELD_OUT, Data
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.data.shifts import crop_and_flip, rotate
from pyrobnn.data.tables import Table, read_inputs, read_table
from pyrobnn.errors import DataError
from pyrobnn.seeds import derive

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


def load_split(data: Data, split: int, folder: Path | None = None, *, test: bool = True) -> Split:
    """Load `data` and cut its split number `split`. Without `test`, a table keeps every row."""
    folder = named.data_folder(folder)
    if data.has_images:
        return _split_images(data, split, folder)
    table, apart = _read(data, data.source, folder)
    if data.window:
        return _split_series(table, apart, data, split)
    return _split_table(table, apart, data, split, folder, test)


def _read(data: Data, source: str, folder: Path | None) -> tuple[Table, np.ndarray]:
    """Return the table with the inputs and target that `data` asks for, and its subgroup."""
    if data.is_file:
        # The subgroup's column is read even if it is to be ignored as an input.
        marker = loose(data.subgroup["column"]) if data.subgroup else None
        unused = [name for name in data.ignore if loose(name) == marker]
        options = dataclasses.replace(
            data,
            ignore=[name for name in data.ignore if name not in unused],
            category=[*data.category, *([data.text] if data.text else [])],
        )
        table = read_table(Path(source), data.target, options)
    else:
        table = named.named_table(source, folder)
        unused = ["season"] if source == named.BEIJING else []
    x, y, task = table.x, table.y, table.task
    subgroup = data.subgroup if source == data.source else None
    apart = subgroups.members(subgroup, pd.concat([x, y], axis=1))
    x = x.drop(columns=[find_column(name, x.columns) for name in unused])
    if data.text:
        x = x[[find_column(data.text, x.columns)]]
    notes = table.notes
    if data.threshold is not None:
        if y.dtype.kind not in "fiu":
            raise DataError(f"'threshold' needs a numeric target, but {y.name!r} holds classes.")
        # The lower class sorts first, so the upper one is the positive class.
        names = {False: f"< {data.threshold:g}", True: f">= {data.threshold:g}"}
        y, task = (y >= data.threshold).map(names), "classification"
        notes = (*notes, f"'threshold' then cuts {y.name!r} into two classes.")
    return Table(x, y, task, notes), apart


def _split_table(
    table: Table, apart: np.ndarray, data: Data, split: int, folder: Path | None, test: bool
) -> Split:
    classify = table.task == "classification"
    if (data.classes or data.per_class) and not classify:
        key = "classes" if data.classes else "per_class"
        raise DataError(f"{key!r} needs a classification task, but {data.name} is regression.")
    labels = table.y.map(label).to_numpy(str) if classify else np.zeros(len(table.y))
    rows = np.flatnonzero(~apart)
    if data.source in (named.SINUSOID, named.SST2):
        given = named.own_parts(table)
    else:
        if data.source in named.UCI:
            test_rows = named.standard_test_rows(data.source, split, len(labels), folder)
        else:
            count = max(2, round((data.test_fraction or 0.2) * len(rows))) if test else 0
            test_rows = _sample(rows, labels, count, split, "test", spare=True)
        given = {"train": np.setdiff1d(rows, test_rows), "test": test_rows}
    given = {part: chosen[~apart[chosen]] for part, chosen in given.items()}
    parts = given | _parts(data, split, labels, given["train"], given["test"])
    if data.subgroup:
        parts[HELD_OUT] = _sample(np.flatnonzero(apart), labels, data.test_rows, split, "ood")
    if len(parts["train"]) < 2 or (test and len(parts["test"]) < 2):
        raise DataError(f"{data.name} has {len(rows)} rows, too few to both train and test on.")
    pairs = {part: (table.x.iloc[rows], table.y.iloc[rows]) for part, rows in parts.items()}
    if data.has_text:
        learned = _learn_text(*pairs["train"], table.task, data)
        size = words.FIRST_WORD + len(learned.columns[0].categories)
        sizes = {"vocabulary_size": size, "max_tokens": learned.num_features}
    else:
        learned = Preprocessing.learn(*pairs["train"], table.task, fill_gaps=data.missing == "fill")
        sizes = {"in_features": learned.num_features}
    ood: dict[str, pd.DataFrame] = {}
    for name in data.ood:
        if name == named.PYTHON_DOCS:
            x = pd.DataFrame({table.x.columns[0]: named.python_sentences()})
            x = x.iloc[_subset(np.arange(len(x)), data.test_rows, split, "ood")]
        else:
            x = pairs[name][0] if name == HELD_OUT else read_inputs(Path(name), learned, data)[0]
        ood[Path(name).stem] = x.iloc[: data.test_rows]
    return Split(
        train=pairs["train"],
        valid=pairs.get("valid"),
        test=pairs["test"],
        ood=ood,
        task=table.task,
        sizes={**sizes, "out_features": len(learned.classes) if learned.classes else 1},
        preprocessing=learned,
        notes=table.notes,
    )


def _learn_text(x: pd.DataFrame, y: pd.Series, task: str, data: Data) -> Preprocessing:
    """Learn the vocabulary of the one column of `x`, and the encoding of the target."""
    name = str(x.columns[0])
    texts = x[name].dropna().astype(str)
    known = words.vocabulary(texts)
    if not known:
        raise DataError(f"No word occurs twice in the training rows of {name!r}; is it text?")
    length = data.max_tokens or max(len(words.words(text)) for text in texts)
    column = Column(name=name, kind="words", categories=known, max_tokens=length)
    of_target = Preprocessing.learn(np.arange(len(y))[:, None], y, task)
    learned = dataclasses.replace(of_target, columns=(column,), fill_gaps=data.missing == "fill")
    return learned.having_seen(x)


def _split_series(table: Table, apart: np.ndarray, data: Data, split: int) -> Split:
    """Cut the rows by time and only then into windows, so that no row serves two parts."""
    assert data.window
    frame, order, breaks = _in_time_order(table, data)
    apart, target = apart[order], frame[table.y.name]
    test_start = len(frame) - round((data.test_fraction or 0.2) * len(frame))
    valid_start = test_start - round((data.valid_fraction or 0) * test_start)
    period = np.digitize(np.arange(len(frame)), [valid_start, test_start])
    kept = {"train": (period == 0) & ~apart, "test": (period == 2) & ~apart}
    if data.valid_fraction:
        kept["valid"] = (period == 1) & ~apart
    if HELD_OUT in data.ood:
        kept[HELD_OUT] = apart

    def cut(part: str, frame: pd.DataFrame, breaks: np.ndarray, rows: np.ndarray) -> Pair:
        assert data.window
        ends = windows.window_ends(breaks, rows, data.window)
        if len(ends) < 2:
            raise DataError(
                f"The {part!r} part of {data.name} has {rows.sum()} rows, which hold {len(ends)} "
                f"unbroken windows of {data.window} and a target. Shorten 'window', or give that "
                f"part more rows."
            )
        most = {"train": data.train_rows, "valid": None}.get(part, data.test_rows)
        ends = _subset(ends, most, split, part)
        return windows.windows(frame, ends, data.window), frame.iloc[ends, -1]

    pairs = {part: cut(part, frame, breaks, rows) for part, rows in kept.items()}
    for name in set(data.ood) - {HELD_OUT}:
        other, _, its_breaks = _in_time_order(_read(data, name, None)[0], data)
        pairs[name] = cut(name, other, its_breaks, np.ones(len(other), dtype=bool))
    training, fill = kept["train"], data.missing == "fill"
    learned = Preprocessing.learn(frame[training], target[training], table.task, fill_gaps=fill)
    persistence = windows.persistence_rmse(*pairs["test"])
    step = learned.num_features
    return Split(
        train=pairs["train"],
        valid=pairs.get("valid"),
        test=pairs["test"],
        ood={Path(name).stem: pairs[name][0] for name in data.ood},
        task=table.task,
        sizes={"in_features": data.window * step, "step_features": step, "out_features": 1},
        preprocessing=windows.for_windows(learned, data.window),
        notes=(*table.notes, f"Repeating the last value has a test RMSE of {persistence:.4g}."),
        baselines={"persistence_rmse": persistence},
    )


def _in_time_order(table: Table, data: Data) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the sorted rows, with the target last and no time, and `time_order`'s results."""
    if table.task != "regression":
        raise DataError(
            f"'window' forecasts numbers, but {table.y.name!r} was read as classes. If it holds "
            f'amounts, set task = "regression".'
        )
    time = find_column(data.time or "time", table.x.columns)
    order, breaks = windows.time_order(table.x[time])
    return pd.concat([table.x.drop(columns=time), table.y], axis=1).iloc[order], order, breaks


_images = functools.lru_cache(maxsize=3)(named.named_images)


def _split_images(data: Data, split: int, folder: Path | None) -> Split:
    images = _images(data.source, folder)
    labels, rows = images.y.numpy().astype(str), np.arange(len(images.y))
    parts = _parts(data, split, labels, rows[: images.num_train], rows[images.num_train :])
    classes = images.y[parts["train"]].unique()
    _, channels, height, width = images.x.shape
    height, width = data.image_size or height, data.image_size or width
    pixels = {p: _resized(images.x[r] / 255, channels, (height, width)) for p, r in parts.items()}
    for name in set(data.ood) - {HELD_OUT}:
        other = _images(name, folder)
        rows = np.arange(other.num_train, len(other.y))
        rows = _sample(rows, other.y.numpy(), data.test_rows, split, "ood")
        pixels[name] = _resized(other.x[rows] / 255, channels, (height, width))
    normalization: tuple[Any, Any] = (0.0, 1.0)
    if data.normalize:
        scale, shift = torch.std_mean(pixels["train"], dim=(0, 2, 3), keepdim=True)
        normalization = shift[0], scale[0]
        pixels = {part: x.sub_(shift).div_(scale) for part, x in pixels.items()}
    pairs = {p: (pixels[p], torch.searchsorted(classes, images.y[r])) for p, r in parts.items()}
    return Split(
        train=pairs["train"],
        valid=pairs.get("valid"),
        test=pairs["test"],
        ood={name: pixels[name] for name in data.ood},
        task="classification",
        sizes={
            "in_features": channels * height * width,
            "out_features": len(classes),
            "in_channels": channels,
            "image_size": height,
            "num_classes": len(classes),
        },
        normalization=normalization,
    )


def _resized(x: Tensor, channels: int, size: tuple[int, int]) -> Tensor:
    if x.shape[1] != channels:
        x = x.mean(1, keepdim=True).repeat(1, channels, 1, 1)
    if x.shape[2:] != size:
        x = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
    return x


def _parts(
    data: Data, split: int, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the row numbers of each part. Every class that is kept has a training row."""
    parts = {}
    if data.half:
        first = _sample(train, labels, len(train) // 2, 0, "half")
        train = first if data.half == 1 else np.setdiff1d(train, first)
    if data.classes:
        wanted, known = [label(name) for name in data.classes], sorted(set(labels.tolist()))
        kept = np.isin(labels, wanted)
        if set(wanted) - set(known) or len(set(wanted)) < 2:
            raise DataError(
                f"'classes' must name two or more of the classes of {data.name} "
                f"({listing(known, 20)}), not {listing(wanted, 20)}."
            )
        if HELD_OUT in data.ood:
            parts[HELD_OUT] = _sample(test[~kept[test]], labels, data.test_rows, split, "ood")
            if not len(parts[HELD_OUT]):
                raise DataError(f"'classes' leaves no test row of {data.name} to be held out.")
        train, test = train[kept[train]], test[kept[test]]
    if data.valid_fraction:
        count = max(1, round(data.valid_fraction * len(train)))
        parts["valid"] = _sample(train, labels, count, split, "valid", spare=True)
        train = np.setdiff1d(train, parts["valid"])
    if data.train_rows:
        surplus = max(0, len(train) - data.train_rows)
        train = np.setdiff1d(train, _sample(train, labels, surplus, split, "train", spare=True))
    if data.per_class:
        members = {str(name): train[labels[train] == name] for name in np.unique(labels[train])}
        name, rarest = min(members.items(), key=lambda item: len(item[1]))
        if len(rarest) < data.per_class:
            raise DataError(
                f"per_class is {data.per_class}, but class {name} of {data.name} has only "
                f"{len(rarest)} training rows."
            )
        random = np.random.default_rng(derive(split, "split", "per class"))
        kept = np.concatenate([random.permutation(m)[: data.per_class] for m in members.values()])
        train = np.sort(kept)
    return {"train": train, "test": _sample(test, labels, data.test_rows, split, "rows"), **parts}


def _subset(rows: np.ndarray, count: int | None, split: int, purpose: str) -> np.ndarray:
    """Draw `count` of `rows`, which have no labels."""
    return _sample(rows, np.zeros(rows.max() + 1), count, split, purpose)


def _sample(
    rows: np.ndarray,
    labels: np.ndarray,
    count: int | None,
    split: int,
    purpose: str,
    spare: bool = False,
) -> np.ndarray:
    """Draw `count` of `rows`, each label in proportion. `spare` leaves a row of every label."""
    if count is None:
        return rows
    random = np.random.default_rng(derive(split, "split", purpose))
    rank = np.empty(len(rows))  # each label's rows lie evenly over [0, 1), in a random order
    for value in np.unique(labels[rows]):
        members = random.permutation(np.flatnonzero(labels[rows] == value))
        rank[members] = (np.arange(len(members)) + random.random()) / len(members)
        if spare:
            rank[members[-1]] = np.inf
    chosen = np.argsort(rank)[: min(count, np.isfinite(rank).sum())]
    return np.sort(rows[chosen])
