"""The No-U-Turn sampler behind `fit`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.limits import check_memory
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.optimize import approach, default_lr
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.inference.sampling import Share, collect
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import Values
from pyrobnn.settings import check_count, check_fields

_APPROACH_STEPS = 300
_MEMORY_BUDGET_GB = 2.0  # more draws than this are kept on disk


@dataclass(frozen=True, kw_only=True)
class NUTS(Method):
    """Pyro's No-U-Turn sampler, on all rows at every step: the reference for small problems.

    Each chain first takes 300 Adam steps towards the posterior, unless it is warm-started.

    Attributes:
        num_samples: Draws kept per chain.
        num_chains: The number of chains.
        warmup_steps: Draws discarded per chain, while the step size and a diagonal mass adapt.
        max_tree_depth: A draw takes at most 2 to this power gradient steps. Networks reach any
            limit, so this sets the cost; Pyro's own default is 10.
    """

    num_samples: int = 200
    num_chains: int = 2
    warmup_steps: int = 150
    max_tree_depth: int = 7
    name = "nuts"

    def __post_init__(self) -> None:
        check_fields(self, check_count, "num_samples", "num_chains", "max_tree_depth")
        check_fields(self, check_count, "warmup_steps", minimum=0)

    def run(self, problem: Problem) -> Posterior:
        size, network = problem.target().layout.size, problem.model.network
        # Every row's activations and their gradients, and a few states for each level of the tree.
        numbers = 3 * len(problem.rows) * problem.probe.activations + 8 * self.max_tree_depth * size
        check_memory(
            numbers * network.dtype.itemsize * min(problem.workers, self.num_chains),
            network.device,
            f"NUTS, which takes all {len(problem.rows):,} rows at once through the network,",
            "Use SGHMC(), which takes minibatches.",
        )
        return super().run(problem)

    def _infer(self, problem: Problem) -> Posterior:
        # Fixed tensors, since the density must not change between steps.
        problem = replace(problem, rows=problem.model.rows(problem.rows.tensors()))
        parts = [(range(at, at + 1), range(self.num_samples)) for at in range(self.num_chains)]
        sample = collect(problem, partial(self._chain, problem), parts, _MEMORY_BUDGET_GB)
        posterior, stats = sample.posterior(problem.model, problem), sample.stats

        warnings = list(sample.warnings)
        if (share := float(stats["diverging"].double().mean())) > 0.01:
            warnings.append(
                f"{share:.0%} of the trajectories diverged, so the draws may be biased. Raise "
                f"warmup_steps, or use a smooth activation such as tanh."
            )
        if stats["lp"].shape[1] > 5 and (stats["lp"].std(1) == 0).any():
            warnings.append("A chain did not move. Raise warmup_steps, and check the data's scale.")
        posterior.record = self._record(
            learned={"step_size": stats["step_size"][:, -1].tolist()},
            gradient_steps=sum(sample.outcomes),
            notes=sample.notes,
            warnings=tuple(warnings),
        )
        return posterior

    def _chain(self, problem: Problem, share: Share) -> int:
        """Run one chain; return its gradient steps."""
        index, target = share.chains.start, problem.target()
        with (
            seeds.seeded(problem.seed, "chain", index),
            progress_bar(share.label, self.warmup_steps + self.num_samples) as advance,
        ):
            position = target.initial(problem.start(index), problem.pass_size())
            chain = _Chain(target, position, self.max_tree_depth)
            # Pyro keeps its adaptation to itself, so the whole warm-up counts as one round.
            rounds = share.resume({"chain": chain}, warmup=1)
            if rounds.start < 0:
                if not problem.pretrained and problem.init is None:
                    chain.approach()
                chain.warm_up(self.warmup_steps, advance)
                share.reached(-1)
            for draw in range(max(rounds.start, 0), rounds.stop):
                stats = chain.advance()
                if not stats["lp"].isfinite():
                    raise DivergenceError(
                        f"NUTS chain {index} left the finite numbers; check the data's scale."
                    )
                share.add(problem.model.stored(target.constrain(chain.position[None])), stats)
                share.reached(draw)
                advance(1)
        return chain.steps


class _Chain:
    """Pyro's kernel on a target's flat vector: one that adapts, and then one that does not."""

    resumable = ("position", "steps", "_step_size", "_inverse_mass")

    def __init__(self, target: DirectTarget, position: Tensor, max_tree_depth: int) -> None:
        self._target, self._depth, self._buffer = target, max_tree_depth, position.clone()
        self._gradients = target.gradients(self._buffer[None], None, [torch.Generator()])
        self.position, self.steps = position, 0
        self._step_size, self._inverse_mass = 1.0, torch.ones_like(position)
        self._settled: Any = None

    def approach(self) -> None:
        start, lr = (self._target, self.position), default_lr(len(self.position))
        self.steps += approach(*start, None, torch.Generator(), steps=_APPROACH_STEPS, lr=lr)

    @torch.enable_grad()
    def warm_up(self, draws: int, advance: Callable[[int], None]) -> None:
        kernel = self._kernel(draws)
        for _ in range(draws):
            self.position = kernel.sample({"z": self.position})["z"].detach()
            advance(1)
        self._step_size = float(kernel.step_size)
        self._inverse_mass = kernel.inverse_mass_matrix[("z",)]

    @torch.enable_grad()
    def advance(self) -> Values:
        """Take one draw; return its statistics, each of shape (1,)."""
        before = self.steps
        if self._settled is None:
            fixed = {"adapt_step_size": False, "adapt_mass_matrix": False}
            self._settled = self._kernel(0, step_size=self._step_size, **fixed)
            self._settled.mass_matrix_adapter.inverse_mass_matrix = {("z",): self._inverse_mass}
            self.steps = before  # so that the count does not depend on where a run was resumed
        divergences = len(self._settled._divergences)
        self.position = self._settled.sample({"z": self.position})["z"].detach()
        potential = self._evaluate(self.position)[0]
        return {
            "lp": -potential[None].cpu(),
            "diverging": torch.tensor([len(self._settled._divergences) > divergences]),
            "n_steps": torch.tensor([self.steps - before]),
            "step_size": torch.tensor([self._step_size]),
        }

    def _kernel(self, warmup_steps: int, **options: Any) -> Any:
        kernel = pyro.infer.NUTS(
            potential_fn=self._potential, max_tree_depth=self._depth, **options
        )
        kernel.initial_params = {"z": self.position}
        kernel.setup(warmup_steps)
        return kernel

    def _potential(self, params: Values) -> Tensor:
        self.steps += 1
        return _Known.apply(params["z"], *self._evaluate(params["z"]))

    @torch.no_grad()
    def _evaluate(self, position: Tensor) -> tuple[Tensor, Tensor]:
        self._buffer.copy_(position)
        gradient = self._gradients()[0].clone()
        return self._gradients.potential().reshape(()), gradient


class _Known(torch.autograd.Function):
    """Hands Pyro a value and a gradient that the target's hot loop has computed."""

    @staticmethod
    def forward(context: Any, position: Tensor, value: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return value.clone()

    @staticmethod
    def backward(context: Any, slope: Tensor) -> tuple[Tensor, None, None]:
        return slope * context.gradient, None, None
