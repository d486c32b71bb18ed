"""A quick regression that stands in for the network while a table is prepared."""

import numpy as np
from scipy.special import log_ndtr, ndtri_exp

MOST_ROWS = 2000
_MOST_INPUTS, _MOST_CURVES, _WAVES = 300, 24, 256
_FREQUENCIES = np.array([0.5, 1.0, 2.0, 3.0])
_PENALTIES = np.logspace(-9, 3, 25)
_ROUNDS = 40


class Surrogate:
    """Ridge regression on the inputs, on curves in each, and on random Fourier features.

    Of the bases that it tries, it keeps the one with the least leave-one-out error on `targets`.

    Args:
        x: Standardised inputs, (rows, D).
        targets: (rows, T).
        rng: Draws the features.

    Attributes:
        fitted: For the targets last fitted, each row's prediction from the others, (rows, T).
        spread: The standard deviation of its error, (rows, T).
        noise: What is left of that without the doubt about the fit, (T,).
    """

    def __init__(self, x: np.ndarray, targets: np.ndarray, rng: np.random.Generator) -> None:
        related = np.square((x - x.mean(0)).T @ targets).sum(1) / (x.var(0) + 1e-9)
        self._inputs = np.argsort(-related)[:_MOST_INPUTS]
        inputs = x[:, self._inputs]
        varied = np.flatnonzero((np.diff(np.sort(inputs, 0), axis=0) > 0).sum(0) > 1)[:_MOST_CURVES]
        size = inputs.shape[1]
        curves = (np.eye(size)[:, varied, None] * _FREQUENCIES).reshape(size, -1)
        heights = np.tile(0.5 / _FREQUENCIES**2, len(varied))
        directions = rng.normal(size=(size, min(_WAVES, 2 * len(x)) // 2))
        directions *= np.exp(rng.uniform(-0.7, 0.9, directions.shape[1]))
        with_waves = np.append(heights, 0.3 / (1 + np.square(directions).mean(0)))

        tried = [self._try(x, targets, curves[:, :0], heights[:0])]
        tried.append(self._try(x, targets, curves, heights))
        relevance = np.ones(size)
        for _ in range(2):
            waves = directions * (relevance / np.linalg.norm(relevance).clip(1e-12))[:, None]
            tried.append(self._try(x, targets, np.hstack([curves, waves]), with_waves))
            relevance = self._relevance(x[:200], rng)
        self._try(x, targets, *min(tried, key=lambda trial: trial[0])[1:])

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Predict the targets last fitted, (rows, T)."""
        return (self._basis(x) - self._center) @ self._weights + self._level

    def fit(self, targets: np.ndarray) -> None:
        """Fit other targets of the same rows, each with the penalty that cross-validates best."""
        rows, self._level = len(targets), targets.mean(0)
        centred = targets - self._level
        along = self._left.T @ centred
        shrink = self._values / (self._values + rows * _PENALTIES[:, None])
        left_over = np.square(centred).sum(0) - (shrink * (2 - shrink)) @ np.square(along)
        freedom = (rows - 1 - 1.4 * shrink.sum(1)).clip(1e-6)  # a margin against interpolating
        shrink = shrink[(left_over.clip(1e-12) / freedom[:, None] ** 2).argmin(0)].T
        self._weights = self._right @ (shrink * along)
        unexplained = (1 - 1 / rows - np.square(self._left) @ shrink).clip(1e-3)
        errors = (centred - self._left @ (shrink * along)) / unexplained
        self.noise = np.sqrt((np.square(errors) * unexplained).mean(0)).clip(1e-4)
        self.fitted, self.spread = targets - errors, self.noise / np.sqrt(unexplained)

    def uncensored(
        self, targets: np.ndarray, at_floor: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Fit targets that are only known to be at most their value in the rows `at_floor`.

        This is Tobin's model, by stochastic EM. Return the targets with a draw in those rows.
        """
        latent = targets.copy()
        self.fit(latent)
        for _ in range(_ROUNDS if at_floor.any() else 0):
            mean, spread = self.fitted[at_floor], self.spread[at_floor]
            latent[at_floor] = draw_below(targets[at_floor], mean, spread, rng)
            self.fit(latent)
        return latent

    def _try(
        self, x: np.ndarray, targets: np.ndarray, waves: np.ndarray, heights: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        self._waves, self._heights = waves, heights
        basis = self._basis(x)
        self._center = basis.mean(0)
        basis -= self._center
        values, vectors = np.linalg.eigh(basis.T @ basis)
        kept = values > 1e-11 * max(values[-1], 1e-9)
        self._values, self._right = values[kept], vectors[:, kept] / np.sqrt(values[kept])
        self._left = basis @ self._right
        self.fit(targets)
        return float(np.log(self.spread).mean()), waves, heights

    def _basis(self, x: np.ndarray) -> np.ndarray:
        inputs = x[:, self._inputs]
        angles = (inputs @ self._waves).astype(np.float32)
        return np.hstack(
            [3 * inputs, self._heights * np.cos(angles), self._heights * np.sin(angles)]
        )

    def _relevance(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return how far the fit moves when each input is shuffled."""
        before, moves = self(x), np.full(len(self._inputs), 1e-9)
        for at, column in enumerate(self._inputs[: 2 * _MOST_CURVES]):
            shuffled = x.copy()
            shuffled[:, column] = rng.permutation(x[:, column])
            moves[at] += np.sqrt(np.square(self(shuffled) - before).mean())
        return moves


def draw_below(
    bound: np.ndarray, mean: np.ndarray, spread: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw from normals that are cut off above at `bound`."""
    log_share = log_ndtr((bound - mean) / spread) - rng.exponential(size=mean.shape)
    return mean + spread * ndtri_exp(log_share)


def some_rows(count: int, most: int = MOST_ROWS) -> np.ndarray:
    """Return at most `most` of `count` row numbers, in order, and the same every time."""
    return np.sort(np.random.default_rng(0).permutation(count)[:most])
