"""For Laplace diffusion: the spectrum that the walks used, and how far they drifted."""

import numpy as np
from matplotlib.ticker import MaxNLocator

from pyrobnn.diagnostics import style
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Cell,
    Evidence,
    Gallery,
    Picture,
    Section,
    Table,
    Text,
    number,
)

ORDER = 45

_SIZE, _WALKS_SHOWN = (WIDTH / 2, 2.4), 30


def build(evidence: Evidence) -> Section | None:
    """Return the section, if some posterior comes from walks."""
    entries = [entry for entry in evidence.entries if "drift_by_step" in entry.post.sample_stats]
    if not entries:
        return None
    text = Text(
        "Each sample is a walk from the trained network along the leading eigenvectors of its "
        "Gauss-Newton matrix. Eigenvalues are in units of the prior's precision, so the data "
        "decide directions above 1 and the prior those below. Drift is the KL divergence from the "
        "trained network's predictions, in nats per training row; far above a linear model's, the "
        "samples underfit."
    )
    note = Text(
        "The kernel share is the part of a Laplace posterior's variance, in units of the prior's, "
        "that lies outside the eigenvectors found. Sampled Laplace spends it, and the image walk "
        "does not. Where the solver did not find every eigenvector, the true kernel holds less.",
        note=True,
    )
    columns = ["Method", "Walk", "Solver", "Steps", "Rank kept", "Rank found", "Drift"]
    columns += ["Drift if linear", "Kernel share"]
    table = Table(columns, [_row(evidence, entry) for entry in entries])
    pictures = [draw(evidence, entry) for entry in entries for draw in (_spectrum, _drift)]
    return Section("Laplace diffusion", [text, table, note, Gallery(pictures, columns=2)])


def _row(evidence: Evidence, entry: Entry) -> list[object]:
    settings, learned = entry.post.record.settings, entry.post.record.learned
    drift, found = float(entry.post.sample_stats["drift"].mean()), len(learned["spectrum"])
    return [
        evidence.method(entry),
        settings["walk"],
        settings["solver"],
        number(settings["num_steps"], 0),
        number(min(settings["rank"], found), 0),
        number(found, 0),
        Cell(number(drift), "bad" if drift > learned["drift_limit"] else ""),
        number(learned["linear_drift"]),
        f"{learned['kernel_share']:.2%}",
    ]


def _spectrum(evidence: Evidence, entry: Entry) -> Picture:
    record, color, ax = entry.post.record, evidence.colors[entry.name], panel(_SIZE)
    values, rank = np.array(record.learned["spectrum"]), record.settings["rank"]
    order, marker = np.arange(1, len(values) + 1), "." if len(values) < 60 else ""
    ax.axhline(1, color=style.MUTED, linewidth=0.8, linestyle="--", label="Prior precision")
    ax.plot(order[:rank], values[:rank], color=color, marker=marker, label="Kept")
    if rank < len(values):
        ax.plot(order[rank:], values[rank:], color="#b9c0cc", marker=marker, label="Left out")
    ax.set(xlabel="Eigenvector", ylabel="Eigenvalue at the mode", yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return picture(ax, f"The spectrum of {entry.name}", evidence.method(entry))


def _drift(evidence: Evidence, entry: Entry) -> Picture:
    color, ax = evidence.colors[entry.name], panel(_SIZE)
    drifts = np.pad(entry.post.sample_stats["drift_by_step"][0].cpu().numpy(), ((0, 0), (1, 0)))
    end = drifts.shape[1] - 1, entry.post.record.learned["linear_drift"]
    ax.plot(drifts[:_WALKS_SHOWN].T, color=color, alpha=0.25, linewidth=0.7)
    ax.plot(drifts.mean(0), color=color, label="Mean of the walks")
    ax.plot(*zip((0, 0), end, strict=True), "--", color=style.INK, linewidth=1, label="If linear")
    ax.set(xlabel="Step", ylabel="Drift, nats per row")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend(frameon=False, loc="upper left")
    return picture(ax, f"The drift along the walks of {entry.name}", evidence.method(entry))
