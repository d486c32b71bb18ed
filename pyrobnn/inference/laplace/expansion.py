"""The second-order expansion of the log posterior at a mode, and the evidence that it implies."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyrobnn import distributed
from pyrobnn.curvature import Curvature, compute_curvature
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.laplace.masking import hide_ignored
from pyrobnn.inference.training.noise_floor import learns_noise, noise_floor
from pyrobnn.models import BNN
from pyrobnn.models.likelihoods.noise import LOG_NOISE_MEAN, LOG_NOISE_SCALE, NOISE
from pyrobnn.models.sites import Values
from pyrobnn.posterior.latents import Latents

_LOG_PRECISION_RANGE = (math.log(1e-6), math.log(1e8))
_LEAST_FACTOR = 1e-6  # on a noise whose units are unknown


class Tuned(NamedTuple):
    """What tuning settles.

    Attributes:
        precision: The prior precision of each block, in float64.
        noise_factor: A factor on the expansion's noise scales.
        curvature_factor: A further factor on G, which the evidence does not count.
    """

    precision: Tensor
    noise_factor: float = 1.0
    curvature_factor: float = 1.0


@dataclass(frozen=True)
class Expansion:
    """All that the evidence needs from the data, so that tuning never reads them again.

    Attributes:
        curvature: G at the mode, for the noise in `values`.
        values: The likelihood's sites.
        log_likelihood: log p(y | mode, values).
        misfit: Σ (y - f)² / noise², or its like from `Likelihood.misfit`; 0 if no noise is tuned.
        entries: The number of terms in that sum; else 0.
        squares: The squared norm of each random block's sites at the mode.
        sizes: Each random block's number of weights.
        least_factor: The noise factor at which the noise would reach its floor.
    """

    curvature: Curvature
    values: Values
    log_likelihood: float
    misfit: float
    entries: float
    squares: Tensor
    sizes: Tensor
    least_factor: float = _LEAST_FACTOR

    def values_at(self, tuned: Tuned) -> Values:
        """Return the likelihood's sites with the tuned noise."""
        return {name: value * tuned.noise_factor for name, value in self.values.items()}

    def log_evidence(self, tuned: Tuned, likelihood_temperature: float = 1.0) -> float:
        """Return log p(y | w) / T + log p(w) + (P / 2) log 2π - ½ log det(G / T + δ)."""
        return self._evidence(tuned, float(likelihood_temperature), slopes=False)[0]

    def maximize_evidence(
        self, start: Tuned, groups: Tensor, likelihood_temperature: float, rough: bool = False
    ) -> Tuned:
        """Tune the noise, if it is a site, and one precision for each group of blocks.

        The evidence is concave in their logarithms, so there is one optimum. The noise's own prior
        is added, which matters only when there are a handful of rows.

        Args:
            start: The first guess, which also holds the precisions that are not tuned.
            groups: For each block, the number of its group from 0, or -1 to leave it alone.
            likelihood_temperature: T.
            rough: Stop within about a hundredth of a nat, which saves most of the factorisations.
        """
        from scipy.optimize import minimize

        free, count = groups >= 0, int(groups.max()) + 1
        if not count and not self.entries:
            return start
        log_noise = self.values[NOISE].double().log() if self.entries else self.sizes.new_zeros(0)

        def unpack(point: np.ndarray) -> Tuned:
            logs = torch.from_numpy(point).to(start.precision.device)
            return Tuned(logs[groups].exp().where(free, start.precision), math.exp(point[-1]))

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            value, by_block, by_noise = self._evidence(unpack(point), likelihood_temperature, True)
            z = (log_noise + point[-1] - LOG_NOISE_MEAN) / LOG_NOISE_SCALE
            slope = by_block.new_zeros(count + 1).index_add(0, groups[free], by_block[free])
            slope[-1] = (by_noise - z.sum() / LOG_NOISE_SCALE) if self.entries else 0.0
            return float(z.square().sum()) / 2 - value, -slope.cpu().numpy()

        first = [float(start.precision[groups == group].log().mean()) for group in range(count)]
        fitted, bounds = 0.0, [_LOG_PRECISION_RANGE] * count + [(0.0, 0.0)]
        if self.entries:
            fitted = math.log(max(self.misfit / self.entries, self.least_factor**2)) / 2
            bounds[-1] = (max(fitted - 10, math.log(self.least_factor)), fitted + 25)
        options = {"maxiter": 60, "ftol": 1e-12, "gtol": 0.1 if rough else 1e-3}
        result = minimize(
            objective, [*first, fitted], jac=True, method="L-BFGS-B", bounds=bounds, options=options
        )
        return unpack(result.x)

    def _evidence(
        self, tuned: Tuned, temperature: float, slopes: bool
    ) -> tuple[float, Tensor, float]:
        """Return the log evidence and its slopes in log δ, by block, and in log noise."""
        precision, factor = tuned.precision, tuned.noise_factor
        covariance = self.curvature.covariance(precision, 1 / (temperature * factor**2))
        change = self.misfit * (1 - factor**-2) / 2 - self.entries * math.log(factor)
        prior = (self.sizes @ precision.log() - self.squares @ precision) / 2
        value = (self.log_likelihood + change) / temperature + float(
            prior - covariance.logdet_precision / 2
        )
        if not slopes:
            return value, precision, 0.0
        determined = self.sizes - precision * covariance.block_traces()  # MacKay's γ
        by_noise = (self.misfit / factor**2 - self.entries) / temperature + float(determined.sum())
        return value, (determined - precision * self.squares) / 2, by_noise


def expand(
    model: BNN,
    rows: Rows,
    values: Values,
    *,
    structure: str,
    rank: int | None,
    mc_samples: int,
    batch_size: int,
    generator: torch.Generator | None,
) -> Expansion:
    """Expand around the network's own weights. The curvature's pass also gives the likelihood."""
    least = _LEAST_FACTOR
    if learns_noise(model.likelihood):
        least = float((noise_floor(model.likelihood, rows, values[NOISE]) / values[NOISE]).min())
    model, rows = hide_ignored(model, rows, values)
    network, likelihood, latents = model.network, model.likelihood, Latents(model)
    if sharded := 1 < distributed.world_size() <= len(rows):
        rows = rows.shard(distributed.rank(), distributed.world_size())
    waiting: deque[Tensor] = deque()
    totals = torch.zeros(3, dtype=torch.float64, device=network.device)
    seen = 0

    def batches() -> Iterator[Inputs]:
        waiting.clear()
        for x, y in rows.batches(batch_size):
            if seen < len(rows):
                waiting.append(y)
            yield x

    def on_output(output: Tensor) -> None:
        nonlocal seen
        y = waiting.popleft()
        if len(y) > len(output):
            waiting.appendleft(y[len(output) :])
        y = likelihood.align(output, y[: len(output)])
        totals[0] += likelihood.log_prob(output.double(), y, values).sum()
        if (misfit := likelihood.misfit(output.double(), y, values)) is not None:
            totals[1] += misfit.sum()
            totals[2] += likelihood.counted(y).sum()
        seen += len(output)

    curvature = compute_curvature(
        structure,
        latents.linearization(),
        batches,
        likelihood.hessian(values),
        mc_samples=mc_samples or None,
        rank=rank,
        generator=generator,
        on_output=on_output,
        sharded=sharded,
    )
    if sharded:
        totals = distributed.all_reduce(totals)
    squares, sizes = latents.squares(), totals.new_tensor(latents.blocks.block_sizes)
    log_likelihood, misfit, entries = totals.tolist()
    return Expansion(curvature, values, log_likelihood, misfit, entries, squares, sizes, least)
