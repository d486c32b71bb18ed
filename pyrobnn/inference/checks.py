"""Checks of a model against its data, made before any training."""

import torch
from torch import Tensor, nn

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs, check_finite, named_parts, num_rows, take
from pyrobnn.data.rows.provenance import seal
from pyrobnn.data.rows.rows import Rows, digest
from pyrobnn.data.tables.names import listing
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.inference.language import check_shift
from pyrobnn.models import BNN, NextToken
from pyrobnn.models.likelihoods.own import check_own
from pyrobnn.network.base import HALF
from pyrobnn.network.derivatives import check_derivatives, choose_path
from pyrobnn.network.indices import check_indices
from pyrobnn.network.outputs import gives_probabilities, scales_output
from pyrobnn.network.probe import Probe, last_layers, probe_network
from pyrobnn.network.statistics import unregistered_state
from pyrobnn.network.switches import check_device


def bind(model: BNN, rows: Rows, pretrained: bool = False) -> tuple[BNN, Probe, int]:
    """Check every row, and the network's derivatives; return what `bind_rows` does."""
    model, probe, total = bind_rows(model, rows, pretrained)
    check_gradients(model, rows, probe, pretrained=pretrained)
    return model, probe, total


def bind_rows(model: BNN, rows: Rows, pretrained: bool = False) -> tuple[BNN, Probe, int]:
    """Check every row; return the model bound to them, its probe and the rows' digest."""
    network = model.network
    check_device(network.device)
    _check_weights(model, pretrained)
    _refuse_batch_statistics(model)
    x, y = next(rows.batches(2))
    check_indices(network, x)
    model, probe = model.bind(x, y)
    model.labels = rows.labels
    check_shift(model, rows, probe)
    check_own(model.likelihood, probe.output, y)
    total = check_rows(model, rows)
    targets = (y for _, y in rows.batches(rows.pass_size()))
    model.likelihood = model.likelihood.settle(probe.output, targets)
    _refuse_dependent_rows(model, next(rows.batches(3))[0])
    if not pretrained and (name := unregistered_state(network, x)):
        raise IncompatibleError(
            f"Training changes the tensor {name!r}, and predictions read it, but it is a plain "
            f"attribute, so it would be neither kept nor saved. Declare it with register_buffer."
        )
    names, general = _differentiated(model, pretrained), network.findings.general
    if not _within_head(names, probe):
        for training in (False,) if pretrained else (False, True):
            choose_path(network, x, names, training=training)
    if network.findings.general != general:
        probe = probe_network(network, x)
    if model.likelihood.task == "classification":
        _check_logits(model, x, probe)
    return model, probe, seal(total)


def check_gradients(
    model: BNN, rows: Rows, probe: Probe, *, pretrained: bool = False, exact: bool = True
) -> list[str]:
    """Refuse a network whose gradients fail or, if `exact`, are not its real derivatives.

    Returns:
        A note on any random weights that the first rows do not use.
    """
    random = [name for block in model.random_blocks() for name in block.shapes]
    with seeds.seeded(0, "gradients"):  # augmentation must not use up the fit's random numbers
        x = next(rows.batches(2))[0]
    free = _differentiated(model, pretrained)
    exact = exact and not _within_head(free, probe)
    unused = check_derivatives(model.network, x, free, random if exact else ())
    if unused and len(unused) == len(random):
        raise IncompatibleError(
            f"The output does not depend on {listing(map(repr, unused))}, nor on any other weight "
            f"with a prior. Put the prior on layers that forward uses."
        )
    note = (
        f"The first rows do not use {listing(map(repr, unused))}. An unused weight keeps its prior."
    )
    return [note] if unused else []


@torch.no_grad()
def check_rows(model: BNN, rows: Rows) -> int:
    """Raise `DataError` naming the first bad row; return the digest of all rows."""
    seen, total, output, labelled = 0, 0, None, False
    for x, y in rows.batches(rows.pass_size()):
        check_finite(named_parts(x), seen)
        model.likelihood.check_known(y, seen)
        check_indices(model.network, x, seen)
        if output is None or y.ndim > 1:  # targets with positions may change shape by batch
            output = probe_network(model.network, take(x, slice(2))).output
        model.likelihood.check(output, y, seen)
        labelled = labelled or bool(model.likelihood.counted(y).any())
        seen, total = seen + len(y), total + digest((x, y))
    if not labelled and model.likelihood.ignore_nan:
        raise DataError("Every target is missing.")
    if not labelled:
        raise DataError(f"Every label is {model.likelihood.ignore_index}, which is ignored.")
    return total % 2**64


def check_valid(model: BNN, rows: Rows) -> None:
    """Check validation rows, and say that it was those."""
    try:
        check_rows(model, rows)
    except DataError as error:
        raise DataError(f"In valid: {error}") from None


def _differentiated(model: BNN, pretrained: bool) -> list[str]:
    held = set(model.point_names()) if pretrained else set()
    return [name for name in model.free_names() if name not in held]


def _within_head(names: list[str], probe: Probe) -> bool:
    """Tell whether these all belong to a final linear layer, whose gradients need no proof."""
    return all(name.rpartition(".")[0] == probe.head for name in names)


def _check_weights(model: BNN, pretrained: bool) -> None:
    network, free = model.network, set(_differentiated(model, pretrained))
    network.base.check(network.template)
    for name, weight in network.weights.items():
        if not weight.sum().isfinite() and not weight.isfinite().all():
            raise IncompatibleError(f"The network's parameter {name!r} holds NaN or infinity.")
        if name in free and weight.dtype in HALF:
            raise IncompatibleError(
                f"{name!r} is in {weight.dtype}, too coarse to train. Call net.float(), give it "
                f"the prior Frozen(), or pass pretrained=True."
            )
        if name in free and (weight.dtype, weight.device) != (network.dtype, network.device):
            raise IncompatibleError(
                f"The parameter {name!r} is {weight.dtype} on {weight.device}, but the network's "
                f"first is {network.dtype} on {network.device}. Make them alike with net.to(...)."
            )


def _check_logits(model: BNN, x: Inputs, probe: Probe) -> None:
    """Refuse probabilities, and note which layers could hold a factor on the logits."""
    network = model.network
    names = list(network.weights.keys() - network.base.names) or model.free_names()
    if not probe.head and gives_probabilities(network, x, probe.output, names):
        raise IncompatibleError(
            "The network returns probabilities, but the likelihood takes logits. Drop the last "
            "softmax or sigmoid; no weight needs to change."
        )
    if isinstance(model.likelihood, NextToken):
        network.findings.heads = ()  # the vocabulary's matrix is too large to try
    if network.findings.heads is None:
        heads = last_layers(network, x, probe)

        def read(output: Tensor) -> Tensor:
            return model.likelihood.logits(output).log_softmax(-1)

        linear = probe.head is not None or scales_output(network, x, heads, read)
        network.findings.heads = tuple(heads) if linear else ()


@torch.no_grad()
def _refuse_dependent_rows(model: BNN, x: Inputs) -> None:
    """Raise if a row's output is random, or depends on the row before it."""
    if num_rows(x) < 2:
        return
    among, alone = model.network({}, x)[1:], model.network({}, take(x, slice(1, None)))
    share = 0.1 if model.network.is_coarse else 0.02 if among.is_cuda else 1e-3
    tolerance = share * among.nan_to_num(posinf=0, neginf=0).abs().max() + 1e-6
    if among.shape == alone.shape and ((among - alone).abs() > tolerance).any():
        raise IncompatibleError(
            "A row's output changes with the rows beside it, or from call to call, even in eval "
            "mode. Give recurrent and attention layers batch_first=True, use nn.Dropout rather "
            "than a dropout that is always on, and draw any random constants in __init__."
        )


def _refuse_batch_statistics(model: BNN) -> None:
    """Raise on a layer that mixes rows even in eval mode, which breaks a per-row likelihood."""
    for name, module in model.network.module.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            raise IncompatibleError(
                f"The layer {name!r} has track_running_stats=False, so a row's output depends on "
                f"the rows beside it. Track the statistics, or use GroupNorm or LayerNorm."
            )
