"""The singular values of a network's matrices, and what a low rank costs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.models import BNN, LowRank
from pyrobnn.models.priors.entries import is_matrix
from pyrobnn.models.priors.low_rank import as_matrix
from pyrobnn.network import Block, find_blocks
from pyrobnn.posterior import Posterior

if TYPE_CHECKING:
    import pandas as pd


def singular_values(source: nn.Module | Posterior) -> dict[str, Tensor]:
    """Return the singular values of each weight matrix, largest first, as `LowRank` sees it.

    Those that a `LowRank` prior makes zero are left out.

    Args:
        source: A network, or a posterior. VI's is read at the means of its sites, Laplace's at
            its mode, a sampler's at the first chain's last draw, an ensemble's at its first member.
    """
    blocks, weights = _read(source, "source")
    ranks = factored_ranks(source.model) if isinstance(source, Posterior) else {}
    return {
        name: torch.linalg.svdvals(matrix)[: ranks.get(block)].cpu()
        for block in blocks
        for name, matrix in _matrices(block, weights)
    }


def rank_error(post: Posterior, trained: nn.Module | Posterior) -> pd.DataFrame:
    """Split each factored layer's distance from a trained dense one, by Eckart-Young-Mirsky.

    With W the posterior's weight, W* the trained one and W*ᵣ its truncated SVD, a loss that is
    L-Lipschitz in this layer's output differs between W and W* by at most L · ‖x‖ · "bound".
    Hidden units can be reordered, so the split means most for a fit that started from `trained`.

    Returns:
        A row for each matrix: its "rank", the "learning_error" ‖W - W*ᵣ‖, the "rank_bias"
        ‖W* - W*ᵣ‖, their sum "bound", the "distance" ‖W - W*‖, and the "norm" ‖W*‖ for scale. All
        are Frobenius norms. Posteriors are read as in `singular_values`.
    """
    import pandas as pd

    check_posterior(post)
    weights, others, rows = post.start(0), _read(trained, "trained")[1], {}
    for block, rank in check_factored(post.model).items():
        if block.weight not in others or others[block.weight].shape != block.shape:
            raise IncompatibleError(
                f"trained is another network: it has no {block.weight!r} of shape {block.shape}."
            )
        for (name, matrix), (_, best) in zip(
            _matrices(block, weights), _matrices(block, others), strict=True
        ):
            best = best.to(matrix.device)
            left, values, right = torch.linalg.svd(best, full_matrices=False)
            learning = float((matrix - left[:, :rank] * values[:rank] @ right[:rank]).norm())
            bias = float(values[rank:].norm())
            rows[name] = {
                "rank": rank,
                "learning_error": learning,
                "rank_bias": bias,
                "bound": learning + bias,
                "distance": float((matrix - best).norm()),
                "norm": float(values.norm()),
            }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")


def factored_ranks(model: BNN) -> dict[Block, int]:
    """Return the rank of each block that has factors."""
    return {
        block: rank
        for block, prior in model.plan.items()
        if isinstance(prior, LowRank) and (rank := prior.rank_of(block))
    }


def check_factored(model: BNN) -> dict[Block, int]:
    """Return `factored_ranks`, or raise if there are none."""
    if ranks := factored_ranks(model):
        return ranks
    raise IncompatibleError(
        "No layer of this posterior is factored. Fit it with a LowRank prior; print(model) shows "
        "which layers stay dense."
    )


def _read(source: object, label: str) -> tuple[list[Block], Mapping[str, Tensor]]:
    if isinstance(source, Posterior):
        return list(source.model.plan), source.start(0)
    if isinstance(source, nn.Module):
        return find_blocks(source), dict(source.named_parameters())
    raise SettingError(f"{label} must be a network or a posterior, not a {type(source).__name__}.")


def _matrices(block: Block, weights: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    if not is_matrix(block):
        return
    matrix = as_matrix(block, weights[block.weight].detach().double())
    if not matrix.isfinite().all():
        raise IncompatibleError(f"The parameter {block.weight!r} holds NaN or infinity.")
    if matrix.ndim == 2:
        yield block.name, matrix
    else:
        names = (f"{block.name}[{part}]" for part in ("query", "key", "value"))
        yield from zip(names, matrix, strict=True)
