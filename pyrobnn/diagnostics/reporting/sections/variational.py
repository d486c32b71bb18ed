"""For VI and low-rank weights: the KL term, the singular values, and complexity against rank."""

import math

from pyrobnn.diagnostics.comparison import Entry, kl_weight, vi_settings
from pyrobnn.diagnostics.guarantees.spectra import factored_ranks
from pyrobnn.diagnostics.plots import plot_complexity
from pyrobnn.diagnostics.plots.fits import plot_singular_values
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Evidence,
    Gallery,
    Part,
    Picture,
    Section,
    Table,
    Text,
    number,
)
from pyrobnn.errors import IncompatibleError

ORDER = 46

_SIZE = (WIDTH / 2, 2.5)


def build(evidence: Evidence) -> Section | None:
    """Return the section, if some posterior comes from VI or has factored layers."""
    fits = [entry for entry in evidence.entries if vi_settings(entry.post)]
    factored = [entry for entry in evidence.entries if factored_ranks(entry.post.model)]
    parts: list[Part] = []
    if fits:
        text = (
            "VI trades the fit against the KL divergence of its guide from the prior. Only at a KL "
            "weight of 1 does it approximate the Bayesian posterior; below, the prior counts for "
            "less. Under `ScaleMixture`, the KL shown is an upper bound."
        )
        columns = ["Method", "Guide", "KL weight", "Parameters", "KL, nats", "KL per training row"]
        parts += [Text(text), Table(columns, [_row(evidence, entry) for entry in fits])]
    if factored:
        text = (
            "A layer whose singular values are still large at its last index may want a higher "
            "rank, and one whose values fall to zero could do with less. The PAC-Bayes complexity "
            "is what a bound adds to the training error, so it says nothing from 1 up. It is "
            "measured at the dot; elsewhere it supposes the same KL for each entry of a factor."
        )
        pictures = [picture for entry in factored for picture in _pictures(evidence, entry)]
        parts += [Text(text), Gallery(pictures, columns=2)]
    sentences = [
        f"{entry.name} had a KL weight of {kl_weight(entry.post):g}, so it is tempered."
        for entry in fits
        if kl_weight(entry.post) != 1
    ]
    title = "Variational inference" if fits else "Low-rank weights"
    return Section(title, parts, sentences) if parts else None


def _row(evidence: Evidence, entry: Entry) -> list[object]:
    post = entry.post
    try:
        kl = post.kl_divergence() if hasattr(post, "kl_divergence") else math.nan
    except IncompatibleError:
        kl = math.nan
    return [
        evidence.method(entry),
        vi_settings(post)["guide"],
        f"{kl_weight(post):g}",
        number(post.count_parameters(), 0),
        number(kl, 1),
        number(kl / post.record.num_data),
    ]


def _pictures(evidence: Evidence, entry: Entry) -> list[Picture]:
    name, color = evidence.method(entry), evidence.colors[entry.name]
    ax = plot_singular_values(entry.post, ax=panel(_SIZE))
    pictures = [picture(ax, f"The singular values of {entry.name}", name)]
    try:
        ax = plot_complexity(entry.post, ax=panel(_SIZE), color=color)
    except IncompatibleError:  # not from VI, or without a KL
        return pictures
    return [*pictures, picture(ax, f"The complexity of {entry.name} against rank", name)]
