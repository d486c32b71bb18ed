"""A study's results as tidy tables, and their means over runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from pyrobnn.data.tables.reading.grids import write_csv
from pyrobnn.diagnostics.scores.groups import score_groups
from pyrobnn.posterior import Posterior
from pyrobnn.study.datasets import Split

_RUN = ["data", "model", "method", "split", "seed"]


@dataclass(frozen=True)
class Results:
    """What a study found. A table with no rows is not saved.

    Attributes:
        scores: results.csv, a row for each run and rotation.
        ood: ood.csv, a row for each run and OOD set.
        trials: trials.csv, a row for each run and point of a grid.
        temperatures: temperatures.csv, a row for each Laplace run and temperature.
        tasks: tasks.csv, a row for each run and task, just after it and after the last task.
        failures: A message for each piece of work that raised; a rerun tries those again.
    """

    scores: pd.DataFrame
    ood: pd.DataFrame
    trials: pd.DataFrame
    temperatures: pd.DataFrame
    tasks: pd.DataFrame
    failures: list[str]

    @classmethod
    def collect(
        cls, cells: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]], failures: list[str]
    ) -> "Results":
        """Tabulate pairs of a cell's labels and its result."""

        def table(part: str, facts: bool = False) -> pd.DataFrame:
            rows = [
                {**{name: labels[name] for name in _RUN}, **row, **(cell["facts"] if facts else {})}
                for labels, cell in cells
                for row in cell.get(part, ())
            ]
            return pd.DataFrame(rows)

        others = {part: table(part) for part in ("ood", "trials", "temperatures", "tasks")}
        return cls(scores=table("tests", facts=True), failures=failures, **others)

    @property
    def summary(self) -> pd.DataFrame:
        """summary.csv: `summarize` of the scores."""
        return summarize(self.scores, "rotation")

    @property
    def ood_summary(self) -> pd.DataFrame:
        """ood-summary.csv: `summarize` of the OOD scores."""
        return summarize(self.ood, "ood")

    def save(self, out: Path) -> None:
        """Write the tables into the folder `out`, and remove those that an earlier study left."""
        tables = {
            "results": self.scores,
            "summary": self.summary,
            "ood": self.ood,
            "ood-summary": self.ood_summary,
            "trials": self.trials,
            "temperatures": self.temperatures,
            "temperatures-summary": summarize(self.temperatures, "temperature"),
            "tasks": self.tasks,
        }
        for name, table in tables.items():
            if len(table):
                write_csv(table, out / f"{name}.csv")
            else:
                (out / f"{name}.csv").unlink(missing_ok=True)


def group_columns(post: Posterior, split: Split, **options: Any) -> dict[str, float]:
    """Score known and new groups apart, as "known_groups_nll", "new_groups_nll" and so on."""
    return {
        f"{kind.replace(' ', '_')}_{name}": value
        for kind, scores in score_groups(post, split.test, split.train, **options).items()
        for name, value in scores.items()
    }


def summarize(table: pd.DataFrame, test: str) -> pd.DataFrame:
    """Average over runs: each number's mean, its standard error as `<name>_se`, and `runs`.

    Seeds on one split share their test rows, so with several splits the seeds are averaged
    first, and the error is that of the splits. One run has no standard error.
    """
    if table.empty:
        return table
    keys, rows = ["data", "model", "method", test], []
    numbers = [name for name in table.select_dtypes("number") if name not in (*_RUN, test)]
    for labels, runs in table.groupby(keys, sort=False):
        units = runs[numbers]
        if runs["split"].nunique() > 1:
            units = units.groupby(runs["split"]).agg(lambda values: values.mean(skipna=False))
        row = {**dict(zip(keys, labels, strict=True)), "runs": len(runs)}
        for name in numbers:
            row[name] = units[name].mean(skipna=False)
            row[f"{name}_se"] = units[name].sem(skipna=False)
        rows.append(row)
    return pd.DataFrame(rows)
