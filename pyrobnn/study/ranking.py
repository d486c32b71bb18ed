"""What `compare` makes of its fits: the report, the tables of scores and the predictions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from pyrobnn import diagnostics
from pyrobnn.data.tables.reading.grids import write_csv
from pyrobnn.diagnostics.scores.one_step import one_step
from pyrobnn.posterior import Posterior
from pyrobnn.study.datasets import Split
from pyrobnn.study.predictions import beside, tabulate
from pyrobnn.study.results import group_columns

FILES = ("report.html", "metrics.csv", "baselines.csv", "predictions.csv")


class Ranking(NamedTuple):
    """The scores of the methods and of any baselines, best first, and sentences on them."""

    table: pd.DataFrame
    verdict: list[str]


def is_censored(post: Posterior) -> bool:
    """Tell whether its test rows can have only a log score."""
    return post.record.censoring is not None


def rank(
    posts: Mapping[str, Posterior], split: Split, folder: Path, seed: int, **page: Any
) -> Ranking:
    """Score the posteriors on the test rows, and write `FILES`. `page` goes to the report."""
    if any(map(is_censored, posts.values())):
        return _by_log_score(posts, split, folder, seed)
    report = diagnostics.report(
        posts,
        split.test,
        folder / "report.html",
        train=split.train,
        command_line=True,
        seed=seed,
        **page,
    )
    table, baselines = (
        t.rename_axis("method").reset_index() for t in (report.table, report.baselines)
    )
    ranked = [posts[name] for name in table["method"]]
    ahead = [one_step(post, split.test, split.train, seed) for post in ranked]
    table = table.join(pd.DataFrame([group_columns(post, split, seed=seed) for post in ranked]))
    table = table.join(
        pd.DataFrame([a.summary if a else {} for a in ahead]).add_prefix("one_step_")
    )
    rows = _predictions(ranked[0], split, seed)
    if ahead[0] and split.preprocessing:
        ends = tabulate(ahead[0].prediction, split.preprocessing, 0.9)[["mean", "lower", "upper"]]
        ends = ends.add_prefix("one_step_").set_axis(split.test[0].index)
        rows = rows.join(ends, lsuffix="_input")
    for name, written in {"metrics": table, "baselines": baselines, "predictions": rows}.items():
        write_csv(written, folder / f"{name}.csv")
    both = pd.concat([table.drop(columns="parameters"), baselines], ignore_index=True)
    return Ranking(both.sort_values("nll", kind="stable"), report.verdict)


def _by_log_score(posts: Mapping[str, Posterior], split: Split, folder: Path, seed: int) -> Ranking:
    scores = [
        {
            "method": name,
            **diagnostics.evaluate(post, split.test, seed=seed),
            "seconds": post.record.seconds,
        }
        for name, post in posts.items()
    ]
    table = pd.DataFrame(scores).sort_values("nll", ignore_index=True)
    write_csv(table, folder / "metrics.csv")
    write_csv(_predictions(posts[table["method"][0]], split, seed), folder / "predictions.csv")
    return Ranking(table, ["The report needs exact targets, so there is none."])


def _predictions(post: Posterior, split: Split, seed: int) -> pd.DataFrame:
    cells = pd.concat(split.test, axis=1) if split.test_cells is None else split.test_cells
    return beside(cells, post, split.test[0], seed=seed)
