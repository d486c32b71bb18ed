"""ArviZ's posterior-predictive check: targets that a posterior makes up, beside the real ones."""

from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.plots.draws import draw_predictive
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import Evidence, Gallery, Part, Picture, Section, Text

ORDER = 30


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
    ax = panel(evidence.size(2.3))
    draw_predictive(ax, entry.post, entry.draws, evidence.colors[entry.name])
    return picture(ax, f"Posterior-predictive check of {entry.name}", evidence.method(entry))
