"""Links: from normal logits N(mean, covariance) to class probabilities.

Every link takes a mean of shape (rows, K) and a covariance (rows, K, K), and returns log
probabilities (rows, K). The probit follows MacKay (1992), and the bridges Hobbhahn et al. (2022).
"""

import math
from collections.abc import Callable
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.posterior.predictions.classification import entropy

_PROBIT = math.pi / 8
_ROUND = 128  # draws in the first round; each later round doubles the total
_MAX_DRAWS = 2**15
_TOLERANCE = 0.015  # on the total variation that independent draws would leave


def monte_carlo(
    mean: Tensor, covariance: Tensor, *, num_samples: int | None = None, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return log E[softmax(f)] and the expected entropy E[H(softmax(f))], by quasi-Monte Carlo.

    Only the K - 1 contrasts between logits are drawn, so a common shift has no effect. All rows
    share one antithetic Sobol sequence. Unless `num_samples` is given, a row stops drawing once
    its own estimated total-variation error is below 0.015; confident rows stop at 128 draws.
    """
    rows, classes = mean.shape
    contrasts = _contrasts(classes, covariance.device)
    reduced = contrasts.T @ covariance.double() @ contrasts
    root = (contrasts @ jittered_root(reduced, covariance)).to(mean.dtype)
    mean = mean - mean.detach().mean(-1, keepdim=True)
    engine = torch.quasirandom.SobolEngine(classes - 1, True, seeds.derive(seed, "link"))

    log_sum = torch.full_like(mean, -math.inf)
    squares, entropies, counts = torch.zeros_like(mean), mean.new_zeros(rows), mean.new_zeros(rows)
    active, drawn = torch.arange(rows, device=mean.device), 0
    while len(active):
        size = num_samples or max(drawn, _ROUND)
        noise = normal_points(engine, size).to(mean)
        step = max(1, _chunk(mean) // (size * classes))
        parts = [_sums(mean[some], root[some], noise) for some in active.split(step)]
        new_log_sum, new_squares, new_entropies = map(torch.cat, zip(*parts, strict=True))
        total = new_log_sum if not drawn else torch.logaddexp(log_sum[active], new_log_sum)
        log_sum = log_sum.index_copy(0, active, total)
        squares = squares.index_add(0, active, new_squares)
        entropies = entropies.index_add(0, active, new_entropies)
        drawn += size
        counts[active] = drawn
        if num_samples is not None or drawn >= _MAX_DRAWS:
            break
        variance = squares[active] / drawn - (total.detach().exp() / drawn).square()
        error = variance.clamp_min(0).sqrt().sum(-1) / math.sqrt(math.tau * drawn)
        active = active[error > _TOLERANCE]
    return log_sum - counts.log()[:, None], entropies / counts


def spread_cost(mean: Tensor, covariance: Tensor) -> Tensor:
    """Return how fast each row's expected cross-entropy grows with the log of its covariance.

    That is E[softmax(f) · (f - mean)] / 2 whatever the label, here from 256 antithetic draws. For a
    small covariance S it tends to tr(HS) / 2, with H the softmax's Hessian at the mean.
    """
    contrasts = _contrasts(mean.shape[-1], covariance.device)
    root = contrasts @ jittered_root(contrasts.T @ covariance.double() @ contrasts, covariance)
    noise = normal_points(torch.quasirandom.SobolEngine(root.shape[-1], True, 0), 256).to(root)
    step, costs = max(1, _chunk(mean) // (256 * mean.shape[-1])), []
    for some, roots in zip(mean.double().split(step), root.split(step), strict=True):
        offsets = roots @ noise
        costs.append(((some[..., None] + offsets).softmax(1) * offsets).sum(1).mean(-1) / 2)
    return torch.cat(costs)


def probit(mean: Tensor, covariance: Tensor) -> Tensor:
    """softmax(mean_k / sqrt(1 + π var_k / 8)). It takes variance common to all logits for doubt."""
    variance = covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0)
    return (mean / (1 + _PROBIT * variance).sqrt()).log_softmax(-1)


def centered_probit(mean: Tensor, covariance: Tensor) -> Tensor:
    """The probit of the logits less their average."""
    covariance = covariance - covariance.mean(-1, keepdim=True)
    return probit(
        mean - mean.mean(-1, keepdim=True), covariance - covariance.mean(-2, keepdim=True)
    )


def pairwise_probit(mean: Tensor, covariance: Tensor) -> Tensor:
    """p_k ∝ 1 / Σ_l exp(-(mean_k - mean_l) / sqrt(1 + π Var(f_k - f_l) / 8))."""
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    spread = (variance[..., None] + variance[..., None, :] - 2 * covariance).clamp_min(0)
    gaps = (mean[..., None] - mean[..., None, :]) / (1 + _PROBIT * spread).sqrt()
    return (-(-gaps).logsumexp(-1)).log_softmax(-1)


def pooled_probit(mean: Tensor, covariance: Tensor) -> Tensor:
    """softmax(mean / sqrt(1 + π v / 8)), with v the mean variance of a difference of two logits."""
    classes = mean.shape[-1]
    centered = covariance.diagonal(dim1=-2, dim2=-1).sum(-1) - covariance.sum((-2, -1)) / classes
    return pooled(mean, 2 * centered.clamp_min(0) / (classes - 1))[0]


def pooled(logits: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
    """Return `pooled_probit` given each row's v, and the temperature that it amounts to.

    The expected entropy is about the entropy over that temperature. For two classes that follows
    from taking the entropy for a Gaussian bump in the logit (Houlsby et al., 2011).
    """
    temperature = variance.mul(_PROBIT).add_(1).sqrt()
    return (logits / temperature.unsqueeze(-1)).log_softmax(-1), temperature


def bridge(mean: Tensor, covariance: Tensor) -> Tensor:
    """The mean of the Dirichlet that matches the logits, given that they sum to zero."""
    return _dirichlet_mean(*_sum_to_zero(mean, covariance))


def normalized_bridge(mean: Tensor, covariance: Tensor) -> Tensor:
    """The bridge, after scaling the logits so that their mean variance is sqrt(K / 2)."""
    mean, variance = _sum_to_zero(mean, covariance)
    factor = variance.mean(-1, keepdim=True) / math.sqrt(mean.shape[-1] / 2)
    return _dirichlet_mean(mean / factor.sqrt(), variance / factor)


CLOSED_FORMS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    link.__name__: link
    for link in (probit, centered_probit, pairwise_probit, pooled_probit, bridge, normalized_bridge)
}
Link: TypeAlias = Literal[
    "mc",
    "probit",
    "centered_probit",
    "pairwise_probit",
    "pooled_probit",
    "bridge",
    "normalized_bridge",
]


def link_log_probs(
    link: str, mean: Tensor, covariance: Tensor, *, num_samples: int | None = None, seed: int = 0
) -> Tensor:
    """Apply the link with this name. Closed forms run in float64."""
    if link == "mc":
        return monte_carlo(mean, covariance, num_samples=num_samples, seed=seed)[0]
    return CLOSED_FORMS[link](mean.double(), covariance.double()).to(mean.dtype)


def link_with_entropy(
    link: str, mean: Tensor, covariance: Tensor, *, num_samples: int | None = None, seed: int = 0
) -> tuple[Tensor, Tensor]:
    """Return log probabilities and the expected entropy.

    A closed form has no draws to disagree, so its mutual information is that of Monte Carlo.
    """
    sampled, expected_entropy = monte_carlo(mean, covariance, num_samples=num_samples, seed=seed)
    if link == "mc":
        return sampled, expected_entropy
    log_probs = link_log_probs(link, mean, covariance)
    information = entropy(sampled) - expected_entropy
    return log_probs, (entropy(log_probs) - information).clamp_min(0)


def _chunk(like: Tensor) -> int:
    """Return how many drawn logits to hold at once: a cache's worth, or enough to fill a GPU."""
    return 2**19 if like.device.type == "cpu" else 2**26


def normal_points(engine: torch.quasirandom.SobolEngine, size: int) -> Tensor:
    """Return the next standard normal points and their negatives, (dimension, size)."""
    uniform = engine.draw(-(-size // 2), dtype=torch.float64).clamp(1e-9, 1 - 1e-9)
    half = torch.special.ndtri(uniform)
    return torch.cat([half, -half])[:size].T


def _sums(mean: Tensor, root: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sum p (in logs), p² and the entropy over draws, which lie along the last axis."""
    log_probs = (root @ noise + mean[..., None]).log_softmax(1)
    probs = log_probs.clamp_min(-40).exp()  # smaller ones would go subnormal, which is slow
    sums = probs.sum(-1)
    log_sums = sums.log() if (sums > 1e-9).all() else _tail_safe(sums, log_probs)
    return log_sums, probs.detach().square().sum(-1), -(probs * log_probs).sum((1, 2))


def _tail_safe(sums: Tensor, log_probs: Tensor) -> Tensor:
    rare = sums <= 1e-9
    return sums.log().masked_scatter(rare, log_probs[rare].logsumexp(-1))


def _contrasts(classes: int, device: torch.device) -> Tensor:
    """Helmert's orthonormal basis (K, K - 1) of the vectors that sum to zero."""
    k = torch.arange(1, classes, dtype=torch.float64, device=device)
    index = torch.arange(classes, device=device)[:, None]
    return ((index < k).double() - k * (index == k)) / (k * (k + 1)).sqrt()


def jittered_root(reduced: Tensor, covariance: Tensor) -> Tensor:
    """A Cholesky factor, with just enough jitter to cover the rounding in `covariance`."""
    size = covariance.detach().diagonal(dim1=-2, dim2=-1).double().abs().amax(-1)
    jitter = size * torch.finfo(covariance.dtype).eps + 1e-30
    identity = torch.eye(reduced.shape[-1], dtype=reduced.dtype, device=reduced.device)
    for _ in range(8):
        root, failed = torch.linalg.cholesky_ex(reduced + jitter[:, None, None] * identity)
        if not failed.any():
            return root
        jitter = torch.where(failed > 0, 10 * jitter, jitter)
    return torch.linalg.cholesky(reduced + jitter[:, None, None] * identity)


def _sum_to_zero(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Condition on Σ_k f_k = 0; return the mean and the variances."""
    tiny = torch.finfo(covariance.dtype).tiny ** 0.25
    with_sum = covariance.sum(-1)
    gain = with_sum / with_sum.sum(-1, keepdim=True).clamp_min(tiny)
    variance = covariance.diagonal(dim1=-2, dim2=-1) - gain * with_sum
    return mean - gain * mean.sum(-1, keepdim=True), variance.clamp_min(tiny)


def _dirichlet_mean(mean: Tensor, variance: Tensor) -> Tensor:
    """α_k = (1 - 2/K + exp(mean_k) Σ_l exp(-mean_l) / K²) / var_k, normalised, in logs."""
    classes = mean.shape[-1]
    growing = mean + (-mean).logsumexp(-1, keepdim=True) - 2 * math.log(classes)
    constant = mean.new_tensor(1 - 2 / classes).log()
    return (torch.logaddexp(growing, constant) - variance.log()).log_softmax(-1)
