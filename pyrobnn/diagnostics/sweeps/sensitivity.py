"""What a sweep shows: which hyperparameter matters, and what robustness costs in fit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pyrobnn.errors import SettingError
from pyrobnn.settings import check_choice

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

CASES = ("model", "seed", "shift")


def importance(sweep: xr.Dataset, score: str = "nll") -> pd.DataFrame:
    """Rank the hyperparameters of a sweep by how far each moves a score.

    A hyperparameter's effect is the range of the score over its values with all else held,
    averaged over the other hyperparameters and the seeds. Interactions therefore count.

    Returns:
        A row for each (model, hyperparameter), the largest "overall" effect first within a
        model. "reference" is the effect on the first test set and "shifted" that on the rest.
    """
    import pandas as pd

    values = scores(sweep, score)
    rows: dict[tuple[object, str], tuple[float, float, float]] = {}
    for model in values["model"].values.tolist():
        effects = {}
        for name in hyperparameters(sweep):
            of_model = values.sel(model=model)
            spread = of_model.max(name, skipna=False) - of_model.min(name, skipna=False)
            by_shift = spread.mean([dim for dim in spread.dims if dim != "shift"]).to_numpy()
            shifted = by_shift[1:].mean() if len(by_shift) > 1 else np.nan
            effects[model, name] = by_shift.mean(), by_shift[0], shifted
        rows.update(sorted(effects.items(), key=lambda item: -item[1][0]))
    index = pd.MultiIndex.from_tuples(list(rows), names=["model", "hyperparameter"])
    return pd.DataFrame(list(rows.values()), index, ["overall", "reference", "shifted"])


def tradeoff(sweep: xr.Dataset, score: str = "nll") -> pd.DataFrame:
    """Set each setting's score on the first test set against its mean on the others.

    Returns:
        A row for each model and setting, averaged over seeds and best fit first, with the
        columns "model", the hyperparameters, "reference", "shifted" and "frontier": whether no
        other setting of the model is as good on both; of equals, the first counts.
    """
    import pandas as pd

    values = scores(sweep, score).mean("seed")
    sign = -1 if score == "accuracy" else 1
    reference = values.isel(shift=0, drop=True)
    rest = values.isel(shift=slice(1, None))
    shifted = rest.mean("shift", skipna=False) if rest.sizes["shift"] else reference * np.nan
    table = pd.DataFrame({"reference": reference.to_series(), "shifted": shifted.to_series()})
    table = table.reset_index().sort_values(["reference", "shifted"], ascending=sign > 0)
    # Without shifts, the best fit alone is the frontier.
    cost = (sign * table["shifted"]).fillna(np.finfo(float).max)
    best = cost.groupby(table["model"]).transform(
        lambda losses: losses.cummin().shift(fill_value=np.inf)
    )
    table["frontier"] = (cost < best) & table["reference"].notna()
    return table.reset_index(drop=True)


def hyperparameters(sweep: xr.Dataset) -> list[str]:
    """Return the grid's keys that take more than one value."""
    return [str(dim) for dim in sweep["nll"].dims if dim not in CASES and sweep.sizes[dim] > 1]


def scores(sweep: xr.Dataset, score: str) -> xr.DataArray:
    """Return one variable of a sweep, with any of model, seed and shift that `sel` dropped."""
    import xarray as xr

    if not isinstance(sweep, xr.Dataset) or not {"nll", *CASES} <= set(sweep.variables):
        raise SettingError(
            "sweep must be a Dataset from `diagnostics.sweep`, with the variable 'nll' and the "
            "coordinates model, seed and shift."
        )
    check_choice("score", score, map(str, sweep.data_vars))
    values = sweep[score]
    return values.expand_dims([dim for dim in CASES if dim not in values.dims])
