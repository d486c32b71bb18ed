"""PSIS-LOO with its Pareto k, or without training rows, the influence of the held-out ones."""

from pyrobnn.diagnostics.chains.loo import MIN_DRAWS
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.plots.draws import draw_pareto_k, pareto_k
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    Cell,
    Evidence,
    Gallery,
    Part,
    Section,
    Table,
    Text,
    number,
)

ORDER = 50


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are posteriors."""
    if not evidence.entries:
        return None
    parts = _loo(evidence) if "loo_elpd" in evidence.table else _held_out(evidence)
    pictures = []
    for entry in evidence.entries:
        if (k := pareto_k(entry)) is not None:
            ax = panel(evidence.size(2.0))
            draw_pareto_k(ax, k, evidence.colors[entry.name])
            pictures.append(picture(ax, f"Pareto k of {entry.name}", evidence.method(entry)))
    note = (
        f"Pareto k needs at least {MIN_DRAWS} draws, which point estimates and small ensembles "
        f"lack. The dashed limit is 0.7, or lower with few draws. A row whose label every draw "
        f"is certain of has no k."
    )
    return Section(
        "LOO and Pareto k", [*parts, Gallery(pictures, evidence.columns), Text(note, note=True)]
    )


def _loo(evidence: Evidence) -> list[Part]:
    rows = []
    for entry in evidence.entries:
        row = evidence.table.loc[entry.name]
        doubts = "; ".join(entry.loo_doubts)
        rows.append(
            [
                evidence.method(entry),
                *(
                    f"{number(row[value], 1)} ± {number(row[error], 1)}" if entry.loo else "–"
                    for value, error in (("loo_elpd", "loo_se"), ("loo_elpd_diff", "loo_dse"))
                ),
                number(row["p_loo"], 1),
                f"{abs(row['loo_weight']):.0%}" if entry.loo else "–",
                *_k_cells(entry),
                Cell("sound", "good")
                if not doubts
                else Cell(f"doubtful: {doubts}", "flag")
                if entry.loo
                else Cell(doubts, "words"),
            ]
        )
    columns = ["Method", "LOO elpd", "Behind the best", "p_loo", "Weight"]
    parts: list[Part] = [
        Text(
            "Leave-one-out cross-validation (LOO) estimates from the training rows alone how well "
            "each would be predicted had it been left out. The elpd is that total log score, and "
            "higher is better. The estimate fails for rows with a high Pareto k. A low k does not "
            "vouch for an approximate or tempered posterior: draws that are too narrow score well "
            "here and poorly on new rows. Where LOO and the ranking differ, trust new rows."
        ),
        Table([*columns, "Largest k", "Rows over the limit", "Standing"], rows),
    ]
    used = int(evidence.table["loo_rows"].max())
    total = max(entry.post.record.num_data for entry in evidence.entries)
    if 0 < used < total:
        parts.append(Text(f"The totals are over {used:,} of {total:,} training rows.", note=True))
    return parts


def _held_out(evidence: Evidence) -> list[Part]:
    rows = [[evidence.method(entry), *_k_cells(entry)] for entry in evidence.entries]
    return [
        Text(
            "Leave-one-out cross-validation (LOO) needs the rows that the posteriors were fitted "
            "to. For true LOO, call `report(..., train=(x_train, y_train))`. The ranking above "
            "does not need it, if its rows are new to the posteriors."
        ),
        Text(
            "What follows is not LOO. It is the Pareto k of each scored row's likelihood across "
            "the draws. A high k marks a row that few draws explain: it would move the posterior "
            "if it were added, and a score averaged over draws is noisy there."
        ),
        Table(["Method", "Largest k", "Rows over the limit"], rows),
    ]


def _k_cells(entry: Entry) -> list[str]:
    k = pareto_k(entry)
    return [number(k.largest, 2), f"{k.num_bad:,} of {len(k.values):,}"] if k else ["–", "–"]
