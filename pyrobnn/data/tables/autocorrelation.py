"""What a series' latest errors say about its next one: a Kalman filter for uneven times."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

MOST_ROWS = 4000
_FEWEST_STEPS, _CANDIDATES, _ELITE, _ROUNDS = 20, 256, 16, 5


class Errors(NamedTuple):
    """Each field has a number for each row, and the rows are sorted by series and then by time.

    Attributes:
        series: Which series a row belongs to.
        times: In spans of the training times, from their end.
        values: The error in units of its prediction's spread, or NaN if the target is unknown.
        doubt: A further variance that is the row's own, as from a gap.
        drift: The variance of the level at that time, if no earlier error is known.
    """

    series: np.ndarray
    times: np.ndarray
    values: np.ndarray
    doubt: np.ndarray
    drift: np.ndarray


@dataclass(frozen=True, kw_only=True)
class Autocorrelation:
    """error = level + swing + noise. The level is a random walk, and the swing dies away.

    Attributes:
        walk: The variance that the level gains in a unit of time.
        swing: The variance of the swing, an Ornstein-Uhlenbeck process.
        duration: The time in which the swing falls by a factor of e.
        noise: The variance of the rest.
    """

    walk: Any
    swing: Any
    duration: Any
    noise: Any

    @classmethod
    def learn(cls, errors: Errors) -> Autocorrelation | None:
        """Maximise the likelihood, or return `None` if the BIC favours independent errors."""
        from scipy.stats import qmc

        steps = np.diff(errors.times)[np.diff(errors.series) == 0]
        if (steps > 0).sum() < _FEWEST_STEPS:
            return None
        step, size = np.median(steps[steps > 0]), np.square(errors.values).mean()
        units = np.array([size / step, size, step, size])
        points = qmc.Sobol(4, seed=0).random(_CANDIDATES)
        logs = qmc.scale(points, [-16, -9, -1, -9], [0, 0.5, 5, 0.5])
        for _ in range(_ROUNDS):  # each draws around the best of the last
            losses = cls._of(units * np.exp(logs))._loss(errors)
            elite = logs[losses.argsort()[:_ELITE]]
            around = elite[0] + (points - 0.5) * 3 * (elite.std(0) + 0.05)
            logs = np.concatenate([elite, around[_ELITE:]])
        count = len(errors.values)
        if count * (math.log(size) + 1) / 2 - losses.min() < 2 * math.log(count):
            return None
        return cls._of((units * np.exp(elite[0])).tolist())

    def forecast(self, errors: Errors) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each error's mean and variance given the earlier ones, and whether any is known.

        The variance leaves out the row's own `doubt`.
        """
        means, variances, informed = zip(*(row[:3] for row in self._filter(errors)), strict=True)
        return np.array(means), np.array(variances), np.array(informed)

    @classmethod
    def _of(cls, numbers: Any) -> Autocorrelation:
        walk, swing, duration, noise = numbers.T if isinstance(numbers, np.ndarray) else numbers
        return cls(walk=walk, swing=swing, duration=duration, noise=noise)

    def _loss(self, errors: Errors) -> Any:
        return sum(np.log(total) + miss**2 / total for *_, miss, total in self._filter(errors)) / 2

    def _filter(self, errors: Errors) -> Iterator[tuple[Any, ...]]:
        """Yield what `forecast` returns, then the innovation and its variance.

        Fields may be arrays of candidates. Rows at one time are forecast from earlier times alone.
        """
        last, now = None, 0.0
        level = swing = of_level = of_both = of_swing = 0 * self.noise
        for series, time, value, doubt, drift in zip(*(e.tolist() for e in errors), strict=True):
            if series != last:
                level = swing = of_both = 0 * self.noise
                of_level, of_swing, is_informed = drift + self.walk * abs(time), self.swing, False
            elif time > now:
                kept = math.e ** ((now - time) / self.duration)
                swing, of_both = kept * swing, kept * of_both
                of_level = of_level + self.walk * (time - now)
                of_swing = self.swing + kept**2 * (of_swing - self.swing)
            if series != last or time > now:
                prior = level + swing, of_level + 2 * of_both + of_swing + self.noise, is_informed
            last, now = series, time
            to_level, to_swing = of_level + of_both, of_both + of_swing
            miss, total = value - level - swing, to_level + to_swing + self.noise + doubt
            yield *prior, miss, total
            if not math.isnan(value):
                level, swing = level + to_level * miss / total, swing + to_swing * miss / total
                of_level, of_swing = of_level - to_level**2 / total, of_swing - to_swing**2 / total
                of_both, is_informed = of_both - to_level * to_swing / total, True
