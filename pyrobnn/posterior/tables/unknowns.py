"""What a table's rows leave unknown, and the network's outputs averaged over it."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from pyrobnn.data.tables.copula import Completions, spans
from pyrobnn.data.tables.preprocessing import Encoded, Preprocessing
from pyrobnn.errors import warn
from pyrobnn.models.sites import Values
from pyrobnn.posterior.predictions.readout import Readout


class Predictor(Protocol):
    """What tables need of a `Posterior`."""

    preprocessing: Preprocessing | None

    @property
    def readout(self) -> Readout: ...

    def predict(self, x: Any, *, num_samples: int | None = None, seed: int = 0) -> Any: ...

    def draw_shape(self, num_samples: int | None) -> tuple[int, int]: ...

    def drawn_outputs(self, x: Any, count: int, seed: int) -> tuple[Tensor, Values]: ...


class Unknowns:
    """Raw rows as features, with their gaps, new categories and horizons.

    Attributes:
        features: (N, D), with NaN where unknown, and the clocks of rows past the times stopped.
        has_gaps: Marks the rows with a NaN.
        is_past: Marks the rows outside the training times.
        offsets: Their drift's means and standard deviations, (2, N, outputs); 0 in other rows.
        factors: What a forecast multiplies each row's spread by.
        novelty: For a row with a new category, (k + 1) / (k - 1), else 0. The effect of one more
            category varies by that much more than the effects of the k known ones do.
    """

    def __init__(self, table: Preprocessing, x: Any) -> None:
        self._table, (self.features, self._strange) = table, table.features(x)
        for text in table.wild_cells(x, self._strange):
            warn(text)
        if table.copula is None:  # it was not fitted, or was saved before there were copulas
            self.features = np.nan_to_num(self.features)
        self.has_gaps = np.isnan(self.features).any(1)
        self.is_past, self.novelty = np.zeros_like(self.has_gaps), np.zeros(len(self.features))
        for column, span in spans(table.columns):
            if column.kind == "category" and (new := self._strange[:, span[0]]).any():
                if table.copula is None:
                    warn(f"Column {column.name!r} has new categories, which count as average.")
                factor = (len(span) + 1) / max(len(span) - 1, 1)
                self.novelty = np.maximum(self.novelty, new * factor)
        width = len(table.drifts[0].means) if table.drifts else 1
        self.offsets = np.zeros((2, len(self.features), width))
        self.factors = np.ones(len(self.features))
        for drift in table.drifts:
            past = (horizons := drift.horizons(self.features)) > 0
            self.offsets[:, past] = drift.offsets(horizons[past])
            self.features[past] = drift.stopped(self.features[past])
            self.is_past |= past

    def __getitem__(self, rows: np.ndarray) -> Unknowns:
        part = copy.copy(self)
        for name in ("features", "_strange", "has_gaps", "is_past", "novelty", "factors"):
            setattr(part, name, getattr(self, name)[rows])
        part.offsets = self.offsets[:, rows]
        return part

    @property
    def encoded(self) -> Encoded:
        """The features, with the training mean for what is unknown."""
        return Encoded(torch.from_numpy(np.nan_to_num(self.features)))

    def completed(self, points: np.ndarray) -> Iterator[Tensor]:
        """Yield the features filled in by each of some normal `points`, or once if none is NaN."""
        table = self._table
        if table.copula is None or not self.has_gaps.any():
            yield self.encoded.features
            return
        completions = Completions(table.copula, table.columns, self.features, self._strange)
        for noise in points[:, completions.slots]:
            yield torch.from_numpy(completions.at(noise))

    def outputs(
        self, post: Predictor, ways: int, blocks: int, draws: int, seed: int
    ) -> tuple[Tensor, Values]:
        """Put `draws` networks through each of so many `ways` to complete the rows.

        The ways are stratified, and the same for a row whatever rows are beside it. Each of
        `blocks` runs of them gets other networks.

        Returns:
            The outputs, (ways, draws, rows, ...), and the likelihood's sites, (ways, draws, ...).
        """
        (rows, size), outputs, sites = self.features.shape, [], []
        for turn, points in enumerate(np.split(stratified(ways, size), blocks)):
            x = torch.cat(list(self.completed(points)))
            output, values = post.drawn_outputs(Encoded(x), draws, seed + turn)
            output = output.unflatten(1, (-1, rows)).transpose(0, 1)
            outputs.append(output.expand(len(points), *output.shape[1:]))
            sites.append({name: v.expand(len(points), *v.shape) for name, v in values.items()})
        return torch.cat(outputs), {name: torch.cat([v[name] for v in sites]) for name in sites[0]}

    def drifted(self, outputs: Tensor) -> Tensor:
        """Add a draw of the drift to each of `outputs`, (draws, rows, ...)."""
        if not self.is_past.any():
            return outputs
        mean, spread = self.offsets
        moved = mean + spread * stratified(len(outputs), mean.shape[1], seed=1)[:, None]
        rest = math.prod(outputs.shape[2:]) - mean.shape[1]
        padded = torch.nn.functional.pad(outputs.new_tensor(moved), (0, rest))
        return outputs + padded.reshape(outputs.shape)


def stratified(count: int, size: int, seed: int = 0) -> np.ndarray:
    """Return Sobol points (count, size), moved so that each column has even normal quantiles."""
    engine = torch.quasirandom.SobolEngine(min(size, 1000), scramble=True, seed=seed)
    ranks = engine.draw(count, dtype=torch.float64).argsort(0).argsort(0).numpy(force=True)
    if seed:  # unrelated to the order of the unseeded points
        ranks = np.random.default_rng(seed).permutation(ranks)
    return ndtri((ranks[:, np.arange(size) % 1000] + 0.5) / count)
