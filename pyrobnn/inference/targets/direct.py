"""The hot loop of every stochastic method: the gradient of a `DirectTarget`, batch after batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import ExpTransform

from pyrobnn import distributed, seeds
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.inference.targets.dense import DenseStack, dense_layers
from pyrobnn.inference.targets.density import DirectDensity
from pyrobnn.inference.targets.table import TableStack, is_plain_table_net
from pyrobnn.models.priors.scale_mixture import NormalMixture
from pyrobnn.network import Network


class DirectTarget(DirectDensity):
    """The target of a `BNN`: its density, and the hot loop for the gradient of that."""

    def gradients(
        self,
        position: Tensor,
        batch_size: int | None,
        generators: Sequence[torch.Generator],
        *,
        quadratic: bool = True,
        out: Tensor | None = None,
    ) -> "DirectGradients":
        """See `Target.gradients`. Without `quadratic`, the caller adds that part itself.

        `out` is the buffer to write each gradient into, if the caller has one.
        """
        size, out = batch_size or len(self.rows), torch.zeros_like(position) if out is None else out
        return DirectGradients(self, position, size, generators, quadratic, out)


class DirectGradients:
    """Gradients at a position buffer, (chains, size), whose views serve as the weights.

    Under `torchrun`, the ranks divide each minibatch of a lone chain.

    Attributes:
        prior_weight: A factor on the sites that are not normal, for VI's weighted KL.
    """

    resumable = ("_batches",)

    def __init__(
        self,
        target: DirectDensity,
        position: Tensor,
        batch_size: int,
        generators: Sequence[torch.Generator],
        quadratic: bool,
        out: Tensor,
    ) -> None:
        self._target, self._position, self._quadratic = target, position, quadratic
        self._chains, self._buffer = len(position), out
        self.prior_weight = 1.0
        model, rows, single = target.model, target.rows, len(position) == 1
        self._views = target.layout.unflatten(position[0] if single else position)
        self._slopes = target.layout.unflatten(self._buffer[0] if single else self._buffer)
        self._leaves = {name: view.detach().requires_grad_() for name, view in self._views.items()}
        weights = model.weights(self._leaves, factored=True)
        plain = all(
            w is self._leaves.get(n) and n not in target.transforms for n, w in weights.items()
        )
        self._weights = weights if plain else None
        offset = target.precision * target.center
        self._offset = offset if quadratic and offset.any() else None

        size = min(batch_size, len(rows))
        self._scale = target.num_data / size
        self._split = not single and not (size == len(rows) and rows.in_memory)
        self._ranks = distributed.world_size()
        if not single or not self._ranks <= size < len(rows):
            self._ranks = 1
        part = slice(distributed.rank(), None, self._ranks) if self._ranks > 1 else None
        self._seed = generators[0].initial_seed()
        self._batches = (
            rows.shuffled_together(size, generators)
            if self._split
            else rows.shuffled(size, generators[0], part)
        )
        self._other: Tensor | float = 0.0
        self._mixtures = _mixture_runs(target, position, self._buffer)
        by_hand = {site.name for site in target.mixture_sites}
        self._autograd_sites = [site for site in target.other_sites if site.name not in by_hand]
        self._held: list[Tensor] = []
        self._assembled: dict[str, Tensor] = {}

        self._stack: DenseStack | TableStack | None = None
        x = next(rows.batches(1))[0] if rows.in_memory else None
        exponential = all(isinstance(move, ExpTransform) for move in target.transforms.values())
        factored = weights.keys() - model.network.weights.keys()
        stack = _stack_of(model.network) if isinstance(x, Tensor) and x.ndim == 2 else None
        if stack and plain and exponential and not self._autograd_sites:
            self._stack = stack(
                model.network.weights | self._views,
                self._slopes,
                self._chains,
                model.network.module,
            )
            self._noise = target.likelihood_values(self._views, self._chains)
            self._noise_slopes = target.likelihood_values(self._slopes, self._chains)
        elif stack and weights and (dense_layers(model.network) or not factored):
            # The stack runs on copies, and autograd goes on to the sites
            self._assembled, self._assembled_slopes = (
                {name: position.new_empty(w.shape) for name, w in weights.items()} for _ in range(2)
            )
            self._stack = stack(
                model.network.weights | self._assembled,
                self._assembled_slopes,
                self._chains,
                model.network.module,
            )

    def hold_scales(self) -> Self:
        """Give sites of the role "scale" no gradient, since their joint mode is degenerate."""
        roles = self._target.roles
        self._held = [slope for name, slope in self._slopes.items() if roles[name] == "scale"]
        return self

    def __call__(self) -> Tensor:
        if self._ranks == 1:
            self._of_batch()
        else:
            self._over_ranks()
        for entry, slope, value, scratch in self._mixtures:
            entry.add_slope(slope, value, self.prior_weight, scratch)
        if self._quadratic:
            self._buffer.addcmul_(self._position, self._target.precision)
            if self._offset is not None:
                self._buffer.sub_(self._offset)
        for slope in self._held:
            slope.zero_()
        return self._buffer

    def _of_batch(self) -> None:
        x, y = next(self._batches)
        if self._stack is None or self._assembled:
            self._by_autograd(x, y)
        else:
            self._by_hand(self._stack, x, y)

    def _over_ranks(self) -> None:
        """Sum the ranks' gradients, each of its part of the batch, and average their statistics."""
        # Dropout draws by the part's shape, which must not move the streams that all ranks share.
        with seeds.seeded(self._seed, self._batches.taken, distributed.rank()):
            self._of_batch()
        layers = (m for m in self._target.model.network.module.modules() if m.training)
        buffers = [b for m in layers for b in m.buffers(recurse=False) if b.is_floating_point()]
        tensors = [self._buffer, *(b for b in buffers if b.layout == torch.strided)]
        flat = torch.cat([t.flatten() / (self._ranks if at else 1) for at, t in enumerate(tensors)])
        totals = distributed.all_reduce(flat).split([tensor.numel() for tensor in tensors])
        for tensor, total in zip(tensors, totals, strict=True):
            tensor.copy_(total.view_as(tensor))

    def of_one(self, step: int) -> Tensor:
        """Return a lone chain's next gradient, (size,), as the training loop asks for it."""
        return self()[0]

    def potential(self, dtype: torch.dtype | None = None) -> Tensor:
        with torch.no_grad():
            entries = self._target.model.likelihood.log_prob(*self._last)
        mixtures = self._target.log_prior(self._target.mixture_sites, self._views, self._views)
        potential = -self._scale * entries.reshape(self._chains, -1).sum(1, dtype=dtype)
        potential = potential if self._ranks == 1 else distributed.all_reduce(potential)
        potential = potential - self.prior_weight * (self._other + mixtures)
        return potential + self._target.quadratic(self._position) if self._quadratic else potential

    def _by_hand(self, stack: DenseStack | TableStack, x: Inputs, y: Tensor) -> None:
        assert isinstance(x, Tensor)
        output, logs = stack.forward(x), self._target.transforms
        noise = {
            name: value.exp() if name in logs else value for name, value in self._noise.items()
        }
        self._last = output, self._align(output, y), noise
        slope, likelihood_slopes = self._target.model.likelihood.gradient(*self._last, self._scale)
        stack.backward(slope)
        for site in self._target.likelihood_sites:
            name = site.name
            torch.mul(
                likelihood_slopes[name],
                noise[name] if name in logs else 1,
                out=self._noise_slopes[name],
            )

    def _by_autograd(self, x: Inputs, y: Tensor) -> None:
        target, values = self._target, self._leaves
        network = target.model.network
        with torch.enable_grad():
            if target.transforms:
                values = values | {n: move(values[n]) for n, move in target.transforms.items()}
            weights = self._weights or target.model.weights(values, factored=True)
            if self._stack is not None:
                assert isinstance(x, Tensor)
                for name, weight in weights.items():
                    self._assembled[name].copy_(weight.detach())
                output = self._stack.forward(x.detach())
            elif self._chains == 1:
                output = network(weights, x)
            else:
                output = network.map(weights, x, split_x=self._split)
            noise = target.likelihood_values(values, self._chains)
            other = target.log_prior(self._autograd_sites, self._leaves, values)
        with torch.no_grad():
            self._last = (
                output.detach(),
                self._align(output, y),
                {n: v.detach() for n, v in noise.items()},
            )
            slope, likelihood_slopes = target.model.likelihood.gradient(*self._last, self._scale)
        pairs = [(output, slope)]
        if self._stack is not None:
            self._stack.backward(slope)
            pairs = [(weight, self._assembled_slopes[name]) for name, weight in weights.items()]
        pairs += [(noise[s.name], likelihood_slopes[s.name]) for s in target.likelihood_sites]
        if isinstance(other, Tensor):
            pairs.append((other, torch.full_like(other, -self.prior_weight / self._ranks)))
            self._other = other.detach()
        roots, cotangents = zip(*pairs, strict=True)
        parts = torch.autograd.grad(
            roots, list(self._leaves.values()), cotangents, materialize_grads=True
        )
        torch._foreach_copy_(list(self._slopes.values()), parts)

    def _align(self, output: Tensor, y: Tensor) -> Tensor:
        align = self._target.model.likelihood.align
        if not self._split:
            return align(output if self._chains == 1 else output[0], y)
        return align(output[0], y.flatten(0, 1)).unflatten(0, y.shape[:2])


def _stack_of(network: Network) -> Callable[..., DenseStack | TableStack] | None:
    """Return what builds the hand-written passes for a network, if it has any."""
    if is_plain_table_net(network):
        return TableStack
    return partial(DenseStack, layers) if (layers := dense_layers(network)) else None


def _mixture_runs(
    target: DirectDensity, position: Tensor, slope: Tensor
) -> list[tuple[NormalMixture, Tensor, Tensor, Tensor]]:
    """List the arguments of `add_slope` for each run of adjacent sites under one mixture."""
    runs: list[tuple[Any, slice]] = []
    for site in target.mixture_sites:
        entry: Any = site.entry
        where = target.layout.slices[site.name]
        if runs and runs[-1][1].stop == where.start and runs[-1][0].components == entry.components:
            where = slice(runs.pop()[1].start, where.stop)
        runs.append((entry, where))
    return [
        (entry, slope[:, where], position[:, where], torch.empty_like(position[:, where]))
        for entry, where in runs
    ]
