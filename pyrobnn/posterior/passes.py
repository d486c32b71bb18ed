"""A Gaussian posterior's linearised network, by a few forward passes and no autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs, in_batches
from pyrobnn.models import Gaussian
from pyrobnn.models.sites import Values
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.directions import Nudged, Widened
from pyrobnn.posterior.latents import Latents
from pyrobnn.posterior.serving.members import SERVED, SERVED_HEADS, Linearized, Member, Pooled

_EXACT_SIZE = 1024  # the most weights of a last layer whose covariance is served whole
_DIRECTIONS, _HEAD_ROWS = 5, 4096  # behind a pooled variance: passes, and contrasts in a last layer
_ADAPTER_DIRECTIONS = 3


class Passes:
    """Draws directions from a `GaussianPosterior`, which keeps the last ones for the next call."""

    def __init__(self, post: Any) -> None:
        self._post = post

    def pooled_moments(
        self, x: Inputs, probe: Probe, count: int | None = None, seed: int = 0
    ) -> tuple[Tensor, Tensor]:
        """Return the mean outputs, and the mean variance of a difference of two logits.

        That variance is from `count` drawn functions, at one forward pass each; by default five,
        and three for adapters.
        A last layer alone takes one pass in all, and gets it to about 2%.
        """
        model, passes = self._post.model, self._pooling(self._head(probe), seed, count)
        parts = [
            passes.pooled(model.likelihood.plain, [model.network(one, rows) for one in passes.sets])
            for rows in in_batches(x, probe.forward_size)
        ]
        mean, variance = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return self._post._shifted(mean, x), variance

    def degrees_of_freedom(self, probe: Probe) -> int:
        """Return how many squared contrasts of logits the default `pooled_moments` averages."""
        classes = self._post.model.likelihood.logits(probe.output).shape[-1]
        passes = self._pooling(self._head(probe), 0, None)
        return _HEAD_ROWS if isinstance(passes, Widened) else (len(passes.sets) - 1) * (classes - 1)

    def offsets(self, x: Inputs, probe: Probe, count: int) -> tuple[Tensor, Tensor]:
        """Do as the posterior's `offsets`, more roughly and several times faster."""
        post = self._post
        generator = seeds.generator(0, "draws", device=post.model.network.device)
        head = self._head(probe)
        passes = self._kept(
            ("offsets", head, count),
            lambda: self._along(post.covariance.sample(count, generator), head),
        )
        mean, changes = passes.split([post.model.network(weights, x) for weights in passes.sets])
        return post._shifted(mean, x) * post.logit_scale, changes * post.logit_scale

    def served(self, count: int | None, seed: int) -> Member:
        """Return the posterior as a part of `to_module`."""
        post, head, size = self._post, self._post.record.head, self._post.curvature.layout.size
        shift: Any = None if post.shift is None else self._along(post.shift[None], None)
        if post.predictive.is_pooled:
            return Pooled(post, self._pooling(head, seed, count), shift, post.predictive)
        is_exact = bool(head) and size <= _EXACT_SIZE and type(post.model.likelihood) is Gaussian
        if is_exact:
            flat = (post.covariance.root() * size**0.5).to(post.curvature.dtype)
        else:
            flat = torch.cat(list(post._offsets(count or (SERVED_HEADS if head else SERVED), seed)))
        return Linearized(post, self._along(flat, head), shift, is_exact)

    def _head(self, probe: Probe) -> str | None:
        return probe.head if self._post.model.only_head_is_random(probe) else None

    def _along(self, flat: Tensor, head: str | None) -> Nudged | Widened:
        network, offsets = self._post.model.network, self._in_weights(flat)
        if head:
            return Widened.along(network, head, offsets)
        is_short = self._post.task == "regression" and network.precision < 1e-6
        return Nudged.along(network, offsets, is_short)

    def _in_weights(self, offsets: Tensor) -> Values:
        latents = Latents(self._post.model)
        pushed = latents.whitening.push(offsets) if latents.whitening else offsets
        return latents.blocks.unflatten(pushed)

    def _pooling(self, head: str | None, seed: int, count: int | None) -> Nudged | Widened:
        model, covariance = self._post.model, self._post.covariance

        def draw() -> Nudged | Widened:
            generator = seeds.generator(seed, "pooled", device=model.network.device)
            layer = model.network.template.get_submodule(head or "")
            if head and Widened.has_root(model.likelihood.plain, layer):
                flat = covariance.sample(-(-_HEAD_ROWS // layer.weight.shape[0]), generator)
                return Widened.by_root(model.network, head, self._in_weights(flat))
            usual = _ADAPTER_DIRECTIONS if model.network.has_adapters else _DIRECTIONS
            return self._along(covariance.sample(count or usual, generator), None)

        return self._kept((head, seed, count), draw)

    def _kept(self, key: Any, draw: Callable[[], Any]) -> Any:
        return self._post._kept((key, self._post.covariance), draw)
