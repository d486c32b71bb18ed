"""Checks of a model against its data, made before any training."""

from dataclasses import replace

import torch
from torch import nn

from pyrobnn.data.inputs import Inputs, check_finite, named_parts, num_rows, take
from pyrobnn.data.preprocessing import Preprocessing
from pyrobnn.data.rows import Rows, digest
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.models import BNN
from pyrobnn.models.likelihoods.base import is_counted
from pyrobnn.models.likelihoods.own import check_own
from pyrobnn.network.indices import check_indices
from pyrobnn.network.probe import Probe, probe

_OFF_SCALE = 20.0


def in_network_units(
    model: BNN, preprocessing: Preprocessing | None
) -> tuple[BNN, Preprocessing | None]:
    """Standardise a given noise along with the target, or leave a target such as a count alone."""
    if preprocessing is None:
        return model, None
    if not model.likelihood.standardizes:
        return model, replace(preprocessing, target_shift=0.0, target_scale=1.0)
    likelihood = model.likelihood.in_units_of(preprocessing.target_scale)
    return model.replace(likelihood=likelihood), preprocessing


def bind(model: BNN, rows: Rows) -> tuple[BNN, Probe, int]:
    """Check every row; return the model bound to them, its probe and the rows' digest."""
    for name, weight in model.network.weights.items():
        if not weight.isfinite().all():
            raise IncompatibleError(f"The network's parameter {name!r} holds NaN or infinity.")
    if model.network.dtype not in (torch.float32, torch.float64):
        raise IncompatibleError(
            f"The network is in {model.network.dtype}, too coarse for inference; call net.float()."
        )
    _refuse_batch_statistics(model)
    first = next(rows.batches(2))
    check_indices(model.network, first[0])
    model, found = model.bind(*first)
    check_own(model.likelihood, found.output, first[1])
    total = check_rows(model, rows)
    targets = (y for _, y in rows.batches(rows.pass_size()))
    model.likelihood = model.likelihood.settle(found.output, targets)
    _refuse_dependent_rows(model, next(rows.batches(3))[0])
    return model, found, total


@torch.no_grad()
def check_rows(model: BNN, rows: Rows) -> int:
    """Raise `DataError` naming the first bad row; return the digest of all rows."""
    seen, total, output, labelled = 0, 0, None, False
    for x, y in rows.batches(rows.pass_size()):
        check_finite(named_parts(x) | {"y": y}, seen)
        check_indices(model.network, x, seen)
        if output is None or y.ndim > 1:  # targets with positions may change shape by batch
            output = probe(model.network, take(x, slice(2))).output
        model.likelihood.check(output, y, seen)
        labelled = labelled or bool(is_counted(y, model.likelihood.ignore_index).any())
        seen, total = seen + len(y), total + digest((x, y))
    if not labelled:
        raise DataError(f"Every label is {model.likelihood.ignore_index}, which is ignored.")
    return total % 2**64


def check_valid(model: BNN, rows: Rows) -> None:
    """Check validation rows, and say that it was those."""
    try:
        check_rows(model, rows)
    except DataError as error:
        raise DataError(f"In valid: {error}") from None


def scale_warnings(model: BNN, rows: Rows) -> list[str]:
    """Warn if default priors, which expect unit-scale data, meet data far from it."""
    if not any(getattr(prior, "scale", 0) is None for prior in model.plan.values()):
        return []
    x, y = next(rows.batches(rows.pass_size()))
    parts = named_parts(x) | ({"y": y.double()} if model.likelihood.standardizes else {})
    sizes = {
        name: float(part[:: max(1, len(part) // 1000)].square().mean().sqrt())
        for name, part in parts.items()
        if part.is_floating_point()
    }
    return [
        f"{name} is of size {size:.3g}, but the default priors and rates expect about 1, so the "
        f"fit may be poor. Standardise it, or pass preprocessing=Preprocessing.learn(x, y, task)."
        for name, size in sizes.items()
        if size > _OFF_SCALE or (name == "y" and 0 < size < 1 / _OFF_SCALE)
    ]


def output_warnings(model: BNN, found: Probe) -> list[str]:
    """Warn if a classifier seems to return probabilities, which would be taken for logits."""
    *_, last = model.network.module.modules()
    ends_so = isinstance(last, nn.Softmax | nn.Sigmoid) and found.head is None
    in_range = bool(((found.output >= 0) & (found.output <= 1)).all())
    sums_to_one = found.output.ndim > 1 and bool((found.output.sum(1) - 1).abs().max() < 1e-5)
    if model.likelihood.task == "classification" and in_range and (ends_so or sums_to_one):
        return [
            "The network seems to return probabilities. Drop its last softmax or sigmoid: the "
            "likelihood takes logits."
        ]
    return []


def batch_norm_warnings(model: BNN) -> list[str]:
    """Warn about batch statistics that were never trained."""
    norms = {
        name: module
        for name, module in model.network.module.named_modules()
        if isinstance(module, nn.modules.batchnorm._BatchNorm)
    }
    frozen = model.frozen_modules()
    untrained = [
        name
        for name, norm in norms.items()
        if norm.running_mean is not None and not norm.running_mean.any() and name not in frozen
    ]
    if not untrained:
        return []
    return [
        f"The BatchNorm layer {untrained[0]!r} has untrained statistics, so it does not normalise. "
        f"Train first and pass pretrained=True or init=fit(model, data, MAP()), or use GroupNorm."
    ]


@torch.no_grad()
def _refuse_dependent_rows(model: BNN, x: Inputs) -> None:
    """Raise if a row's output is random, or depends on the row before it."""
    if num_rows(x) < 2:
        return
    among, alone = model.network({}, x)[1:], model.network({}, take(x, slice(1, None)))
    tolerance = (0.02 if among.is_cuda else 1e-3) * among.nan_to_num(
        posinf=0, neginf=0
    ).abs().max() + 1e-6
    if among.shape == alone.shape and ((among - alone).abs() > tolerance).any():
        raise IncompatibleError(
            "A row's output changes with the rows beside it, or from call to call, even in eval "
            "mode. Give recurrent and attention layers batch_first=True, and use nn.Dropout rather "
            "than a dropout that is always on."
        )


def _refuse_batch_statistics(model: BNN) -> None:
    """Raise on a layer that mixes rows even in eval mode, which breaks a per-row likelihood."""
    for name, module in model.network.module.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            raise IncompatibleError(
                f"The layer {name!r} has track_running_stats=False, so a row's output depends on "
                f"the rows beside it. Track the statistics, or use GroupNorm or LayerNorm."
            )
