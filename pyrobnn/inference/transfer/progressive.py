"""Bayesian progressive networks (Schnaus et al., 2023): a new column for each task."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.data import DataLoader

from pyrobnn import distributed, seeds
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import DataError, IncompatibleError, SettingError
from pyrobnn.inference import checks
from pyrobnn.inference.fitting import fit
from pyrobnn.inference.laplace.method import Laplace
from pyrobnn.inference.method import Method
from pyrobnn.inference.prior_sources import prior_start
from pyrobnn.models import BNN, Frozen, MatrixNormal, Prior
from pyrobnn.models.plan import Plan
from pyrobnn.models.priors.joint_normal import JointNormal
from pyrobnn.network.columns import Column
from pyrobnn.posterior import GaussianPosterior, Posterior
from pyrobnn.posterior.exposures import exposure_to
from pyrobnn.posterior.forms.progressive import ProgressivePosterior, renamed
from pyrobnn.settings import suggest

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_SIZE = 128


@distributed.sharing(
    False
)  # on shards, ranks would use up unequal numbers of the earlier columns' draws
def fit_progressive(
    model: BNN,
    data: Any,
    method: Method | None = None,
    *,
    earlier: Posterior | None = None,
    laterals: Sequence[str] | None = None,
    seed: int = 0,
    valid: Any = None,
    device: torch.device | str | None = None,
    progress: bool = True,
    on_interrupt: str = "return",
) -> ProgressivePosterior:
    """Learn one more task in a column of its own. The earlier tasks do not change at all.

    In column k, a lateral layer gives (W h + Σ_j U_j h_j) / k, where h_j is the input of the same
    layer in column j < k. U_j starts as a copy of that layer, and has its posterior as its prior
    if that is a Gaussian, or else its prior. The earlier columns are redrawn for each batch.

    Args:
        model: The new column: a network with one input, its priors and this task's likelihood.
        data: The task's rows, as in `fit`.
        method: Any but `Ensemble`; left out, Kronecker `Laplace`. Columns are sampled, so a
            Laplace that gives neither a temperature nor `predictive="sampled"` gets the highest
            temperature at which sampled networks fit.
        earlier: What this function returned for the previous task.
        laterals: The dense or conv layers that hear earlier columns; the same for every task.
            Left out, all but the first and the last, or the last if there are only two.
        seed: As in `fit`, as are `valid`, `device`, `progress` and `on_interrupt`.

    Returns:
        A posterior that predicts this task. Its `tasks[k]` predicts task k, counting from 0.
    """
    if not isinstance(model, BNN):
        raise SettingError(f"fit_progressive needs a BNN, not a {type(model).__name__}.")
    if earlier is not None and not isinstance(earlier, ProgressivePosterior):
        raise SettingError(
            f"earlier must come from fit_progressive, not be a {type(earlier).__name__}. To start "
            f"from a source task, give each column its posterior's as_prior()."
        )
    method = (method or Laplace()).for_column()
    model = model.on_device(distributed.local_device(device))
    if earlier is not None:  # earlier columns read the same inputs
        model = model.replace()
        model.labels = earlier.model.labels.of_inputs()
    rows = model.rows(data)
    if not isinstance(next(rows.batches(1))[0], Tensor):
        raise DataError("A progressive network takes one tensor as x, not a tuple or a dict.")
    with seeds.seeded(seed, "columns"), torch.no_grad():
        model, _, digest = checks.bind(model, rows)
    columns = () if earlier is None else earlier.columns
    column = _column(model, columns, laterals)
    seen = [rows]
    if earlier is not None:
        size = getattr(getattr(method, "training", method), "batch_size", None)
        data = _with_laterals(rows, earlier, size, seeds.derive(seed, "earlier"))
        if valid is not None:
            checks.check_valid(model, valid := model.rows(valid))
            seen.append(valid)
            valid = column.rows(_with_laterals(valid, earlier, size, seed)).tensors()
    posterior = fit(
        column, data, method, seed=seed, valid=valid, progress=progress, on_interrupt=on_interrupt
    )
    if earlier is not None and (traced := posterior.model.provenance) is not None:
        # The fit saw each row beside random lateral inputs, in which form none is recognised.
        with seeds.seeded(seed, "columns"):
            exposures = tuple(exposure for some in seen for exposure in exposure_to(some, None))
        start = tuple(exposure for exposure in traced.posterior if exposure.part)
        posterior.model.provenance = replace(traced, posterior=exposures + start)
    if isinstance(posterior, GaussianPosterior) and posterior.predictive.linearized:
        posterior = _sampled(posterior)
    posterior.record = replace(posterior.record, data_digest=digest)
    posterior.model.labels = model.labels
    return ProgressivePosterior([*columns, posterior])


def _sampled(posterior: GaussianPosterior) -> GaussianPosterior:
    temperature = posterior.predictive.temperature
    if temperature == 1:
        temperature = posterior.record.fitting_temperature or 1.0
    sampled = posterior.sampled_at(temperature)
    note = f"The column is sampled, at temperature {temperature:.3g}."
    sampled.record = replace(sampled.record, notes=(*sampled.record.notes, note))
    return sampled


def _column(model: BNN, earlier: Sequence[Posterior], laterals: Sequence[str] | None) -> BNN:
    """Return the model with lateral connections, each under the prior that its layer hands on."""
    if any(isinstance(prior, JointNormal) for prior in model.plan.values()):
        raise IncompatibleError(
            "A column takes its priors layer by layer, but this one comes from a full Laplace "
            "posterior. Fit the source with structure='kron' or 'diag'."
        )
    net = model.with_weights(prior_start(model)).network.module
    modules: list[Any] = [column.model.network.module for column in earlier]
    layers = _lateral_layers(net, laterals, modules[0].layers if modules else None)
    plan: Plan = {renamed(block, "", "net."): prior for block, prior in model.plan.items()}
    for index, column in enumerate(earlier):
        network = column.model.network
        if (network.dtype, network.device) != (model.network.dtype, model.network.device):
            raise IncompatibleError(
                f"The earlier columns are {network.dtype} on {network.device}, but the new one is "
                f"{model.network.dtype} on {model.network.device}. Move the new network there."
            )
        learned = _as_prior(column)
        for layer in layers:
            for block, prior in column.model.plan.items():
                if block.module == f"net.{layer}":
                    moved = renamed(block, block.module, Column.lateral_name(index, layer))
                    plan[moved] = _lateral_prior(prior, learned.get(block.weight))
    module = Column(net, layers, [module.net for module in modules])
    return BNN(module, Frozen(), likelihood=model.likelihood).replace(plan=plan)


def _lateral_prior(declared: Prior, learned: Prior | None) -> Prior:
    if isinstance(learned, MatrixNormal):
        return replace(learned, source=None)  # or that column's buffers would come along
    return declared


def _as_prior(column: Posterior) -> Mapping[str, Prior]:
    """Return a Gaussian column's posterior, before its temperature, by parameter."""
    if isinstance(column, GaussianPosterior):
        return column.as_prior(1 / column.predictive.temperature)
    with suppress(IncompatibleError):  # not a Gaussian over weights
        return column.as_prior(1)
    return {}


def _lateral_layers(
    net: nn.Module, given: Sequence[str] | None, earlier: tuple[str, ...] | None
) -> tuple[str, ...]:
    known = [name for name, layer in net.named_modules() if name and isinstance(layer, _LAYERS)]
    if isinstance(given, str):
        raise SettingError(f"laterals must list names, as in laterals=[{given!r}].")
    if given is None:
        given = earlier or known[1:-1] or known[1:]
    layers = tuple(dict.fromkeys(given))
    if not layers:
        raise IncompatibleError("A column needs a lateral layer: a dense or conv layer after one.")
    if earlier is not None and set(layers) != set(earlier):
        raise SettingError(f"The first task set laterals={list(earlier)}; leave it out now.")
    for name in layers:
        if name not in known:
            raise SettingError(
                f"The lateral layer {name!r} is no dense or conv layer of this network. "
                f"{suggest(name, known)}"
            )
    return earlier or layers


def _with_laterals(
    rows: Rows, earlier: ProgressivePosterior, batch_size: int | None, seed: int
) -> DataLoader[Any]:
    """Return a loader whose every batch comes with what a new draw of `earlier` makes of it."""
    module, draws = earlier.model.network.module, earlier.draws(seed)
    parameters = earlier.model.network.weights

    @torch.no_grad()
    def collate(numbers: list[int]) -> tuple[tuple[Any, ...], Tensor]:
        x, y = rows.select(torch.tensor(numbers, device=earlier.model.network.device))
        weights = {name: value for name, value in next(draws).items() if name in parameters}
        try:
            return (x, *functional_call(module, weights, (x,), {"listen": True})), y
        except RuntimeError as error:
            raise DataError(f"The earlier columns cannot take this task's x: {error}") from None

    size = batch_size or rows.batch_size or _BATCH_SIZE
    return DataLoader(range(len(rows)), size, collate_fn=collate)  # type: ignore[arg-type]
