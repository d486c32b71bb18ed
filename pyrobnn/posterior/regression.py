"""The predictive distribution of a regression: a mixture of normals for each row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrobnn.data.inputs import as_tensor, check_finite
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.base import reshape_targets
from pyrobnn.posterior.display import PrintedPrediction
from pyrobnn.settings import check_share

_PAIRWISE_COMPONENTS = 128  # beyond this the CRPS integrates numerically
_CHUNK = 2**22


def aligned(y: Any, like: Tensor) -> Tensor:
    """Convert targets to the shape and device of `like`, or raise `DataError`."""
    targets = as_tensor(y, "y").to(like.device)
    if len(targets) != len(like):
        raise DataError(f"The prediction has {len(like)} rows but y has {len(targets)}.")
    check_finite({"y": targets})
    return reshape_targets(targets, tuple(like.shape[1:]), like)


@dataclass(frozen=True, repr=False)
class RegressionPrediction(PrintedPrediction):
    """y ~ Σ_s w_s N(loc_s, covariance_s + noise_s²), row by row.

    Sampled networks give a component each, with no covariance of their own; a linearised
    posterior gives one with a covariance. Results are shaped like the training targets.

    Attributes:
        loc: The components' means, (components, rows, ...).
        noise: Their noise scales, of the same shape.
        weights: Their weights, (components,).
        covariance: The covariance of each component's K outputs, (components, rows, K, K).
    """

    loc: Tensor
    noise: Tensor
    weights: Tensor
    covariance: Tensor | None = None
    is_discrete = False

    @property
    def mean(self) -> Tensor:
        """The predictive mean."""
        return self._average(self.loc)

    @property
    def epistemic_std(self) -> Tensor:
        """The spread of the function itself, which more data would shrink."""
        return self._average((self.loc - self.mean).square() + self._own_variance).sqrt()

    @property
    def aleatoric_std(self) -> Tensor:
        """The noise around the function."""
        return self._average(self.noise.square()).sqrt()

    @property
    def std(self) -> Tensor:
        """The spread of a new observation: the two parts added in squares."""
        spread = (self.loc - self.mean).square() + self._own_variance + self.noise.square()
        return self._average(spread).sqrt()

    def log_prob(self, y: Any) -> Tensor:
        """Return the log density of each row's targets, jointly over its outputs: (rows,)."""
        residual = aligned(y, self.loc[0]).to(self.loc.dtype) - self.loc
        residual = residual.reshape(*self.loc.shape[:2], -1)
        if self.covariance is None or residual.shape[-1] == 1:
            scale = self._scale.reshape(residual.shape)
        else:
            noise = self.noise.reshape(residual.shape).double()
            root = torch.linalg.cholesky(self.covariance.double() + noise.square().diag_embed())
            white = torch.linalg.solve_triangular(root, residual.double()[..., None], upper=False)
            scale = root.diagonal(dim1=-2, dim2=-1)
            residual = white[..., 0] * scale
        entries = -0.5 * (residual / scale).square() - scale.log() - 0.5 * math.log(math.tau)
        return (entries.sum(-1) + self.weights.log()[:, None]).logsumexp(0).to(self.loc.dtype)

    def cdf(self, y: Any) -> Tensor:
        """Return the probability of a value below `y`, entry by entry."""
        y = aligned(y, self.loc[0]).to(self.loc.dtype)
        return self._average(torch.special.ndtr((y - self.loc) / self._scale))

    def quantile(self, q: float) -> Tensor:
        """Return the value below which a new observation falls with probability `q`."""
        check_share("A quantile", q)
        loc, scale, weights = self.loc.double(), self._scale.double(), self.weights.double()
        own = loc + scale * torch.special.ndtri(loc.new_tensor(q))
        if len(own) == 1:
            return own[0].to(self.loc.dtype)
        with torch.no_grad():  # the mixture's quantile lies between its components'
            low, high = own.amin(0), own.amax(0)
            for _ in range(24):
                middle = (low + high) / 2
                below = torch.tensordot(weights, torch.special.ndtr((middle - loc) / scale), 1) < q
                low, high = middle.where(below, low), high.where(below, middle)
        # One Newton step finishes the search and carries gradients.
        z = (high - loc) / scale
        density = torch.tensordot(weights, _normal_density(z) / scale, 1).detach()
        step = (q - torch.tensordot(weights, torch.special.ndtr(z), 1)) / density.clamp_min(1e-300)
        exact = (step.abs() <= 2 * (high - low) + 1e-9 * scale.amin(0)).detach()
        return (high + step.where(exact, 0)).to(self.loc.dtype)

    def interval(self, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Return the ends of the central interval that holds a new observation with `level`."""
        check_share("An interval's level", level)
        return self.quantile((1 - level) / 2), self.quantile((1 + level) / 2)

    def crps(self, y: Any) -> Tensor:
        """Return the continuous ranked probability score, E|Y - y| - E|Y - Y'| / 2, by entry."""
        y = aligned(y, self.loc[0]).double().flatten()
        loc, scale = self.loc.double().flatten(1), self._scale.double().flatten(1)
        weights, scores = self.weights.double(), []
        step = max(1, _CHUNK // (len(loc) * 256))
        for at, mu, sigma in zip(
            y.split(step), loc.split(step, 1), scale.split(step, 1), strict=True
        ):
            scores.append(weights @ _mean_abs(mu - at, sigma) - _half_spread(mu, sigma, weights))
        return torch.cat(scores).reshape(self.loc.shape[1:]).to(self.loc.dtype)

    def rescaled(self, shift: float, scale: float) -> "RegressionPrediction":
        """Return the prediction of shift + scale · y, in float64 so that a far shift is exact."""
        covariance = None if self.covariance is None else self.covariance.double() * scale**2
        loc, noise = self.loc.double() * scale + shift, self.noise.double() * scale
        return RegressionPrediction(loc, noise, self.weights.double(), covariance)

    @classmethod
    def join(cls, parts: Sequence["RegressionPrediction"]) -> "RegressionPrediction":
        """Put predictions for successive rows end to end."""
        if len(parts) == 1:
            return parts[0]
        names = ["loc", "noise"] + ["covariance"] * (parts[0].covariance is not None)
        joined = {name: torch.cat([getattr(part, name) for part in parts], 1) for name in names}
        return replace(parts[0], **joined)

    @classmethod
    def mix(cls, parts: Sequence["RegressionPrediction"]) -> "RegressionPrediction":
        """Average predictions of one kind for the same rows, with equal weights."""
        names = ["loc", "noise", "weights"] + ["covariance"] * (parts[0].covariance is not None)
        mixed = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return cls(**mixed | {"weights": mixed["weights"] / len(parts)})

    @property
    def _own_variance(self) -> Tensor | float:
        if self.covariance is None:
            return 0.0
        return self.covariance.diagonal(dim1=-2, dim2=-1).reshape(self.loc.shape).clamp_min(0)

    @property
    def _scale(self) -> Tensor:
        if self.covariance is None:
            return self.noise
        return (self._own_variance + self.noise.square()).sqrt()

    def _average(self, values: Tensor) -> Tensor:
        return torch.tensordot(self.weights, values, 1)


def _normal_density(z: Tensor) -> Tensor:
    return (-0.5 * z.square()).exp() / math.sqrt(math.tau)


def _mean_abs(loc: Tensor, scale: Tensor) -> Tensor:
    """E|X| for X ~ N(loc, scale²)."""
    z = loc / scale
    return loc * torch.erf(z / math.sqrt(2)) + 2 * scale * _normal_density(z)


def _half_spread(loc: Tensor, scale: Tensor, weights: Tensor) -> Tensor:
    """E|Y - Y'| / 2 = ∫ F (1 - F) for mixtures whose components are (components, entries)."""
    if len(loc) <= _PAIRWISE_COMPONENTS:
        pairs = _mean_abs(loc[:, None] - loc, torch.hypot(scale[:, None], scale))
        return torch.einsum("s,t,stn->n", weights, weights, pairs) / 2
    low, high = (loc - 6 * scale).amin(0), (loc + 6 * scale).amax(0)
    # The trapezoid rule is exact to 1e-9 here once a step is 0.7 of the narrowest component.
    points = int(((high - low) / (0.7 * scale.amin(0))).nan_to_num(256).amax().clamp_max(254)) + 2
    grid = torch.lerp(low, high, torch.linspace(0, 1, points, dtype=loc.dtype).to(loc)[:, None])
    cdf = torch.einsum("s,gsn->gn", weights, torch.special.ndtr((grid[:, None] - loc) / scale))
    return torch.trapezoid(cdf * (1 - cdf), grid, dim=0)
