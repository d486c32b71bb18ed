"""A normal posterior over the sites with a low-rank or full covariance, as VI leaves it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.models import BNN
from pyrobnn.models.sites import Values
from pyrobnn.network import Layout
from pyrobnn.posterior.base import Posterior
from pyrobnn.posterior.forms.mean_field import MeanFieldPosterior
from pyrobnn.posterior.io.packing import Saved


class CorrelatedPosterior(Posterior):
    """The sites are loc + scale · (ε + G η) before the map onto their supports.

    ε and η are standard normal. They are independent, or one vector if G is `triangular`.

    Attributes:
        marginals: The mean and the standard deviation of each entry.
        layout: The order of the entries in the rows of G.
        coupling: G, (entries, rank), or strictly lower triangular for a full covariance.
    """

    form = "correlated"

    def __init__(
        self, marginals: MeanFieldPosterior, order: list[str], coupling: Tensor, triangular: bool
    ) -> None:
        self.marginals, self.coupling, self.triangular = marginals, coupling, triangular
        super().__init__(marginals.model, marginals.target_shape)
        self.layout = Layout({name: marginals.scale[name].shape for name in order})

    @property
    def model(self) -> BNN:
        """The model, which is shared with `marginals`."""
        return self.marginals.model

    @model.setter
    def model(self, model: BNN) -> None:
        self.marginals.model = model

    def covariance(self) -> Tensor:
        """Return the covariance matrix of the entries, in the order of `layout`."""
        scale = self._scale()
        factor = scale[:, None] * self.coupling
        if self.triangular:
            factor = factor + scale.diag()
            return factor @ factor.mT
        return factor @ factor.mT + scale.square().diag()

    def kl_divergence(self) -> float:
        """See `MeanFieldPosterior.kl_divergence`.

        The prior's entries are independent, so this is the marginals' KL plus the entropy that
        the correlations take from them.
        """
        coupling = self.coupling.double()
        lost = coupling.square().sum(1).log1p().sum() / 2 - log_volume(coupling, self.triangular)
        return self.marginals.kl_divergence() + float(lost)

    def state(self) -> tuple[dict[str, Any], Values]:
        state, tensors = self.marginals.state()
        state |= {"order": list(self.layout.shapes), "triangular": self.triangular}
        return state, tensors | {"coupling": self.coupling}

    @classmethod
    def restore(cls, saved: Saved) -> Posterior:
        marginals, state = MeanFieldPosterior.restore(saved), saved.state
        return cls(marginals, state["order"], saved.tensors()["coupling"], state["triangular"])

    @property
    def derived_weights(self) -> Sequence[str]:
        return self.marginals.derived_weights

    def count_parameters(self) -> int:
        zeros = self.layout.size * (self.layout.size + 1) // 2 if self.triangular else 0
        return super().count_parameters() - zeros

    def start(self, index: int) -> Values:
        return self.marginals.start(index)

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        loc, scale, size = (
            self.layout.flatten(self.marginals.loc),
            self._scale(),
            self._chunk_size(),
        )
        generator = seeds.generator(seed, "draws", device=loc.device)
        for at in range(0, count, size):
            noise = shared = loc.new_empty(size, len(loc)).normal_(generator=generator)
            if not self.triangular:
                shared = loc.new_empty(size, self.coupling.shape[1]).normal_(generator=generator)
            steps = torch.addmm(noise, shared, self.coupling.mT)[: count - at]
            yield self.marginals.complete(self.layout.unflatten(torch.addcmul(loc, scale, steps)))

    def _scale(self) -> Tensor:
        return self.layout.flatten(self.marginals.scale) / spread(self.coupling)


def spread(coupling: Tensor) -> Tensor:
    """Return the standard deviation of each entry of ε + G η."""
    return (1 + coupling.square().sum(1)).sqrt()


def log_volume(coupling: Tensor, triangular: bool) -> Tensor:
    """Return half the log determinant of the covariance of ε + G η."""
    if triangular:
        return coupling.new_zeros(())
    return torch.linalg.eigvalsh(coupling.mT @ coupling).log1p().sum() / 2
