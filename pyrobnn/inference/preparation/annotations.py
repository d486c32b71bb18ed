"""Sample weights and censoring: taken off the data before it is checked, and put on for the method.

So checks, scales and hashes see ordinary targets, and the posterior has the plain likelihood.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.data.inputs.labels import Labels
from pyrobnn.data.rows.rows import Rows
from pyrobnn.data.tables.preprocessing import Preprocessing
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.inference.problem import Problem
from pyrobnn.models import BNN, Censored
from pyrobnn.models.likelihoods.annotated import Annotated
from pyrobnn.models.likelihoods.censored import bounds_of, check_censorable, within
from pyrobnn.posterior import Posterior


class Annotations(NamedTuple):
    """Each row's weight, (N,), and its bounds in the target's units, (N, 2); in float64."""

    weights: Tensor | None = None
    bounds: Tensor | None = None

    @property
    def given(self) -> list[Tensor]:
        """Those that are there."""
        return [part for part in self if part is not None]

    def of(self, rows: np.ndarray) -> "Annotations":
        """Return those of some rows."""
        return Annotations(*(part if part is None else part[rows] for part in self))


def separate(
    model: Any, data: Any, table: Preprocessing | None, weights: Any = None
) -> tuple[Any, Annotations]:
    """Return data with one value for each censored target, and what that leaves out."""
    likelihood = model.likelihood if isinstance(model, BNN) else None
    by_columns = table is not None and any((table.weight, table.event, table.censored))
    if data is None or not (weights is not None or by_columns or isinstance(likelihood, Censored)):
        return data, Annotations()
    if likelihood is None:
        raise IncompatibleError(
            "Weights and censoring are for a BNN. Write them into a Pyro model's observed site."
        )
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise DataError("With weights or censored targets, data must be a pair (x, y).")
    (x, y), labels, bounds = data, Labels().at(data[0]), None
    if table is not None and table.weight:
        if weights is not None:
            raise DataError(f"Both sample_weight and the column {table.weight!r} give weights.")
        weights = table.weights(x)
    elif weights is not None:
        weights = _checked(as_tensor(labels.targets(weights, "sample_weight"), "sample_weight"), y)
    if table is not None and (table.event or table.censored):
        check_censorable(likelihood.plain)
        bounds = table.bounds(x, y)
        if isinstance(likelihood, Censored) and (likelihood.lower, likelihood.upper) != (
            None,
            None,
        ):
            raise DataError("Both a column and the limits of Censored say what is censored.")
    elif isinstance(likelihood, Censored):
        bounds = bounds_of(as_tensor(labels.targets(y), "y"), likelihood.lower, likelihood.upper)
        y = within(bounds)
    return (x, y), Annotations(weights, bounds if bounds is None else bounds.cpu())


def _checked(weights: Tensor, y: Any) -> Tensor:
    if weights.shape not in ((len(y),), (len(y), 1)):
        raise DataError(
            f"sample_weight needs a number for each of the {len(y)} rows, but has shape "
            f"{tuple(weights.shape)}."
        )
    weights = weights.detach().double().flatten().cpu()
    if len(bad := (~weights.isfinite() | (weights < 0)).nonzero()):
        raise DataError(
            f"sample_weight has {weights[int(bad[0])]:g} in row {int(bad[0])} (counting from 0), "
            f"but a weight is zero or a positive number."
        )
    if weights.sum() < 2:
        raise DataError(
            f"sample_weight sums to {weights.sum():.3g}, and a row counts as often as its weight "
            f"says. For relative weights, divide them by their mean."
        )
    return weights


def attach(
    problem: Problem,
    given: BNN,
    table: Preprocessing | None,
    train: Annotations,
    valid: Annotations,
) -> Problem:
    """Return the problem under `Annotated`, if its rows have annotations."""
    if not train.given:
        return problem
    plain, output = problem.model.likelihood, problem.probe.output
    aligned = plain.align(output, next(problem.rows.batches(2))[1])
    if train.bounds is not None and aligned[0].numel() != 1:
        raise IncompatibleError("Censored takes one target a row.")
    if train.bounds is not None and train.bounds.isinf().all(0).any():
        raise DataError("Every target is censored on the same side, so nothing bounds them.")

    def annotated(rows: Rows, notes: Annotations) -> Rows:
        x, y = rows.tensors()
        parts = [plain.align(output, y).reshape(len(y), -1).to(output)]
        if notes.bounds is not None:
            scaled = _in_network_units(notes.bounds, given, table).to(output)
            parts.append(parts[0].where(torch.eq(*notes.bounds.T)[:, None].to(y.device), scaled))
        weights = torch.ones(len(y)) if notes.weights is None else notes.weights
        return problem.model.rows((x, torch.cat([*parts, weights[:, None].to(output)], 1)))

    likelihood = Annotated(
        plain,
        shape=tuple(aligned.shape[1:]),
        entry_axes=len(plain.target_shape(output)),
        output_axes=output.ndim - 1,
        is_label=not aligned.is_floating_point(),
        has_bounds=train.bounds is not None,
        mean_weight=1.0 if train.weights is None else float(train.weights.mean()),
    )
    return replace(
        problem,
        model=problem.model.replace(likelihood=likelihood),
        rows=annotated(problem.rows, train),
        valid=problem.valid and annotated(problem.valid, valid),
    )


def _in_network_units(bounds: Tensor, model: BNN, table: Preprocessing | None) -> Tensor:
    ends, is_open = bounds.nan_to_num(0, 0, 0).flatten(), bounds.isinf()
    if table is not None:
        ends = table.targets(ends)
        if table.warp is not None:  # nothing lies below zero
            is_open = is_open | ((bounds <= 0) & (bounds < bounds[:, 1:]))
    ends = model.standard_targets(ends[:, None].to(model.network.device)).cpu().view(-1, 2)
    return ends.where(~is_open, ends.new_tensor([-math.inf, math.inf]))


def detach(posterior: Posterior, declared: Any, train: Annotations) -> None:
    """Give the posterior its plain likelihood back, and a record of the annotations."""
    for part in posterior.parts:
        detach(part, None, Annotations())
    if isinstance(likelihood := posterior.model.likelihood, Annotated):
        posterior.model = posterior.model.replace(likelihood=likelihood.plain)
    record = posterior.record
    if train.weights is not None:
        record = record.noting(f"The rows are weighted, and count as {train.weights.sum():,.0f}.")
    if train.bounds is not None:
        count = int(torch.ne(*train.bounds.T).sum())
        record = record.noting(f"{count:,} targets are censored. Predictions are of true values.")
        limits = {name: getattr(declared, name, None) for name in ("lower", "upper")}
        record = replace(record, censoring=limits)
    posterior.record = record
