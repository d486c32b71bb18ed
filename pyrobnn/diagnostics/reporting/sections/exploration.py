"""How hot a sampler ran, how far its draws lie apart, and whether more of them would help."""

import math

import numpy as np
from matplotlib.ticker import NullFormatter

from pyrobnn.diagnostics import style
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.exploration import running_nll, weight_stats
from pyrobnn.diagnostics.metrics import Array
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
_LARGEST, _SMALLEST = "largest_singular_value.", "smallest_singular_value."
_NAMED_LAYERS = 6


def build(evidence: Evidence) -> Section | None:
    """Return the section, if some posterior comes from Markov chains."""
    stats = {entry.name: weight_stats(entry.post) for entry in evidence.entries}
    entries = [entry for entry in evidence.entries if stats[entry.name]]
    if not entries:
        return None
    columns = ["Method", "Temperature", "Kinetic", "Of the factors", "Ambiguity"]
    columns += ["Distance", "Relative distance"]
    rows = [[evidence.method(e), *map(number, _figures(e, stats[e.name]))] for e in entries]
    pictures = [_scores(evidence, entries), _heat(evidence, entries), _spectra(evidence, stats)]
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
    gallery = Gallery([each for each in pictures if each is not None])
    return Section("Exploration", [reading, Table(columns, rows), key, gallery, note])


def _figures(entry: Entry, stats: dict[str, Array]) -> list[float]:
    own = entry.post.sample_stats
    kinetic = [own.get(f"{kind}_temperature") for kind in ("kinetic", "expansion")]
    steps = [stats[name][:, 1:] for name in ("distance", "relative_distance")]
    return [
        entry.post.record.settings.get("temperature", 1.0),
        *(math.nan if values is None else float(values.mean()) for values in kinetic),
        float(entry.draws.ambiguity.mean()),
        *(float(values.mean()) if values.size else math.nan for values in steps),
    ]


def _scores(evidence: Evidence, entries: list[Entry]) -> Picture:
    ax = panel(_SIZE)
    for entry in entries:
        by_draw = entry.draws.log_likelihood.swapaxes(0, 1)
        curve = running_nll(by_draw.reshape(-1, by_draw.shape[-1]))
        ax.plot(np.arange(1, len(curve) + 1), curve, color=evidence.colors[entry.name])
    ax.set(xscale="log", xlabel="Draws averaged", ylabel="NLL")
    ax.xaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    return picture(ax, "NLL against the number of draws")


def _heat(evidence: Evidence, entries: list[Entry]) -> Picture | None:
    ax = panel(_SIZE)
    for entry in entries:
        for chain in entry.post.sample_stats.get("kinetic_temperature", ()):
            ax.plot(chain.cpu().numpy(), color=evidence.colors[entry.name], linewidth=0.7)
    ax.set(xlabel="Draw", ylabel="Kinetic temperature")
    return picture(ax, "Kinetic temperature of each chain") if ax.lines else None


def _spectra(evidence: Evidence, stats: dict[str, dict[str, Array]]) -> Picture | None:
    found = {
        name: [key.removeprefix(_LARGEST) for key in own if key.startswith(_LARGEST)]
        for name, own in stats.items()
        if own
    }
    layers = list(dict.fromkeys(layer for own in found.values() for layer in own))
    if not layers:
        return None
    ax = panel(_SIZE)
    for index, (name, own) in enumerate(found.items()):
        offset = 0.6 * ((index + 0.5) / len(found) - 0.5)
        places = [layers.index(layer) + 1 + offset for layer in own]
        ends = [[stats[name][end + layer].mean() for layer in own] for end in (_SMALLEST, _LARGEST)]
        ax.plot([places, places], ends, "_-", color=evidence.colors[name], markersize=5)
    ax.set(yscale="log", xlabel="Layer", ylabel="Singular values", xlim=(0.5, len(layers) + 0.5))
    ax.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    if len(layers) <= _NAMED_LAYERS:
        ax.set_xticks(range(1, len(layers) + 1), [style.literal(layer, 10) for layer in layers])
    return picture(ax, "Extreme singular values of each layer")
