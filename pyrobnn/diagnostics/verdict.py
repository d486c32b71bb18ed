"""The comparison in plain words: what is best, how surely, and what to try where it falls short."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.convergence import MAX_RHAT, MIN_ESS, MIN_LENGTH
from pyrobnn.posterior import Record

# What widens a method's predictions, and what narrows them.
_OVERCONFIDENT = {
    "map": "`Laplace()` or `Ensemble()`, which allow for doubt about the weights",
    "laplace": "tuning the prior on held-out rows with `fit(..., valid=(x, y))`, or `SGHMC()`",
    "vi": "`Ensemble(method=VI())` or `SGHMC()`, since one Gaussian guide tends to be too narrow",
    "low-rank-vi": "a higher `LowRank(rank)`, or `Ensemble(method=VI(guide='singular'))`",
    "ensemble": "`Ensemble(method=Laplace())` or `SGHMC()`",
}
_UNDERCONFIDENT = {
    "map": "training for longer with `MAP(epochs=...)`, or a larger `Isotropic(scale=...)`",
    "laplace": "tuning the prior on held-out rows with `fit(..., valid=(x, y))`, or "
    "`Laplace(temperature=0.3)`",
    "vi": "training for longer with `VI(epochs=...)`, or `VI(kl_weight=0.1)`",
    "low-rank-vi": "a higher `LowRank(rank)`, or `VI(guide='singular', kl_weight=0.1)`",
    "ensemble": "longer training with `Ensemble(method=MAP(epochs=...))`, or a larger "
    "`Isotropic(scale=...)`",
}


@dataclass(frozen=True)
class Finding:
    """Something wrong with one posterior. Backticks in the text mark code.

    Attributes:
        name: The posterior's name.
        label: A word or two for the kind of fault.
        problem: A sentence that says what was seen.
        remedy: What to try, as a phrase that follows "Try"; empty if `problem` says it.
    """

    name: str
    label: str
    problem: str
    remedy: str = ""

    def __str__(self) -> str:
        remedy = f" Try {self.remedy}." if self.remedy else ""
        return f"{self.name} ({self.label}): " + f"{self.problem}{remedy}".replace("`", "")


def headline(entries: list[Entry]) -> list[str]:
    """Say which entry is best, and whether its lead could be chance."""
    best, *others = entries
    nll, seen = best.scores.summary["nll"], any(entry.seen for entry in entries)
    rows = f"{len(best.scores.log_score):,} {'training' if seen else 'held-out'} rows"
    if not math.isfinite(nll):
        return [f"No method has a finite log score on the {rows}, so none can be ranked."]
    if others:
        sentences = [f"{best.name} predicts best, with an NLL of {nll:.3f} on {rows}."]
        sentences += _lead(best, others)
    else:
        sentences = [f"{best.name} has an NLL of {nll:.3f} on {rows}."]
        if best.post.record.method != "map":
            sentences.append("It is the only method here; add a MAP fit to see what it gains.")
    if seen:
        sentences.append(
            "These scores are not held out, so the ranking favours whatever overfits most. "
            "Go by the leave-one-out scores, or better, score rows that no fit has seen."
        )
    return sentences


def findings(entries: list[Entry]) -> list[Finding]:
    """List the faults of each entry. `entries` are best first."""
    baseline = next((e for e in entries if e.post.record.method == "map"), None)
    found: list[Finding] = []
    for entry in entries:
        found += _scores(entry, baseline)
        found += _chains(entry)
        found += _calibration(entry)
        found += [Finding(entry.name, "warning", text) for text in entry.post.record.warnings]
    return found


def _lead(best: Entry, others: list[Entry]) -> Iterator[str]:
    second = others[0]
    gap, error = second.gap(best)
    lead = f"Its lead over {second.name}, {gap:.2g},"
    if gap == 0:
        yield f"{second.name} scores exactly the same."
    elif not math.isfinite(error):
        yield f"Its lead over {second.name} has no standard error, so it cannot be judged."
    elif gap <= error:
        yield f"{lead} is within its standard error of {error:.2g}: treat the two as tied."
    elif gap <= 2 * error:
        yield (
            f"{lead} exceeds its standard error of {error:.2g}, but by less than twice: "
            f"it may be real, and more test rows would settle it."
        )
    else:
        yield f"{lead} is more than twice its standard error of {error:.2g}: unlikely to be chance."
    tied = [other for other in others if other.gap(best)[0] <= other.gap(best)[1]]
    if tied:
        cheapest = min(tied, key=lambda entry: entry.post.record.seconds)
        seconds, most = cheapest.post.record.seconds, best.post.record.seconds
        if most > max(2 * seconds, seconds + 1):
            yield (
                f"Of the methods within one standard error of it, {cheapest.name} is the "
                f"cheapest: {seconds:.1f} s to fit against {most:.1f} s."
            )


def _scores(entry: Entry, baseline: Entry | None) -> Iterator[Finding]:
    if not math.isfinite(entry.scores.summary["nll"]):
        problem = "Its log score is not finite: it rules out a target that occurred."
        yield Finding(entry.name, "no score", problem, "checking the targets and the likelihood")
    elif baseline is not None and entry.post.record.method != "map" and not entry.seen:
        gap, error = entry.gap(baseline)
        if gap > max(2 * error, 1e-3):
            problem = (
                f"It predicts worse than the plain network (MAP), by {gap:.2g} in NLL with a "
                f"standard error of {error:.2g}."
            )
            too_sure = entry.miscalibration and entry.miscalibration.label == "overconfident"
            remedy = _overfit(entry) if too_sure else _underfit(entry)
            yield Finding(entry.name, "worse than MAP", problem, remedy)


def _chains(entry: Entry) -> Iterator[Finding]:
    chains, settings = entry.convergence, entry.post.record.settings
    if chains is None or chains.status == "converged":
        return
    spacing = "steps_per_sample" if "steps_per_sample" in settings else "num_samples"
    smaller = f"`{settings.get('type')}(step_size=...)`" if "step_size" in settings else None
    label, problem, remedy = {
        "short": (
            "too few draws",
            f"With {chains.length} draws a chain, convergence cannot be judged; "
            f"R-hat needs at least {MIN_LENGTH}.",
            f"`{settings.get('type')}(num_samples=100)`",
        ),
        "broken": (
            "unconverged",
            "Some draws give NaN or infinity.",
            f"a smaller {smaller}" if smaller else "standardising the inputs and targets",
        ),
        "stuck": (
            "unconverged",
            "A chain never moved, so its draws say nothing about uncertainty.",
            f"a larger {smaller}" if smaller else _scaled(settings, warmup_steps=4),
        ),
        "unmixed": (
            "unconverged",
            f"Its chains have not converged: R-hat is {chains.rhat:.2f} and should be under "
            f"{MAX_RHAT}. Its scores stand as measured, but its draws are not yet the posterior.",
            _scaled(settings, **{"warmup_steps": 1 if spacing != "num_samples" else 4, spacing: 4}),
        ),
        "sparse": (
            "low ESS",
            f"Its chains agree, but are worth only about {chains.ess:.0f} independent draws; "
            f"intervals need {MIN_ESS}.",
            _scaled(settings, num_samples=max(2, math.ceil(1.5 * MIN_ESS / max(1, chains.ess)))),
        ),
    }[chains.status]
    yield Finding(entry.name, label, problem, remedy)


def _calibration(entry: Entry) -> Iterator[Finding]:
    found = entry.miscalibration
    if found is None or entry.seen:
        return
    chance = f"where chance on {len(entry.scores.log_score):,} rows explains"
    usual = f"{chance} {max(0, found.low):.1%} to {found.high:.1%}"
    seen = f"{found.value:.1%}"
    problem = {
        "coverage": f"Its {found.ideal:.0%} intervals hold {seen} of the targets, {usual}.",
        "accuracy": f"It is {found.ideal:.1%} sure on average but {seen} right, {usual}.",
        "ece": f"It is too sure of some rows and not sure enough of others: its ECE is "
        f"{found.value:.3f}, {chance} up to {found.high:.3f}.",
    }[found.measure]
    remedy = _underfit(entry) if found.label == "underconfident" else _overfit(entry)
    yield Finding(entry.name, found.label, problem, remedy)


def _overfit(entry: Entry) -> str:
    record = entry.post.record
    if entry.post.has_chains:
        more = _scaled(record.settings, num_chains=2)
        return f"more chains, as in {more}, or a smaller `Isotropic(scale=...)`"
    return _OVERCONFIDENT.get(_kind(record), "`Ensemble()` or `SGHMC()`")


def _underfit(entry: Entry) -> str:
    record = entry.post.record
    if entry.post.has_chains:
        remedy = f"a longer warm-up, as in {_scaled(record.settings, warmup_steps=4)}"
        if "temperature" in record.settings:
            remedy += f", or a colder posterior with {_scaled(record.settings, temperature=0.3)}"
        return remedy
    if record.settings.get("predictive") == "sampled":
        return '`Laplace(predictive="linearized")`, since sampled networks underfit'
    return _UNDERCONFIDENT.get(_kind(record), "a longer fit, or `Laplace()`")


def _kind(record: Record) -> str:
    """Name the method whose remedies apply: Laplace's do to an ensemble of it."""
    inner = record.settings.get("method") or {}
    return "laplace" if inner.get("type") == "Laplace" else record.method


def _scaled(settings: Mapping[str, Any], **factors: float) -> str:
    """Write the method's constructor with some of the settings it ran with multiplied."""
    arguments = (
        f"{key}={settings[key] * factor:.10g}" if settings.get(key) else f"{key}=..."
        for key, factor in factors.items()
        if factor != 1
    )
    return f"`{settings.get('type')}({', '.join(arguments)})`"
