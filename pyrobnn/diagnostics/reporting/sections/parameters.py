"""The named parameters: a table, and each one's prior beside its posterior."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from pyrobnn import arviz_compat
from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.chains.parameters import labelled_parameters
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Cell,
    Evidence,
    Gallery,
    Key,
    Name,
    Part,
    Picture,
    Section,
    Table,
    Text,
    number,
    three_figures,
)
from pyrobnn.inference.chains.convergence import USABLE_ESS, USABLE_RHAT, split

ORDER = 35

_ENTRIES, _ROWS, _PICTURES = 12, 60, 12  # at most, of one parameter; in a table; on the page
_COLUMNS = ("Mean", "S.d.", "5%", "95%", "Prior 5%", "Prior 95%", "R-hat", "Bulk ESS")

Columns: TypeAlias = dict[str, Array]  # (chain, draw) for each entry of each parameter


def build(evidence: Evidence) -> Section | None:
    """Return the section, if some posterior has named parameters."""
    columns = {}
    for entry in evidence.entries:
        posterior, prior = labelled_parameters(entry.post, entry.draws)
        if posterior:
            columns[entry.name] = _columns(posterior), _columns(prior)
    if not columns:
        return None
    entries = {entry.name: entry for entry in evidence.entries}
    labels = list(dict.fromkeys(label for posterior, _ in columns.values() for label in posterior))
    rows = [
        [
            Cell(label, "words"),
            evidence.method(entries[name]),
            *_cells(entries[name], posterior[label], prior.get(label)),
        ]
        for label in labels[:_ROWS]
        for name, (posterior, prior) in columns.items()
        if label in posterior
    ]
    known = [label for label in labels if any(label in prior for _, prior in columns.values())]
    pictures = [_picture(label, columns, evidence) for label in known[:_PICTURES]]
    text = (
        "The noise, the priors' scales, and a Pyro model's own sites. A method that keeps one "
        f"value shows no spread. A vector shows its first {_ENTRIES} entries; `to_arviz` has all."
    )
    parts: list[Part] = [Text(text), Table(["Parameter", "Method", *_COLUMNS], rows)]
    if pictures:
        key = Key(
            [*(evidence.method(entries[name]) for name in columns), Name("prior", style.MUTED)]
        )
        note = (
            "Each bar holds the middle 90% of the draws, and its thick part the middle half. A "
            "posterior that is as wide as its prior has learned little from the data."
        )
        parts += [key, Gallery(pictures, columns=4), Text(note, note=True)]
    return Section("Parameters", parts)


def _columns(data: Any) -> Columns:
    """Label each entry as ArviZ does, with the smallest parameters first."""
    columns = {}
    for name, values in sorted(data.items(), key=lambda item: item[1].size):
        places = itertools.product(*(values[dim].values for dim in values.dims[2:]))
        flat = values.values.reshape(*values.shape[:2], -1)
        for at, place in enumerate(itertools.islice(places, _ENTRIES)):
            index = f"[{', '.join(map(str, place))}]" * (
                flat.shape[2] > 1 or "layer" in values.dims
            )
            columns[f"{name}{index}"] = flat[..., at].astype(float)
    return columns


def _cells(entry: Entry, draws: Array, prior: Array | None) -> list[object]:
    varies = np.ptp(draws) > 0
    spread = [draws.std(), *np.quantile(draws, [0.05, 0.95])] if varies else [math.nan] * 3
    before = [math.nan] * 2 if prior is None else np.quantile(prior, [0.05, 0.95])
    rhat = ess = math.nan
    if varies and entry.convergence and entry.convergence.mixing:
        rhat, ess, _ = (float(v[0]) for v in arviz_compat.convergence(split(draws)[..., None]))
    # Two figures of the spread, however far from zero the mean is.
    form = three_figures([10 * spread[0] if varies else abs(draws.mean())])
    return [
        *map(form, (draws.mean(), *spread)),
        *(three_figures([abs(value)])(value) for value in before),
        Cell(number(rhat), "bad" if rhat > USABLE_RHAT else ""),
        Cell(number(ess, 0), "bad" if ess < USABLE_ESS else ""),
    ]


def _picture(
    label: str, columns: Mapping[str, tuple[Columns, Columns]], evidence: Evidence
) -> Picture:
    bars = [(style.MUTED, next(prior[label] for _, prior in columns.values() if label in prior))]
    bars += [(evidence.colors[n], post[label]) for n, (post, _) in columns.items() if label in post]
    ax = panel((WIDTH / 4, 0.55 + 0.2 * len(bars)))
    quantiles = np.array([np.quantile(draws, [0.05, 0.25, 0.5, 0.75, 0.95]) for _, draws in bars])
    for height, ((color, _), (low, lower, middle, upper, high)) in enumerate(
        zip(bars, quantiles, strict=True)
    ):
        ax.plot([low, high], [-height] * 2, color=color, linewidth=1.2)
        ax.plot([lower, upper], [-height] * 2, color=color, linewidth=4, solid_capstyle="butt")
        ax.plot(middle, -height, "o", color=color, markersize=5.5, markeredgecolor="white")
    if quantiles.min() > 0 and quantiles.max() > 100 * quantiles.min():
        ax.set_xscale("log")
    ax.set(yticks=[], ylim=(0.4 - len(bars), 0.6))
    ax.spines["left"].set_visible(False)
    return picture(ax, f"Prior and posterior of {label}", Name(label))
