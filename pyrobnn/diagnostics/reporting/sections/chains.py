"""R-hat, effective sample size, and ArviZ's trace and rank plots, for Markov chains."""

from pyrobnn.diagnostics import adapter, style
from pyrobnn.diagnostics.comparison import Entry
from pyrobnn.diagnostics.convergence import MAX_RHAT, MIN_ESS, Convergence, split
from pyrobnn.diagnostics.reporting.figures import picture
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

ORDER = 40

_NAMES = {"prediction": "Predictions", "total_log_likelihood": "Log-likelihood"}
_UNJUDGED = {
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
                f"independent draws they are worth, and should be over {MIN_ESS}. Both are "
                f"computed on what the network predicts, since different weights can give the "
                f"same function. A lone chain is cut in two."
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
        return [Text(_UNJUDGED[chains.status])]
    rows = [
        [
            Cell(_name(name), "words"),
            f"{chains.num_chains} × {chains.length:,}",
            Cell(number(mixing.rhat), "bad" if mixing.rhat > MAX_RHAT else ""),
            number(mixing.worst_rhat),
            Cell(number(mixing.ess_bulk, 0), "bad" if mixing.ess_bulk < MIN_ESS else ""),
            number(mixing.ess_tail, 0),
        ]
        for name, mixing in chains.mixing.items()
    ]
    columns = ["Quantity", "Chains × draws", "R-hat", "Worst R-hat", "Bulk ESS", "Tail ESS"]
    shown, quantities = list(chains.mixing)[:3], entry.draws.quantities
    shape = (chains.num_chains, chains.length, -1)
    series = [quantities[name].reshape(shape)[..., chains.mixing[name].worst] for name in shown]
    pictures = []
    for kind, values in (("trace", series), ("rank", [split(each) for each in series])):
        shades = style.shades(color, len(values[0]))
        axes = adapter.plot_chains(kind, values, shades, (WIDTH, 1.9))
        for ax, name in zip(axes, shown, strict=True):
            ax.set_title(style.literal(_name(name)) if kind == "trace" else "")
            ax.set_xlabel("Draw" if kind == "trace" else "Rank among all chains")
            for line in ax.lines if kind == "trace" else ():
                line.set_linewidth(0.8)
        pictures.append(picture(axes[0], f"{kind.capitalize()} plots of {entry.name}"))
    return [Table(columns, rows), Gallery(pictures, columns=1)]


def _name(quantity: str) -> str:
    return _NAMES.get(quantity, quantity.replace("_", " ").capitalize())
