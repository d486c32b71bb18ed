"""How hot a sampler ran, how far its draws lie apart, and whether more of them would help."""

import math
from collections.abc import Callable
from typing import Any

from pyrobnn.arviz_compat import Array
from pyrobnn.diagnostics.chains.exploration import weight_stats
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.plots import fits
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Evidence,
    Gallery,
    Key,
    Picture,
    Section,
    Table,
    Text,
    number,
)

ORDER = 45

_SIZE = (WIDTH / 3, 2.7)


def build(evidence: Evidence) -> Section | None:
    """Return the section, if some posterior comes from Markov chains."""
    stats = {entry.name: weight_stats(entry.post) for entry in evidence.entries}
    entries = [entry for entry in evidence.entries if stats[entry.name]]
    if not entries:
        return None
    columns = ["Method", "Temperature", "Kinetic", "Of the factors", "Ambiguity"]
    columns += ["Distance", "Relative distance"]
    rows = [[evidence.method(e), *map(number, _figures(e, stats[e.name]))] for e in entries]
    reading = Text(
        "The kinetic temperature, the mean squared momentum, should match the temperature asked "
        "for; a hotter chain spreads its draws too far. Ambiguity is how much the draws disagree "
        "on these rows. Distance is between consecutive draws of the weights, and the relative "
        "one divides by their norm, since a wider prior alone moves draws apart."
    )
    note = Text(
        "If the NLL still falls at the right edge, more draws would help; chains are pooled in "
        "step. Each bar runs from a layer's smallest to its largest singular value, averaged over "
        "the draws.",
        note=True,
    )
    key = Key([evidence.method(entry) for entry in entries])
    gallery = Gallery(_pictures(evidence, entries, stats))
    return Section("Exploration", [reading, Table(columns, rows), key, gallery, note])


def _figures(entry: Entry, stats: dict[str, Array]) -> list[float]:
    statistics = entry.post.sample_stats
    kinetic = [statistics.get(f"{kind}_temperature") for kind in ("kinetic", "expansion")]
    steps = [stats[name][:, 1:] for name in ("distance", "relative_distance")]
    return [
        entry.post.record.settings.get("temperature", 1.0),
        *(math.nan if values is None else float(values.mean()) for values in kinetic),
        float(entry.draws.ambiguity.mean()),
        *(float(values.mean()) if values.size else math.nan for values in steps),
    ]


def _pictures(
    evidence: Evidence, entries: list[Entry], stats: dict[str, dict[str, Array]]
) -> list[Picture]:
    plots: list[tuple[Callable[..., Any], Any, str]] = [
        (
            fits.draw_running_nll,
            {e.name: e.draws for e in entries},
            "NLL against the number of draws",
        ),
        (
            fits.draw_temperature,
            {e.name: e.post for e in entries},
            "Kinetic temperature of each chain",
        ),
    ]
    if any(map(fits.layers_of, stats.values())):
        plots.append((fits.draw_singular_range, stats, "Extreme singular values of each layer"))
    pictures = []
    for draw, values, description in plots:
        if draw(ax := panel(_SIZE), values, evidence.colors):
            pictures.append(picture(ax, description))
    return pictures
