"""How far a table's level may move once time runs past the training rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

HORIZONS = np.append(0.0, np.geomspace(0.002, 100, 30))  # in spans of the training times
_MODELS = 1024
_SWINGS = ((0.02, 1), (0.06, 1), (0.2, 1), (0.04, 2), (0.1, 2), (0.25, 2))  # rough, and smooth
# No past shows that a trend goes on, nor that one which has sped up will speed up no more.
_TREND_DOUBT, _SPEED_DOUBT = 0.25, 0.6


@dataclass(frozen=True, kw_only=True)
class Drift:
    """Past one end of the times, the network stays at that end, and its outputs get an offset.

    The offset is normal, with a mean and a standard deviation that depend on the horizon.

    Attributes:
        end: The time's feature at that end.
        span: Its distance from the other end; negative for the earliest.
        clocks: The features that tell the time, the time's own first, each as its position and
            the least and greatest value that it may then take.
        means: For each of the first outputs, the offset's mean at `HORIZONS`.
        spreads: Likewise, its standard deviation.
    """

    end: float
    span: float
    clocks: tuple[tuple[float, float, float], ...]
    means: tuple[tuple[float, ...], ...] = ()
    spreads: tuple[tuple[float, ...], ...] = ()

    def horizons(self, features: np.ndarray) -> np.ndarray:
        """Return how many spans each row lies past the end: negative within it, NaN if unknown."""
        return (features[:, int(self.clocks[0][0])] - self.end) / self.span

    def stopped(self, features: np.ndarray) -> np.ndarray:
        """Return the features with their clocks stopped at the end."""
        result = features.copy()
        for at, low, high in self.clocks:
            result[:, int(at)] = low if low == high else result[:, int(at)].clip(low, high)
        return result

    def offsets(self, horizons: np.ndarray) -> np.ndarray:
        """Return the means and the standard deviations, (2, rows, outputs)."""
        curves = (self.means, self.spreads)
        return np.array([[np.interp(horizons, HORIZONS, c) for c in curve] for curve in curves]).mT


def forecast(times: np.ndarray, levels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Forecast noisy `levels` (B, K), seen at increasing `times` from -1 to 0, at `HORIZONS`.

    A level is a Gaussian process: a line, a parabola, a random walk, a walk of the slope, and a
    swing that returns to the mean. Each part is there or not with even odds, and its size against
    the noise is log-uniform. Those, the overall scale and the intercept are all averaged over.

    Returns:
        The means and the variances without noise, (horizons, K), and the noise's variance, (K,).
    """
    seen, t = len(times), torch.tensor(np.append(times, HORIZONS)) + 1
    early, late = torch.minimum(t[:, None], t), torch.maximum(t[:, None], t)
    line, bow = t.outer(t), (t - 0.5).square().outer((t - 0.5).square())
    swings = [(-(((late - early) / length) ** power)).exp() for length, power in _SWINGS]
    noise = torch.diag((torch.arange(len(t)) < seen).double())
    kernels = torch.stack([line, 9 * bow, early, 5 * early**2 * (3 * late - early), *swings, noise])
    # Differences from the last level are free of the intercept.
    kernels = kernels - kernels[:, seen - 1, None]
    others = torch.arange(len(t)) != seen - 1
    kernels = (kernels - kernels[:, :, seen - 1, None])[:, others][:, :, others]

    u = torch.quasirandom.SobolEngine(6, scramble=True, seed=0).draw(_MODELS, dtype=t.dtype)
    sizes = (36 * (u[:, :5] - 0.5) - 4).exp() * (u[:, :5] > 0.5)
    kind = (len(swings) * u[:, 5]).long()
    swing = sizes[:, 4:].sqrt() * torch.nn.functional.one_hot(kind, len(swings))
    sizes = torch.cat([sizes[:, :4], swing, torch.ones_like(u[:, :1])], 1)
    n, changes = seen - 1, torch.tensor(levels[:-1] - levels[-1])
    root = torch.linalg.cholesky(torch.tensordot(sizes, kernels[:, :n, :n], 1))
    white = torch.linalg.solve_triangular(root, changes, upper=False)
    cross = torch.tensordot(sizes, kernels[:, :n, n:], 1)
    cross = torch.linalg.solve_triangular(root, cross, upper=False)
    squares = white.square().sum(1).clamp_min(1e-30)
    log_root = root.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
    weights, scales = (-log_root - n / 2 * squares.log()).softmax(0), squares / max(n - 2, 0.5)
    means = cross.mT @ white
    left = (sizes @ kernels[:, n:, n:].diagonal(dim1=1, dim2=2) - cross.square().sum(1)).clamp_min(
        0
    )
    mean = (weights[:, None] * means).sum(0)
    variances = left[..., None] * scales[:, None] + (means - mean).square()
    variance = (weights[:, None] * variances).sum(0)
    change = mean - mean[0]
    usual = torch.tensor(HORIZONS[:, None] * np.polyfit(times, levels, 1)[0])
    faster = (change.abs() - usual.abs()).clamp(torch.zeros_like(usual), 3 * usual.abs())
    variance += (_TREND_DOUBT * change).square() + (_SPEED_DOUBT * faster).square()
    growing = variance.cummax(0).values.numpy()
    return mean.numpy() + levels[-1], growing, (weights * scales).sum(0).numpy()
