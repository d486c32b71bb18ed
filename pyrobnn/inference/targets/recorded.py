"""The target of a `PyroModel`, whose gradient is recorded once and replayed without Pyro."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor
from torch.distributions import Transform

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.data.rows.rows import Batch
from pyrobnn.inference.targets.base import weight_slices
from pyrobnn.inference.targets.direct import DirectTarget
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.pyro_model.program import LATENTS
from pyrobnn.models.pyro_model.tracing import Trace
from pyrobnn.network.derivatives import FAILURES
from pyrobnn.private_torch import record_operations, tree_leaves, tree_structure, tree_unflatten

Evaluate: TypeAlias = Callable[..., Tensor]
_TRIALS = 2


class RecordedTarget(DirectTarget):
    """The density of a Pyro model's trace, over its flat vectors."""

    model: PyroModel

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._recordings: dict[tuple[int, int], tuple[Evaluate, Evaluate]] = {}

    @property
    def hidden_units(self) -> list[slice]:
        program = self.model.program
        roles = {name: variable.role for name, variable in program.variables.items()}
        return weight_slices(program.layouts[LATENTS], roles)

    def has_role(self, role: str) -> Tensor:
        marks = self.model.program.entries(role)
        return torch.cat([marks, marks.new_zeros(self.layout.size - len(marks))])

    def free_sites(self, position: Tensor) -> dict[str, Tensor]:
        free = self.model.conditioned.free(self.layout.unflatten(position))
        return {name: free[name] for name in self.model.program.layouts[LATENTS].shapes}

    def position_of(self, values: Mapping[str, Tensor]) -> Tensor:
        module, program = self.model.conditioned, self.model.program
        held = module.free({})

        def choose(site: Any, transform: Transform) -> Tensor:
            name = site["name"]
            return held[name] if site["type"] == "param" else transform.inv(values[name])

        trace = Trace(choose, dict(program.networks), program.observed)
        trace.run(program.function, program.example, None)
        return module.latents({name: free for name, (free, _) in trace.free.items()})

    def potential(self, position: Tensor, batch: Batch) -> Tensor:
        prior, likelihood = self.log_densities(position, *batch)
        return -prior - likelihood

    def log_densities(self, position: Tensor, x: Inputs, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log prior, and the batch's log likelihood scaled up to all rows."""
        free = self.model.conditioned.free(self.layout.unflatten(position))
        prior, likelihood = self.model.program.log_densities(free, x, y)
        return prior, likelihood * (self.num_data / len(y))

    def gradients(
        self,
        position: Tensor,
        batch_size: int | None,
        generators: Sequence[torch.Generator],
        *,
        quadratic: bool = True,
        out: Tensor | None = None,
    ) -> Any:
        size = min(batch_size or len(self.rows), len(self.rows))
        if (key := (len(position), size)) not in self._recordings:
            self._recordings[key] = self._record(position, size)
        batches = None if size == len(self.rows) else self.rows.shuffled_together(size, generators)
        out = torch.zeros_like(position) if out is None else out
        return _Gradients(self, *self._recordings[key], position, batches, out)

    def _record(self, position: Tensor, size: int) -> tuple[Evaluate, Evaluate]:
        """Return functions of (positions, the prior's weight, *batches): gradients, and potentials.

        They replay torch's operations if those give what the model does, at other values too.
        """
        x, y = self.rows.tensors()
        is_whole, structure = size == len(self.rows), tree_structure((x, y))

        def potential(position: Tensor, weight: Tensor, *batch: Tensor) -> Tensor:
            rows = tree_unflatten(list(batch), structure) if batch else (x, y)
            prior, likelihood = self.log_densities(position, *rows)
            return -weight * prior - likelihood.double()

        def in_turn(positions: Tensor, weight: Tensor, *batch: Tensor) -> tuple[Tensor, ...]:
            leaf = positions.detach().clone().requires_grad_()
            with torch.enable_grad():
                each = zip(leaf, *batch, strict=True)
                values = torch.stack([potential(one, weight, *rows) for one, *rows in each])
                return torch.autograd.grad(values.sum(), leaf)[0], values.detach()

        def together(positions: Tensor, weight: Tensor, *batch: Tensor) -> tuple[Tensor, ...]:
            both = torch.func.grad_and_value(potential)
            return torch.vmap(both, (0, None, *[0] * len(batch)))(positions, weight, *batch)

        generator = seeds.generator(0, "recording", device=position.device)
        batches = self.rows.shuffled_together(
            size, [seeds.generator(0, at) for at in range(len(position))]
        )
        trials = [
            (
                position + 0.01 * turn * torch.empty_like(position).normal_(generator=generator),
                position.new_full((), 1 / (1 + turn)),
                *([] if is_whole else tree_leaves(next(batches))),
            )
            for turn in range(1 + _TRIALS)
        ]
        with contextlib.suppress(*FAILURES, NotImplementedError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            replays = record_operations(together, trials[0])
            pairs = (
                (replay(*one), exact)
                for one in trials[1:]
                for replay, exact in zip(replays, in_turn(*one), strict=True)
            )
            if all((got - exact).norm() <= 1e-3 * exact.norm() for got, exact in pairs):
                return replays[0], replays[1]
        return (lambda *arguments: in_turn(*arguments)[0]), (
            lambda *arguments: in_turn(*arguments)[1]
        )


class _Gradients:
    """Does for a `RecordedTarget` what `DirectGradients` does for a `BNN`."""

    resumable = ("_batches",)

    def __init__(
        self,
        target: RecordedTarget,
        gradient: Evaluate,
        potential: Evaluate,
        position: Tensor,
        batches: Iterator[Batch] | None,
        out: Tensor,
    ) -> None:
        self._target, self._gradient, self._potential = target, gradient, potential
        self._position, self._batches, self._buffer = position, batches, out
        self._held: Tensor | None = None
        self.prior_weight = 1.0

    def hold_scales(self) -> Self:
        self._held = self._target.has_role("scale").to(self._position.device)
        return self

    def __call__(self) -> Tensor:
        batch = () if self._batches is None else tree_leaves(next(self._batches))
        self._last = self._position.clone(), self._position.new_full((), self.prior_weight), *batch
        self._buffer.copy_(self._gradient(*self._last))
        return self._buffer if self._held is None else self._buffer.masked_fill_(self._held, 0)

    def of_one(self, step: int) -> Tensor:
        return self()[0]

    def potential(self, dtype: torch.dtype | None = None) -> Tensor:
        return self._potential(*self._last).to(dtype or self._position.dtype)
