"""Predictions in which each draw is itself a mixture of normals, with shares that vary by row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrobnn.posterior.predictions.cdf import weighted
from pyrobnn.posterior.predictions.normals import Normals


@dataclass(frozen=True)
class Multimodal:
    """y ~ Σ_s w_s Σ_k π_sk N(loc_sk, noise_sk²), with the methods of `Normals`; s is a component.

    Attributes:
        flat: All the normals, k within s, weighted by w π for each row. They may be `Warped`.
        shares: π, (S, K, rows, 1).
        weights: w, (S,).
    """

    flat: Any
    shares: Tensor
    weights: Tensor
    is_discrete = False

    @classmethod
    def of(cls, log_shares: Tensor, loc: Tensor, noise: Tensor, weights: Tensor) -> "Multimodal":
        """Take the first three as (S, rows, K)."""
        shares, loc, noise = (
            part.expand_as(loc).mT.contiguous().unsqueeze(-1)
            for part in (log_shares.exp(), loc, noise)
        )
        parts = loc, noise, shares * weights.view(-1, 1, 1, 1)
        return cls(Normals(*(part.flatten(0, 1) for part in parts)), shares, weights)

    def __len__(self) -> int:
        return self.shares.shape[2]

    def __getitem__(self, rows: slice) -> "Multimodal":
        return replace(self, flat=self.flat[rows], shares=self.shares[:, :, rows])

    @property
    def row_size(self) -> int:
        return self.flat.row_size

    @classmethod
    def cat(cls, parts: Sequence["Multimodal"], axis: int) -> "Multimodal":
        flat = parts[0].flat.cat([part.flat for part in parts], axis)
        weights = parts[0].weights if axis else torch.cat([part.weights for part in parts])
        return cls(flat, torch.cat([part.shares for part in parts], 2 * axis), weights)

    def average(self, values: Tensor) -> Tensor:
        return weighted(self.weights, values)

    def moments(self, dtype: torch.dtype, split: bool = True) -> tuple[Tensor, Any, Tensor]:
        means, of_mean, noise = self.flat.moments(dtype, split)
        means, shares = self._grouped(means), self.shares.to(means)
        mean = (shares * means).sum(1)
        noise = (shares * (self._grouped(noise) + (means - mean[:, None]).square())).sum(1)
        if isinstance(of_mean, Tensor):
            of_mean = (shares * self._grouped(of_mean)).sum(1)
        return mean, of_mean, noise

    def check(self, y: Tensor) -> None:
        """Any finite target is possible."""

    def log_probs(self, y: Tensor) -> Tensor:
        each = self._grouped(self.flat.log_probs(y)) + self.shares[..., 0].double().log()
        return each.logsumexp(1).where(~y[:, 0].isnan(), 0)

    def cumulative(self, y: Tensor) -> Tensor:
        return self.flat.cumulative(y)

    def density(self, y: Tensor) -> Tensor:
        return self.flat.density(y)

    def quantile(self, q: float) -> Tensor:
        return self.flat.quantile(q)

    def crps(self, y: Tensor) -> Tensor:
        return self.flat.crps(y)

    def sample(self) -> Tensor:
        picks = (self.shares / torch.empty_like(self.shares).exponential_()).argmax(1, True)
        return self._grouped(self.flat.sample()).gather(1, picks)[:, 0]

    def _grouped(self, values: Tensor) -> Tensor:
        return values.unflatten(0, self.shares.shape[:2])
