"""Score post-hoc Laplace over a grid of hyperparameters, models, seeds and shifts."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from pyrobnn import seeds
from pyrobnn.diagnostics.held_out import Screening
from pyrobnn.diagnostics.sweeps.grid import Grid, Setting
from pyrobnn.diagnostics.sweeps.sensitivity import CASES
from pyrobnn.errors import DataError, IncompatibleError, SettingError, warn
from pyrobnn.inference import checks
from pyrobnn.inference.laplace.method import Laplace
from pyrobnn.inference.laplace.structure import choose_structure
from pyrobnn.inference.runtime.progress import progress_bar
from pyrobnn.models import BNN
from pyrobnn.posterior.exposures import exposure_to
from pyrobnn.settings import Positive, check, check_keys

if TYPE_CHECKING:
    import xarray as xr

HYPERPARAMETERS = (
    "prior_precision",
    "structure",
    "link",
    "likelihood_temperature",
    "temperature",
    "logit_scale",
)


def sweep(
    models: BNN | Mapping[str, BNN] | Mapping[str, Mapping[int, BNN]],
    train: Any,
    tests: Any,
    grid: Mapping[str, Iterable[Any]],
    *,
    seed: int = 0,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Score `Laplace` on trained networks at every combination of the grid's values.

    Each cell is `evaluate(fit(model, train, Laplace(...), pretrained=True), test)`, but the cells
    share features, curvature and eigendecompositions. If only the last layer is random, the rest
    of the network sees each row once.

    Args:
        models: A `BNN` whose weights are the mode and whose priors pick the random weights; or
            {name: BNN}; or {name: {seed: BNN}}, for networks trained from several seeds.
        train: The rows that they were trained on.
        tests: (x, y), or {angle or name: (x, y)}. The first is the reference for fit.
            Training rows that are mixed in with new ones are left out.
        grid: Values for any of "prior_precision", which replaces the scale of every random
            weight's prior, and `Laplace`'s "structure", "link", "likelihood_temperature",
            "temperature" and "logit_scale".
        seed: For Monte Carlo links and curvature.
        device: Where to compute. Left out, it is where each network is.
        progress: Show a bar, if standard error is a terminal.

    Returns:
        `evaluate`'s scores over the dimensions model, seed, shift and the grid's keys. They are
        NaN at a seed that a model does not have. There is no "auroc", which needs all rows.
    """
    import xarray as xr

    trained, axes = _models(models, seed), _axes(grid)
    settings = [
        _setting(dict(zip(axes, v, strict=True))) for v in itertools.product(*axes.values())
    ]
    tests = tests if isinstance(tests, Mapping) else {"test": tests}
    if not tests:
        raise SettingError("tests is empty; give (x, y) or {shift: (x, y)}.")
    for model in trained.values():
        for _, method in settings:
            method.check(model)
    numeric = all(isinstance(shift, numbers.Real) for shift in tests)
    coords: dict[str, list[Any]] = {
        "model": list(dict.fromkeys(name for name, _ in trained)),
        "seed": list(dict.fromkeys(number for _, number in trained)),
        "shift": list(tests) if numeric else [str(shift) for shift in tests],
        **axes,
    }
    scores: dict[str, np.ndarray] = {}
    for (name, number), model in trained.items():
        label = f"Sweep of {name}, seed {number}" if progress else None
        with seeds.seeded(seed, "sweep"), torch.inference_mode(False), torch.no_grad():
            cells = _run(model.on_device(device), train, tests, settings, seed, label)
        place = coords["model"].index(name), coords["seed"].index(number)
        for key in cells[0]:
            values = scores.setdefault(
                key, np.full([len(axis) for axis in coords.values()], np.nan)
            )
            values[place] = np.reshape([cell[key] for cell in cells], values.shape[2:])
    dims = (*CASES, *axes)
    return xr.Dataset({key: (dims, values) for key, values in scores.items()}, coords)


def _run(
    model: BNN,
    train: Any,
    tests: Mapping[Any, Any],
    settings: list[Setting],
    seed: int,
    label: str | None,
) -> list[dict[str, float]]:
    """Check everything, then return the scores of each test set under each setting, in order."""
    rows = model.rows(train)
    model, probe, _ = checks.bind(model, rows, pretrained=True)
    for structure in {method.structure for _, method in settings}:
        choose_structure(model, probe, len(rows), structure, None)
    test_rows, trained_on = [], exposure_to(rows, None)[:1]
    for shift, data in tests.items():
        try:
            test_rows.append(model.rows(data))
            checks.check_rows(model, test_rows[-1])
        except DataError as error:
            raise DataError(f"In the test set {shift!r}: {error}") from None
        screening = Screening(*np.zeros((2, len(test_rows[-1])), bool))
        screening.add("", test_rows[-1], trained_on)
        if screening.unless_all_seen().seen.any():
            warn(f"{screening.left_out()} They are in the test set {shift!r}.")
            test_rows[-1] = test_rows[-1].subset(torch.from_numpy(screening.kept))
    with progress_bar(label, len(rows) + sum(map(len, test_rows))) as advance:
        grid = Grid(model, probe, rows, settings, seed, advance)
        return [cell for test in test_rows for cell in grid.scores(test)]


def _models(models: Any, seed: int) -> dict[tuple[str, int], BNN]:
    named = models if isinstance(models, Mapping) else {"model": models}
    trained = {
        (str(name), number): model
        for name, given in named.items()
        for number, model in (given if isinstance(given, Mapping) else {seed: given}).items()
    }
    if not trained or not all(isinstance(model, BNN) for model in trained.values()):
        raise SettingError(
            "models must be a trained BNN, {name: BNN} or {name: {seed: BNN}}, such as "
            "BNN(net, LastLayer(), likelihood=Categorical())."
        )
    if len({model.likelihood.task for model in trained.values()}) > 1:
        raise IncompatibleError("A sweep cannot mix regression and classification models.")
    return trained


def _axes(grid: Any) -> dict[str, list[Any]]:
    if not isinstance(grid, Mapping):
        raise SettingError(f"grid must be a dict such as {{'link': ['mc']}}, not {grid!r}.")
    check_keys(grid, HYPERPARAMETERS, "the grid")
    axes = {}
    for key, given in grid.items():
        given = given.tolist() if hasattr(given, "tolist") else given
        values = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        for value in values:
            _setting({key: value})
        if not values or len(set(values)) < len(values):
            raise SettingError(f"The grid's {key!r} needs values that differ; it has {values}.")
        axes[key] = [value if isinstance(value, str) else float(value) for value in values]
    return axes


def _setting(values: dict[str, Any]) -> Setting:
    if "prior_precision" in values:
        check("The grid's 'prior_precision'", values["prior_precision"], Positive)
    return values.pop("prior_precision", None), Laplace(**values)
