"""The No-U-Turn sampler behind `fit`."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyro
import torch

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.optimize import adam, default_lr
from pyrobnn.inference.parallel import run_jobs
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.posterior import DrawsPosterior, Posterior
from pyrobnn.posterior.base import Values
from pyrobnn.settings import check_count, check_fields

_APPROACH_STEPS = 300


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

    def _infer(self, problem: Problem) -> Posterior:
        rows = problem.model.rows(
            problem.rows.tensors()
        )  # the density must not change between steps
        label = problem.label if problem.workers == 1 else None
        problem = replace(problem, rows=rows, label=label)
        jobs = [partial(self._chain, problem, index) for index in range(self.num_chains)]
        chains, chain_stats, steps = zip(*run_jobs(jobs, problem.workers), strict=True)
        draws = {name: torch.stack([chain[name] for chain in chains]) for name in chains[0]}
        stats = {
            name: torch.stack([chain[name] for chain in chain_stats]) for name in chain_stats[0]
        }
        posterior = DrawsPosterior(problem.model, problem.target_shape, draws)
        posterior.has_chains, posterior.sample_stats = True, stats

        warnings = []
        if (share := float(stats["diverging"].double().mean())) > 0.01:
            warnings.append(
                f"{share:.0%} of the trajectories diverged, so the draws may be biased. Raise "
                f"warmup_steps, or use a smooth activation such as tanh."
            )
        if self.num_samples > 5 and (stats["lp"].std(1) == 0).any():
            warnings.append("A chain did not move. Raise warmup_steps, and check the data's scale.")
        posterior.record = self._record(
            learned={"step_size": stats["step_size"][:, -1].tolist()},
            gradient_steps=sum(steps),
            warnings=tuple(warnings),
        )
        return posterior

    def _chain(self, problem: Problem, index: int) -> tuple[Values, Values, int]:
        target, batch, steps = problem.target(), problem.rows.tensors(), 0
        position = target.initial(problem.start(index), problem.pass_size())
        if not problem.pretrained and problem.init is None:
            gradients = target.gradients(position[None], None, [torch.Generator()]).hold_scales()
            steps = adam(
                position,
                lambda _: gradients()[0],
                steps=_APPROACH_STEPS,
                lr=default_lr(len(position)),
            )
        counts, step_sizes = [steps], []

        def potential(params: Values) -> torch.Tensor:
            nonlocal steps
            steps += 1
            return target.potential(params["z"], batch)

        kernel = pyro.infer.NUTS(potential_fn=potential, max_tree_depth=self.max_tree_depth)
        label = problem.label and f"{problem.label}, chain {index + 1}"
        with (
            seeds.seeded(problem.seed, "chain", index),
            progress_bar(label, self.warmup_steps + self.num_samples) as advance,
            torch.enable_grad(),
        ):

            def hook(*_: Any) -> None:
                counts.append(steps)
                step_sizes.append(float(kernel.step_size))
                advance(1)

            mcmc = pyro.infer.MCMC(
                kernel,
                self.num_samples,
                self.warmup_steps,
                initial_params={"z": position},
                hook_fn=hook,
                disable_progbar=True,
            )
            mcmc.run()
        draws = mcmc.get_samples()["z"].detach()
        with torch.no_grad():
            log_density = -torch.stack([target.potential(draw, batch) for draw in draws]).cpu()
        if not log_density.isfinite().all():
            raise DivergenceError(
                f"NUTS chain {index} left the finite numbers; check the data's scale."
            )
        diverging = torch.zeros(self.num_samples, dtype=torch.bool)
        diverging[mcmc._diagnostics[0]["divergences"]] = True
        stats = {
            "lp": log_density,
            "diverging": diverging,
            "n_steps": torch.tensor(counts).diff()[self.warmup_steps :],
            "step_size": torch.tensor(step_sizes[self.warmup_steps :]),
        }
        return problem.model.stored(target.constrain(draws)), stats, steps
