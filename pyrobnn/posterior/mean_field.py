"""A posterior of independent normals, as mean-field VI leaves it."""

from collections.abc import Iterator
from typing import Any

import torch

from pyrobnn import seeds
from pyrobnn.models import BNN, Site
from pyrobnn.network import Layout
from pyrobnn.posterior.base import Posterior, Values
from pyrobnn.posterior.divergence import site_divergence


class MeanFieldPosterior(Posterior):
    """Every entry of every site is N(loc, scale²) before the map onto its support.

    Attributes:
        loc: The means, by site.
        scale: The standard deviations, by site. A site that is missing here is a single value.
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

    def kl_divergence(self) -> float:
        """Return KL(posterior ‖ prior) over all sites, in nats, without any `kl_weight`.

        It is exact, except under a `ScaleMixture`, where it is an upper bound. A KL between factors
        is at least that between the weights they make. `Point()` weights play no part.

        Raises:
            IncompatibleError: If a prior allows neither, or the KL is infinite.
        """
        parts = (
            site_divergence(site, self.loc[site.name], self.scale.get(site.name))
            for site in self._sites()
        )
        return float(sum(part.sum() for part in parts))

    def complete(self, drawn: Values) -> Values:
        """Turn draws of the random sites, before their transforms, into draws of all sites."""
        count = len(next(iter(drawn.values())))
        means = {name: loc.expand(count, *loc.shape) for name, loc in self.loc.items()}
        return self._constrain(means | drawn)

    def state(self) -> tuple[dict[str, Any], Values]:
        tensors = {f"loc/{name}": value for name, value in self.loc.items()}
        tensors |= {f"scale/{name}": value for name, value in self.scale.items()}
        return {"output_shape": self._output_shape}, tensors

    def start(self, index: int) -> Values:
        return self.model.network.state_dict(self.model.weights(self._constrain(self.loc)))

    def _chunks(self, count: int, seed: int) -> Iterator[Values]:
        layout = Layout({name: self.loc[name].shape for name in sorted(self.scale)})
        loc, scale = layout.flatten(self.loc), layout.flatten(self.scale)
        generator, size = seeds.generator(seed, "draws", device=loc.device), self._chunk_size()
        for at in range(0, count, size):
            noise = loc.new_empty(size, layout.size).normal_(generator=generator)[: count - at]
            yield self.complete(layout.unflatten(torch.addcmul(loc, scale, noise)))

    def _constrain(self, values: Values) -> Values:
        return {site.name: site.transform(values[site.name]) for site in self._sites()}

    def _sites(self) -> list[Site]:
        output = next(iter(self.loc.values())).new_empty(1, *self._output_shape)
        return self.model.sites() + self.model.likelihood.sites(output)
