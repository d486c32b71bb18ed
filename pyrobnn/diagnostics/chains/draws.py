"""A posterior's draws of functions on some rows: all that the ArviZ diagnostics look at."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pyrobnn.arviz_compat import Array
from pyrobnn.data.inputs.arguments import take
from pyrobnn.data.rows.rows import Rows
from pyrobnn.diagnostics.chains.exploration import draw_ambiguity
from pyrobnn.diagnostics.scores.metrics import as_array
from pyrobnn.inference.chains.convergence import NUM_PROBES, thin
from pyrobnn.posterior import Posterior
from pyrobnn.seeds import derive

_CHUNK_ELEMENTS = 2**23


@dataclass(frozen=True)
class Draws:
    """Arrays that lead with (chain, draw), but for the first three.

    Attributes:
        rows: Which rows of the data were used.
        observed: Their targets, (row, *positions).
        probe_rows: The row of the data that each probe lies in.
        prediction: (chain, draw, probe), at up to `NUM_PROBES` targets: the regression mean, or
            the log-odds of the class that is most probable on average. Unlike a logit, that
            ignores a common shift, and unlike a probability it does not saturate.
        log_likelihood: (chain, draw, row), unscaled.
        replicated: (chain, draw, row, *positions), targets drawn from the likelihood.
        values: The named parameters, such as "noise_scale".
        unidentified: Those of them that are layers' weights, on which chains need not agree.
        ambiguity: (chain, draw), each draw's disagreement with the rest, as a mean over rows.
    """

    rows: Array
    observed: Array
    probe_rows: Array
    prediction: Array
    log_likelihood: Array
    replicated: Array
    values: dict[str, Array]
    ambiguity: Array
    unidentified: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        """The number of draws over all chains."""
        return self.log_likelihood.shape[0] * self.log_likelihood.shape[1]

    @property
    def quantities(self) -> dict[str, Array]:
        """What chains must agree on, whatever the symmetries of the weights."""
        total = self.log_likelihood.sum(axis=-1)
        functions = {"prediction": self.prediction, "total_log_likelihood": total}
        left_out = (*self.unidentified, *functions)
        return functions | {n: values for n, values in self.values.items() if n not in left_out}


def collect(
    post: Posterior,
    x: Any,
    y: Any,
    *,
    max_rows: int | None = None,
    num_samples: int | None = None,
    seed: int = 0,
    repeat_to: int = 1,
) -> Draws:
    """Draw functions on `x` and `y`, as `post.observed` returns them.

    Rows go through in chunks, so that the outputs of all draws for all classes never exist at
    once. Independent draws fewer than `repeat_to` are repeated, each with fresh replicates.
    """
    rows = thin(len(y), max_rows)
    observed = post.model.likelihood.outcomes(take_rows(y, rows), post.target_shape)
    per_row = max(1, observed[0].numel())
    probes = thin(len(rows) * per_row, NUM_PROBES)
    parts: list[tuple[Array, Array, Array]] = []
    ambiguities = []
    start, size = 0, min(128, max(1, 2**12 // per_row))
    while start < len(rows):
        chunk = rows[start : start + size]
        draws = post.predictive_draws(take_rows(x, chunk), num_samples=num_samples, seed=seed)
        chains, length = draws.outputs.shape[:2]
        repeats = 1 if post.has_chains else -(-repeat_to // (chains * length))
        # In float32, the log-probabilities of confident rows would round to a few tied values.
        precise = replace(draws, outputs=draws.outputs.double())
        log_likelihood = as_array(precise.log_prob(take_rows(y, chunk)))
        ambiguities.append(draw_ambiguity(precise.outputs, post.task))
        replicated = torch.cat(
            [draws.sample(seed=derive(seed, start, index)) for index in range(repeats)], dim=1
        )
        inside = probes[(probes >= start * per_row) & (probes < (start + len(chunk)) * per_row)]
        outputs = draws.outputs.reshape(chains, length, len(chunk) * per_row, -1)
        probed = as_array(outputs[:, :, torch.from_numpy(inside - start * per_row)])
        prediction = _log_odds(probed) if post.task == "classification" else probed[..., 0]
        replicated = replicated.reshape(chains, -1, len(chunk), *observed.shape[1:])
        if draws.ignore_index is not None:
            ignored = take_rows(y, chunk).to(replicated) == draws.ignore_index
            replicated = replicated.masked_fill(ignored, draws.ignore_index)
        whole = draws.noise is None or bool(draws.components and draws.components.is_discrete)
        whole = whole and not observed.isnan().any()
        parts.append((prediction, log_likelihood, _compact(replicated, whole)))
        start += len(chunk)
        size = max(1, _CHUNK_ELEMENTS * len(chunk) // (draws.outputs.numel() * repeats))

    def repeated(values: Array) -> Array:
        return np.concatenate([values] * repeats, axis=1)

    predictions, log_likelihoods, replicates = (
        np.concatenate(part, axis=2) for part in zip(*parts, strict=True)
    )
    return Draws(
        rows=rows,
        observed=_compact(observed, whole),
        probe_rows=rows[probes // per_row],
        prediction=repeated(predictions),
        log_likelihood=repeated(log_likelihoods),
        replicated=replicates,
        values={name: repeated(as_array(value)) for name, value in draws.values.items()},
        ambiguity=repeated(np.sum(ambiguities, axis=0) / len(rows)),
        unidentified=tuple(name for name in draws.values if not post.model.is_identified(name)),
    )


def take_rows(x: Any, rows: Array) -> Any:
    if isinstance(x, Rows):  # batches of unequal length
        return x.subset(torch.from_numpy(rows))
    if isinstance(x, torch.Tensor | tuple | dict):
        return take(x, torch.from_numpy(rows))
    return x.iloc[rows] if hasattr(x, "iloc") else np.asarray(x)[rows]


def _compact(targets: torch.Tensor, whole: bool) -> Array:
    """Return labels and counts as integers, with a wild draw's counts cut to what they hold."""
    array = as_array(targets).astype(np.float64, copy=False)
    if not whole:
        return array
    largest = 2.0**62
    array = np.nan_to_num(array, nan=largest).clip(-largest, largest)
    return array.astype(np.int32 if np.abs(array).max() < 2**31 else np.int64)


def _log_odds(logits: Array) -> Array:
    log_probs = torch.from_numpy(logits).log_softmax(-1)
    top = log_probs.exp().mean(dim=(0, 1), keepdim=True).argmax(-1, keepdim=True)
    top = top.expand(*log_probs.shape[:-1], 1)
    rest = log_probs.scatter(-1, top, -torch.inf).logsumexp(-1)
    return (log_probs.gather(-1, top)[..., 0] - rest).numpy()
