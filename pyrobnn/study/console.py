"""What the commands print: results to standard output, everything else to standard error."""

import math
import re
import traceback
from collections.abc import Sequence

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pyrobnn.data.tables.names import listing
from pyrobnn.errors import PyroBNNError
from pyrobnn.study.datasets import Split
from pyrobnn.study.results import Results

_SCORES = (
    *("nll", "rmse", "persistence_rmse", "crps", "coverage", "accuracy", "auroc", "brier", "ece"),
    *("parameters", "kl_weight", "seconds"),
)
_APART = {
    "known_groups_": "On known groups, which have other rows in training",
    "new_groups_": "On new groups, which have no row in training",
    "one_step_": "One step ahead, knowing the earlier targets",
}


def say(text: str, *, result: bool = False) -> None:
    """Print a line as it is: brackets and escape codes in a user's names do nothing."""
    Console(stderr=not result).print(_plain(text), soft_wrap=True)


def explain(error: Exception) -> str:
    """Return the message of one of our errors; any other also gets its type and place."""
    if isinstance(error, PyroBNNError):
        return str(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} (at {frame.filename}:{frame.lineno})"


def reading(split: Split) -> list[str]:
    """Say in sentences how the data was read, cut and encoded."""
    parts = {"train": split.train, "validate": split.valid, "test": split.test}
    sizes = [f"{len(pair[1]):,} to {use}" for use, pair in parts.items() if pair and len(pair[1])]
    lines = [f"Rows: {', '.join(sizes)}.", *split.notes]
    if split.preprocessing:
        if classes := split.preprocessing.classes:
            lines.append(f"Classes: {listing(classes, 20)}.")
        alike: dict[str, list[str]] = {}
        for column in split.preprocessing.columns:
            alike.setdefault(column.describe(), []).append(repr(column.name))
        lines += [
            f"{how[0].upper()}{how[1:]}: {listing(names, 40)}." for how, names in alike.items()
        ]
    return lines


def describe(split: Split, title: str, columns: bool = True) -> None:
    """Print `reading`, or without `columns` only its row counts."""
    first, *rest = reading(split)
    say(f"{title}. {first}")
    for line in rest if columns else ():
        say(f"  {line}")


def show_scores(
    title: str, table: pd.DataFrame, labels: Sequence[str], scores: Sequence[str] = _SCORES
) -> None:
    """Print the `labels` and those `scores` that `table` has, each with its `_se` column if any."""
    scores = [name for name in scores if name in table and table[name].notna().any()]
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in (*labels, *scores):
        shown.add_column(name, justify="left" if name in labels else "right", no_wrap=True)
    for row in table.to_dict("records"):
        cells = [_figure(row[name], row.get(f"{name}_se", math.nan)) for name in scores]
        shown.add_row(*(_plain(str(row[name])) for name in labels), *cells)
    say(f"\n{title}", result=True)
    Console(width=1000).print(shown)  # never cut a number short to fit the terminal


def show_apart(table: pd.DataFrame, labels: Sequence[str]) -> None:
    """Print the scores on known groups, on new ones and one step ahead, if `table` has them."""
    for prefix, title in _APART.items():
        columns = table.filter(regex=f"^{prefix}")
        columns.columns = [name.removeprefix(prefix) for name in columns]
        if columns.notna().to_numpy().any():
            show_scores(title, table[list(labels)].join(columns), labels, ("rows", *_SCORES))


def show_results(results: Results) -> None:
    """Print a study's summaries, a table for each data set."""
    for summary, test in ((results.summary, "rotation"), (results.ood_summary, "ood")):
        for name, table in summary.groupby("data", sort=False) if len(summary) else ():
            varies = test == "ood" or table[test].any()
            labels = ["model", "method", *([test] if varies else []), "runs"]
            scores = [c for c in table if re.fullmatch("auroc_.*(?<!_se)", c)] or _SCORES
            show_scores(f"{name}: mean ± standard error", table, labels, scores)
            show_apart(table, labels)


def _figure(value: float, error: float) -> str:
    if not math.isfinite(value):
        return "" if math.isnan(value) else str(value)
    size = abs(value)
    style = ".3g" if 0 < size < 1e-3 else ".3f" if size < 10 else ".1f" if size < 1e3 else ",.0f"
    if value % 1 == 0 and size >= 10 and not error > 0:  # a count
        return f"{value:,.0f}"
    return format(value, style) + ("" if math.isnan(error) else f" ± {error:{style}}")


def _plain(text: str) -> Text:
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "?", text))
