"""R-hat, effective sample size, and ArviZ's trace and rank plots, for Markov chains."""

from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.plots.draws import draw_chains, quantity_name
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Cell,
    Evidence,
    Gallery,
    Heading,
    Part,
    Section,
    Table,
    Text,
    number,
)
from pyrobnn.inference.chains.convergence import (
    MAX_RHAT,
    MIN_ESS_PER_CHAIN,
    USABLE_ESS,
    USABLE_RHAT,
    Convergence,
)

ORDER = 40

_GRADES = {
    "converged": "The chains have converged.",
    "nearly converged": "The chains have nearly converged.",
    "sparse": "The chains agree, but are worth too few draws.",
    "unmixed": "The chains have not converged.",
    "short": "The chains are too short for R-hat and ESS.",
    "broken": "Some draws give NaN or infinity, so there is no R-hat or ESS.",
    "stuck": "A chain never moved, so R-hat and ESS would mean nothing.",
}


def build(evidence: Evidence) -> Section | None:
    """Return the section, if there are posteriors."""
    if not evidence.entries:
        return None
    parts: list[Part] = []
    if any(entry.convergence for entry in evidence.entries):
        parts += [
            Text(
                f"A sampler's chains should all tell the same story. R-hat compares them, and "
                f"should be under {MAX_RHAT}. ESS, the effective sample size, is how many "
                f"independent draws they are worth, and should be over {MIN_ESS_PER_CHAIN} a chain "
                f"in both bulk and tail. Up to an R-hat of {USABLE_RHAT} and down to a bulk ESS of "
                f"{USABLE_ESS} in all, chains have nearly converged; worse figures are marked. "
                f"Both are computed on what the network predicts, since different weights can give "
                f"the same function. A lone chain is cut in two."
            ),
            Text(
                "Each shade is a chain. Traces (upper row) should overlap and show no trend. "
                "Rank plots (lower row) should be flat and alike. For predictions, the table "
                "gives the edge of the worst tenth of up to 100, and the plots show the worst.",
                note=True,
            ),
        ]
    for entry in evidence.entries:
        if entry.convergence:
            parts.append(Heading(evidence.method(entry)))
            parts += _chains(entry, entry.convergence, evidence.colors[entry.name])
    independent = [entry.name for entry in evidence.entries if not entry.convergence]
    if independent:
        note = (
            f"No R-hat or ESS is given for {', '.join(independent)}. They do not keep Markov "
            f"chains, and independent draws pass both checks however poor the fit."
        )
        parts.append(Text(note, note=bool(parts)))
    return Section("Convergence", parts)


def _chains(entry: Entry, chains: Convergence, color: str) -> list[Part]:
    if not chains.mixing:
        return [Text(_GRADES[chains.status])]
    rows = [
        [
            Cell(quantity_name(name), "words"),
            f"{chains.num_chains} × {chains.length:,}",
            Cell(number(mixing.rhat), "bad" if mixing.rhat > USABLE_RHAT else ""),
            number(mixing.worst_rhat),
            Cell(number(mixing.ess_bulk, 0), "bad" if mixing.ess_bulk < USABLE_ESS else ""),
            number(mixing.ess_tail, 0),
        ]
        for name, mixing in chains.mixing.items()
    ]
    columns = ["Quantity", "Chains × draws", "R-hat", "Worst R-hat", "Bulk ESS", "Tail ESS"]
    shown = list(chains.mixing)[:3]
    pictures = [
        picture(
            draw_chains(panel((WIDTH / len(shown), 1.9)), entry, name, kind, color),
            f"{kind.capitalize()} plot of {entry.name}: {quantity_name(name).lower()}",
        )
        for kind in ("trace", "rank")
        for name in shown
    ]
    return [
        Text(_GRADES[chains.status]),
        Table(columns, rows),
        Gallery(pictures, columns=len(shown)),
    ]
