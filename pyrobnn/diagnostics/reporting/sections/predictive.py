"""ArviZ's posterior-predictive check: targets that a posterior makes up, beside the real ones."""

import numpy as np

from pyrobnn.diagnostics import adapter, style
from pyrobnn.diagnostics.comparison import NUM_REPLICATES, Entry
from pyrobnn.diagnostics.draws import thin
from pyrobnn.diagnostics.reporting.figures import picture
from pyrobnn.diagnostics.reporting.parts import Evidence, Gallery, Part, Picture, Section, Text

ORDER = 30

_MAX_VALUES = 5000


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are posteriors."""
    if not evidence.entries:
        return None
    first = evidence.entries[0]
    parts: list[Part] = [
        Text(
            "Each coloured line is a set of targets that one draw of the posterior makes up for "
            "these inputs. The black line is the real targets. Where it leaves the bundle, the "
            "model misses something in the data."
        ),
        Gallery([_check(entry, evidence) for entry in evidence.entries], evidence.columns),
    ]
    used, rows = len(first.draws.rows), len(first.scores.log_score)
    if used < rows:
        note = (
            f"This check, the chain diagnostics and Pareto k use a random {used:,} of the "
            f"{rows:,} rows. The scores above use them all."
        )
        parts.append(Text(note, note=True))
    if first.draws.observed.ndim > 1 and first.draws.observed[0].size > 1:
        parts.append(Text("All outputs of a row are pooled here.", note=True))
    return Section("Predictive check", parts)


def _check(entry: Entry, evidence: Evidence) -> Picture:
    draws, preprocessing = entry.draws, entry.post.preprocessing
    counted = np.flatnonzero(draws.observed != entry.post.model.likelihood.ignore_index)
    values = counted[thin(len(counted), _MAX_VALUES)]
    observed = draws.observed.reshape(-1)[values]
    replicated = draws.replicated.reshape(draws.count, -1)[thin(draws.count, NUM_REPLICATES)][
        :, values
    ]
    replicated = replicated[np.isfinite(replicated).all(axis=1)]
    ax = adapter.plot_predictive(
        observed, replicated, evidence.colors[entry.name], evidence.size(2.3)
    )
    label = "Target"
    if entry.post.task == "classification":
        label, count = "Class", int(max(observed.max(), replicated.max())) + 1
        classes = preprocessing.classes if preprocessing and preprocessing.classes else range(count)
        if len(classes) <= 12:
            names = [style.literal(name, 14) for name in classes]
            ax.set_xticks(np.arange(len(names)) + 0.5, names)
            ax.tick_params(axis="x", labelrotation=40 if len("".join(names)) > 36 else 0)
        ax.set_ylim(bottom=0)
    ax.set(
        title="", yticks=[], xlabel=style.literal(preprocessing.target if preprocessing else label)
    )
    ax.spines["left"].set_visible(False)
    return picture(ax, f"Posterior-predictive check of {entry.name}", evidence.method(entry))
