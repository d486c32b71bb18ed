"""What the owner of a table needs first: how well its target is predicted, and against what."""

import math
from collections.abc import Mapping, Sequence

from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.explaining.baselines import CONSTANT, LINEAR, Baseline
from pyrobnn.diagnostics.reporting.parts import three_figures
from pyrobnn.diagnostics.scores.metrics import standard_error


def opening(best: Entry, table: Preprocessing, baselines: Sequence[Baseline]) -> list[str]:
    """Return sentences on the best entry's accuracy, its calibration and the baselines."""
    summary, fault = best.scores.summary, best.miscalibration
    constant = next((one.scores.summary for one in baselines if one.name == CONSTANT), None)
    rows = f"{best.scores.rows:,} {'held-out ' * best.is_held_out}rows"
    if table.classes:
        first = f"{table.target!r} is predicted rightly in {summary['accuracy']:.1%} of {rows}"
        if constant:
            first += f", against {constant['accuracy']:.1%} for always naming the commonest class"
        second = "Its probabilities can be taken as they stand."
        if fault:
            second = f"Its probabilities are {fault.label}, so do not take them as they stand."
    else:
        size = three_figures([summary["rmse"]])
        first = (
            f"{table.target!r} is predicted with a typical error (RMSE) of {size(summary['rmse'])} "
            f"on {rows}"
        )
        if constant:
            first += f", against {size(constant['rmse'])} for a constant guess"
        standing = ": as many as they should."
        if fault:
            standing = f": they are too {'wide' if fault.label == 'underconfident' else 'narrow'}."
        second = (
            f"The 90% intervals are {size(summary['width'])} wide on average, and hold "
            f"{summary['coverage']:.1%} of the targets{standing}"
        )
    return [f"{first}.", second, *_against(best, baselines)]


def on_forecasts(summary: Mapping[str, float]) -> str:
    """Return a sentence on the scores of `one_step`."""
    size, last = three_figures([summary["rmse"]]), summary["persistence_rmse"]
    against = f", against {size(last)} for repeating the last value" if math.isfinite(last) else ""
    return (
        f"Those predictions use no recent target. One step ahead, knowing the earlier ones, the "
        f"RMSE is {size(summary['rmse'])}{against}, and the 90% intervals hold "
        f"{summary['coverage']:.1%}."
    )


def _against(best: Entry, baselines: Sequence[Baseline]) -> list[str]:
    """Compare log scores row by row. Within two standard errors is a tie."""
    outcomes: dict[str, list[str]] = {"beats": [], "ties with": [], "loses to": []}
    for one in baselines:
        gains = best.scores.log_score - one.scores.log_score
        is_clear = abs(gains.mean()) > 2 * standard_error(gains)
        outcome = ("beats" if gains.mean() > 0 else "loses to") if is_clear else "ties with"
        outcomes[outcome].append("a " * (one.name in (CONSTANT, LINEAR)) + one.name)
    clauses = [f"{verb} {_joined(names)}" for verb, names in outcomes.items() if names]
    judge = "By NLL, which judges both accuracy and uncertainty"
    return [f"{judge}, {best.name} {', and '.join(clauses)}."] * bool(clauses)


def _joined(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
