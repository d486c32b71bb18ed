"""For Laplace diffusion: the spectrum that the walks used, and how far they drifted."""

from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.plots import plot_drift, plot_spectrum
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Cell,
    Evidence,
    Gallery,
    Section,
    Table,
    Text,
    number,
)

ORDER = 45

_SIZE = (WIDTH / 2, 2.4)
_PLOTS = {"The spectrum of": plot_spectrum, "The drift along the walks of": plot_drift}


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
    pictures = [
        picture(
            plot(entry.post, ax=panel(_SIZE), color=evidence.colors[entry.name]),
            f"{subject} {entry.name}",
            evidence.method(entry),
        )
        for entry in entries
        for subject, plot in _PLOTS.items()
    ]
    return Section("Laplace diffusion", [text, table, note, Gallery(pictures, columns=2)])


def _row(evidence: Evidence, entry: Entry) -> list[object]:
    settings, learned = entry.post.record.settings, entry.post.record.learned
    drift, pairs = float(entry.post.sample_stats["drift"].mean()), len(learned["spectrum"])
    return [
        evidence.method(entry),
        settings["walk"],
        settings["solver"],
        number(settings["num_steps"], 0),
        number(min(settings["rank"], pairs), 0),
        number(pairs, 0),
        Cell(number(drift), "bad" if drift > learned["drift_limit"] else ""),
        number(learned["linear_drift"]),
        f"{learned['kernel_share']:.2%}",
    ]
