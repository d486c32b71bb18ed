"""The check that a language model is not asked to copy its input, or to skip a token."""

import torch
from torch import Tensor

from pyrobnn.data.inputs.arguments import map_inputs, named_parts
from pyrobnn.data.inputs.collated import Collated
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.models import BNN, NextToken
from pyrobnn.network.probe import Probe

_ROWS, _FEWEST_TOKENS = 16, 8


def check_shift(model: BNN, rows: Rows, probe: Probe) -> None:
    """Raise if labels that are the input's own tokens stand at the wrong positions."""
    likelihood = model.likelihood
    if likelihood.task != "classification" or probe.output.ndim != 3:
        return
    x, y = next(rows.batches(_ROWS))
    if y.ndim != 2 or y.is_floating_point() or isinstance(x, Collated):
        return
    tokens = (p for p in named_parts(x).values() if p.shape == y.shape and p.dtype != torch.bool)
    ids = max((p for p in tokens if not p.is_floating_point()), key=Tensor.max, default=None)
    if ids is None or y.shape[1] < 3:
        return

    def are_tokens(ahead: int) -> bool:
        labels = y[:, : y.shape[1] - ahead]
        counted = labels >= 0
        varied = counted.sum() >= _FEWEST_TOKENS and len(labels[counted].unique()) > 2
        return bool(varied and (labels == ids[:, ahead:])[counted].all())

    def is_causal() -> bool:
        later = torch.cat([ids[:, :1], ids[:, 1:].roll(1, 0).flip(1)], 1)
        outputs = [
            model.network({}, map_inputs(lambda p, new=new: (new if p is ids else p)[:2], x))[:, 0]  # type: ignore[misc]
            for new in (ids, later)
        ]
        return torch.allclose(outputs[0], outputs[1], rtol=1e-3, atol=1e-4)

    if not isinstance(likelihood, NextToken):
        has_vocabulary = int(ids.max()) < probe.output.shape[2]
        attends = any(
            "attention" in type(m).__name__.lower() for m in model.network.module.modules()
        )
        recurs = attends or model.network.recurrent
        if has_vocabulary and recurs and are_tokens(0) and is_causal():
            raise DataError(
                "The labels are the input's own tokens and the network is causal, so it would be "
                "scored on copying its input. Use NextToken(), which shifts the labels."
            )
    elif are_tokens(2) or are_tokens(0):
        raise DataError(
            f"These labels are {'not' if likelihood.shifted else 'already'} shifted by one token. "
            f"Use NextToken({'' if likelihood.shifted else 'shifted=True'})."
        )
    elif are_tokens(1) and not is_causal():
        raise IncompatibleError(
            "NextToken() needs a causal network, but this one's first output changes with later "
            "tokens, so it could read its labels. Give its attention a causal mask."
        )
