"""A posterior of independent normals, as mean-field VI leaves it."""

from collections.abc import Iterator
from typing import Any

import torch

from pyrobnn import seeds
from pyrobnn.models import BNN
from pyrobnn.network import Layout
from pyrobnn.posterior.base import Posterior, Values


class MeanFieldPosterior(Posterior):
    """Every entry of every site is N(loc, scale²) before the map onto its support.

    Attributes:
        loc: The means, by site.
        scale: The standard deviations, by site.
    """

    form = "mean_field"

    def __init__(
        self,
        model: BNN,
        target_shape: tuple[int, ...],
        output_shape: tuple[int, ...],
        loc: Values,
        scale: Values,
    ) -> None:
        super().__init__(model, target_shape)
        self.loc, self.scale, self._output_shape = loc, scale, output_shape

    def state(self) -> tuple[dict[str, Any], Values]:
        tensors = {f"loc/{name}": value for name, value in self.loc.items()}
        tensors |= {f"scale/{name}": value for name, value in self.scale.items()}
        return {"output_shape": self._output_shape}, tensors

    def start(self, index: int) -> Values:
        return self.model.network.state_dict(self.model.weights(self._constrain(self.loc)))

    def _chunks(self, count: int, seed: int) -> Iterator[Values]:
        layout = Layout({name: self.loc[name].shape for name in sorted(self.loc)})
        loc, scale = layout.flatten(self.loc), layout.flatten(self.scale)
        generator, size = seeds.generator(seed, "draws", device=loc.device), self._chunk_size()
        for at in range(0, count, size):
            noise = loc.new_empty(size, layout.size).normal_(generator=generator)[: count - at]
            yield self._constrain(layout.unflatten(torch.addcmul(loc, scale, noise)))

    def _constrain(self, values: Values) -> Values:
        output = next(iter(self.loc.values())).new_empty(1, *self._output_shape)
        sites = self.model.sites() + self.model.likelihood.sites(output)
        return {site.name: site.transform(values[site.name]) for site in sites}
