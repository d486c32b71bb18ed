"""A mixture of normals for each of some rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pyrobnn.posterior.predictions.cdf import CDF, normal_density, weighted

_MOST_POINTS = 256  # of the grid on which the CRPS is integrated
_PAIRWISE_COMPONENTS = 128  # beyond this it always is
_FAR_TAIL = 1e-6


@dataclass(frozen=True)
class Normals:
    """y ~ Σ_s w_s N(loc_s, covariance_s + noise_s²), with a row's K targets along one axis.

    Attributes:
        loc: (components, rows, K).
        noise: The same shape, which may be expanded.
        weights: (components,), or (components, rows, 1) if they differ by row.
        covariance: (components, rows, K, K), or `None` for none.
    """

    loc: Tensor
    noise: Tensor
    weights: Tensor
    covariance: Tensor | None = None
    is_discrete = False

    def __len__(self) -> int:
        return self.loc.shape[1]

    def __getitem__(self, rows: slice) -> "Normals":
        covariance = None if self.covariance is None else self.covariance[:, rows]
        weights = self.weights if self.weights.ndim == 1 else self.weights[:, rows]
        return Normals(self.loc[:, rows], self.noise[:, rows], weights, covariance)

    @property
    def row_size(self) -> int:
        """How many numbers the work on one row takes."""
        return (self.loc if self.covariance is None else self.covariance)[:, 0].numel()

    @classmethod
    def cat(cls, parts: Sequence["Normals"], axis: int) -> "Normals":
        """Join along the components (0), keeping each part's weights, or along the rows (1)."""
        first = parts[0]
        loc = torch.cat([part.loc for part in parts], axis)
        even = axis == 0 and all(part.noise.stride(1) == 0 for part in parts)
        noise = torch.cat([p.noise[:, :1] if even else p.noise for p in parts], axis).expand_as(loc)
        shared = axis and first.weights.ndim == 1
        weights = first.weights if shared else torch.cat([part.weights for part in parts], axis)
        covariances = [part.covariance for part in parts if part.covariance is not None]
        return cls(loc, noise, weights, torch.cat(covariances, axis) if covariances else None)

    def average(self, values: Tensor) -> Tensor:
        """Average over the components, which lie along the first axis."""
        return weighted(self.weights, values)

    def moments(
        self, dtype: torch.dtype, split: bool = True
    ) -> tuple[Tensor, Tensor | float, Tensor]:
        """Return each component's mean, the variance of that mean, and the noise's variance.

        Without `split`, only the sum of the two variances need be right.
        """
        epistemic = 0.0 if self.covariance is None else self._own_variance().to(dtype)
        return self.loc.to(dtype), epistemic, self.noise.to(dtype).square()

    def check(self, y: Tensor) -> None:
        """Any finite target is possible."""

    def log_probs(self, y: Tensor) -> Tensor:
        """Return each component's density of the targets that are not NaN: (components, rows)."""
        known = ~y.isnan()
        residual = (y.nan_to_num(0) - self.loc).where(known, 0)
        if self.covariance is None or y.shape[-1] == 1:
            scale = self._scale(y.dtype)
            white = residual / scale
        else:  # missing targets are integrated out by making them independent of the rest
            covariance = self.covariance.double() * (known[:, :, None] & known[:, None])
            root = torch.linalg.cholesky(covariance + self.noise.double().square().diag_embed())
            white = torch.linalg.solve_triangular(root, residual.double()[..., None], upper=False)
            white, scale = white[..., 0], root.diagonal(dim1=-2, dim2=-1)
        entries = -0.5 * white.square() - scale.log() - 0.5 * math.log(math.tau)
        return entries.where(known, 0).sum(-1)

    def cumulative(self, y: Tensor) -> Tensor:
        """Return P(Y ≤ y), (rows, K)."""
        return self.average(_normal_cdf((y - self.loc) / self._scale(y.dtype)))

    def density(self, y: Tensor) -> Tensor:
        """Return the derivative of `cumulative`."""
        scale = self._scale(y.dtype)
        return self.average(normal_density((y - self.loc) / scale) / scale)

    def quantile(self, q: float) -> Tensor:
        """Return the quantiles in float64. The search is in the precision of `loc`."""
        # The upper tail is the lower one of -y, where small probabilities are exact.
        sign, q = (1, q) if q <= 0.5 else (-1, 1 - q)
        center, loc, scale = self._centered(torch.float64 if q < _FAR_TAIL else self.loc.dtype)
        if len(loc) == 1:
            return center + sign * scale[0] * torch.special.ndtri(center.new_tensor(q))
        loc, inverse = sign * loc, scale.reciprocal()

        def both(y: Tensor) -> tuple[Tensor, Tensor]:
            z = (y - loc) * inverse
            return self.average(_normal_cdf(z)), self.average(normal_density(z) * inverse)

        spread = self.average(loc.square() + scale.square()).sqrt().detach()
        sizes = torch.zeros_like(spread), spread, scale.amin(0)
        cdf = CDF(lambda y: both(y)[0], both, *sizes, loc.requires_grad or scale.requires_grad)
        return center + sign * cdf.quantile(q)

    def crps(self, y: Tensor) -> Tensor:
        """Return E|Y - y| - E|Y - Y'| / 2, (rows, K)."""
        center, loc, scale = self._centered(self.loc.dtype)
        return self.average(_mean_abs(loc - (y - center).to(loc), scale)) - self._gini(loc, scale)

    def sample(self) -> Tensor:
        """Draw each entry from each component."""
        return self.loc + self._scale(self.loc.dtype) * torch.randn_like(self.loc)

    def _gini(self, loc: Tensor, scale: Tensor) -> Tensor:
        """Return E|Y - Y'| / 2 = ∫ F (1 - F), over pairs of components or else on a grid."""
        low, high = (loc - 6 * scale).amin(0).detach(), (loc + 6 * scale).amax(0).detach()
        # The trapezoid rule is exact to 1e-9 here once a step is 0.7 of the narrowest component.
        needed = float(((high - low) / (0.7 * scale.detach().amin(0))).nan_to_num(1e9).amax()) + 2
        total = torch.zeros_like(low)
        if len(loc) <= min(needed, _PAIRWISE_COMPONENTS):
            for weight, center, own_scale in zip(self.weights, loc, scale, strict=True):
                total = total + weight * self.average(
                    _mean_abs(loc - center, scale.hypot(own_scale))
                )
            return total / self.weights.sum(0) / 2
        points = int(min(needed, _MOST_POINTS))
        step, inverse = (high - low) / (points - 1), scale.reciprocal()
        for at in range(1, points - 1):  # F (1 - F) is 0 at both ends
            below = self.average(_normal_cdf((low + at * step - loc) * inverse))
            total = total + below * (1 - below)
        return total * step

    def _centered(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mixture's mean in float64, and the components' offsets and scales."""
        loc = self.loc.to(dtype)
        center = loc[0] if len(loc) == 1 else self.average(loc)
        return center.double(), loc - center, self._scale(dtype)

    def _own_variance(self) -> Tensor:
        assert self.covariance is not None
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0)

    def _scale(self, dtype: torch.dtype) -> Tensor:
        """Return the components' standard deviations, with one row if all rows share them."""
        noise = (self.noise[:, :1] if self.noise.stride(1) == 0 else self.noise).to(dtype)
        if self.covariance is None:
            return noise
        return (self._own_variance().to(dtype) + noise.square()).sqrt()


def _normal_cdf(z: Tensor) -> Tensor:
    return 0.5 * torch.erfc(z * -math.sqrt(0.5))  # unlike ndtr, exact in the lower tail


def _mean_abs(loc: Tensor, scale: Tensor) -> Tensor:
    """E|X| for X ~ N(loc, scale²)."""
    z = loc / scale
    return loc * torch.erf(z / math.sqrt(2)) + 2 * scale * normal_density(z)
