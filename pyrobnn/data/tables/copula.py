"""What a row's known cells say about its unknown ones: a Gaussian copula over the features."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import ndtr, ndtri

from pyrobnn.data.tables.columns import Column
from pyrobnn.data.tables.surrogate import some_rows

_KNOTS, _FAR = 33, 100.0
_MOST_FACTORS, _MOST_ROWS, _ROUNDS = 48, 4000, 8
_RARE = 10  # the correlations of a category with fewer rows would give those rows away
_BUDGET = 2**22


@dataclass(frozen=True, kw_only=True)
class Copula:
    """Each feature has a score, and the scores are N(0, loadings · loadingsᵀ + diag(own)).

    It holds quantiles and correlations, and no row.

    Attributes:
        levels: The normal scores at which quantiles were taken.
        quantiles: Those of each number, which give its score. An indicator has none, and its
            score is its standardised value.
        shares: How often each indicator is on; 0 for other features.
        loadings: For each feature a row of factors, or none if it is taken as independent.
        own: The variance of each score that the factors leave.
        margin: Widens conditional spreads for the error of these estimates.
    """

    levels: tuple[float, ...]
    quantiles: tuple[tuple[float, ...], ...]
    shares: tuple[float, ...]
    loadings: tuple[tuple[float, ...], ...]
    own: tuple[float, ...]
    margin: float = 1.0

    @classmethod
    def learn(cls, columns: Sequence[Column], features: np.ndarray, group: str | None) -> Copula:
        """Learn from training features (N, D) with NaN for gaps, by stochastic EM."""
        size, rng = features.shape[1], np.random.default_rng(0)
        edge = -ndtri(np.clip(1.5 / len(features), 1e-3, 0.25))
        levels = np.linspace(-edge, edge, min(_KNOTS, len(features) // 6 + 2))
        quantiles: list[tuple[float, ...]] = [()] * size
        shares, linked = np.zeros(size), np.zeros(size, dtype=bool)
        for column, at in ((column, at) for column, span in spans(columns) for at in span):
            known = features[~np.isnan(features[:, at]), at]
            if column.kind == "category":
                shares[at] = np.mean(known > 0) if len(known) else 0.0
                linked[at] = (
                    column.name != group and _RARE <= (known > 0).sum() <= len(known) - _RARE
                )
            else:
                quantiles[at] = _short(np.quantile(known if len(known) else [0.0], ndtr(levels)))
                linked[at] = quantiles[at][0] < quantiles[at][-1]
        marginals: dict[str, Any] = {
            "levels": _short(levels),
            "quantiles": tuple(quantiles),
            "shares": _short(shares),
        }
        copula = cls(**marginals, loadings=((),) * size, own=(1.0,) * size)
        scores = copula.scores(features[some_rows(len(features), _MOST_ROWS)])[:, linked]
        gaps, filled = np.isnan(scores), np.nan_to_num(scores)
        rank = min(int(linked.sum()), _MOST_FACTORS, len(scores) // 4)
        if not rank:
            return copula
        complete = ~gaps.any(1)
        loadings, uniqueness = _factors(
            filled[complete] if complete.sum() > 10 * rank else filled, rank
        )
        for _ in range(_ROUNDS * gaps.any()):
            given = _Conditional(
                _precision(loadings, uniqueness), scores, np.ones(len(uniqueness), dtype=bool)
            )
            filled[gaps] = given.draw(rng.normal(size=gaps.sum()))
            loadings, uniqueness = _factors(filled, rank)
        rows, variances = iter(loadings), np.ones(size)
        variances[linked] = uniqueness
        return cls(
            **marginals,
            loadings=tuple(_short(next(rows)) if one else () for one in linked),
            own=_short(variances),
            margin=float(np.sqrt((len(scores) + rank) / (len(scores) - rank))),
        )

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Return the scores of features (N, D). NaN stays."""
        shares = np.array(self.shares)
        scores = features / np.sqrt(shares * (1 - shares)).clip(1e-6)
        for at, (values, levels) in self._knots.items():
            distinct, tie = np.unique(values, return_inverse=True)
            mass = np.exp(-np.square(levels) / 2) + 1e-300  # tied values get their mean score
            middles = np.bincount(tie, mass * levels) / np.bincount(tie, mass)
            scores[:, at] = np.interp(features[:, at], distinct, middles)
        return scores

    def values(self, feature: int, scores: np.ndarray) -> np.ndarray:
        """Return the values of a number that has these scores."""
        return np.interp(scores, *self._knots[feature][::-1])

    @cached_property
    def precision(self) -> np.ndarray:
        """The inverse covariance of the scores that have loadings."""
        linked = [at for at, row in enumerate(self.loadings) if row]
        loadings = np.array([self.loadings[at] for at in linked]).reshape(
            len(linked), -1 if linked else 0
        )
        return _precision(loadings, np.array(self.own)[linked])

    @cached_property
    def _knots(self) -> dict[int, tuple[np.ndarray, np.ndarray]]:
        """Each number's quantiles and their scores, which go on at unit slope past the ends."""

        def extended(values: Sequence[float], far: float) -> np.ndarray:
            return np.array([values[0] - far, *values, values[-1] + far])

        return {
            at: (extended(knots, _FAR * (knots[0] < knots[-1])), extended(self.levels, _FAR))
            for at, knots in enumerate(self.quantiles)
            if knots
        }


class Completions:
    """The ways to fill the unknown cells of some rows, as a function of standard normal noise.

    Args:
        copula: The features' distribution.
        columns: Their columns.
        features: (N, D), with NaN where unknown.
        is_new: Marks the features of a new category. It may be like any known one, however rare.

    Attributes:
        rows: The row of each unknown, which is a number or a whole category.
        slots: Its place among the unknowns of that row.
    """

    def __init__(
        self, copula: Copula, columns: Sequence[Column], features: np.ndarray, is_new: np.ndarray
    ) -> None:
        self._copula, self._features = copula, features
        gaps, shares = np.isnan(features), np.array(copula.shares)
        self._linked = np.array([bool(row) for row in copula.loadings])
        is_number = np.array([bool(knots) for knots in copula.quantiles])
        scores = copula.scores(features)[:, self._linked]
        self._given = _Conditional(copula.precision, scores, is_number[self._linked])
        means, leads = np.zeros_like(features), gaps.copy()
        means[gaps & self._linked] = self._given.mean
        self._categories = []
        for column, span in spans(columns):
            if column.kind == "category" and len(rows := np.flatnonzero(gaps[:, span[0]])):
                leads[:, span[1:]], share = False, shares[span].clip(1e-9, 1 - 1e-9)
                odds = share + means[np.ix_(rows, span)] * np.sqrt(share * (1 - share))
                odds = np.where(is_new[rows, span[0], None], 1.0, odds.clip(share / 20))
                edges = (odds.cumsum(1) / odds.sum(1, keepdims=True))[:, :-1]
                self._categories.append((rows, span, edges, np.array(column.shifts)))
        self._gaps, self._leads, self._numbers = gaps, leads, gaps & is_number
        self.rows, self.slots = leads.nonzero()[0], (leads.cumsum(1) - 1)[leads]

    def at(self, noise: np.ndarray) -> np.ndarray:
        """Return the completed features (N, D), given one draw for each unknown."""
        result, scores = self._features.copy(), np.zeros_like(self._features)
        scores[self._leads] = noise
        for rows, span, edges, shifts in self._categories:
            codes = (ndtr(scores[rows, span[0], None]) > edges).sum(1)
            result[np.ix_(rows, span)] = (codes[:, None] == np.arange(len(span))) - shifts
        linked = self._gaps & self._linked
        scores[linked] = self._given.draw(self._copula.margin * scores[linked])
        for at in np.flatnonzero(self._numbers.any(0)):
            rows = self._numbers[:, at]
            result[rows, at] = self._copula.values(int(at), scores[rows, at])
        return result


class _Conditional:
    """The normal distribution of the NaN entries of `scores` given the others, in row order.

    Only the entries of the features marked `drawn` vary; the others stay at their means.
    """

    def __init__(self, precision: np.ndarray, scores: np.ndarray, drawn: np.ndarray) -> None:
        gaps = np.isnan(scores)
        pull, counts = np.nan_to_num(scores) @ precision, gaps.sum(1)
        starts, feature = counts.cumsum() - counts, gaps.nonzero()[1]
        self.mean, self._roots = np.zeros(len(feature)), []
        kinds = np.column_stack([counts, (gaps & drawn).sum(1)])
        for count, varying in np.unique(kinds[counts > 0], axis=0):
            alike = np.flatnonzero((kinds == (count, varying)).all(1))
            for rows in np.array_split(alike, 1 + len(alike) * count**2 // _BUDGET):
                where = starts[rows, None] + np.arange(count)
                first = np.argsort(~drawn[feature[where]], axis=1, kind="stable")
                where = np.take_along_axis(where, first, 1)
                entries = feature[where]
                covariance = np.linalg.inv(precision[entries[:, :, None], entries[:, None, :]])
                self.mean[where] = -np.einsum(
                    "nij,nj->ni", covariance, pull[rows[:, None], entries]
                )
                root = np.linalg.cholesky(covariance[:, :varying, :varying])
                self._roots.append((where[:, :varying], root))

    def draw(self, noise: np.ndarray) -> np.ndarray:
        result = self.mean.copy()
        for where, root in self._roots:
            result[where] += np.einsum("nij,nj->ni", root, noise[where])
        return result


def spans(columns: Sequence[Column]) -> list[tuple[Column, np.ndarray]]:
    """Pair each used column with the positions of its features, leaving out its flag."""
    ends = itertools.accumulate(column.num_features for column in columns)
    return [
        (column, np.arange(end - column.num_features, end - column.flags_gaps))
        for column, end in zip(columns, ends, strict=True)
        if column.num_features
    ]


def _factors(scores: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the loadings and own variances of probabilistic PCA, shrunk if the rows are few."""
    (rows, size), ridge = scores.shape, np.clip((rank / len(scores)) ** 2, 1e-4, None)
    tall = rows >= size
    values, vectors = np.linalg.eigh((scores.T @ scores if tall else scores @ scores.T) / rows)
    values, vectors = values[::-1].clip(1e-12), vectors[:, ::-1][:, :rank]
    if not tall:
        vectors = scores.T @ vectors / np.sqrt(rows * values[:rank])
    rest = values[rank:].sum() / max(size - rank, 1)
    loadings = vectors * np.sqrt((values[:rank] - rest).clip(0))
    return loadings, (np.square(scores).mean(0) - np.square(loadings).sum(1)).clip(0) + ridge


def _precision(loadings: np.ndarray, uniqueness: np.ndarray) -> np.ndarray:
    return np.linalg.inv(loadings @ loadings.T + np.diag(uniqueness))


def _short(values: np.ndarray) -> tuple[float, ...]:
    return tuple(float(f"{value:.5g}") for value in values)
