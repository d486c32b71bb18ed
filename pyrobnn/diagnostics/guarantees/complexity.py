"""How the complexity terms of two generalisation bounds grow with the rank."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pyrobnn import bounds
from pyrobnn.data.inputs.arguments import check_finite
from pyrobnn.diagnostics.guarantees.spectra import check_factored
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.errors import DataError, IncompatibleError, SettingError
from pyrobnn.inference.targets.dense import dense_layers
from pyrobnn.models import BNN, Frozen, LowRank
from pyrobnn.models.priors.low_rank import matrix_shape
from pyrobnn.network.factored import factor_names
from pyrobnn.posterior import MeanFieldPosterior, Posterior
from pyrobnn.posterior.forms.correlated import CorrelatedPosterior
from pyrobnn.posterior.forms.site_kl import site_kl
from pyrobnn.settings import Count, Share, check

if TYPE_CHECKING:
    import pandas as pd


def pac_bayes_complexity(
    post: Posterior, ranks: Iterable[int] | None = None, *, confidence: float = 0.95
) -> pd.DataFrame:
    """Tabulate McAllester's term √((KL + ln(2√N / δ)) / 2N) against the rank.

    Only the row of the fitted rank is measured. The others suppose that an entry of a factor would
    keep its mean KL, so they count parameters and promise nothing. This is no certificate: it
    leaves out the empirical risk, and does not ask whether the prior saw the data.

    Args:
        post: A posterior from VI, with a `LowRank` prior.
        ranks: Values for the largest rank; the other layers' follow in proportion. Left out,
            the fitted rank and the powers of two up to the largest that a layer can have.
        confidence: 1 - δ.

    Returns:
        A row for each rank: the number of factor "entries"; their "ratio" to the dense layers',
        as √(r(m + n) / mn); the "kl" of all sites, in nats; the "complexity", which is vacuous
        from 1; "worst_case", the same if each entry had the largest KL of any; and "fitted".
    """
    import pandas as pd

    check_posterior(post)
    check("confidence", confidence, Share)
    if not isinstance(post, MeanFieldPosterior | CorrelatedPosterior):
        raise IncompatibleError(
            f"A posterior from {post.record.method} has no KL from its prior. Fit with "
            f"VI(guide='singular')."
        )
    fitted, total = check_factored(post.model), post.kl_divergence()
    normals = post if isinstance(post, MeanFieldPosterior) else post.marginals
    sites, layers, largest = {site.name: site for site in post.model.sites()}, [], 0.0
    for block, rank in fitted.items():
        names = factor_names(block.weight)
        parts = [site_kl(sites[n], normals.loc[n], normals.scale[n]) for n in names]
        each = torch.cat([part.flatten() for part in parts])
        layers.append((rank, len(each) // rank, float(each.mean())))
        largest = max(largest, float(each.max()))
    rest = total - sum(rank * width * mean for rank, width, mean in layers)
    top, dense = max(fitted.values()), sum(math.prod(block.shape) for block in fitted)
    if ranks is None:
        full = max(min(matrix_shape(block)[-2:]) for block in fitted)
        ranks = sorted({top, *(2**power for power in range(full.bit_length()))})
    elif not isinstance(ranks, Iterable):
        raise SettingError(f"ranks must list whole numbers, such as [4, 8], not {ranks!r}.")
    count, rows = post.record.num_data, {}

    def term(kl: float) -> float:
        return bounds.mcallester(0.0, kl, count, 1 - confidence)

    for wanted in ranks:
        check("Each of ranks", wanted, Count)
        sizes = [max(1, round(wanted * rank / top)) * width for rank, width, _ in layers]
        kl = rest + sum(size * mean for size, (_, _, mean) in zip(sizes, layers, strict=True))
        rows[wanted] = {
            "entries": sum(sizes),
            "ratio": math.sqrt(sum(sizes) / dense),
            "kl": kl,
            "complexity": term(kl),
            "worst_case": term(rest + largest * sum(sizes)),
            "fitted": wanted == top,
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("rank")


def gaussian_complexity(source: BNN | Posterior, x: Any) -> float:
    """Bound the Gaussian complexity Ĝ, on the N training inputs `x`, of all that a model can draw.

    For D layers of widths hᵢ, ranks rᵢ and spectral caps Cᵢ, with p = Σ rᵢ (hᵢ + hᵢ₋₁),

        Ĝ ≤ ‖x‖_F · ∏ Cᵢ / N · (1 + √(2p ln(6D √(N h_D)))).

    It follows from an ε-net over the factors. For an L-Lipschitz loss in [0, 1], the mean
    prediction then has, with probability 1 - δ, a risk of at most the empirical risk plus
    √(2π) L Ĝ + 3 √(ln(2 / δ) / 2N), if the ranks and caps were chosen before seeing the data.

    Raises:
        IncompatibleError: Unless the network is a plain stack of `nn.Linear` layers without
            biases, with ReLU or Tanh between them, each under `LowRank(max_norm=...)`.
    """
    if not isinstance(source, BNN | Posterior):
        raise SettingError(f"source must be a BNN or a posterior, not a {type(source).__name__}.")
    model = source if isinstance(source, BNN) else source.model
    layers = _capped_layers(model)
    if isinstance(source, Posterior) and source.preprocessing is not None:
        x = source.preprocessing.inputs(x)
    x, features = model.inputs(x), layers[0][0][1]
    if not isinstance(x, Tensor) or not len(x) or x[0].numel() != features:
        raise DataError(f"x must be the training inputs, with {features} numbers in each row.")
    check_finite({"x": x}, 0)
    size = sum(rank * sum(shape) for shape, rank, _ in layers)
    reach = float(x.double().norm()) * math.prod(cap for _, _, cap in layers)
    cover = math.log(6 * len(layers) * math.sqrt(len(x) * layers[-1][0][0]))
    return reach / len(x) * (1 + math.sqrt(2 * size * cover))


def _capped_layers(model: BNN) -> list[tuple[tuple[int, ...], int, float]]:
    """List each layer's shape, rank and cap, in the order in which they run."""
    stack, weights = dense_layers(model.network), model.network.weights
    known = (nn.Linear, nn.ReLU, nn.Tanh)
    leaves = [m for m in model.network.module.modules() if not any(True for _ in m.children())]
    if not stack or not all(isinstance(m, (*known, nn.ModuleList)) for m in leaves):
        raise IncompatibleError(
            "The Gaussian-complexity bound covers only MLP, or an nn.Sequential of nn.Linear "
            "layers, with ReLU or Tanh between them."
        )
    blocks, layers = {name: block for block in model.plan for name in block.shapes}, []
    for prefix, _ in stack:
        block, bias = blocks[f"{prefix}weight"], f"{prefix}bias"
        prior = model.plan[block]
        if bias in blocks and (model.plan[blocks[bias]] != Frozen() or weights[bias].any()):
            raise IncompatibleError(
                f"The Gaussian-complexity bound covers no biases, and {bias!r} is one. Build the "
                f"layer with bias=False, or set the bias to zero and make it Frozen()."
            )
        if not isinstance(prior, LowRank) or prior.max_norm is None:
            raise IncompatibleError(
                f"Draws of {block.weight!r} have no largest norm, so they have no bound. Give "
                f"every layer LowRank(rank, max_norm=...)."
            )
        rank = min(prior.rank_of(block) or min(block.shape), *block.shape)
        layers.append((block.shape, rank, prior.max_norm))
    return layers
