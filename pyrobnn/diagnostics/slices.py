"""Find the groups of rows on which a posterior is worst calibrated, without finding noise.

Slices are fixed by the inputs and the predictions, never by the targets. Each gets a test that
is valid at any size, and the p-values are multiplied by the number of tests (Bonferroni), so a
calibrated posterior has any slice flagged at most `FALSE_ALARMS` of the time.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from pyrobnn.arviz_compat import Array
from pyrobnn.data.tables.columns import as_numbers, as_seconds, category_codes
from pyrobnn.diagnostics.held_out import read_once, screen
from pyrobnn.diagnostics.scores.calibration import FALSE_ALARMS, NEGLIGIBLE
from pyrobnn.diagnostics.scores.evaluation import LEVEL, Scores, check_posterior, score
from pyrobnn.diagnostics.scores.metrics import as_array
from pyrobnn.diagnostics.scores.selective import filled
from pyrobnn.errors import warn
from pyrobnn.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd

MIN_ROWS = 20
_MAX_COLUMNS = 100  # a wider tensor holds pixels or features, which name no group
_COLUMNS = ("feature", "slice", "rows", "measure", "stated", "found", "p_value")

Slice = tuple[str, str, Array]  # the feature, the rule in words, and which rows it picks


def worst_slices(post: Posterior, data: Any, *, seed: int = 0) -> pd.DataFrame:
    """Test calibration on groups of rows, and return them with the most telling first.

    The groups are each category of a table's columns, its gaps, and the quarters and halves of
    its numbers and dates; and likewise of the prediction and of its stated uncertainty. Groups
    under 20 rows are left out, and with a warning, so are rows that the fit saw.

    Returns:
        The columns "feature"; "slice", the rule in words; "rows"; "measure", which is "accuracy"
        or the worse of "90% coverage" and "50% coverage"; its "stated" and "found" values;
        "p_value", corrected for the number of slices; and "flagged", where that is under 0.01
        and the two values are more than 0.01 apart.
    """
    check_posterior(post)
    data = read_once(post, data)
    x, y = post.observed(data)
    screening = screen({"": post}, data).unless_all_seen()
    if screening.seen.any():
        warn(screening.left_out())
    x, y = screening.select(x, y)
    slices = [
        (name, rule, picked[screening.kept]) for name, rule, picked in input_slices(post, data)
    ]
    return rank_slices(post, score(post.predict(x, seed=seed), y), slices)


def input_slices(post: Posterior, data: Any) -> list[Slice]:
    """Cut the rows by each column that the posterior reads; inputs that are no table give none."""
    import pandas as pd

    x = post.observed(data)[0]
    if post.preprocessing is None:
        if not isinstance(x, Tensor) or x.ndim != 2 or x.shape[1] > _MAX_COLUMNS:
            return []
        columns = post.model.rows(data).labels.columns if isinstance(data, tuple | list) else {}
        names = columns.get("x[0]") or [f"x[{index}]" for index in range(x.shape[1])]
        pairs = zip(names, as_array(x).T, strict=True)
        return [group for name, values in pairs for group in _by_number(str(name), values)]
    x = post.preprocessing.frame(x)
    slices: list[Slice] = []
    # Only the columns that the posterior reads: another might hold the target.
    for key, column in post.preprocessing.match(x.columns).items():
        name, values = column.name, x[key]
        slices.append((name, f"{name} is missing", values.isna().to_numpy()))
        if column.kind == "category":
            codes = category_codes(values, column.categories)
            slices += [(name, f"{name} = {c}", codes == i) for i, c in enumerate(column.categories)]
            slices.append((name, f"{name} is new", (codes < 0) & values.notna().to_numpy()))
        elif column.kind == "date":
            days = pd.to_datetime(values.astype(str), errors="coerce", utc=True, format="ISO8601")
            slices += _by_range(name, days.dt.tz_localize(None).to_numpy("datetime64[D]"))
        else:
            read = as_seconds if column.kind == "duration" else as_numbers
            slices += _by_number(name, read(values, name))
    return slices


def rank_slices(post: Posterior, scores: Scores, by_input: list[Slice]) -> pd.DataFrame:
    """Return the table of `worst_slices` for a prediction that has been scored."""
    import pandas as pd

    assert scores.errors is not None
    counted, slices = scores.errors.counted, {}
    for feature, rule, cut in [*_own_slices(post, scores), *by_input]:
        if MIN_ROWS <= (picked := cut & counted).sum() < counted.sum():
            slices[picked.tobytes()] = feature, rule, picked  # the same rows are tested once
    claims, tested = _claims(scores), []
    for feature, rule, picked in slices.values():
        tests = [
            (_p_value(held[picked], stated[picked].mean()), measure)
            for measure, (held, stated) in claims.items()
        ]
        p_value, measure = min(tests)
        held, stated = (side[picked].mean() for side in claims[measure])
        tested.append((feature, rule, int(picked.sum()), measure, stated, held, p_value))
    table = pd.DataFrame(tested, columns=_COLUMNS).sort_values("p_value", kind="stable")
    table["p_value"] = (table["p_value"] * len(slices) * len(claims)).clip(upper=1)
    apart = (table["found"] - table["stated"]).abs() > NEGLIGIBLE
    return table.assign(flagged=(table["p_value"] < FALSE_ALARMS) & apart).reset_index(drop=True)


def _claims(scores: Scores) -> dict[str, tuple[Array, Array]]:
    """Return whether each claim held, and its stated probability: (rows, targets in a row)."""
    errors = scores.errors
    assert errors is not None
    if scores.ranks is None:
        return {"accuracy": (1 - errors.actual, 1 - errors.expected)}
    reach = np.zeros(errors.actual.shape)
    known = np.ones(reach.shape, bool) if errors.known is None else errors.known
    reach[known] = np.abs(2 * scores.ranks - 1)
    return {
        f"{level:.0%} coverage": (filled(reach <= level, known), np.full(reach.shape, level))
        for level in (LEVEL, 0.5)
    }


def _p_value(held: Array, stated: float) -> float:
    """Bound the chance of a share of successes this far from `stated`, on either side.

    Successes with unequal probabilities spread less than a binomial with their mean (Hoeffding,
    1956). A row's several targets may all err together, which costs a factor e (Bentkus, 2004).
    """
    from scipy.special import bdtr

    rows, total, stated = len(held), held.mean(1).sum(), min(max(stated, 0.0), 1.0)
    below = bdtr(min(rows, math.ceil(total - 1e-9)), rows, stated)
    above = bdtr(min(rows, math.ceil(rows - total - 1e-9)), rows, 1 - stated)
    return 2 * float(min(below, above)) * (math.e if held.shape[1] > 1 else 1)


def _own_slices(post: Posterior, scores: Scores) -> Iterator[Slice]:
    errors = scores.errors
    assert errors is not None
    expected, single = errors.expected.mean(1), errors.guess.shape[1] == 1
    if post.task == "regression":
        yield from _by_range("predicted s.d.", np.sqrt(expected))
        yield from _by_range("predicted mean", errors.guess[:, 0]) if single else ()
        return
    yield from _by_range("confidence", 1 - expected)
    classes = post.preprocessing.classes if post.preprocessing else None
    for code in np.unique(errors.guess) if single else ():
        rule = f"predicted class = {classes[code] if classes else code}"
        yield "predicted class", rule, errors.guess[:, 0] == code


def _by_number(name: str, values: Array) -> Iterator[Slice]:
    distinct = np.unique(values[values == values])
    if len(distinct) > 4:
        return _by_range(name, values)
    return ((name, f"{name} = {value:.4g}", values == value) for value in distinct)


def _by_range(name: str, values: Array) -> Iterator[Slice]:
    """Yield the four quarters and the two halves of numbers or days; gaps are in none."""
    known = np.sort(values[values == values])
    if not len(known):
        return
    cuts = [known[(len(known) - 1) * quarter // 4] for quarter in (1, 2, 3)]
    texts = _spell(cuts)
    for at in (0, 1):
        yield name, f"{name} ≤ {texts[at]}", values <= cuts[at]
        yield name, f"{name} > {texts[at + 1]}", values > cuts[at + 1]
        between = (cuts[at] < values) & (values <= cuts[at + 1])
        yield name, f"{texts[at]} < {name} ≤ {texts[at + 1]}", between


def _spell(cuts: list[Any]) -> list[str]:
    """Write numbers with enough figures to tell them apart."""
    if isinstance(cuts[0], np.datetime64):
        return [str(cut) for cut in cuts]
    for figures in range(3, 17):
        texts = [f"{float(f'{cut:.{figures}g}'):.16g}" for cut in cuts]
        if len(set(texts)) == len(set(cuts)):
            break
    return texts
