"""A table, or its one column of text, cut at random or as its source says."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd

from pyrobnn.data import named, subgroups, words
from pyrobnn.data.columns import Column, find_column, label, loose
from pyrobnn.data.declared import HELD_OUT, Data
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.data.splits.sampling import choose_parts, sample, subset
from pyrobnn.data.splits.split import Split
from pyrobnn.data.tables import Table, read_inputs, read_table
from pyrobnn.errors import DataError


def read_source(data: Data, source: str, folder: Path | None) -> tuple[Table, np.ndarray]:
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


def split_table(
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
            test_rows = sample(rows, labels, count, split, "test", spare=True)
        given = {"train": np.setdiff1d(rows, test_rows), "test": test_rows}
    given = {part: chosen[~apart[chosen]] for part, chosen in given.items()}
    parts = given | choose_parts(data, split, labels, given["train"], given["test"])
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
        learned = Preprocessing.learn(*pairs["train"], table.task, fill_gaps=data.missing == "fill")
        sizes = {"in_features": learned.num_features}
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
