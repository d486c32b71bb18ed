"""The target of any Pyro model, found by tracing it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.targets.base import Gradients, Target
from pyrobnn.network import Layout


class TracedTarget(Target):
    """The target of `model(*args, **kwargs)`. Minibatches come from its own subsampled plates.

    Attributes:
        initial: The position that `init_strategy` chose.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        init_strategy: Callable[..., Any] | None = None,
    ) -> None:
        self._model, self._args, self._kwargs = model, args, kwargs
        with poutine.block():
            started = InitMessenger(init_strategy or init_to_median)(model)
            trace = poutine.trace(started).get_trace(*args, **kwargs)
        self.transforms, values = {}, {}
        for name, site in trace.iter_stochastic_nodes():
            if site_is_subsample(site):
                continue
            if site["fn"].support.is_discrete:
                raise IncompatibleError(
                    f"The site {name!r} is discrete and not observed, so it has no gradient. If it "
                    f"holds the targets, pass them in."
                )
            if _is_subsampled(site):
                raise IncompatibleError(
                    f"The latent site {name!r} lies in a subsampled plate. Only observations may; "
                    f"drop the subsampling or move the site out."
                )
            self.transforms[name] = biject_to(site["fn"].support)
            values[name] = site["value"].detach()
        if not values:
            raise IncompatibleError("The model has no latent sites.")
        self.layout = Layout({n: self.transforms[n].inv(v).shape for n, v in values.items()})
        self.roles = {name: trace.nodes[name]["infer"].get("role", "weight") for name in values}
        self.initial = self.unconstrain(values)

    def trace(self, position: Tensor) -> tuple[poutine.Trace, Tensor]:
        """Run the model at one position; return its trace and log |det T'(z)|."""
        free, values = self.layout.unflatten(position), self.constrain(position)
        with poutine.block():
            conditioned = poutine.condition(self._model, data=values)
            trace = poutine.trace(conditioned).get_trace(*self._args, **self._kwargs)
        jacobians = [
            move.log_abs_det_jacobian(free[name], values[name]).sum()
            for name, move in self.transforms.items()
        ]
        return trace, torch.stack(jacobians).sum()

    def observed(self, trace: poutine.Trace) -> Iterator[Any]:
        """Yield the sites of a trace that hold data, for a curvature, which needs all rows."""
        for name, site in trace.nodes.items():
            if site["type"] != "sample" or site_is_subsample(site):
                continue
            if not site["infer"].get("_deterministic") and name not in self.layout.shapes:
                if _is_subsampled(site):
                    raise IncompatibleError(
                        f"The site {name!r} is subsampled, but its curvature needs all its rows."
                    )
                yield site

    def batches(self, size: int | None, generator: torch.Generator) -> Iterator[None]:
        if size is not None:
            raise IncompatibleError(
                "batch_size needs a BNN, whose arguments are known. In a hand-written model, use "
                "pyro.plate(..., subsample_size=...) instead."
            )
        return itertools.repeat(None)

    def potential(self, position: Tensor, batch: None = None) -> Tensor:
        trace, jacobian = self.trace(position)
        return -(trace.log_prob_sum() + jacobian)

    def gradients(
        self, position: Tensor, batch_size: int | None, generators: Sequence[torch.Generator]
    ) -> Gradients:
        self.batches(batch_size, generators[0])
        return _Gradients(self, position)


class _Gradients:
    def __init__(self, target: TracedTarget, position: Tensor) -> None:
        self._target, self._position = target, position
        self._potential = position.new_zeros(len(position))

    def __call__(self) -> Tensor:
        leaf = self._position.detach().requires_grad_()
        with torch.enable_grad():
            potential = torch.stack([self._target.potential(chain) for chain in leaf])
            (gradient,) = torch.autograd.grad(potential.sum(), leaf)
        self._potential = potential.detach()
        return gradient

    def potential(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._potential.to(dtype or self._potential.dtype)


def _is_subsampled(site: Any) -> bool:
    return any(frame.full_size not in (None, frame.size) for frame in site["cond_indep_stack"])
