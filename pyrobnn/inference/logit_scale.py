"""Temperature scaling (Guo et al., 2017): one factor on a classifier's logits."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pyrobnn.data.rows import Rows
from pyrobnn.models import BNN

_LOG_RANGE = (math.log(1e-3), math.log(1e2))


@torch.no_grad()
def tune_logit_scale(
    model: BNN, weights: Mapping[str, Tensor], rows: Rows, batch_size: int
) -> float:
    """Return the factor with the lowest NLL on `rows`, which must be held out.

    Without a mistake among the rows, the NLL would fall for ever as the factor grows. So, after
    Platt (1999), n labels are smoothed by 1 / (n + 1): one row's worth of guessing at random.
    """
    from scipy.optimize import minimize_scalar

    likelihood, parts, observed, counts = model.likelihood, [], [], []
    for x, y in rows.batches(batch_size):
        output = model.network(weights, x)
        y = likelihood.align(output, y)
        count = likelihood.label_weights(output, y)
        count = torch.ones_like(y) if count is None else count
        parts.append(likelihood.logits(output)[count > 0])
        observed.append(y[count > 0].long())
        counts.append(count[count > 0].double())
    logits, labels, shares = torch.cat(parts).double(), torch.cat(observed), torch.cat(counts)
    smoothing = 1 / (len(labels) + 1)

    def loss(log_scale: float) -> float:
        scaled = logits * math.exp(log_scale)
        losses = cross_entropy(scaled, labels, label_smoothing=smoothing, reduction="none")
        return float(losses @ shares / shares.sum())

    return math.exp(minimize_scalar(loss, bounds=_LOG_RANGE, options={"xatol": 1e-5}).x)
