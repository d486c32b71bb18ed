"""Whether doubt picks out inputs unlike the training data."""

from typing import Any

from pyrobnn.diagnostics.plots.scores import DOUBTS, draw_doubt
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    Evidence,
    Gallery,
    Heading,
    Name,
    Part,
    Section,
    Table,
    Text,
    column,
)
from pyrobnn.diagnostics.scores.evaluation import detection, doubt
from pyrobnn.errors import DataError

ORDER = 70

_METRICS = {"auroc": max, "aupr": max, "fpr95": min}


def build(evidence: Evidence) -> Section | None:
    """Return the section, if out-of-distribution inputs were given."""
    if not evidence.ood:
        return None
    parts: list[Part] = [
        Text(
            "A method should be less sure of inputs unlike its training data. AUROC is the chance "
            "that it doubts such an input more than a familiar one: 1 is perfect and 0.5 is "
            "guessing. AUPR is the average precision in flagging them. FPR95 is the share that "
            "slip past a threshold which lets 95% of familiar inputs through; lower is better."
        ),
        Text(
            "Grey histograms are the familiar rows and coloured ones the unfamiliar. A point "
            "estimate has no mutual information or epistemic spread, so it scores 0.5 by those.",
            note=True,
        ),
    ]
    sentences = []
    for name, x in evidence.ood.items():
        try:
            detection, sentence = _detect(evidence, str(name), x)
        except DataError as error:
            raise DataError(f"In ood[{name!r}]: {error}") from None
        parts += detection
        sentences.append(sentence)
    return Section("Out of distribution", parts, sentences=sentences)


def _detect(evidence: Evidence, name: str, x: Any) -> tuple[list[Part], str]:
    entries = evidence.entries
    measures = list(entries[0].scores.doubt)
    scores, pictures = [], []
    for entry in entries:
        inside, outside = entry.scores.doubt, doubt(entry.post.predict(x, seed=evidence.seed))
        scores.append(detection(inside, outside))
        ax = panel(evidence.size(2.0))
        draw_doubt(ax, inside, outside, evidence.colors[entry.name])
        pictures.append(picture(ax, f"Doubt of {entry.name} on {name}", evidence.method(entry)))
    columns: dict[str, Any] = {"Method": [evidence.method(entry) for entry in entries]}
    for measure in measures:
        for metric, best in _METRICS.items():
            values = [scored[f"{metric}_{measure}"] for scored in scores]
            columns[f"{metric.upper()}, {DOUBTS[measure]}"] = column(values, best)
    auroc, winner, measure = max(
        (
            (scored[f"auroc_{measure}"], entry.name, measure)
            for entry, scored in zip(entries, scores, strict=True)
            for measure in measures
        ),
        key=lambda candidate: candidate[0],
    )
    sentence = (
        f"The highest AUROC for spotting {name} as unfamiliar is {auroc:.3f}, from the "
        f"{DOUBTS[measure]} of {winner}{'; that is little use' if auroc < 0.6 else ''}."
    )
    table = Table(list(columns), list(zip(*columns.values(), strict=True)))
    return [Heading(Name(name)), table, Gallery(pictures, evidence.columns)], sentence
