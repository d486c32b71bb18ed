"""A network for the columns of a table."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from pyrobnn.errors import SettingError
from pyrobnn.models.nets.base import BuiltIn
from pyrobnn.settings import Count, Whole, check

_KNEE = 3.0  # standard deviations, beyond which the hidden layers see an input's logarithm
_BIN_ROWS = 8  # a knot is the mean of at least these
_DETAIL = -2.0  # the log scale of the waves, where their parameters are zero
_SHAPE = -2.5  # likewise, of the outputs that describe the noise


class TableNet(BuiltIn):
    """A linear model plus a SiLU network, with a learned scale for each input, wave and path.

        output = bias + exp(linear_scales) · linear(z) + exp(output_scales) · mlp(squash(z), w)

    Here z = gains · exp(input_scales) · x, and w is exp(wave_scales) times sines and cosines of
    each input's rank, from one slow wave to one for every other bin. They let it draw steps and
    single out values, as trees do. Where a path does not help, its scale shrinks. The last
    of `input_scales` and of `wave_scales` is shared by all inputs. `gains` is a buffer of ones.

    `pyrobnn.table_model` sizes one for a table, and gives it priors.

    Args:
        in_features: Standardised numbers in one row.
        out_features: The likelihood's outputs.
        hidden: The width of each hidden layer.
        bins: For each input, the number of bins that rank it, or 0 for no waves. `knots_of` gives
            their centres, which go into the buffer `knots`.
        frequencies: The most waves that an input gets.
        locations: How many of the first outputs are means or logits; left out, all. The others
            describe the noise, and vary less from the start.
    """

    ranked: Tensor
    last_knot: Tensor
    knots: Tensor
    gains: Tensor
    owners: Tensor
    rates: Tensor
    phases: Tensor
    is_shape: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        hidden: Sequence[int] = (32, 32),
        bins: Sequence[int] = (),
        frequencies: int = 24,
        locations: int | None = None,
    ) -> None:
        check("hidden", hidden, Sequence[Count])
        check("bins", bins, Sequence[Whole])
        check("locations", locations, Count | None)
        if not hidden or len(bins) not in (0, in_features) or 1 in bins:
            raise SettingError("TableNet needs a hidden layer, and 0 or several bins an input.")
        sizes = {"in_features": in_features, "out_features": out_features}
        options = {"hidden": list(map(int, hidden)), "bins": list(map(int, bins))}
        super().__init__(sizes | {"frequencies": frequencies}, **options, locations=locations)
        ranked = [at for at, count in enumerate(bins) if count]
        rates = [_rates(bins[at], frequencies) for at in ranked]
        owners = torch.tensor([n for n, some in enumerate(rates) for _ in some] * 2).long()
        for name, value in {
            "ranked": torch.tensor(ranked).long(),
            "last_knot": torch.tensor([bins[at] - 1 for at in ranked]).long()[:, None],
            "knots": torch.linspace(-2, 2, max(bins, default=0)).repeat(len(ranked), 1),
            "gains": torch.ones(in_features),
            "owners": owners,
            "rates": torch.tensor([rate for some in rates for rate in some] * 2)[:, None],
            "phases": math.pi / 2 * (torch.arange(len(owners)) < len(owners) / 2)[:, None],
            "is_shape": 1.0 * (torch.arange(out_features) >= (locations or out_features)),
        }.items():
            self.register_buffer(name, value)
        self.input_scales = nn.Parameter(torch.zeros(in_features + 1))
        self.hidden = nn.ModuleList(nn.Linear(m, n) for m, n in pairwise([in_features, *hidden]))
        if ranked:
            self.wave_scales = nn.Parameter(torch.zeros(len(owners) // 2 + 1))
            self.waves = nn.Linear(len(owners), hidden[0], bias=False)
        self.output_scales, self.linear_scales = (
            nn.Parameter(torch.zeros(out_features)) for _ in range(2)
        )
        self.output = nn.Linear(hidden[-1], out_features, bias=False)
        self.linear = nn.Linear(in_features, out_features)
        self._names = [name for name, _ in self.named_parameters()]

    def forward(self, x: Tensor) -> Tensor:
        layers, skip = self.dense_layers({name: attrgetter(name)(self) for name in self._names})
        return linear(self.last_hidden(layers, x), layers[-1][0]) + linear(x, *skip)

    def last_hidden(self, layers: Sequence[tuple[Tensor, Tensor | None]], x: Tensor) -> Tensor:
        """Return what the last of `dense_layers` reads, (rows, width)."""
        signal = self.features(x.mT).mT
        for layer in layers[:-1]:
            signal = silu(linear(signal, *layer))
        return signal

    def features(self, x: Tensor) -> Tensor:
        """Return what the first layer reads: (inputs, rows) -> (inputs + waves, rows)."""
        smooth = _KNEE * (x / _KNEE).asinh()
        if not len(self.ranked):
            return smooth
        values, knots = x[self.ranked].contiguous(), self.knots
        above = torch.searchsorted(knots, values.detach()).clamp_min(1).minimum(self.last_knot)
        low, high = knots.gather(1, above - 1), knots.gather(1, above)
        ranks = above - 1 + ((values - low) / (high - low)).clamp(0, 1)
        return torch.cat([smooth, torch.addcmul(self.phases, ranks[self.owners], self.rates).sin()])

    def dense_layers(
        self, weights: Mapping[str, Tensor]
    ) -> tuple[list[tuple[Tensor, Tensor | None]], tuple[Tensor, Tensor]]:
        """Fold the scales into the layers on `features` and the linear one, over first axes."""

        def shared(scales: Tensor) -> Tensor:
            return (scales[..., :-1] + scales[..., -1:]).exp().unsqueeze(-2)

        def by_output(name: str) -> Tensor:
            return (weights[name] + _SHAPE * self.is_shape).exp().unsqueeze(-1)

        inputs = shared(weights["input_scales"]) * self.gains
        layers: list[tuple[Tensor, Tensor | None]] = [
            (weights[f"hidden.{at}.weight"], weights[f"hidden.{at}.bias"])
            for at in range(len(self.hidden))
        ]
        first = layers[0][0] * inputs
        if len(self.ranked):
            waves = shared(weights["wave_scales"] + _DETAIL / 2).tile(2)
            first = torch.cat([first, weights["waves.weight"] * waves], -1)
        layers[0] = first, layers[0][1]
        layers.append((weights["output.weight"] * by_output("output_scales"), None))
        skip = weights["linear.weight"] * inputs * by_output("linear_scales")
        return layers, (skip, weights["linear.bias"])


def knots_of(values: np.ndarray, most: int) -> np.ndarray:
    """Return the increasing means of up to `most` bins of one input, or none if it has under four.

    Equal values share a bin, and a very common one does not crowd out the rare ones.
    """
    levels, counts = np.unique(values.astype(np.float32), return_counts=True)
    capped = np.minimum(counts, max(_BIN_ROWS, 4 * np.median(counts) if len(counts) else 0))
    size, bins, total = max(capped.sum() / most, _BIN_ROWS), np.zeros(len(levels), int), 0.0
    for at, count in enumerate(capped[:-1]):
        total = 0.0 if (is_full := total + count >= size) else total + count
        bins[at + 1] = bins[at] + is_full
    if len(bins) and counts[bins == bins[-1]].sum() < _BIN_ROWS:
        bins = bins.clip(max=max(bins[-1] - 1, 0))
    knots = np.unique((np.bincount(bins, levels * counts) / np.bincount(bins, counts)).astype("f4"))
    return knots if len(knots) >= 4 else knots[:0]


def _rates(bins: int, most: int) -> list[float]:
    """Return radians a bin, from under half a turn over all bins to that for each."""
    return (0.9 * math.pi * np.geomspace(1 / (bins - 1), 1, min(most, bins // 2))).tolist()
