"""The score of one network on some rows, with the noise that suits it."""

import torch

from pyrobnn.data.rows.rows import Rows
from pyrobnn.models import BNN
from pyrobnn.models.sites import Values


@torch.no_grad()
def score_weights(model: BNN, weights: Values, rows: Rows, batch_size: int) -> tuple[float, Values]:
    """Return the mean negative log-likelihood, and the likelihood's sites fitted to these rows."""
    likelihood, outputs, targets = model.likelihood, [], []
    for x, y in rows.batches(batch_size):
        output = model.network(weights, x)
        # Batches may be padded to different lengths; their entries then go end to end.
        outputs.append(output)
        targets.append(likelihood.align(output, y))
    same = all(output.shape[1:] == outputs[0].shape[1:] for output in outputs)
    widths = [{p.shape[-1] for p in parts} for parts in (outputs, targets)]
    kept = [sizes.pop() if len(sizes) == 1 else 1 for sizes in widths]  # means and noise terms
    flat = [
        torch.cat([p if same else p.reshape(-1, 1, width) for p in parts])
        for parts, width in zip((outputs, targets), kept, strict=True)
    ]
    noise = likelihood.initialize(*flat)
    total = sum(
        likelihood.log_prob(*pair, noise).sum() for pair in zip(outputs, targets, strict=True)
    )
    return -float(total) / len(rows), noise
