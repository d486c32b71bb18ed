"""Training rows made whole, so that what they lack is not taken for noise.

A gap that is filled without regard to the target leaves a large residual, which the network would
learn as the noise of every row. So each gap gets a draw given the row's other cells and its
target. Likewise a zero at the floor of a warp gets a draw from below the floor.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from pyrobnn.data.tables.columns import Column
from pyrobnn.data.tables.copula import Completions, Copula, spans
from pyrobnn.data.tables.surrogate import MOST_ROWS, Surrogate, draw_below, some_rows

FEWEST_ROWS = 12
_ROUNDS, _STEPS, _DRAWS = 3, 80, 8
_SHARPNESS = np.geomspace(0.5, 100, 24)


def impute(
    columns: Sequence[Column], copula: Copula, features: np.ndarray, y: np.ndarray, classes: int
) -> np.ndarray:
    """Return features (N, D) with a draw from p(gap | known cells, y) for each NaN.

    A `Surrogate` gives p(y | x), and is refitted to the draws in turn: stochastic EM. `y` holds
    indices of so many `classes`, or numbers if that is zero.
    """
    rng, incomplete = np.random.default_rng(0), np.isnan(features).any(1)
    used = np.concatenate([span for _, span in spans(columns)])
    flags = np.delete(features, used, 1)
    targets = np.eye(classes)[y] if classes else ((y - y.mean()) / (y.std() or 1))[:, None]
    result = np.nan_to_num(features)

    def completions(rows: np.ndarray) -> Completions:
        return Completions(copula, columns, features[rows], np.zeros(features[rows].shape, bool))

    sample = some_rows(len(y))
    gappy, whole = sample[incomplete[sample]], sample[~incomplete[sample]]
    trusted = whole if len(whole) >= FEWEST_ROWS else sample
    rows, shifts = whole if len(whole) >= 5 * FEWEST_ROWS else sample, np.zeros_like(targets)
    for turn in range(1 + _ROUNDS):
        fit = Surrogate(result[rows][:, used], targets[rows] - shifts[rows], rng)
        is_trusted = np.isin(rows, trusted)
        chain = _Chain(
            fit, used, fit.fitted[is_trusted], targets[rows][is_trusted], bool(classes), rng
        )
        if len(gappy):  # that a cell is missing may say something of its own
            left = targets[gappy] - chain.average(completions(gappy))
            gram = flags[gappy].T @ flags[gappy] + np.eye(flags.shape[1])
            shifts = flags @ np.linalg.solve(gram, flags[gappy].T @ left)
        todo = np.flatnonzero(incomplete) if turn == _ROUNDS else gappy
        for at in range(0, len(todo), MOST_ROWS):
            some = todo[at : at + MOST_ROWS]
            result[some] = chain.run(completions(some), targets[some], shifts[some])
        rows = sample
    return result


def uncensor(features: np.ndarray, y: np.ndarray, at_floor: np.ndarray) -> np.ndarray:
    """Return targets (N,) with a draw from below the floor in the rows `at_floor`."""
    rng, result, incomplete = np.random.default_rng(0), y.copy(), np.isnan(features).any(1)
    x, apart = np.nan_to_num(features), min(incomplete.sum(), (~incomplete).sum()) >= FEWEST_ROWS
    for part in (incomplete, ~incomplete) if apart else (np.ones(len(y), dtype=bool),):
        if (zeros := part & at_floor).any():
            rows = np.flatnonzero(part)[some_rows(part.sum())]
            fit = Surrogate(x[rows], y[rows, None], rng)
            latent = fit.uncensored(y[rows, None], at_floor[rows], rng)
            result[zeros] = draw_below(y[zeros], fit(x[zeros])[:, 0], fit.noise, rng)
            result[rows] = latent[:, 0]
    return result


class _Chain:
    """Metropolis steps on the noise of `Completions`, with fresh draws and steps of all sizes.

    The likelihood's noise, or the sharpness of its softmax, is that of `fitted` against `targets`.
    """

    def __init__(
        self,
        fit: Surrogate,
        used: np.ndarray,
        fitted: np.ndarray,
        targets: np.ndarray,
        classify: bool,
        rng: np.random.Generator,
    ) -> None:
        self._fit, self._used, self._classify, self._rng = fit, used, classify, rng
        if classify:
            scores = [(log_softmax(one * fitted, 1) * targets).sum() for one in _SHARPNESS]
            self._sharpness = _SHARPNESS[np.argmax(scores)]
        else:
            self._sharpness = 1 / max(np.square(fitted - targets).mean(), 1e-8)

    def average(self, completions: Completions) -> np.ndarray:
        """Return each row's expected output, without regard to its target."""
        noise = self._rng.normal(size=(_DRAWS // 2, len(completions.rows)))
        draws = [completions.at(one)[:, self._used] for one in (*noise, *-noise)]
        return np.mean([self._fit(x) for x in draws], 0)

    def run(self, completions: Completions, targets: np.ndarray, shifts: np.ndarray) -> np.ndarray:
        """Return one completion of each row, given its target."""
        rng, owner = self._rng, completions.rows
        noise, score = np.zeros(len(owner)), np.full(len(targets), -np.inf)
        for step in range(_STEPS):
            proposal, odds = rng.normal(size=len(owner)), np.zeros(len(targets))
            if step >= _STEPS // 4:
                proposal = noise + 10 ** rng.uniform(-1.7, 0.2) * proposal
                odds = np.bincount(owner, noise**2 - proposal**2, len(targets)) / 2
            outputs = self._fit(completions.at(proposal)[:, self._used]) + shifts
            if self._classify:
                new = (log_softmax(self._sharpness * outputs, 1) * targets).sum(1)
            else:
                new = -self._sharpness / 2 * np.square(outputs - targets).sum(1)
            taken = new + odds + rng.exponential(size=len(new)) > score
            noise, score = np.where(taken[owner], proposal, noise), np.where(taken, new, score)
        return completions.at(noise)
