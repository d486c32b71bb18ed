"""The target of a `BNN`, evaluated without tracing, which would cost several gradient steps."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.distributions import constraints

from pyrobnn.data.inputs import Inputs, map_inputs
from pyrobnn.data.rows import Batch, Rows
from pyrobnn.inference.targets.base import Target
from pyrobnn.models import BNN
from pyrobnn.network import Layout


class DirectTarget(Target):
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
        num_latent: How many entries of z belong to sites rather than to `Point()` weights.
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
        self.held, self._output = dict(held or {}), output
        own = [site for site in model.likelihood.sites(output) if site.name not in self.held]
        self._own, self.sites = own, model.sites() + own
        shapes = {site.name: site.shape for site in self.sites}
        self.num_latent = Layout(shapes).size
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
        like = next(model.network.module.parameters())
        self.precision, self.center = like.new_zeros(2, self.layout.size)
        self._constant = 0.0
        for site in self.sites:
            if site.normal is not None:
                where = self.layout.slices[site.name]
                self.precision[where], self.center[where] = site.normal.scale**-2, site.normal.loc
                entry = math.log(site.normal.scale) + 0.5 * math.log(math.tau)
                self._constant += entry * (where.stop - where.start)
        self.other_sites = [site for site in self.sites if site.normal is None]

    def initial(self, weights: Mapping[str, Tensor], batch_size: int) -> Tensor:
        """Return the position of these weights, with the likelihood's sites fitted to a batch."""
        values = {**weights, **self.model.initialize(weights)}
        if self._own:
            x, y = next(self.rows.shuffled(batch_size, torch.Generator().manual_seed(0)))
            with torch.no_grad():
                output = self.model.network(weights, x)
            values |= self.model.likelihood.initialize(
                output, self.model.likelihood.align(output, y)
            )
        return self.unconstrain(values)

    def batches(self, size: int | None, generator: torch.Generator) -> Iterator[Batch]:
        return self.rows.shuffled(size or len(self.rows), generator)

    def potential(self, position: Tensor, batch: Batch) -> Tensor:
        free, values = self.layout.unflatten(position), self.constrain(position)
        x, y = batch
        entries = self.log_likelihood(self.model.weights(values), values, x, y)
        potential = self.quadratic(position) - entries.sum() * (self.num_data / len(y))
        return potential - self.other_log_prior(free, values) if self.other_sites else potential

    def gradients(
        self,
        position: Tensor,
        batch_size: int | None,
        generators: Sequence[torch.Generator],
        *,
        quadratic: bool = True,
    ) -> "DirectGradients":
        """See `Target.gradients`. Without `quadratic`, the caller adds that part itself."""
        return DirectGradients(self, position, batch_size or len(self.rows), generators, quadratic)

    def quadratic(self, position: Tensor) -> Tensor:
        """Return the normal sites' share of U, for positions of shape (*lead, size)."""
        return 0.5 * ((position - self.center).square() @ self.precision) + self._constant

    def other_log_prior(self, free: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> Tensor:
        """Return the log density of the sites that are not normal, keeping leading axes."""
        terms = []
        for site in self.other_sites:
            value = values[site.name]
            entries = site.entry.log_prob(value)
            if site.name in self.transforms:
                entries = entries + self.transforms[site.name].log_abs_det_jacobian(
                    free[site.name], value
                )
            terms.append(entries.reshape(*value.shape[: value.ndim - len(site.shape)], -1).sum(-1))
        return torch.stack(terms).sum(0)

    def log_likelihood(
        self, weights: Mapping[str, Tensor], values: Mapping[str, Tensor], x: Inputs, y: Tensor
    ) -> Tensor:
        """Return the log-likelihood of every target entry under one set of weights."""
        likelihood, output = self.model.likelihood, self.model.network(weights, x)
        values = {**values, **self.held} if self.held else values
        return likelihood.log_prob(output, likelihood.align(output, y), values)

    def chain_log_likelihood(
        self,
        weights: Mapping[str, Tensor],
        values: Mapping[str, Tensor],
        x: Inputs,
        y: Tensor,
        split: bool,
    ) -> Tensor:
        """Do the same for a first axis of chains, which x and y also have if `split`."""
        likelihood, output = (
            self.model.likelihood,
            self.model.network.map(weights, x, split_x=split),
        )
        if split:
            y = likelihood.align(output[0].detach(), y.flatten(0, 1)).unflatten(0, y.shape[:2])
        else:
            y = likelihood.align(output[0].detach(), y)
        own = {
            site.name: values[site.name].reshape(
                -1, *[1] * (output.ndim - 1 - len(site.shape)), *site.shape
            )
            for site in self._own
        }
        return likelihood.log_prob(output, y, own | self.held)


class DirectGradients:
    """The hot loop of every stochastic method. Views of the position are the autograd leaves.

    Attributes:
        prior_weight: A factor on the sites that are not normal, for VI's weighted KL.
    """

    def __init__(
        self,
        target: DirectTarget,
        position: Tensor,
        batch_size: int,
        generators: Sequence[torch.Generator],
        quadratic: bool,
    ) -> None:
        self._target, self._position, self._quadratic = target, position, quadratic
        self._chains, self._buffer = len(position), torch.zeros_like(position)
        self.prior_weight = 1.0
        single = self._chains == 1
        views = target.layout.unflatten(position[0] if single else position)
        self._free = {name: view.detach().requires_grad_() for name, view in views.items()}
        self._leaves = list(self._free.values())
        self._outputs = list(
            target.layout.unflatten(self._buffer[0] if single else self._buffer).values()
        )
        weights = target.model.weights({name: views[name] for name in views})
        plain = all(w is views.get(n) and n not in target.transforms for n, w in weights.items())
        self._weights = {name: self._free[name] for name in weights} if plain else None
        offset = target.precision * target.center
        self._offset = offset if quadratic and offset.any() else None

        size = min(batch_size, len(target.rows))
        self._scale = target.num_data / size
        self._split = not single and not (size == len(target.rows) and target.rows.in_memory)
        if self._split:
            self._batches = _chain_batches(target.rows, size, generators)
        else:
            self._batches = target.rows.shuffled(size, generators[0])
        self._cotangent = self._entries = position.new_zeros(0)
        self._other: Tensor | float = 0.0

    def __call__(self) -> Tensor:
        target, values = self._target, self._free
        x, y = next(self._batches)
        with torch.enable_grad():
            if target.transforms:
                values = values | {n: move(values[n]) for n, move in target.transforms.items()}
            weights = self._weights or target.model.weights(values)
            if self._chains == 1:
                entries = target.log_likelihood(weights, values, x, y)
            else:
                entries = target.chain_log_likelihood(weights, values, x, y, self._split)
            if self._cotangent.shape != entries.shape:
                self._cotangent = torch.full_like(entries, -self._scale)
            roots, cotangents = [entries], [self._cotangent]
            if target.other_sites:
                other = target.other_log_prior(self._free, values)
                roots.append(other)
                cotangents.append(torch.full_like(other, -self.prior_weight))
                self._other = other.detach()
        parts = torch.autograd.grad(roots, self._leaves, cotangents, materialize_grads=True)
        self._entries = entries.detach()
        torch._foreach_copy_(self._outputs, parts)
        if self._quadratic:
            self._buffer.addcmul_(self._position, target.precision)
            if self._offset is not None:
                self._buffer.sub_(self._offset)
        return self._buffer

    def potential(self) -> Tensor:
        potential = -self._scale * self._entries.reshape(self._chains, -1).sum(1)
        potential = potential - self.prior_weight * self._other
        return potential + self._target.quadratic(self._position) if self._quadratic else potential


def _chain_batches(rows: Rows, size: int, generators: Sequence[torch.Generator]) -> Iterator[Batch]:
    """Yield each chain's own batch, stacked along a first axis."""
    shape = (len(generators), size)
    for indices in zip(*(rows.indices(size, generator) for generator in generators), strict=True):
        x, y = rows.select(torch.cat(indices))
        yield map_inputs(lambda part: part.unflatten(0, shape), x), y.unflatten(0, shape)
