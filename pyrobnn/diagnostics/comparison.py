"""Rank posteriors by their log score on the same held-out rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.chains.draws import Draws, collect
from pyrobnn.diagnostics.chains.loo import Loo, ParetoK, influence, loo
from pyrobnn.diagnostics.held_out import Screening, held_out, read_once
from pyrobnn.diagnostics.scores.calibration import Miscalibration, miscalibration
from pyrobnn.diagnostics.scores.evaluation import Scores, check_posterior, score
from pyrobnn.diagnostics.scores.metrics import standard_error
from pyrobnn.errors import IncompatibleError, SettingError, warn
from pyrobnn.inference.chains.convergence import Convergence, convergence
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.shares import best_shares

if TYPE_CHECKING:
    import pandas as pd

MAX_ROWS = 1000
NUM_REPLICATES = 20
_MAX_TARGETS = 2**15
_TEMPERING = ("temperature", "likelihood_temperature", "kl_weight")
_ARVIZ_COLUMNS = ("elpd", "se", "elpd_diff", "dse", "weight")


@dataclass(frozen=True)
class Entry:
    """One posterior with all that has been measured about it.

    Attributes:
        scores: On every row of the data that `screening` keeps.
        miscalibration: `None` if chance explains the scores of calibration.
        draws: On at most `MAX_ROWS` of them, with at least `NUM_REPLICATES` for a point estimate.
        seen: Whether the data is what the posterior was fitted to.
        convergence: `None` unless the draws are Markov chains.
        loo: `None` without training rows or with too few draws.
        loo_doubts: Each reason not to trust `loo`, as a phrase.
        influence: The Pareto k of held-out rows, where there are no training rows for LOO.
        screening: Which rows of the data were left out; `None` if they were not screened.
    """

    name: str
    post: Posterior
    scores: Scores
    miscalibration: Miscalibration | None
    draws: Draws
    seen: bool
    convergence: Convergence | None
    loo: Loo | None
    loo_doubts: tuple[str, ...]
    influence: ParetoK | None
    screening: Screening | None = None

    @property
    def is_held_out(self) -> bool:
        """Whether the scored rows were found to be new to every posterior of the comparison."""
        return self.screening is not None and not self.screening.unchecked

    def gap(self, other: Entry) -> tuple[float, float]:
        """Return this NLL less the other's, and the standard error of that paired difference."""
        with np.errstate(invalid="ignore"):
            differences = other.scores.log_score - self.scores.log_score
        return float(differences.mean()), standard_error(differences)


def compare(
    posts: Mapping[str, Posterior], data: Any, *, train: Any = None, seed: int = 0
) -> pd.DataFrame:
    """Rank posteriors by their mean log score on held-out rows.

    Args:
        posts: Posteriors of one task, by name.
        data: Held-out rows: (x, y), a `Dataset` or a `DataLoader`. Any that one of the posteriors
            was fitted or tuned on are left out for all, with a warning.
        train: The rows they were fitted to, for PSIS-LOO. They also let `data` be checked for a
            posterior that was saved without `row_hashes`.
        seed: For predictions that draw at random.

    Returns:
        A row for each posterior, best first, with these columns:

        - "nll" and "nll_se"; "nll_diff" from the best, and its paired "nll_diff_se".
        - The other scores of `evaluate`, and the cost in "seconds" and "gradient_steps".
        - "parameters", the fitted numbers that predictions need, and VI's "kl_weight".
        - `az.compare`'s columns for those rows: "elpd", "se", "elpd_diff", "dse" and "weight".
        - "rhat" and "ess", which are NaN except for Markov chains.
        - With training rows, those of PSIS-LOO under the same names, prefixed "loo_",
            "p_loo", "loo_rows", "pareto_k_max", "pareto_k_bad" and "loo_doubtful". Without them,
            "held_out_k_max" and "held_out_k_bad": the Pareto k of adding a held-out row.

        Its `attrs` has the number of "rows" scored, of those "left_out", and "held_out": whether
        the scored rows were found to be new to every posterior.

    Raises:
        DataError: If no row is new, unless `data` is a posterior's whole training set.
    """
    check_posts(posts)
    if not posts:
        raise SettingError("compare needs at least one posterior, as {'name': post}.")
    return tabulate(assess(posts, data, train, seed, screened=True))


def assess(
    posts: Mapping[str, Posterior], data: Any, train: Any, seed: int, *, screened: bool = False
) -> list[Entry]:
    """Measure each posterior, and return them best first. If `screened`, only on unseen rows."""
    seen = {name: post.was_fitted_on(data) for name, post in posts.items()}
    data, screening = read_once(posts.values(), data), None
    rows = _read(posts, data)
    if screened and not any(seen.values()):
        screening = held_out(posts, data, "their scores would flatter whatever overfits", train)
        rows = {name: screening.select(*pair) for name, pair in rows.items()}
    train_rows = None if train is None else _read(posts, train)
    if train is None and any(seen.values()):
        train, train_rows = data, rows
    if any(seen.values()):
        names = ", ".join(repr(name) for name in posts if seen[name])
        warn(
            f"The data is what {names} was fitted to, so the scores are not held out and "
            f"flatter whatever overfits. Pass other rows as the data, and these as train=."
        )
    entries = [
        _measure(
            name,
            post,
            rows[name],
            None if train_rows is None else train_rows[name],
            seen=seen[name],
            recognised=train is not None and post.was_fitted_on(train),
            seed=seed,
        )
        for name, post in posts.items()
    ]
    entries = [replace(entry, screening=screening) for entry in entries]
    return sorted(
        entries, key=lambda e: (np.isnan(e.scores.summary["nll"]), e.scores.summary["nll"])
    )


def tabulate(entries: list[Entry]) -> pd.DataFrame:
    """Return the table of `compare` for entries that are in order."""
    import pandas as pd

    nan, rows = float("nan"), []
    for entry in entries:
        gap, error = entry.gap(entries[0])
        summary, record, chains = entry.scores.summary, entry.post.record, entry.convergence
        rows.append(
            {"nll": summary["nll"], "nll_se": standard_error(entry.scores.log_score)}
            | {"nll_diff": gap, "nll_diff_se": error}
            | summary
            | {"seconds": record.seconds, "gradient_steps": record.gradient_steps}
            | {"parameters": entry.post.count_parameters(), "kl_weight": kl_weight(entry.post)}
            | {"rhat": chains.rhat if chains else nan, "ess": chains.ess if chains else nan}
        )
    index = pd.Index([entry.name for entry in entries], name="name")
    table = pd.DataFrame(rows, index=index)
    table = table.join(_stack({entry.name: entry.scores.log_score for entry in entries}))
    if any(entry.loo or entry.loo_doubts for entry in entries):
        estimates = {entry.name: entry.loo for entry in entries if entry.loo}
        table = table.join(
            _stack({n: r.log_score for n, r in estimates.items()}).add_prefix("loo_")
        )
        table["p_loo"] = [e.loo.p_loo if e.loo else nan for e in entries]
        table["loo_rows"] = [len(e.loo.log_score) if e.loo else 0 for e in entries]
        table["pareto_k_max"] = [e.loo.pareto_k.largest if e.loo else nan for e in entries]
        table["pareto_k_bad"] = [e.loo.pareto_k.num_bad if e.loo else nan for e in entries]
        table["loo_doubtful"] = [bool(e.loo_doubts) for e in entries]
    else:
        table["held_out_k_max"] = [e.influence.largest if e.influence else nan for e in entries]
        table["held_out_k_bad"] = [e.influence.num_bad if e.influence else nan for e in entries]
    best = entries[0]
    left_out = int(best.screening.seen.sum()) if best.screening else 0
    rows_scored = len(best.scores.log_score)
    table.attrs = {"rows": rows_scored, "left_out": left_out, "held_out": best.is_held_out}
    return table


def vi_settings(post: Posterior) -> Mapping[str, Any]:
    """Return the settings of the VI behind a posterior or its members, or none."""
    settings = post.record.settings
    while isinstance(settings.get("method"), Mapping):
        settings = settings["method"]
    return settings if "kl_weight" in settings else {}


def kl_weight(post: Posterior) -> float:
    """Return the factor that VI put on the KL term, or NaN for another method."""
    return float(vi_settings(post).get("kl_weight", "nan"))


def _measure(
    name: str,
    post: Posterior,
    rows: tuple[Any, Any],
    train: tuple[Any, Any] | None,
    *,
    seen: bool,
    recognised: bool,
    seed: int,
) -> Entry:
    x, y = rows
    scores = score(post.predict(x, seed=seed), y)
    max_rows = min(MAX_ROWS, max(2, _MAX_TARGETS // y[0].numel()))
    draws = collect(post, x, y, max_rows=max_rows, seed=seed, repeat_to=NUM_REPLICATES)
    chains = convergence(draws.quantities) if post.has_chains else None
    mixing = chains.mixing.get("prediction") if chains else None
    efficiency = mixing.ess_bulk / draws.count if mixing else 1.0
    result, added = None, None
    doubts: tuple[str, ...] = ()
    if train is None:
        added = influence(draws.log_likelihood, efficiency)
    else:
        fitted = draws if train is rows else collect(post, *train, max_rows=max_rows, seed=seed)
        result = loo(fitted.log_likelihood, efficiency)
        doubts = _doubts(post, result, chains, recognised)
    return Entry(
        name, post, scores, miscalibration(scores), draws, seen, chains, result, doubts, added
    )


def _doubts(
    post: Posterior, result: Loo | None, chains: Convergence | None, recognised: bool
) -> tuple[str, ...]:
    if result is None:
        return ("too few draws for LOO",)
    reasons = {
        "not the rows it was fitted to": not recognised,
        "approximate posterior": chains is None,
        "tempered": _tempered(post.record.settings),
        "class weights": getattr(post.model.likelihood, "class_weights", None) is not None,
        "chains not converged": chains is not None and not chains.usable,
        "high Pareto k": result.pareto_k.num_bad > 0,
    }
    return tuple(reason for reason, holds in reasons.items() if holds)


def _tempered(settings: Mapping[str, Any]) -> bool:
    return any(
        _tempered(value)
        if isinstance(value, Mapping)
        else key in _TEMPERING and value not in (None, 1)
        for key, value in settings.items()
    )


def _stack(log_scores: Mapping[str, Array]) -> pd.DataFrame:
    """Return the columns of `az.compare` for those pointwise log scores that are finite."""
    import pandas as pd

    scores = pd.DataFrame(
        {n: values for n, values in log_scores.items() if np.isfinite(values).all()}
    )
    if scores.empty:
        return pd.DataFrame(columns=_ARVIZ_COLUMNS, dtype=float)
    behind, root = scores.rsub(scores[scores.sum().idxmax()], axis=0), len(scores) ** 0.5
    totals = {"elpd": scores.sum(), "se": root * scores.std(ddof=0)}
    totals |= {"elpd_diff": behind.sum(), "dse": root * behind.std(ddof=0)}
    return pd.DataFrame(totals).assign(weight=best_shares(scores.to_numpy()))


def _read(posts: Mapping[str, Posterior], data: Any) -> dict[str, tuple[Any, Any]]:
    data = read_once(posts.values(), data)
    return {name: post.observed(data) for name, post in posts.items()}


def check_posts(posts: Mapping[str, Posterior]) -> None:
    """Raise unless `posts` maps names to posteriors of one task."""
    if not isinstance(posts, Mapping):
        raise SettingError(
            f"posts must be a dict such as {{'laplace': post}}, not a {type(posts).__name__}."
        )
    for name, post in posts.items():
        if not isinstance(name, str):
            raise SettingError(f"The names of posteriors must be text, and {name!r} is not.")
        check_posterior(post, f"posts[{name!r}]")
    tasks = {name: post.task for name, post in posts.items()}
    if len(set(tasks.values())) > 1:
        raise IncompatibleError(f"Only posteriors of one task can be compared; these are {tasks}.")
