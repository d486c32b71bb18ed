"""The density of a `BNN`, evaluated without tracing, which would cost several gradient steps."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrobnn.data.rows.rows import Batch, Rows
from pyrobnn.inference.targets.base import Target
from pyrobnn.models import BNN, Site
from pyrobnn.models.priors.scale_mixture import NormalMixture
from pyrobnn.network import Layout


class DirectDensity(Target):
    """The same density as the model's trace; a test holds the two equal.

    Sites that are normal before their transform enter through one quadratic, whose gradient
    needs no autograd: U = -log likelihood + ½ Σ precision · (z - center)² + (the other sites).

    Args:
        model: A model that is bound to the data.
        rows: The data.
        output: The network's output on a few rows, which sizes the likelihood's sites.
        points: Whether z ends with the `Point()` weights, under a flat prior. If not, they stay
            as the network has them.
        held: Values of the likelihood's sites, which then stay out of z.
        num_data: The number of rows to scale the likelihood to, if not `len(rows)`.

    Attributes:
        num_latent: How many entries of z belong to sites that are not marked `point`. They
            come first.
        other_sites: The sites that are not normal.
        mixture_sites: Those of them whose gradient is known in closed form.
        precision: The quadratic's diagonal, (size,).
        center: Its centre, (size,).
    """

    def __init__(
        self,
        model: BNN,
        rows: Rows,
        output: Tensor,
        *,
        points: bool = False,
        held: Mapping[str, Tensor] | None = None,
        num_data: float | None = None,
    ) -> None:
        self.model, self.rows, self.num_data = model, rows, num_data or len(rows)
        self.held, self.output = dict(held or {}), output
        likelihood_sites = [
            site for site in model.likelihood.sites(output) if site.name not in self.held
        ]
        self.likelihood_sites, self.sites = likelihood_sites, model.sites() + likelihood_sites
        shapes = {site.name: site.shape for site in sorted(self.sites, key=lambda s: s.point)}
        self.num_latent = sum(math.prod(site.shape) for site in self.sites if not site.point)
        if points:
            weights = model.network.weights
            shapes |= {name: tuple(weights[name].shape) for name in model.point_names()}
        self.layout = Layout(shapes)
        self.roles = dict.fromkeys(shapes, "weight") | {s.name: s.role for s in self.sites}
        self.transforms = {
            site.name: site.transform
            for site in self.sites
            if site.entry.support is not constraints.real
        }
        like = model.network.like
        self.precision, self.center = like.new_zeros(2, self.layout.size)
        self._constant = 0.0
        for site in self.sites:
            if site.normal is not None:
                where = self.layout.slices[site.name]
                self.precision[where], self.center[where] = site.normal.scale**-2, site.normal.loc
                entry = math.log(site.normal.scale) + 0.5 * math.log(math.tau)
                self._constant += entry * (where.stop - where.start)
        self.other_sites = [site for site in self.sites if site.normal is None]
        self.mixture_sites = [s for s in self.other_sites if isinstance(s.entry, NormalMixture)]

    def initial(self, weights: Mapping[str, Tensor], batch_size: int) -> Tensor:
        """Return the position of these weights, with the likelihood's sites fitted to a batch."""
        sites = self.model.initialize(weights)
        values = {**weights, **sites}
        if self.likelihood_sites:
            x, y = next(self.rows.shuffled(batch_size, torch.Generator().manual_seed(0)))
            with torch.no_grad():
                points = {name: weights[name] for name in self.model.point_names()}
                output = self.model.network({**weights, **self.model.weights(points | sites)}, x)
            values |= self.model.likelihood.initialize(
                output, self.model.likelihood.align(output, y)
            )
        return self.unconstrain(values)

    def batches(self, size: int | None, generator: torch.Generator) -> Iterator[Batch]:
        return self.rows.shuffled(size or len(self.rows), generator)

    def potential(self, position: Tensor, batch: Batch) -> Tensor:
        free, values = self.layout.unflatten(position), self.constrain(position)
        x, y = batch
        likelihood, output = (
            self.model.likelihood,
            self.model.network(self.model.weights(values, factored=True), x),
        )
        entries = likelihood.log_prob(
            output, likelihood.align(output, y), self.likelihood_values(values, 1)
        )
        potential = self.quadratic(position) - entries.sum() * (self.num_data / len(y))
        return potential - self.log_prior(self.other_sites, free, values)

    def quadratic(self, position: Tensor) -> Tensor:
        """Return the normal sites' share of U, for positions of shape (*lead, size)."""
        return 0.5 * ((position - self.center).square() @ self.precision) + self._constant

    def log_prior(
        self, sites: Sequence[Site], free: Mapping[str, Tensor], values: Mapping[str, Tensor]
    ) -> Tensor | float:
        """Return the log density of these sites in z, keeping leading axes."""
        terms = []
        for site in sites:
            value = values[site.name]
            entries = site.entry.log_prob(value)
            if site.name in self.transforms:
                entries = entries + self.transforms[site.name].log_abs_det_jacobian(
                    free[site.name], value
                )
            terms.append(entries.reshape(*value.shape[: value.ndim - len(site.shape)], -1).sum(-1))
        return torch.stack(terms).sum(0) if terms else 0.0

    def likelihood_values(self, values: Mapping[str, Tensor], chains: int) -> dict[str, Tensor]:
        """Pick the likelihood's sites, lined up against an output that leads with any chains."""
        picked = {site.name: values[site.name] for site in self.likelihood_sites}
        if chains > 1:
            for site in self.likelihood_sites:
                padding = [1] * (self.output.ndim - len(site.shape))
                picked[site.name] = picked[site.name].reshape(chains, *padding, *site.shape)
        return picked | self.held
