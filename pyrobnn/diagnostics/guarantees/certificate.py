"""A PAC-Bayes bound on the error of a posterior's sampled networks.

docs/certificates.md has the statement and its proof.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyrobnn import bounds, seeds
from pyrobnn.curvature.autodiff.pooling import QuickPooling
from pyrobnn.data.inputs.arguments import take
from pyrobnn.data.rows.rows import Batch, Rows
from pyrobnn.data.tables.preprocessing import preprocess, refuse_unknown
from pyrobnn.diagnostics.guarantees.independence import check_independence
from pyrobnn.diagnostics.scores.evaluation import check_posterior
from pyrobnn.errors import DataError, IncompatibleError, SettingError
from pyrobnn.inference.checks import check_rows
from pyrobnn.models import Likelihood, LowRank
from pyrobnn.models.head import Head
from pyrobnn.models.priors.entries import is_matrix
from pyrobnn.models.priors.low_rank import matrix_shape
from pyrobnn.network.probe import probe_network
from pyrobnn.posterior import GaussianPosterior, Posterior
from pyrobnn.posterior.latents import prior_precision
from pyrobnn.settings import Count, Share, check

GROUP = 64  # rows that one drawn network is scored on

_MIN_ROWS = 8
_MONTE_CARLO_SHARE = 0.2  # of the chance of failure
_LOG_SCALES, _STEPS_PER_UNIT = (-15, 5), 100  # the prior scales that tuning is charged for


@dataclass(frozen=True, kw_only=True)
class Certificate:
    """With probability `confidence`, a sampled network's expected error is at most `bound`.

    Attributes:
        bound: On the Gibbs error for new rows from the same distribution.
        confidence: Over the draw of the rows and of the Monte Carlo sample.
        sampled_error: The Monte Carlo estimate of the Gibbs error on the rows.
        empirical_error: An upper bound on that error, which the Monte Carlo correction gives.
        kl: KL(posterior ‖ prior) in nats, or an upper bound on it.
        penalty: The union bound's nats, for `tried` and for what the fit tuned in the prior.
        num_data: The number of rows.
        num_samples: The number of networks drawn.
        notes: What was paid for or vouched for, in sentences.
    """

    bound: float
    confidence: float
    sampled_error: float
    empirical_error: float
    kl: float
    penalty: float
    num_data: int
    num_samples: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        parts = {
            "Rows": f"{self.num_data:,}",
            f"Error of {self.num_samples:,} sampled networks": f"{self.sampled_error:.4f}",
            "With the Monte Carlo correction": f"{self.empirical_error:.4f}",
            "KL from the prior, nats": f"{self.kl:,.1f}",
            "Union bound, nats": f"{self.penalty:,.1f}",
        }
        title = (
            f"At {100 * self.confidence:g}% confidence, the Gibbs error is at most "
            f"{round_up(self.bound):.4f}{', which says nothing' * (self.bound > 0.9999)}."
        )
        lines = [f"  {name:36}{text:>12}" for name, text in parts.items()]
        return "\n".join([title, *lines, *(f"  {note}" for note in self.notes)])


class Claim(NamedTuple):
    """The parts of a certificate that need no forward pass."""

    rows: Rows
    kl: float
    penalty: float
    notes: tuple[str, ...]


def certify(
    post: Posterior,
    data: Any,
    *,
    confidence: float = 0.95,
    vouch: bool = False,
    tried: int = 1,
    num_samples: int = 1000,
    seed: int = 0,
) -> Certificate:
    """Bound the error rate of a classifier's sampled networks on new rows, with no test set.

    The bound covers a network drawn from the posterior, not the averaged or linearised prediction.

    Args:
        post: A Laplace or VI posterior.
        data: Independent rows from the distribution of interest, usually the training rows. The
            prior, `Point()` and `Frozen()` weights, buffers and preprocessing must not have seen
            any of them.
        confidence: The probability with which the bound holds.
        vouch: Your word that whatever has no record of its rows, such as a pretrained network, saw
            none of these. It never overrides a record that they were seen.
        tried: How many certificates you will choose among, from a list of priors and settings that
            was fixed before you saw the rows. The chance of failure is split between them.
        num_samples: Networks to draw, each scored on 64 rows. The Monte Carlo correction adds
            about 7 / num_samples or more.
        seed: Chooses the draws.

    Raises:
        IncompatibleError: With the reason, if the bound would be void or needs `vouch`.
    """
    check("confidence", confidence, Share)
    if not isinstance(vouch, bool):
        raise SettingError(f"vouch must be True or False, not {vouch!r}.")
    check("tried", tried, Count)
    check("num_samples", num_samples, Count)
    claim = prepare(post, data, vouch, seed)
    return complete(post, claim, float(confidence), tried, num_samples, seed)


@torch.no_grad()
def prepare(post: Posterior, data: Any, vouch: bool, seed: int) -> Claim:
    """Raise unless a bound would be valid; return its KL and what the fit's choices cost."""
    check_posterior(post)
    post.model.require_network("certify")
    if post.task != "classification":
        raise IncompatibleError(
            "A certificate bounds a classifier's error rate. A regression's loss has no upper "
            "limit, so score it on held-out rows with evaluate."
        )
    if not hasattr(post, "kl_divergence"):
        raise IncompatibleError(
            f"A certificate needs a posterior with a known KL from its prior, and this one from "
            f"{post.record.method} is a set of draws or of posteriors. Use one fit by Laplace(), "
            f"or by VI() with a named guide."
        )
    rows = post.model.rows(preprocess(data, post.preprocessing))
    if post.preprocessing is not None:
        remedy = "A certificate is for rows that are wholly known; give only those."
        refuse_unknown(post.preprocessing, data[0], remedy)
    with seeds.seeded(seed, "certificate"):
        check_rows(post.model, rows)
        notes = check_independence(post, rows, vouch)
        rows = _labelled(rows, post.model.likelihood.ignore_index)
    if len(rows) < _MIN_ROWS:
        raise DataError(f"The bound holds for {_MIN_ROWS} rows or more, and there are {len(rows)}.")
    kl, penalty = post.kl_divergence(), 0.0
    if isinstance(post, GaussianPosterior) and (tuned := post.record.learned.get("prior_scale")):
        kl, count = _kl_from_grid(post, set(tuned))
        penalty += len(tuned) * math.log(count)
        notes.append(
            f"The fit tuned {len(tuned)} prior scale{'s' * (len(tuned) > 1)}, so each is paid for "
            f"as the best of {count:,} fixed values."
        )
    for block, prior in post.model.plan.items():
        if isinstance(prior, LowRank) and is_matrix(block):
            penalty += math.log(min(matrix_shape(block)[-2:]))  # trained weights may set the rank
    if not kl >= -1e-6:
        raise IncompatibleError(f"The posterior's KL from its prior came out as {kl}.")
    return Claim(rows, max(kl, 0.0), penalty, tuple(notes))


def complete(
    post: Posterior, claim: Claim, confidence: float, tried: int, num_samples: int, seed: int
) -> Certificate:
    """Estimate the Gibbs error, and put the bound together."""
    delta, penalty = 1 - confidence, claim.penalty + math.log(tried)
    with seeds.seeded(seed, "certificate"), torch.no_grad():
        errors = list(sampled_errors(post, claim.rows, num_samples, seed))
    upper = bounds.mean_upper_bound(errors, _MONTE_CARLO_SHARE * delta / tried)
    left = (1 - _MONTE_CARLO_SHARE) * delta
    return Certificate(
        bound=bounds.kl_bound(upper, claim.kl + penalty, len(claim.rows), left),
        confidence=confidence,
        sampled_error=sum(errors) / len(errors),
        empirical_error=upper,
        kl=claim.kl,
        penalty=penalty,
        num_data=len(claim.rows),
        num_samples=len(errors),
        notes=claim.notes,
    )


def sampled_errors(post: Posterior, rows: Rows, count: int, seed: int) -> Iterator[float]:
    """Yield independent numbers in [0, 1] whose mean is the Gibbs error on `rows`.

    Each is a fresh network's error on its own group of rows, drawn uniformly with replacement.
    """
    model, network = post.model, post.model.network
    generator = seeds.generator(seed, "certificate rows")
    groups = torch.randint(len(rows), (count, min(GROUP, len(rows))), generator=generator)
    batches: Iterator[Batch]
    if rows.in_memory:
        probe = probe_network(network, take(rows.tensors()[0], slice(2)))
        if model.only_head_is_random(probe) and len(rows) < groups.numel():
            head = Head(model, probe)
            network, rows = head.model.network, head.rows(rows)
        batches = map(rows.select, groups.to(network.device))
    else:
        batches = rows.subset(groups.flatten()).batches(groups.shape[1])
    # The fit's own streams have other seeds, so these draws played no part in it.
    for values in post.sample_chunks(count, seeds.derive(seed, "certificate")):
        weights = model.weights(values, factored=True)
        for at in range(len(next(iter(values.values())))):
            x, y = next(batches)
            with QuickPooling():
                output = network({name: weight[at] for name, weight in weights.items()}, x)
            yield float(_row_errors(model.likelihood, output, y).mean())


def round_up(value: float, decimals: int = 4) -> float:
    """Round a bound for display without making it smaller."""
    return math.ceil(value * 10**decimals) / 10**decimals


def _labelled(rows: Rows, ignored: int | None) -> Rows:
    """Leave out rows with no label that counts, which would otherwise pass as free of errors."""
    if ignored is None:
        return rows
    kept = [(y != ignored).reshape(len(y), -1).any(1) for _, y in rows.batches(rows.pass_size())]
    return rows.subset(torch.cat(kept).nonzero()[:, 0])


def _row_errors(likelihood: Likelihood, output: Tensor, y: Tensor) -> Tensor:
    """Return the share of each row's labels that are missed. A NaN logit is a miss."""
    logits, y = likelihood.logits(output), likelihood.align(output, y)
    missed = likelihood.missed(logits.argmax(-1), y)  # type: ignore[attr-defined]
    missed = missed.masked_fill(logits.isnan().any(-1), 1).reshape(len(y), -1)
    if (ignored := getattr(likelihood, "ignore_index", None)) is None:
        return missed.mean(1)
    counted = (y != ignored).reshape(len(y), -1)
    return (missed * counted).sum(1) / counted.sum(1).clamp_min(1)


def _kl_from_grid(post: GaussianPosterior, tuned: set[str]) -> tuple[float, int]:
    """Return the KL from a prior whose tuned scales lie on a fixed grid, and the grid's size."""
    blocks, moments = post.model.random_blocks(), post.second_moments()
    best = (moments / moments.new_tensor([block.size for block in blocks])).log() / 2
    snapped = (best.clamp(*_LOG_SCALES) * _STEPS_PER_UNIT).round() / _STEPS_PER_UNIT
    free = torch.tensor([block.name in tuned for block in blocks], device=moments.device)
    precision = (-2 * snapped).exp().where(free, prior_precision(post.model))
    count = (_LOG_SCALES[1] - _LOG_SCALES[0]) * _STEPS_PER_UNIT + 1
    return post.covariance.kl_divergence(precision, moments), count
