"""A sensitivity sweep: which hyperparameter matters, curves against shift, and the trade-off."""

from typing import Any

import pandas as pd
import xarray as xr

from pyrobnn.diagnostics.plots import LABELS
from pyrobnn.diagnostics.plots.sweeps import draw_sweep, draw_tradeoff, spell
from pyrobnn.diagnostics.reporting.figures import panel, picture
from pyrobnn.diagnostics.reporting.parts import (
    WIDTH,
    Cell,
    Evidence,
    Gallery,
    Heading,
    Name,
    Part,
    Picture,
    Section,
    Table,
    Text,
    number,
)
from pyrobnn.diagnostics.sweeps.sensitivity import hyperparameters, importance, scores, tradeoff

ORDER = 80

_FRONTIER_ROWS = 8


def build(evidence: Evidence) -> Section | None:
    """Return the section, if a sweep was given."""
    sweep = evidence.sweep
    if sweep is None:
        return None
    nll, keys = scores(sweep, "nll"), hyperparameters(sweep)
    settings, shifts = tradeoff(sweep), nll["shift"].values.tolist()
    second = "ece" if "ece" in sweep else "coverage"
    effects = {score: importance(sweep, score) for score in ("nll", second) if score in sweep}
    parts: list[Part] = [
        Text(
            f"Settings: {len(settings) // nll.sizes['model']:,}. Test sets: {len(shifts)}. Seeds, "
            f"which are averaged: {nll.sizes['seed']}. The first test set ({spell(shifts[0])}) "
            f"measures fit, and any others robustness. These are test scores: choose a setting "
            f"on other rows before you quote its score."
        )
    ]
    sentences = []
    for model in nll["model"].values.tolist():
        of_model = settings[settings["model"] == model]
        prefix = f"{model}: " if nll.sizes["model"] > 1 else ""
        order = list(effects["nll"].loc[model].index) if keys else []
        across = max(2, len(order)) if len(order) <= 4 else 3
        if keys:
            parts += [Heading(Name(f"{prefix}What matters")), *_effects(effects, model)]
        parts += [
            Heading(Name(f"{prefix}{'Scores against shift' if len(shifts) > 1 else 'Scores'}")),
            Text("Each line is one value, averaged over the other hyperparameters.", note=True),
            Gallery(
                [
                    _curves(scores(sweep, score).sel(model=model), key, across)
                    for score in effects
                    for key in order or [None]
                ],
                across,
            ),
            Heading(Name(f"{prefix}{'Fit against robustness' if len(shifts) > 1 else 'Best fit'}")),
            *_tradeoff(of_model, order, shifted=len(shifts) > 1),
        ]
        sentences += _sentences(model, of_model, effects["nll"].loc[model] if keys else None, keys)
    return Section("Sensitivity", parts, sentences=sentences)


def _effects(effects: dict[str, pd.DataFrame], model: Any) -> list[Part]:
    tables = {score: table.loc[model] for score, table in effects.items()}
    columns = [
        (f"{LABELS[score]}, {label}", table[key])
        for score, table in tables.items()
        for key, label in (("reference", "first test set"), ("shifted", "the others"))
        if table[key].notna().any()
    ]
    rows = [
        [Name(key), *(number(values[key]) for _, values in columns)] for key in tables["nll"].index
    ]
    return [
        Text(
            "How far a score moves when one hyperparameter runs through its values and the rest "
            "are held, on average. The one that matters most is first.",
            note=True,
        ),
        Table(["Hyperparameter", *(label for label, _ in columns)], rows),
    ]


def _curves(values: xr.DataArray, key: str | None, columns: int) -> Picture:
    ax, label = panel((WIDTH / columns, 2.3)), LABELS[str(values.name)]
    colors = draw_sweep(ax, values, key)
    if key is None:
        return picture(ax, f"{label} against the shift")
    return picture(ax, f"{label} against the shift, by {key}", Name(f"By {key}"), _key(colors))


def _tradeoff(settings: pd.DataFrame, keys: list[str], shifted: bool) -> list[Part]:
    frontier = settings[settings["frontier"]] if shifted else settings.head(_FRONTIER_ROWS)
    steps = min(len(frontier), _FRONTIER_ROWS)
    shown = frontier.iloc[[i * (len(frontier) - 1) // max(1, steps - 1) for i in range(steps)]]
    columns = {"reference": "NLL, first test set"} | (
        {"shifted": "NLL, the others"} if shifted else {}
    )
    rows = [
        [*(Cell(spell(row[key]), "words") for key in keys), *(number(row[c]) for c in columns)]
        for _, row in shown.iterrows()
    ]
    table = Table([*keys, *columns.values()], rows)
    if not shifted or not keys:
        return [table]
    pictures = []
    for key in keys[:2]:
        ax = panel((WIDTH / 2, 3.0))
        colors = draw_tradeoff(ax, settings, key)
        pictures.append(
            picture(ax, f"Fit against robustness, by {key}", Name(f"By {key}"), _key(colors))
        )
    note = (
        "Each dot is a setting, and lower left is better. The line joins those that no other "
        f"beats on both counts; the table lists up to {_FRONTIER_ROWS} of them, from end to end."
    )
    return [Text(note, note=True), Gallery(pictures, columns=2), table]


def _sentences(
    model: Any, settings: pd.DataFrame, effects: pd.DataFrame | None, keys: list[str]
) -> list[str]:
    best = settings.iloc[0]
    if effects is None:
        return [f"The one setting of {model} has an NLL of {best['reference']:.3f}."]

    def described(row: pd.Series) -> str:
        return ", ".join(f"{key}={spell(row[key])}" for key in keys)

    moves = effects["overall"]
    first = f"For {model}, {moves.index[0]} moves the NLL by {moves.iloc[0]:.2g} on average"
    if len(moves) > 1:
        first = f"For {model}, {moves.index[0]} matters most and {moves.index[-1]} least"
    sentences = [
        f"{first}.",
        f"Its best fit, an NLL of {best['reference']:.3f}, is at {described(best)}.",
    ]
    if settings["shifted"].notna().any():
        robust = settings[settings["frontier"]].iloc[-1]
        sentences.append(
            f"That setting is also the most robust, at {best['shifted']:.3f} under shift."
            if robust.name == best.name
            else f"Under shift, {described(robust)} lowers the mean NLL from {best['shifted']:.3f} "
            f"to {robust['shifted']:.3f}, and the fit goes to {robust['reference']:.3f}."
        )
    return sentences


def _key(colors: dict[Any, str]) -> list[Name]:
    return [Name(spell(value), color) for value, color in colors.items()]
