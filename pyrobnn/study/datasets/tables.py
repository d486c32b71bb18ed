"""A table, or its one column of text, cut by time, by group, at random or as its source says."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from pyrobnn.data.tables import words
from pyrobnn.data.tables.columns import Column
from pyrobnn.data.tables.names import find_column, label, listing, loose
from pyrobnn.data.tables.partition import (
    group_column,
    latest,
    observations_of,
    split_rows,
    time_column,
    times_of,
)
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.data.tables.reading.table import Table, read_inputs, read_table
from pyrobnn.errors import DataError
from pyrobnn.seeds import derive
from pyrobnn.study.datasets import named, subgroups
from pyrobnn.study.datasets.sampling import choose_parts, sample, subset
from pyrobnn.study.datasets.settings import HELD_OUT, Data
from pyrobnn.study.datasets.split import Split


def read_source(data: Data, source: str, folder: Path | None) -> tuple[Table, np.ndarray]:
    """Return the table with the inputs and target that `data` asks for, and its subgroup."""
    if data.is_file:
        # The columns that choose rows are read even if they are to be ignored as inputs.
        kept = {loose(name) for name in (data.time, data.group, *data.roles.values()) if name}
        marker = loose(data.subgroup["column"]) if data.subgroup else None
        unused = [name for name in data.ignore if loose(name) == marker]
        options = dataclasses.replace(
            data,
            ignore=[name for name in data.ignore if name not in unused and loose(name) not in kept],
            task=data.task or ("regression" if data.roles.keys() - {"weight"} else None),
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
        x = x[[find_column(name, x.columns) for name in (data.text, data.time, data.group) if name]]
    notes = table.notes
    if data.threshold is not None:
        if y.dtype.kind not in "fiu":
            raise DataError(f"'threshold' needs a numeric target, but {y.name!r} holds classes.")
        # The lower class sorts first, so the upper one is the positive class.
        names = {False: f"< {data.threshold:g}", True: f">= {data.threshold:g}"}
        y, task = (y >= data.threshold).map(names), "classification"
        notes = (*notes, f"'threshold' then cuts {y.name!r} into two classes.")
    return dataclasses.replace(table, x=x, y=y, task=task, notes=notes), apart


def split_table(
    table: Table, apart: np.ndarray, data: Data, split: int, folder: Path | None, test: bool
) -> Split:
    classify = table.task == "classification"
    if (data.classes or data.per_class) and not classify:
        key = "classes" if data.classes else "per_class"
        raise DataError(f"{key!r} needs a classification task, but {data.name} is regression.")
    labels = table.y.map(label).to_numpy(str) if classify else np.zeros(len(table.y))
    rows, notes = np.flatnonzero(~apart), list(table.notes)
    looks = None if data.is_file and not data.split and not data.text else False
    time = time_column(table.x, data.time or looks)
    taken = [find_column(name, table.x.columns) for name in (time, *data.roles.values()) if name]
    group = group_column(table.x.drop(columns=taken), data.group or looks, y=table.y)
    by = {} if data.split else {"time": time, "group": group}

    def hold_out(rows: np.ndarray, count: int, part: str = "valid") -> np.ndarray:
        x, y = table.x.iloc[rows], table.y.iloc[rows]
        if any(by.values()) or len(np.unique(observations_of(x, y))) < len(rows):
            seed = derive(split, "split", part)
            partition = split_rows(x, y, count, seed=seed, strata=labels[rows], **by)
            held, reason = rows[partition.test], partition.reason
        else:
            held = sample(rows, labels, count, split, part, spare=True)
            reason = f"{len(held):,} rows are held out at random, as no time or group orders them."
        if part == "test" and data.is_file:
            notes.append(
                reason.replace("no time or group orders them", "asked") if data.split else reason
            )
        return held

    if data.source in (named.SINUSOID, named.SST2):
        given = named.own_parts(table)
    else:
        if data.source in named.UCI:
            test_rows = named.standard_test_rows(data.source, split, len(labels), folder)
        else:
            count = max(2, round((data.test_fraction or 0.2) * len(rows)))
            if test and by.get("time") and len(data.splits) > 1:  # each tests a period of its own
                count = max(2, count // len(data.splits))
                times = times_of(table.x[time])
                for _ in range(sorted({*data.splits, split}).index(split)):
                    rows = rows[~latest(times[rows], count)]
            test_rows = hold_out(rows, count, "test") if test else rows[:0]
        given = {"train": np.setdiff1d(rows, test_rows), "test": test_rows}
    given = {part: chosen[~apart[chosen]] for part, chosen in given.items()}
    parts = given | choose_parts(data, split, labels, given["train"], given["test"], hold_out)
    for part in sorted({"valid", "test"} & set(parts)):
        if (new := ~np.isin(labels[parts[part]], labels[parts["train"]])).any():
            classes = listing(np.unique(labels[parts[part][new]]))
            notes.append(f"{new.sum():,} {part} rows are left out: training has no {classes}.")
            parts[part] = parts[part][~new]
    if data.subgroup:
        parts[HELD_OUT] = sample(np.flatnonzero(apart), labels, data.test_rows, split, "ood")
    if len(parts["train"]) < 2 or (test and len(parts["test"]) < 2):
        raise DataError(f"{data.name} has {len(rows)} rows, too few to both train and test on.")
    pairs = {part: (table.x.iloc[rows], table.y.iloc[rows]) for part, rows in parts.items()}
    if data.has_text:
        learned = _learn_text(*pairs["train"], table.task, data)
        size = words.FIRST_WORD + len(learned.columns[0].categories)
        sizes = {"vocabulary_size": size, "max_tokens": learned.num_features}
    else:
        learned = _learn(*pairs["train"], table.task, data, time, group)
        sizes = {"in_features": learned.num_features}
    learned = dataclasses.replace(learned, time=time, group=group, reading=table.reading)
    if not test:
        notes += [f"{time!r} orders the rows in time."] * bool(time)
        notes += [f"{group!r} names groups of rows."] * bool(group)
    ood: dict[str, pd.DataFrame] = {}
    for name in data.ood:
        if name == named.PYTHON_DOCS:
            x = pd.DataFrame({table.x.columns[0]: named.python_sentences()})
            x = x.iloc[subset(np.arange(len(x)), data.test_rows, split, "ood")]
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
        notes=tuple(notes),
        test_cells=None if table.cells is None else table.cells.loc[pairs["test"][1].index],
    )


def _learn(
    x: pd.DataFrame, y: pd.Series, task: str, data: Data, time: str | None, group: str | None
) -> Preprocessing:
    """Learn the encoding. A time or group column that is to be ignored gives no input."""
    unused = [name for name in (time, group) if name and loose(name) in map(loose, data.ignore)]
    learned = Preprocessing.learn(
        x.drop(columns=unused),
        y,
        task,
        time=(time not in unused and time) or False,
        group=(group not in unused and group) or False,
        fill_gaps=data.missing in (None, "fill"),
        **data.roles,
    )
    ignored = (Column(name=name, kind="ignored", reason="asked") for name in unused)
    return dataclasses.replace(learned, columns=(*learned.columns, *ignored))


def _learn_text(x: pd.DataFrame, y: pd.Series, task: str, data: Data) -> Preprocessing:
    """Learn the vocabulary of the first column of `x`, and the encoding of the target."""
    name = str(x.columns[0])
    texts = x[name].dropna().astype(str)
    known = words.vocabulary(texts)
    if not known:
        raise DataError(f"No word occurs twice in the training rows of {name!r}; is it text?")
    length = data.max_tokens or max(len(words.words(text)) for text in texts)
    column = Column(name=name, kind="words", categories=known, max_tokens=length)
    of_target = Preprocessing.learn(np.arange(len(y))[:, None], y, task)
    learned = dataclasses.replace(
        of_target, columns=(column,), fill_gaps=data.missing in (None, "fill")
    )
    return learned.having_seen(x)
