"""Predictions from a table's raw rows, which average over whatever a row leaves unknown."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrobnn.data.inputs.labels import Labels
from pyrobnn.data.tables.preprocessing import Encoded, Preprocessing
from pyrobnn.models.likelihoods import Gaussian, Heteroscedastic
from pyrobnn.models.likelihoods.mixture import MixtureDensity
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.models.likelihoods.observed import ObservedNormal
from pyrobnn.models.sites import Values
from pyrobnn.posterior.predictions.multimodal import Multimodal
from pyrobnn.posterior.predictions.predictive_draws import PredictiveDraws
from pyrobnn.posterior.predictions.regression import RegressionPrediction
from pyrobnn.posterior.predictions.warped import warped
from pyrobnn.posterior.tables.unknowns import Predictor, Unknowns, stratified

_WAYS, _BLOCKS = 64, 8  # completions of a row, and the runs of them that share networks
_DRAWS, _OTHER_DRAWS = 16, 4  # networks for each, where they are summarised and where kept
_WAYS_A_DRAW, _JOINT_WAYS = 16, 32
_NEIGHBOURS = 3
_BUDGET = 2**24


def predict(post: Predictor, x: Any, num_samples: int | None, seed: int) -> Any:
    """Return the prediction for raw rows, in the target's units."""
    assert post.preprocessing is not None
    given = Unknowns(post.preprocessing, x)
    return from_unknowns(post, given, num_samples, seed).labelled(Labels().at(x))


def from_unknowns(
    post: Predictor, given: Unknowns, num_samples: int | None, seed: int, *, raw: bool = True
) -> Any:
    """Return the prediction for rows that have been read; unless `raw`, in the network's units."""
    table, normal = post.preprocessing, is_normal(post)
    assert table is not None
    kinds = np.where(given.has_gaps, 2, given.is_past & (not normal))
    parts, rows = [], [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    for some_rows in rows or [kinds]:
        if kinds[some_rows].any():
            chunks = [
                _averaged(post, given[some], seed) for some in _chunks(post, given, some_rows)
            ]
            prediction = type(chunks[0]).join(chunks)
        else:
            prediction = post.predict(given[some_rows].encoded, num_samples=num_samples, seed=seed)
        if normal and given.is_past[some_rows].any():
            prediction = _moved(prediction, given[some_rows])
        parts.append(in_units(prediction, table) if raw and not table.classes else prediction)
    order = torch.from_numpy(np.concatenate(rows))
    return parts[0] if len(parts) == 1 else type(parts[0]).join(parts, order)


def predictive_draws(
    post: Predictor, x: Any, num_samples: int | None, seed: int
) -> PredictiveDraws:
    """Return each draw's own prediction for raw rows, in the target's units.

    Each draw has a drift of its own. It averages over a row's gaps if it predicts classes, or
    normals, whose noise then includes the gap. Otherwise it fills them in a way of its own.
    """
    table = post.preprocessing
    assert table is not None
    given, (chains, count) = Unknowns(table, x), post.draw_shape(num_samples)
    outputs, values = post.drawn_outputs(given.encoded, chains * count, seed)
    outputs, turns = outputs.clone(), torch.arange(len(outputs))
    averaged = []
    for rows in _chunks(post, given, np.flatnonzero(given.has_gaps), len(turns) * _WAYS_A_DRAW):
        ways, sites = given[rows].outputs(post, _WAYS_A_DRAW, 1, len(turns), seed)
        outputs[:, rows] = ways[turns % _WAYS_A_DRAW, turns]
        if table.classes or is_normal(post):
            averaged.append((rows, *_own_average(post, given[rows], ways, sites)))
    outputs, labels = given.drifted(outputs), Labels().at(x)
    if table.classes:
        draws = post.readout.in_chains(outputs, values, chains, None)
        for rows, logits, _ in averaged:
            draws.outputs[:, :, rows] = logits.unflatten(0, (chains, -1))
        return draws.labelled(labels)
    mixture = post.readout.from_draws(outputs, values)
    if averaged:
        loc, noise = mixture.loc, mixture.noise
        for rows, center, spread in averaged:
            loc[:, rows], noise[:, rows] = center.to(loc), spread.to(loc)
        mixture = RegressionPrediction(loc, noise, mixture.weights)
    values = {n: v.double() * (table.units[1] if n == NOISE else 1) for n, v in values.items()}
    mixture = in_units(mixture, table)
    return PredictiveDraws.from_mixture(mixture, values, chains, None).labelled(labels)


def joint(
    table: Preprocessing, x: Any, of_features: Callable[[Encoded], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    """Return the outputs' mean (rows, K) and covariance for raw rows, in the target's units.

    Each row's unknown cells add a variance of its own. The drift is one draw for all the rows.
    """
    given, means, covariance = Unknowns(table, x), [], torch.zeros(())
    points = stratified(_JOINT_WAYS if given.has_gaps.any() else 1, given.features.shape[1])
    for rows in given.completed(points):
        mean, conditional = of_features(Encoded(rows))
        means.append(mean)
        covariance = covariance + conditional / len(points)
    mean = (ways := torch.stack(means)).mean(0)
    if given.has_gaps.any():
        moves = (ways - mean) * mean.new_tensor(given.novelty).clamp_min(1).sqrt()[:, None]
        covariance += torch.block_diag(*torch.einsum("wri,wrj->rij", moves, moves)) / len(ways)
    if given.is_past.any():
        rest = mean.shape[1] - given.offsets.shape[2]
        level, spread = torch.nn.functional.pad(mean.new_tensor(given.offsets), (0, rest))
        factor = spread.diag_embed().flatten(0, 1)
        mean, covariance = mean + level, covariance + factor @ factor.T
    return (mean, covariance) if table.classes else joint_in_units(table, mean, covariance)


def joint_in_units(table: Preprocessing, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Put a regression's joint outputs (rows, K) in the target's units, linearising any warp.

    A table has one target. Any further output describes its noise, and has no units.
    """
    (shift, scale), warp = table.units, table.warp
    result, slopes = mean.double().clone(), torch.ones_like(mean).double()
    w = shift + scale * result[:, 0]
    result[:, 0] = warp.inverse(w) if warp else w
    slopes[:, 0] = scale * warp.slope(w) if warp else scale
    return result, covariance * slopes.flatten().outer(slopes.flatten())


def is_normal(post: Predictor) -> bool:
    """Tell whether the noise is made of normals, to which a normal doubt can be added."""
    kinds = Gaussian, Heteroscedastic, MixtureDensity, ObservedNormal
    return type(post.readout.likelihood) in kinds


def in_units(prediction: Any, table: Preprocessing) -> Any:
    """Turn a regression's prediction in the network's units into the target's."""
    if table.warp is None:
        return prediction.rescaled(*table.units)
    return warped(prediction, table.warp)


def _moved(prediction: RegressionPrediction, given: Unknowns) -> RegressionPrediction:
    """Scale each row's spread around its mean by its factor, and add its normal offset."""

    def moved(block: Any, offset: Tensor) -> Any:
        if isinstance(block, Multimodal):
            return replace(block, flat=moved(block.flat, offset))
        mean, spread, factor, of_means = offset.to(block.loc)[..., None]
        variance = spread.square().expand_as(block.loc)[..., None]
        if block.covariance is not None:
            variance = variance + block.covariance * of_means.square()[..., None]
        loc = block.loc + (of_means - 1) * (block.loc - block.average(block.loc))
        return replace(block, loc=loc + mean, noise=block.noise * factor, covariance=variance)

    factors = given.factors, np.where(given.has_gaps, 1, given.factors)
    offsets = torch.from_numpy(np.stack([*given.offsets[:, :, 0], *factors]))
    parts = offsets.split([len(block) for block in prediction.blocks], 1)
    return prediction.with_blocks(map(moved, prediction.blocks, parts))


def _chunks(
    post: Predictor, given: Unknowns, rows: np.ndarray, each: int = _WAYS * _DRAWS
) -> list[np.ndarray]:
    """Cut row numbers into runs whose completions and outputs fit in memory."""
    assert post.preprocessing is not None
    cost = each * len(post.preprocessing.classes or "yy") + _WAYS_A_DRAW * given.features.shape[1]
    step = max(1, _BUDGET // cost)
    return [rows[at : at + step] for at in range(0, len(rows), step)]


def _averaged(post: Predictor, given: Unknowns, seed: int) -> Any:
    """Predict in the network's units. Under normal noise, the drift is left to the caller."""
    normal = is_normal(post)
    draws = math.prod(
        post.draw_shape(_DRAWS if normal or not post.readout.is_regression else _OTHER_DRAWS)
    )
    outputs, sites = given.outputs(post, _WAYS, _BLOCKS, draws, seed)
    if not normal:
        flat = {name: value.flatten(0, 1) for name, value in sites.items()}
        return post.readout.from_draws(given.drifted(outputs.flatten(0, 1)), flat)
    loc, noise = _normals(post, outputs, sites)
    return _smoothed(loc.mean(1), loc.var(1, correction=0), noise.square().mean(1), given.novelty)


def _normals(post: Predictor, outputs: Tensor, sites: Values) -> tuple[Tensor, Tensor]:
    """Return the means and noise scales, each (ways, draws, rows), in float64."""
    flat = {name: value.flatten(0, 1) for name, value in sites.items()}
    mixture, shape = post.readout.from_draws(outputs.flatten(0, 1), flat), outputs.shape[:3]
    return mixture.loc.double().reshape(shape), mixture.noise.double().reshape(shape)


def _smoothed(
    loc: Tensor, epistemic: Tensor, noise: Tensor, novelty: np.ndarray
) -> RegressionPrediction:
    """Mix the completions' normals, given by means and two variances, each (ways, rows).

    The noise may be far narrower than the space between completions, so each is spread over the
    distance to its neighbours. A new category is none of the known ones, and gets one normal.
    """
    loc, order = loc.sort(0)
    epistemic, noise = epistemic.gather(0, order), noise.gather(0, order)
    steps, far = (
        loc[_NEIGHBOURS:] - loc[:-_NEIGHBOURS],
        torch.full_like(loc[:_NEIGHBOURS], math.inf),
    )
    kernel = (torch.cat([steps, far]).minimum(torch.cat([far, steps])) * 0.6).square()
    spread, mean, factor = loc.var(0, correction=0), loc.mean(0), loc.new_tensor(novelty)
    kernel = (spread * factor).where(factor > 0, kernel.minimum(spread))
    weights = loc.new_full((len(loc),), 1 / len(loc))
    variance = (epistemic + kernel)[..., None, None]
    return RegressionPrediction(mean.where(factor > 0, loc), noise.sqrt(), weights, variance)


def _own_average(
    post: Predictor, given: Unknowns, ways: Tensor, sites: Values
) -> tuple[Tensor, Any]:
    """Return each draw's logits, or its mean and noise, averaged over the `ways`."""
    ways = torch.stack([given.drifted(outputs) for outputs in ways])
    if not post.readout.is_regression:
        log_probs = (
            post.readout.logits(ways.flatten(0, 1)).unflatten(0, ways.shape[:2]).log_softmax(-1)
        )
        return log_probs.logsumexp(0) - math.log(len(ways)), None
    loc, noise = _normals(post, ways, sites)
    spread = loc.var(0) * loc.new_tensor(given.novelty).clamp_min(1)
    return loc.mean(0), (spread + noise.square().mean(0)).sqrt()
