"""The model that a table gets when none is declared. docs/tables.md gives the reasons."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from pyrobnn import seeds
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.data.tables.surrogate import some_rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.models import BNN, Categorical, Isotropic, Likelihood, MixtureDensity, NegativeBinomial
from pyrobnn.models.nets import TableNet
from pyrobnn.models.nets.table import knots_of
from pyrobnn.models.priors.base import Prior
from pyrobnn.models.priors.log_scale import LogScale

_KNOT_ROWS, _SPAN = 200_000, 3.0


class _Size(NamedTuple):
    """For tables of up to so many `rows`: the layers, and the most bins and waves."""

    rows: float
    hidden: tuple[int, ...]
    bins: int
    frequencies: int
    all_frequencies: int


SAMPLED_ROWS = 2000
_LABELS_A_NUMBER = 3
_SIZES = (
    _Size(SAMPLED_ROWS, (24, 24), 16, 3, 48),
    _Size(200_000, (96, 96, 96), 512, 24, 160),
    _Size(math.inf, (128, 128, 128, 128), 512, 24, 256),
)


def table_model(
    x: Any, preprocessing: Preprocessing, *, likelihood: Likelihood | None = None, seed: int = 0
) -> BNN:
    """Return the default model for a table: a `TableNet` that is sized for it, with its priors.

    Fit it with `fit(model, (x, y), preprocessing=preprocessing)`, which picks the method.

    Args:
        x: The training rows' raw columns.
        preprocessing: Their encoding, from `Preprocessing.learn`.
        likelihood: Left out, `MixtureDensity()` for a number, `NegativeBinomial()` for one with an
            exposure, and `Categorical()` for classes.
        seed: Fixes the first weights.
    """
    frame, classes = preprocessing.frame(x), preprocessing.classes
    likelihood = likelihood or usual_likelihood(preprocessing, MixtureDensity())
    size = next(size for size in _SIZES if worth(len(frame), likelihood) <= size.rows)
    features = preprocessing.features(frame.iloc[some_rows(len(frame), _KNOT_ROWS)])[0]
    knots = [knots_of(values[~np.isnan(values)], size.bins) for values in features.T]
    ranked = [some for some in knots if len(some)]
    most = min(size.frequencies, size.all_frequencies // len(ranked)) if ranked else 0
    with seeds.seeded(seed, "net"):
        net = TableNet(
            preprocessing.num_features,
            num_outputs(likelihood, preprocessing),
            hidden=size.hidden,
            bins=list(map(len, knots)) if most else (),
            frequencies=most or 1,
            locations=None if classes else 1,
        ).float()
    net.gains.copy_(torch.tensor([_gain(values[~np.isnan(values)]) for values in features.T]))
    for row, some in zip(net.knots, ranked, strict=False):
        row.copy_(torch.from_numpy(np.pad(some, (0, len(row) - len(some)), "edge")))
    return BNN(net, _priors(net, preprocessing), likelihood=likelihood)


def worth(rows: int, likelihood: Likelihood) -> float:
    """Count rows as for a regression. A label says less than a number, and so overfits sooner."""
    return rows / _LABELS_A_NUMBER if likelihood.task == "classification" else rows


def usual_likelihood(preprocessing: Preprocessing, for_numbers: Likelihood) -> Likelihood:
    """Return the likelihood that a table's target calls for, or else `for_numbers`."""
    if preprocessing.classes:
        return Categorical()
    return NegativeBinomial() if preprocessing.exposure else for_numbers


def num_outputs(likelihood: Likelihood, preprocessing: Preprocessing) -> int:
    """Return how many outputs a network needs for a table's target."""
    if (likelihood.task == "regression") != (preprocessing.classes is None):
        raise IncompatibleError(f"The preprocessing was not learned for {likelihood.task}.")
    return likelihood.num_outputs(len(preprocessing.classes or "y"))


def _gain(values: np.ndarray) -> float:
    """Shrink a mostly constant input, whose deviation is far smaller than its rare values."""
    least, low, high, most = (
        np.quantile(values, [0, 0.25, 0.75, 1]) if len(values) else (0, 0, 0, 0)
    )
    return _SPAN / max(most - least, _SPAN) if low == high else 1.0


def _priors(net: TableNet, preprocessing: Preprocessing) -> dict[str, Prior]:
    """Before its learned scale, a path spans half the target's deviation, or a few logits."""
    columns = sum(column.num_features > 0 for column in preprocessing.columns)
    size = 2 * math.log(len(preprocessing.classes)) if preprocessing.classes else 0.5
    scales = {"hidden.0.weight": columns**-0.5, "hidden.*.bias": 1.0}
    layer: Any
    for at, layer in enumerate(net.hidden[1:], 1):
        scales[f"hidden.{at}.weight"] = 2 * layer.in_features**-0.5
    scales |= {"output": size * net.output.in_features**-0.5, "linear.bias": 1.5}
    scales |= {"linear.weight": size * columns**-0.5}
    spreads = {"input_scales": 0.7, "output_scales": 1.0, "linear_scales": 1.0}
    if len(net.ranked):
        scales["waves"], spreads["wave_scales"] = math.sqrt(2 / net.waves.in_features), 1.5
    priors: dict[str, Prior] = {name: LogScale(spread) for name, spread in spreads.items()}
    return priors | {name: Isotropic(float(f"{scale:.2g}")) for name, scale in scales.items()}
