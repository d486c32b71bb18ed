"""Whether stated confidence comes true."""

from pyrobnn.diagnostics.plots.scores import draw_calibration
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import Evidence, Gallery, Section, Text

ORDER = 20

_READING = {
    "regression": "A 70% interval should hold 70% of the targets, and so on at every level. A "
    "curve below the diagonal means intervals that are too narrow; above it, too wide. A "
    "calibrated method stays within the grey band, which is what chance explains on these rows.",
    "classification": "Of the predictions made with 70% confidence, 70% should be right. Dots "
    "below the diagonal are overconfident; above it, underconfident. Larger dots hold more rows, "
    "and the grey bars show how far chance alone could move each.",
}


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are posteriors."""
    if not evidence.entries:
        return None
    pictures = []
    for entry in evidence.entries:
        ax = panel(evidence.size(2.5))
        draw_calibration(ax, entry.scores, evidence.colors[entry.name])
        pictures.append(picture(ax, f"Calibration of {entry.name}", evidence.method(entry)))
    reading = Text(_READING[evidence.entries[0].post.task])
    return Section("Calibration", [reading, Gallery(pictures, evidence.columns)])
