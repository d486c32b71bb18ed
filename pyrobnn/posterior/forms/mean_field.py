"""A posterior of independent normals, as mean-field VI leaves it."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch

from pyrobnn import seeds
from pyrobnn.models import BNN, Site
from pyrobnn.models.sites import Values
from pyrobnn.network import Layout
from pyrobnn.network.factored import factor_names
from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.forms.site_kl import site_kl
from pyrobnn.posterior.io.packing import Saved, nest
from pyrobnn.posterior.transfer import LearnedPrior, PriorBuilder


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
            site_kl(site, self.loc[site.name], self.scale.get(site.name)) for site in self._sites()
        )
        return float(sum(part.sum() for part in parts))

    def complete(self, drawn: Values) -> Values:
        """Turn draws of the random sites, before their transforms, into draws of all sites."""
        count = len(next(iter(drawn.values())))
        means = {name: loc.expand(count, *loc.shape) for name, loc in self.loc.items()}
        return self._constrain(means | drawn)

    def state(self) -> tuple[dict[str, Any], Values]:
        tensors = nest("loc", self.loc) | nest("scale", self.scale)
        return {"output_shape": self._output_shape}, tensors

    @classmethod
    def restore(cls, saved: Saved) -> Self:
        shapes = saved.target_shape, tuple(saved.state["output_shape"])
        return cls(saved.model, *shapes, saved.tensors("loc"), saved.tensors("scale"))

    @property
    def derived_weights(self) -> Sequence[str]:
        if self.model.network.has_adapters:  # the network holds their means over again
            return [name for name in self.model.free_names() if name in self.loc]
        # The product of the factors' means would be many times the size of the posterior.
        return [b.weight for b in self.model.plan if factor_names(b.weight)[0] in self.loc]

    def start(self, index: int) -> Values:
        return self.model.network.state_dict(self.model.weights(self._constrain(self.loc)))

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        layout = Layout({name: self.loc[name].shape for name in sorted(self.scale)})
        loc, scale = layout.flatten(self.loc), layout.flatten(self.scale)
        generator, size = seeds.generator(seed, "draws", device=loc.device), self._chunk_size()
        for at in range(0, count, size):
            noise = loc.new_empty(size, layout.size).normal_(generator=generator)[: count - at]
            yield self.complete(layout.unflatten(torch.addcmul(loc, scale, noise)))

    def _as_prior(self, builder: PriorBuilder) -> LearnedPrior:
        return builder.from_scales(self.scale)

    def _constrain(self, values: Values) -> Values:
        return {site.name: site.transform(values[site.name]) for site in self._sites()}

    def _sites(self) -> list[Site]:
        output = next(iter(self.loc.values())).new_empty(1, *self._output_shape)
        return self.model.sites() + self.model.likelihood.sites(output)
