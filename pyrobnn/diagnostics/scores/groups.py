"""Scores on the groups of rows that a fit knows, and on those that are new to it."""

from typing import Any

from pyrobnn.data.tables.names import label
from pyrobnn.diagnostics.scores.evaluation import evaluate
from pyrobnn.posterior import Posterior


def score_groups(
    post: Posterior, data: Any, train: Any, **options: Any
) -> dict[str, dict[str, float]]:
    """Return `evaluate` and the count of "rows" for "known groups" and for "new groups".

    A group is known if `train` has a row of it. A kind with fewer than two rows is left out, and
    so is all of it unless both sets are pairs with the posterior's group column in a DataFrame.
    """
    name = post.preprocessing.group if post.preprocessing else None
    if not all(
        isinstance(p, tuple | list) and name in getattr(p[0], "columns", ()) for p in (data, train)
    ):
        return {}
    tested, trained = (pair[0][name].map(label, na_action="ignore") for pair in (data, train))
    is_known = tested.isin(trained.dropna()).to_numpy()
    return {
        kind: {"rows": int(rows.sum()), **evaluate(post, _take(data, rows), **options)}
        for kind, rows in (("known groups", is_known), ("new groups", ~is_known))
        if rows.sum() > 1
    }


def _take(pair: Any, chosen: Any) -> tuple[Any, Any]:
    import pandas as pd

    return pair[0][chosen], pd.DataFrame(pair[1])[chosen]
