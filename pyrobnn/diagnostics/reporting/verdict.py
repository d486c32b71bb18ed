"""The comparison in plain words: what is best, how surely, and what to try where it falls short."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.inference.chains.convergence import MAX_RHAT, MIN_LENGTH, USABLE_RHAT, Convergence
from pyrobnn.inference.method import METHODS, Fault, Method
from pyrobnn.models.nets.table import TableNet

_APART = 1.5  # an R-hat from which the chains hardly overlap
_CONFORMAL = "`diagnostics.conformalize` on unseen rows, for intervals or sets that cover as stated"
_REMEDIES: dict[Fault, str] = {  # where a method has none of its own
    "overconfident": _CONFORMAL,
    "underconfident": _CONFORMAL,
    "broken": "a shorter step",
    "stuck": "a longer warm-up",
    "unmixed": "longer chains",
    "apart": "judge them as an ensemble, by their scores",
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
    kind = "training " if seen else "held-out " if best.is_held_out else ""
    rows = f"{len(best.scores.log_score):,} {kind}rows"
    if not math.isfinite(nll):
        return [f"No method has a finite log score on the {rows}, so none can be ranked."]
    if others:
        sentences = [f"{best.name} predicts best, with an NLL of {nll:.3f} on {rows}."]
        sentences += _lead(best, others)
    else:
        sentences = [f"{best.name} has an NLL of {nll:.3f} on {rows}."]
        if not _kind(best).is_point_estimate:
            sentences.append("It is the only method here; add a MAP fit to see what it gains.")
    if seen:
        sentences.append(
            "These scores are not held out, so the ranking favours whatever overfits most. "
            "Go by the leave-one-out scores, or better, score rows that no fit has seen."
        )
    return sentences


def findings(entries: list[Entry]) -> list[Finding]:
    """List the faults of each entry. `entries` are best first."""
    baseline = next((e for e in entries if _kind(e).is_point_estimate), None)
    faults: list[Finding] = []
    for entry in entries:
        faults += _scores(entry, baseline)
        faults += _chains(entry)
        faults += _calibration(entry)
        faults += [Finding(entry.name, "warning", text) for text in entry.post.record.warnings]
    return faults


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
    elif baseline is not None and not _kind(entry).is_point_estimate and not entry.seen:
        gap, error = entry.gap(baseline)
        if gap > max(2 * error, 1e-3):
            problem = (
                f"It predicts worse than the plain network (MAP), by {gap:.2g} in NLL with a "
                f"standard error of {error:.2g}."
            )
            too_sure = entry.miscalibration and entry.miscalibration.label == "overconfident"
            remedy = _remedy(entry, "overconfident" if too_sure else "underconfident")
            yield Finding(entry.name, "worse than MAP", problem, remedy.replace(_CONFORMAL, ""))


def _chains(entry: Entry) -> Iterator[Finding]:
    chains, settings = entry.convergence, entry.post.record.settings
    if chains is None or chains.status == "converged":
        return
    more = "more draws"
    if "num_samples" in settings:
        count = 100 if chains.status == "short" else settings["num_samples"] * _lengthening(chains)
        more = f"`{settings['type']}(num_samples={count})`"
    label, problem, remedy = {
        "short": (
            "too few draws",
            f"With {chains.length} draws a chain, convergence cannot be judged; "
            f"R-hat needs at least {MIN_LENGTH}.",
            more,
        ),
        "broken": (
            "unconverged",
            "Some draws give NaN or infinity.",
            _remedy(entry, "broken"),
        ),
        "stuck": (
            "unconverged",
            "A chain never moved, so its draws say nothing about uncertainty.",
            _remedy(entry, "stuck"),
        ),
        "unmixed": (
            "unconverged",
            f"Its chains have not converged: R-hat is {chains.rhat:.2f} and should be under "
            f"{MAX_RHAT}. Its scores stand as measured, but its draws are not yet the posterior.",
            _remedy(entry, "unmixed"),
        ),
        "sparse": (
            "low ESS",
            f"Its chains agree, but are worth only about {chains.ess:.0f} independent draws; "
            f"convergence needs over {chains.needed_ess}.",
            more,
        ),
        "nearly converged": (
            "nearly converged",
            f"Its chains are good for means, but not yet for the ends of intervals: R-hat is "
            f"{chains.rhat:.3f}, bulk ESS {chains.ess:.0f} and tail ESS {chains.ess_tail:.0f}. "
            f"Convergence needs R-hat under {MAX_RHAT} and both over {chains.needed_ess}.",
            more,
        ),
    }[chains.status]
    if isinstance(entry.post.model.network.module, TableNet) and chains.mixing:
        # Its chains are meant to be short, and a method that is named gets another network.
        seconds = max(120, math.ceil(4 * entry.post.record.seconds))
        problem = (
            f"Its chains do not yet agree (R-hat is {chains.rhat:.2f}). Its scores stand as "
            f"measured, and a longer run would steady the bands of its effects."
        )
        remedy = f"`fit(..., time_budget={seconds})`"
    elif chains.mixing:
        problem += _distance(entry, chains)
        if chains.rhat > _APART and chains.status == "unmixed":
            remedy = (
                f"{_remedy(entry, 'unmixed')}. If R-hat does not fall, {_remedy(entry, 'apart')}"
            )
        elif "time_budget" in settings and math.isfinite(chains.shortfall):
            seconds = math.ceil(2 * max(chains.shortfall, 1) * max(entry.post.record.seconds, 1))
            remedy += f", or `fit(..., time_budget={seconds})`, which stops once they converge"
    yield Finding(entry.name, label, problem, remedy)


def _lengthening(chains: Convergence) -> int:
    """Return a factor on the draws that should converge, with room to spare."""
    return max(2, math.ceil(2 * chains.shortfall)) if math.isfinite(chains.shortfall) else 2


def _distance(entry: Entry, chains: Convergence) -> str:
    """Say how far the chains are from converging, or from being usable if that is far off."""
    seconds, usable = entry.post.record.seconds, max(1.5, (chains.rhat - 1) / (USABLE_RHAT - 1))
    if chains.rhat > _APART or not math.isfinite(chains.shortfall):
        return " They hardly overlap, so the length that would join them cannot be estimated."
    text = f" At this rate they need about {max(chains.shortfall, 1.5):.2g} times the length"
    text += f", or {_duration(max(chains.shortfall, 1.5) * seconds)}" * (seconds > 0)
    if chains.status == "unmixed":
        text += f"; {usable:.2g} times would make them good for means"
    return f"{text}."


def _duration(seconds: float) -> str:
    return f"{math.ceil(seconds)} s" if seconds < 120 else f"{seconds / 60:.0f} minutes"


def _calibration(entry: Entry) -> Iterator[Finding]:
    fault = entry.miscalibration
    if fault is None or entry.seen:
        return
    chance = f"where chance on {len(entry.scores.log_score):,} rows explains"
    usual = f"{chance} {max(0, fault.low):.1%} to {fault.high:.1%}"
    seen = f"{fault.value:.1%}"
    problem = {
        "coverage": f"Its {fault.ideal:.0%} intervals hold {seen} of the targets, {usual}.",
        "accuracy": f"It is {fault.ideal:.1%} sure on average but {seen} right, {usual}.",
        "ece": f"It is too sure of some rows and not sure enough of others: its ECE is "
        f"{fault.value:.3f}, {chance} up to {fault.high:.3f}.",
    }[fault.measure]
    remedy = _remedy(
        entry, "underconfident" if fault.label == "underconfident" else "overconfident"
    )
    yield Finding(entry.name, fault.label, problem, remedy)


def _remedy(entry: Entry, fault: Fault) -> str:
    return _kind(entry).remedy(fault, entry.post.record.settings) or _REMEDIES[fault]


def _kind(entry: Entry) -> type[Method]:
    """Return the class of the entry's method, or the base if this process has not defined it."""
    return METHODS.get(entry.post.record.settings.get("type", ""), Method)
