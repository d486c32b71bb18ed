"""Which input columns a posterior relies on, and what each does to its prediction."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.special import ndtri

from pyrobnn.arviz_compat import Array
from pyrobnn.data.tables.columns import as_days, category_codes
from pyrobnn.data.tables.names import find_column
from pyrobnn.data.tables.surrogate import some_rows
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.errors import IncompatibleError, PyroBNNWarning
from pyrobnn.posterior import Posterior
from pyrobnn.settings import Count, Share, check

if TYPE_CHECKING:
    import pandas as pd

_SHUFFLED_ROWS, _SHUFFLES, _DRAWS = 1000, 1000, 32
_BINS, _BIN_ROWS, _MOST_CATEGORIES, _EFFECT_ROWS = 12, 10, 12, 600
_EFFECT_DRAWS = 60


def feature_importance(post: Posterior, data: Any, *, seed: int = 0) -> pd.DataFrame:
    """Measure how much worse the predictions get when one input column is shuffled.

    That is what this model relies on, and not what causes the target. Columns that say the same
    share their importance. It takes a prediction of about 1,000 rows for each column.

    Args:
        post: A posterior of one target, whose inputs are a table or a matrix.
        data: Held-out rows, (x, y).
        seed: Fixes the shuffles.

    Returns:
        A row for each column, the most important first. "importance" is the rise in the squared
        error as a share of the target's variance, or for classes in the log loss. "se" is its
        standard error.
    """
    import pandas as pd

    table = _Table(post, data, _SHUFFLED_ROWS, seed)
    size, random = len(table.y), np.random.default_rng(seed)
    repeats = min(max(_SHUFFLES // size, 1), 10)
    base, rows = table.losses(table.x), {}
    for name in table.names:
        shuffled = table.x.iloc[np.tile(np.arange(size), repeats)].reset_index(drop=True)
        order = np.concatenate([random.permutation(size) for _ in range(repeats)])
        shuffled[name] = table.x[name].iloc[order].reset_index(drop=True)
        rise = table.losses(shuffled).reshape(repeats, size).mean(0) - base
        rows[name] = {"importance": rise.mean(), "se": rise.std() / max(size - 1, 1) ** 0.5}
    found = pd.DataFrame(rows).T.rename_axis("column")
    return found.sort_values("importance", ascending=False, kind="stable")


def effects(
    post: Posterior,
    data: Any,
    *,
    columns: Sequence[Any] | None = None,
    level: float = 0.9,
    bins: int = _BINS,
    seed: int = 0,
) -> pd.DataFrame:
    """Show how the predicted mean, or each class's probability, changes with each input column.

    A number's effect is accumulated from small steps, each taken only on the rows that lie there
    (Apley and Zhu, 2020), so related columns are not pulled apart. A category's is the mean
    prediction with every row put in it. Both are centred: zero is the average row.

    Args:
        post: A posterior of one target, whose inputs are a table or a matrix.
        data: Rows (x, y), of which up to 600 are used.
        columns: The columns to show; left out, all.
        level: The probability inside the band, which is over the posterior's draws.
        bins: The most steps across a column of numbers or dates.
        seed: Fixes the draws.

    Returns:
        A row for each "column" and "value", with the "effect" and its band from "lower" to "upper".
        A classifier has such rows for each "class", or of two for the second.
    """
    import pandas as pd

    check("level", level, Share)
    check("bins", bins, Count)
    table, parts = _Table(post, data, _EFFECT_ROWS, seed), []
    for name in table.names if columns is None else (find_column(c, table.names) for c in columns):
        values, curves = table.effect(name, bins)
        reach = ndtri((1 + level) / 2) * curves.std(0)  # steadier than quantiles of few draws
        low, high = curves.mean(0) - reach, curves.mean(0) + reach
        for at, label in table.outputs if len(values) else ():
            figures = {"effect": curves.mean(0)[:, at], "lower": low[:, at], "upper": high[:, at]}
            named = {"column": name} | ({} if label is None else {"class": label})
            parts.append(pd.DataFrame(named | {"value": pd.Series(values, dtype=object)} | figures))
    empty = pd.DataFrame(columns=["column", "value", "effect", "lower", "upper"])
    return pd.concat(parts, ignore_index=True) if parts else empty


class _Table:
    """Some rows as a DataFrame, whether or not the posterior has a preprocessing."""

    def __init__(self, post: Posterior, data: Any, most: int, seed: int) -> None:
        import pandas as pd

        check_posterior(post)
        (x, y), table = post.observed(data), post.preprocessing
        is_matrix = isinstance(x, torch.Tensor) and x.ndim == 2
        if not (table or is_matrix) or y[0].numel() > 1:
            raise IncompatibleError("This needs one target, and inputs that are rows by columns.")
        if table is None:
            known = post.model.rows(data).labels.columns if isinstance(data, tuple | list) else {}
            names = known.get("x[0]") or [f"x[{at}]" for at in range(x.shape[1])]
            frame, self._columns = pd.DataFrame(x.numpy(force=True), columns=list(names)), {}
        else:
            frame = table.frame(x)
            self._columns = table.match(frame.columns)
        self.names, rows = list(self._columns or frame), some_rows(len(frame), most)
        self.x, self.y = frame.iloc[rows][self.names].reset_index(drop=True), y.flatten()[rows]
        self._post, self._seed = post, seed

    @property
    def outputs(self) -> list[tuple[int, Any]]:
        """The position and the class of each output that is worth showing."""
        if self._post.task == "regression":
            return [(0, None)]
        table = self._post.preprocessing
        classes = table.classes if table else range(self._draws(self.x[:2]).shape[-1])
        listed = list(enumerate(classes or ()))
        return listed[1:] if len(listed) == 2 else listed

    def losses(self, x: pd.DataFrame) -> Array:
        """Return each row's loss. `x` may hold the rows several times over."""
        prediction = self._quietly(self._post.predict, x, _DRAWS)
        y = self.y.repeat(len(x) // len(self.y))
        if self._post.task == "classification":
            return -prediction.log_prob(y).double().numpy(force=True)
        errors = (prediction.mean.flatten() - y).double().square().nan_to_num().numpy(force=True)
        return errors / (np.nanvar(self.y.numpy(force=True)) or 1)

    def effect(self, name: Any, bins: int) -> tuple[Sequence[Any], Array]:
        """Return values of a column, and each draw's centred effect there: (draws, values, K)."""
        import pandas as pd

        column, rows = self._columns.get(name), self.x[self.x[name].notna()]
        if column is not None and column.kind == "category":
            codes = category_codes(rows[name], column.categories)
            counts = pd.Series(codes[codes >= 0]).value_counts()[:_MOST_CATEGORIES]
            values, some = [column.categories[at] for at in counts.index], self.x[:100]
            if not values:
                return [], np.zeros((1, 0, 1))
            placed = pd.concat([_with(some, name, value) for value in values], ignore_index=True)
            curves = self._draws(placed)
            curves = curves.reshape(len(curves), len(values), len(some), -1).mean(2)
            return values, curves - np.average(curves, 1, counts.to_numpy(), keepdims=True)
        if column is not None and column.kind == "date":
            numbers = pd.Series(pd.to_datetime(as_days(rows[name], name, column.order), unit="D"))
        else:
            numbers = rows[name].infer_objects()
            numbers = numbers if column and column.kind == "duration" else pd.to_numeric(numbers)
        order, count = np.argsort(numbers.to_numpy()), min(bins, max(len(rows) // _BIN_ROWS, 1))
        if len(np.unique(numbers)) < 2:
            return [], np.zeros((1, 0, 1))
        first = np.unique(numbers.to_numpy()[order], return_index=True)[1]
        if len(first) > count + 1:  # each edge is a value that occurs
            # A value that most rows have, such as 0, must leave steps for the others.
            sizes = np.diff(first, append=len(rows))
            sizes = np.minimum(sizes, max((len(rows) - sizes.max()) // count, 1))
            reach = np.linspace(0.01, 0.99, count + 1) * (sizes.sum() - 1)
            inner = np.unique(first[np.searchsorted(sizes.cumsum(), reach, "right")])
            first = inner if len(inner) > 1 else first[[0, -1]]
        edges, cells = numbers.iloc[order[first]], rows[name].iloc[order[first]]
        step = (np.searchsorted(edges, numbers) - 1).clip(0, len(edges) - 2)
        ends = [_with(rows, name, cells.iloc[step + side].array) for side in (0, 1)]
        low, high = np.split(self._draws(pd.concat(ends, ignore_index=True)), 2, axis=1)
        moves = [(high - low)[:, step == at].mean(1) for at in range(len(edges) - 1)]
        curves = np.cumsum(np.stack([0 * moves[0], *moves], 1), 1)
        nearest = np.searchsorted(edges, numbers).clip(0, len(edges) - 1)
        return edges.tolist(), curves - curves[:, nearest].mean(1, keepdims=True)

    def _draws(self, x: pd.DataFrame) -> Array:
        """Return each draw's means or probabilities, (draws, rows, K)."""
        outputs = self._quietly(self._post.predictive_draws, x, _EFFECT_DRAWS).outputs.flatten(0, 1)
        outputs = outputs.softmax(-1) if self._post.task == "classification" else outputs
        return outputs.reshape(len(outputs), len(x), -1).double().numpy(force=True)

    def _quietly(self, predict: Any, x: pd.DataFrame, draws: int) -> Any:
        inputs = x if self._post.preprocessing else torch.tensor(x.to_numpy())
        with warnings.catch_warnings():  # they would name rows that the user never gave
            warnings.simplefilter("ignore", PyroBNNWarning)
            return predict(inputs, num_samples=draws, seed=self._seed)


def _with(rows: pd.DataFrame, name: Any, values: Any) -> pd.DataFrame:
    changed = rows.copy()
    changed[name] = values
    return changed
