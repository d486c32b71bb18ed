"""Laplace diffusion behind `fit`."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pyrobnn.curvature.memory import slices
from pyrobnn.inference.diffusion.network import NetworkGeometry
from pyrobnn.inference.diffusion.plan import SOLVERS, Plan, make_plan
from pyrobnn.inference.diffusion.walk import WALKS, drift_limit, kernel_share, linear_drift
from pyrobnn.inference.kernels.diffusion import LaplaceDiffusionKernel
from pyrobnn.inference.laplace.structure import check_gaussian_priors
from pyrobnn.inference.methods.around_mode import AroundMode
from pyrobnn.inference.methods.laplace import Laplace
from pyrobnn.inference.methods.map import MAP
from pyrobnn.inference.parallel import processes
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.inference.sampling import Share, collect
from pyrobnn.models import BNN
from pyrobnn.posterior import GaussianPosterior, Posterior, Record
from pyrobnn.posterior.base import Values
from pyrobnn.settings import check_choice, check_count, check_fields, check_positive


@dataclass(frozen=True, kw_only=True)
class LaplaceDiffusion(AroundMode):
    """Real networks from independent random walks around the mode (Roy et al., 2024).

    Each step finds eigenpairs (U, λ) of the generalised Gauss-Newton matrix G where the walk now
    is, in units of the prior's scale, and adds N(0, Uᵀ (λ + 1)⁻¹ U / num_steps). The mode and the
    noise are those of `training`. Prior scales that the model leaves out are then tuned by Laplace.

    Attributes:
        rank: The most eigenpairs that a step uses. Left out, it is as many as the solver finds,
            lowered for the image walk until trial samples fit the training rows.
        num_steps: Steps in a walk; more refine it, and do not lengthen it. Left out, 4 to 16.
        num_samples: Walks. Left out, 10 to 50, by the cost of a step.
        walk: "image" moves within the eigenpairs, "kernel" outside them with the prior's variance,
            and "full" does both. Only "image" keeps a network fitting.
        solver: "sketch" estimates G from max(`rank`, 1000) rows of its root, and is exact if there
            are no more. "lanczos" multiplies by G over all rows, about 5 × `rank` times a step.
            "auto" takes "lanczos" where the sketch would drop rows and save little.
        memory_budget_gb: For the solver, in each worker. Sizes that are left out shrink to fit it,
            and sizes that are given are refused before any training.
        training: How the mode is found.
    """

    rank: int | None = None
    num_steps: int | None = None
    num_samples: int | None = None
    walk: str = "image"
    solver: str = "auto"
    memory_budget_gb: float = 2.0
    training: MAP = field(default_factory=MAP)
    name = "diffusion"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, check_count, "rank", "num_steps", "num_samples")
        check_fields(self, check_choice, "walk", choices=WALKS)
        check_fields(self, check_choice, "solver", choices=SOLVERS)
        check_fields(self, check_positive, "memory_budget_gb")

    def check(self, model: BNN) -> None:
        super().check(model)
        check_gaussian_priors(model)

    def run(self, problem: Problem) -> Posterior:
        self._plan(problem)
        return super().run(problem)

    def _plan(self, problem: Problem) -> Plan:
        return make_plan(
            problem.model,
            problem.rows,
            problem.probe,
            rank=self.rank,
            solver=self.solver,
            memory_budget_gb=self.memory_budget_gb,
        )

    def _infer(self, problem: Problem) -> Posterior:
        plan = self._plan(problem)
        model, held, stage = self._mode(problem)
        count, steps = self.num_samples or plan.num_samples, self.num_steps or plan.num_steps
        kernel = LaplaceDiffusionKernel(model, rank=self.rank, walk=self.walk)
        geometry = NetworkGeometry(model, problem.rows, held, plan)
        kernel.start(geometry, problem.seed, max_rank=plan.rank, num_steps=steps)

        groups = slices(count, 1, -(-count // processes(problem.workers)))
        parts = [(range(1), range(group.start, group.stop)) for group in groups]
        sample = collect(problem, partial(_walks, kernel), parts, self.memory_budget_gb)
        posterior = sample.posterior(model, problem, markov=False)
        settled = replace(
            self, rank=kernel.kept_rank, num_steps=steps, num_samples=count, solver=plan.solver
        )
        spectrum, rows = kernel.spectrum.values, len(problem.rows)
        curved = 0 if self.walk == "kernel" else kernel.kept_rank
        learned: dict[str, Any] = {
            "spectrum": [float(f"{value:.4g}") for value in spectrum.tolist()],
            "kernel_share": kernel_share(spectrum, len(geometry.origin)),
            "linear_drift": linear_drift(spectrum[:curved], rows),
            "drift_limit": drift_limit(spectrum, rows),
        }
        drift = float(sample.stats["drift"].mean())
        posterior.record = settled._record(
            learned=stage.learned | learned,
            gradient_steps=stage.gradient_steps,
            notes=(*stage.notes, *self._notes(plan, kernel.kept_rank, len(spectrum))),
            warnings=(*stage.warnings, *sample.warnings, *self._warnings(drift, learned)),
        )
        return posterior

    def _mode(self, problem: Problem) -> tuple[BNN, Values, Record]:
        """Return the model at the mode with its priors settled, its noise, and how they arose.

        The evidence's noise suits a linearised prediction, whose variance along G's kernel makes
        up for a noise that is too small. Walks lack that variance, so they take the noise of
        `MAP`, which comes from held-out rows where the network overfits.
        """
        model, record = problem.model, Record(method="map")
        notes: list[str] = []
        own = [site.name for site in model.likelihood.sites(problem.probe.output)]
        held: Values = {}
        if not problem.pretrained or (own and problem.valid is not None):
            mode = self.training.run(problem)
            model, record = model.with_weights(mode.start(0)), mode.record
            held = {name: mode.sample(1)[name][0] for name in own}
            notes += record.notes
        if (own and not held) or model.open_blocks():
            at_mode = model.replace(likelihood=model.likelihood.holding(held))
            trained = replace(problem, model=at_mode, pretrained=True, points_trained=True)
            tuned = Laplace().run(replace(trained, init=None, valid=None))
            assert isinstance(tuned, GaussianPosterior)
            model, held = tuned.model.replace(likelihood=model.likelihood), tuned.values | held
            record = replace(record, learned=tuned.record.learned | record.learned)
            notes.append("What the model left open was tuned by the Laplace evidence.")
        return model, held, replace(record, notes=tuple(notes))

    def _notes(self, plan: Plan, rank: int, found: int) -> list[str]:
        notes = ["The eigenpairs come from Lanczos over all rows."]
        if plan.solver == "sketch":
            whole = plan.sketch_size == plan.total_size and not plan.mc_samples
            part = f"a sketch of {plan.sketch_size:,} of the {plan.total_size:,} rows"
            notes = [f"The eigenpairs come from {'all rows' if whole else part} of the GGN's root."]
        if self.rank is None and rank < found:
            notes.append(f"{rank:,} of {found:,} were kept; with more, trial samples underfitted.")
        return notes

    def _warnings(self, drift: float, learned: dict[str, Any]) -> list[str]:
        if not learned["spectrum"]:
            return [
                "The curvature is zero at the mode, so the data played no part in the walks. "
                "Look for dead units or saturated outputs."
            ]
        if drift <= learned["drift_limit"]:
            return []
        remedy = "Lower rank, or narrow the prior."
        if self.walk != "image" or self.rank is not None:
            remedy = "Use walk='image' and leave rank out, which keeps samples fitting."
        return [
            f"The samples underfit: their training predictions lie {drift:.3g} nats a row from the "
            f"mode's, and up to {learned['drift_limit']:.2g} would count as fitting. {remedy}"
        ]


def _walks(kernel: LaplaceDiffusionKernel, share: Share) -> None:
    """Take some walks, as the draws of one chain."""
    with progress_bar(share.label and f"{share.label}, walks", len(share.draws)) as advance:
        for at in share.resume({}):
            found = kernel.draw(share.draws[at])
            share.add(*({name: value[None] for name, value in part.items()} for part in found))
            share.reached(at)
            advance(1)
