"""Which of a table's columns matter to the best posterior, and the effect of each."""

from pyrobnn.diagnostics.explaining.inputs import effects, feature_importance
from pyrobnn.diagnostics.plots import style
from pyrobnn.diagnostics.plots.explanations import draw_effect, draw_importance
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Evidence,
    Gallery,
    Heading,
    Key,
    Name,
    Part,
    Section,
    Text,
)

ORDER = 14

_MOST_COLUMNS, _BARS, _EFFECTS, _NAMED = 300, 15, 9, 3


def build(evidence: Evidence) -> Section | None:
    """Return the section, if the posteriors read a table."""
    table = evidence.preprocessing
    if table is None or len(table.columns) > _MOST_COLUMNS:
        return None
    best, data = evidence.entries[0], evidence.scored
    ranked = feature_importance(best.post, data, seed=evidence.seed)
    clear = ranked.index[ranked["importance"] > 2 * ranked["se"]].tolist()
    bars = panel((WIDTH / 2, 0.7 + 0.25 * min(len(ranked), _BARS)))
    draw_importance(bars, ranked[:_BARS])
    loss = "log loss" if table.classes else "squared error, as a share of the target's variance"
    bars.set_xlabel(f"Rise in the {loss}")
    parts: list[Part] = [
        Text(
            "How much worse the best method predicts when one column is shuffled. A bar whose line "
            "reaches zero may be chance. Columns that say much the same share the credit, and none "
            "of this shows what causes what."
        ),
        Gallery([picture(bars, "The importance of each column")], columns=2),
    ]
    shown = [*clear, *(name for name in ranked.index if name not in clear)]
    found = effects(best.post, data, columns=shown[:_EFFECTS], seed=evidence.seed)
    pictures = []
    for name, rows in found.groupby("column", sort=False):
        draw_effect(ax := panel(), rows)
        pictures.append(picture(ax, f"The effect of {name}", Name(str(name))))
    what = f"the predicted {table.target}"
    if table.classes:
        what = "each class's chance" if table.classes[2:] else f"the chance of {table.classes[1]}"
    reading = (
        f"How {what.replace('`', chr(39))} changes with each column, from that of the average row. "
        f"The band is where the model is 90% sure that the effect lies."
    )
    if best.post.draw_shape(None) == (1, 1):
        reading = reading.partition(" The band")[0] + " A single network gives no band."
    if pictures:
        parts += [Heading(Name("Effects")), Text(reading)]
        if table.classes and table.classes[2:]:
            parts.append(Key([Name(*pair) for pair in style.colors(table.classes).items()]))
        parts.append(Gallery(pictures))
    names = ", then ".join(repr(str(name)) for name in clear[:_NAMED])
    sentences = [f"The predictions rely most on {names}."] * bool(clear)
    return Section("What matters", parts, sentences)
