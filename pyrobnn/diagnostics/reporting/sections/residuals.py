"""The best posterior's errors on a table, against its predictions and against time."""

from pyrobnn.data.tables.names import loose
from pyrobnn.diagnostics.plots.explanations import plot_residuals
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import WIDTH, Evidence, Gallery, Section, Text

ORDER = 16


def build(evidence: Evidence) -> Section | None:
    """Return the section, if the posteriors predict a number from a table."""
    table = evidence.preprocessing
    if table is None or table.classes:
        return None
    post, data, pictures = evidence.entries[0].post, evidence.scored, []
    has_time = table.time and loose(table.time) in map(loose, table.frame(data[0]).columns)
    for against in ("prediction", "time") if has_time else ("prediction",):
        ax = plot_residuals(post, data, against, ax=panel((WIDTH / 2, 3)), seed=evidence.seed)
        pictures.append(picture(ax, f"Errors against the {against}"))
    reading = Text(
        "Each dot is one row's error under the best method. The line is their running mean: where "
        "it leaves zero, the model misses something. Nine dots in ten should lie in the band."
    )
    return Section("Errors", [reading, Gallery(pictures, columns=2)])
