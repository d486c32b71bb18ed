"""The No-U-Turn sampler behind `fit`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyro
import torch
from torch import Tensor

from pyrobnn.errors import DivergenceError
from pyrobnn.inference.chains.driver import Sampling, run_chains
from pyrobnn.inference.chains.remedies import chain_remedy
from pyrobnn.inference.mcmc.approach import BACKED_OFF, approach
from pyrobnn.inference.method import Fault, Method
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training.rules import default_lr
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Posterior
from pyrobnn.settings import Count, Whole

_APPROACH_STEPS = 300
_BACK_OFF = 0.7  # of the step, after each trajectory that diverges


@dataclass(frozen=True, kw_only=True)
class NUTS(Method):
    """Pyro's No-U-Turn sampler, on all rows at every step: the reference for small problems.

    Each chain first takes 300 Adam steps towards the posterior, unless it is warm-started. After
    the warm-up, each trajectory that diverges shortens the chain's step by 30%.

    Attributes:
        num_samples: Draws kept per chain.
        num_chains: The number of chains.
        warmup_steps: Draws discarded per chain, while the step size and a diagonal mass adapt.
        max_tree_depth: A draw takes at most 2 to this power gradient steps. Networks reach any
            limit, so this sets the cost; Pyro's own default is 10.
    """

    num_samples: Count = 200
    num_chains: Count = 2
    warmup_steps: Whole = 150
    max_tree_depth: Count = 7

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        return chain_remedy(fault, settings)

    def check_problem(self, problem: Problem) -> None:
        states = 8 * self.max_tree_depth * problem.target().layout.size  # a few for each level
        problem.check_full_batch("NUTS", states, min(problem.workers, self.num_chains))

    def infer(self, problem: Problem) -> Posterior:
        problem = problem.in_memory()
        parts = [(range(at, at + 1), range(self.num_samples)) for at in range(self.num_chains)]
        # Pyro keeps its adaptation to itself, so a chain can be saved only once that is over.
        sampling = Sampling(partial(_Chain, self, problem), parts, self.warmup_steps + 1, 1)
        sample = run_chains(problem, sampling)
        posterior, stats = sample.posterior(problem.model, problem), sample.stats

        warnings, notes = list(sample.warnings), list(sample.notes)
        notes += [BACKED_OFF] * any(again for _, again in sample.outcomes)
        if diverged := int(stats["diverging"].sum()):
            notes.append(
                f"{diverged} of {stats['diverging'].numel()} trajectories diverged after the "
                f"warm-up, and each shortened its chain's step."
            )
        if stats["lp"].shape[1] > 5 and (stats["lp"].std(1) == 0).any():
            warnings.append("A chain did not move. Raise warmup_steps.")
        posterior.record = self.record(
            learned={"step_size": stats["step_size"][:, -1].tolist()},
            gradient_steps=sum(steps for steps, _ in sample.outcomes),
            notes=tuple(notes),
            warnings=tuple(warnings),
        )
        return posterior


class _Chain:
    """Pyro's kernel on a target's flat vector: one that adapts, and then one that does not."""

    resumable = ("position", "steps", "_step_size", "_inverse_mass")

    def __init__(self, method: NUTS, problem: Problem, numbers: range) -> None:
        self._method, self._problem, self._target = method, problem, problem.target()
        self.position = self._target.initial(problem.start(numbers.start), problem.pass_size())
        self.steps, self._buffer, self._backed_off = 0, self.position.clone(), torch.tensor(False)
        self._gradients = self._target.gradients(self._buffer[None], None, [torch.Generator()])
        self._step_size, self._inverse_mass = 1.0, torch.ones_like(self.position)
        self._adapting: Any = None
        self._settled: Any = None

    @property
    def state(self) -> Mapping[str, Any]:
        return {"chain": self, "again": self._backed_off}

    def advance(self, draw: int) -> tuple[Values, Values]:
        if draw < 0:
            self._warm_up(is_over=draw == -1)
            return {}, {}
        stats = self._draw()
        if not stats["lp"].isfinite():
            raise DivergenceError(
                "The log posterior is not finite where a NUTS chain starts. Look for an "
                "exponential that overflows, or a logarithm that meets zero."
            )
        return self._problem.model.stored(self._target.constrain(self.position[None])), stats

    def outcome(self) -> tuple[int, bool]:
        """Return the gradient steps, and whether the approach backed off."""
        return self.steps, bool(self._backed_off)

    def _warm_up(self, is_over: bool) -> None:
        if self._adapting is None and not self._problem.pretrained and self._problem.init is None:
            start, lr = (self._target, self.position), default_lr(len(self.position))
            self._backed_off.fill_(approach(*start, None, 0, steps=_APPROACH_STEPS, lr=lr))
            self.steps += _APPROACH_STEPS
        with torch.enable_grad():
            kernel = self._adapting = self._adapting or self._kernel(self._method.warmup_steps)
            if not is_over:
                self.position = kernel.sample({"z": self.position})["z"].detach()
        self._step_size = float(kernel.step_size)
        self._inverse_mass = kernel.inverse_mass_matrix[("z",)]

    @torch.enable_grad()
    def _draw(self) -> Values:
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
        diverged = len(self._settled._divergences) > divergences
        stats = {
            "lp": -potential[None].cpu(),
            "diverging": torch.tensor([diverged]),
            "n_steps": torch.tensor([self.steps - before]),
            "step_size": torch.tensor([self._step_size]),
        }
        if diverged:  # the chain has reached a stiffer region than the warm-up saw
            self._step_size, self._settled = _BACK_OFF * self._step_size, None
        return stats

    def _kernel(self, warmup_steps: int, **options: Any) -> Any:
        kernel = pyro.infer.NUTS(
            potential_fn=self._potential, max_tree_depth=self._method.max_tree_depth, **options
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
