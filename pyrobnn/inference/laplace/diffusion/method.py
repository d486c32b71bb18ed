"""Laplace diffusion behind `fit`."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.curvature.memory import slices
from pyrobnn.inference.calibration.matching import matched_to_mode
from pyrobnn.inference.chains.driver import Sampling, run_chains
from pyrobnn.inference.laplace.diffusion.excursion import ALLOWED_DRIFT, Excursion
from pyrobnn.inference.laplace.diffusion.kernel import LaplaceDiffusionKernel
from pyrobnn.inference.laplace.diffusion.network import NetworkGeometry
from pyrobnn.inference.laplace.diffusion.plan import Plan, Solver, make_plan
from pyrobnn.inference.laplace.diffusion.walk import (
    SLACK,
    Walk,
    drift_limit,
    kernel_share,
    linear_drift,
)
from pyrobnn.inference.laplace.method import Laplace
from pyrobnn.inference.laplace.structure import Structure, check_gaussian_priors, enough_columns
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.workers import processes
from pyrobnn.inference.training.map import MAP
from pyrobnn.inference.training.stages import AroundMode, run
from pyrobnn.models import BNN, Gaussian
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.models.sites import Values
from pyrobnn.posterior import GaussianPosterior, Posterior, Record
from pyrobnn.settings import Count, NonNegative, Positive

_NEW_ROWS, _CURVATURE_ROWS = 500, 4000


@dataclass(frozen=True, kw_only=True)
class LaplaceDiffusion(AroundMode):
    """Real networks from independent random walks around the mode (Roy et al., 2024).

    Each step finds eigenpairs (U, λ) of the generalised Gauss-Newton matrix G where the walk now
    is, in units of the prior's scale, and adds N(0, Uᵀ (λ + 1)⁻¹ U / num_steps). The mode and the
    noise are those of `training`. Prior scales that the model leaves out are then tuned by Laplace.
    By default each walk ends with a move outside those eigenpairs, after which a few Adam steps
    restore its predictions on the training rows.

    Attributes:
        rank: The most eigenpairs that a step uses. Left out, it is as many as the solver finds,
            lowered for the image walk until trial samples fit the training rows. A walk that
            still underfits is then taken again with fewer.
        num_steps: Steps in a walk; more refine it, and do not lengthen it. Left out, 1 to 16.
        num_samples: Walks. Left out, 10 to 50, by the cost of a step.
        walk: "image" moves within the eigenpairs, "kernel" outside them with the prior's variance,
            and "full" does both. Only "image" keeps a network fitting.
        kernel_length: How far that last move goes, in units of the prior's scale; 0 for none.
            Left out, it is as far as samples still fit, and 0 with a `rank` or another `walk`.
        solver: "sketch" estimates G from max(`rank`, 1000) rows of its root, and is exact if there
            are no more. "lanczos" multiplies by G over all rows, about 5 × `rank` times a step.
            "auto" takes "lanczos" where the sketch would drop rows and save little.
        memory_budget_gb: For the solver, in each worker. Sizes that are left out shrink to fit it,
            and sizes that are given are refused before any training.
        training: How the mode is found.
    """

    rank: Count | None = None
    num_steps: Count | None = None
    num_samples: Count | None = None
    walk: Walk = "image"
    kernel_length: NonNegative | None = None
    solver: Solver = "auto"
    memory_budget_gb: Positive = 2.0
    training: MAP = field(default_factory=MAP)
    name = "diffusion"

    def check(self, model: BNN) -> None:
        super().check(model)
        check_gaussian_priors(model)

    def check_problem(self, problem: Problem) -> None:
        self._plan(problem)

    def _plan(self, problem: Problem) -> Plan:
        return make_plan(
            problem.model,
            problem.rows,
            problem.probe,
            rank=self.rank,
            solver=self.solver,
            memory_budget_gb=self.memory_budget_gb,
        )

    def infer(self, problem: Problem) -> Posterior:
        plan = self._plan(problem)
        model, held, for_draws, stage = self._mode(problem)
        kernel = LaplaceDiffusionKernel(model, rank=self.rank, walk=self.walk)
        is_usual = kernel.keeps_fit and self.kernel_length is None and not problem.is_format1
        moves_on = is_usual or bool(self.kernel_length)
        count, steps = plan.sizes(moves_on)
        count, steps = self.num_samples or count, self.num_steps or steps
        geometry = NetworkGeometry(model, problem.rows, held, plan, for_draws=for_draws)
        # An excursion covers the pairs that are dropped, but a regression's is too short for that.
        slack = SLACK / 10 if moves_on and model.likelihood.task == "classification" else SLACK
        kernel.start(geometry, problem.seed, max_rank=plan.rank, num_steps=steps, slack=slack)
        length = self._extend(kernel, geometry, problem, model, held) if moves_on else 0.0

        groups = slices(count, 1, -(-count // processes(problem.workers)))
        parts = [(range(1), range(group.start, group.stop)) for group in groups]
        sampling = Sampling(lambda _: _Walks(kernel), parts, memory_budget_gb=self.memory_budget_gb)
        sample = run_chains(problem, sampling)
        posterior = sample.posterior(model, problem, markov=False)
        settled = replace(
            self,
            rank=kernel.kept_rank,
            num_steps=steps,
            num_samples=count,
            kernel_length=length,
            solver=plan.solver,
        )
        spectrum, rows = kernel.spectrum.values, len(problem.rows)
        curved = 0 if self.walk == "kernel" else kernel.kept_rank
        learned: dict[str, Any] = {
            "spectrum": [float(f"{value:.4g}") for value in spectrum.tolist()],
            "kernel_share": kernel_share(spectrum, len(geometry.origin)),
            "linear_drift": linear_drift(spectrum[:curved], rows),
            "drift_limit": drift_limit(spectrum, rows) + ALLOWED_DRIFT * bool(length),
        }
        drift = float(sample.stats["drift"].mean())
        notes = self._notes(plan, kernel.kept_rank, len(spectrum))
        if retaken := sum(sample.outcomes):
            notes.append(
                f"{retaken} of {count} walks underfitted, and were retaken with fewer pairs."
            )
        posterior.record = settled.record(
            learned=stage.learned | learned,
            gradient_steps=stage.gradient_steps,
            notes=(*stage.notes, *notes),
            warnings=(*stage.warnings, *sample.warnings, *self._warnings(drift, learned)),
        )
        # A noise from held-out rows already holds the error that the samples' spread stands for.
        has_noise = NOISE in held and (not problem.pretrained or problem.valid is not None)
        has_noise &= type(model.likelihood.plain) is Gaussian  # others' outputs are not all means
        is_ours = not problem.pretrained and problem.model.is_open_classifier()
        if is_usual and (has_noise or is_ours):
            return matched_to_mode(posterior, problem)
        return posterior

    def _extend(
        self,
        kernel: LaplaceDiffusionKernel,
        geometry: NetworkGeometry,
        problem: Problem,
        model: BNN,
        held: Values,
    ) -> float:
        """Give the kernel's walks an excursion, if there is room for one; return its length."""
        rank = min(kernel.kept_rank, len(kernel.spectrum.values))
        if rank in (0, len(geometry.origin)):
            return 0.0
        rows, outputs = problem.rows.sample(_CURVATURE_ROWS), problem.probe.output[0].numel()
        columns = enough_columns(len(rows))
        method = Laplace(
            structure=_structure(model),
            link="mc",
            likelihood_temperature=len(rows) / len(problem.rows),
            mc_samples=columns if columns < outputs else 0,
        )
        model = model.replace(likelihood=model.likelihood.holding(held))
        laplace = run(method, replace(_as_trained(problem, model), rows=rows))
        assert isinstance(laplace, GaussianPosterior)
        excursion = Excursion(geometry, laplace, kernel.spectrum, rank)
        with seeds.seeded(problem.seed, "length"):
            generator = seeds.generator(problem.seed, "length")
            length = self.kernel_length or excursion.longest(generator)
        kernel.extend(partial(excursion.take, length=length))
        return length

    def _mode(self, problem: Problem) -> tuple[BNN, Values, Values, Record]:
        """Return the model at the mode, the noise of its curvature and of its draws, and a record.

        The evidence's noise suits a linearised prediction, whose variance along G's kernel makes
        up for a noise that is too small. Walks lack that variance, so they take the noise of
        `MAP`, which comes from held-out rows where the network overfits. A pretrained network has
        seen every row, so there the missing variance is added to the evidence's noise.
        """
        model, record = problem.model, Record(method="map")
        notes: list[str] = []
        site_names = [site.name for site in model.likelihood.sites(problem.probe.output)]
        held: Values = {}
        wider: Values = {}
        if not problem.pretrained or (site_names and problem.valid is not None):
            mode = run(self.training, problem)
            model, record = model.with_weights(mode.start(0)), mode.record
            held = {name: mode.sample(1)[name][0] for name in site_names}
            notes += record.notes
        if (site_names and not held) or model.open_blocks():
            at_mode = model.replace(likelihood=model.likelihood.holding(held))
            trained = _as_trained(problem, at_mode)
            tuned = run(Laplace(structure=_structure(model)), trained)
            assert isinstance(tuned, GaussianPosterior)
            learned = tuned.record.learned | record.learned
            notes.append("Scales that you left out were tuned by the Laplace evidence.")
            if NOISE in site_names and not held and len(problem.rows) > 1:
                wider = {NOISE: _noise_for_new_rows(tuned, trained)}
                learned |= {NOISE: wider[NOISE].tolist()}
                notes.append("The noise includes the variance that walks lack on new rows.")
            model, held = tuned.model.replace(likelihood=model.likelihood), tuned.values | held
            record = replace(record, learned=learned)
        return model, held, held | wider, replace(record, notes=tuple(notes))

    def _notes(self, plan: Plan, rank: int, available: int) -> list[str]:
        notes = ["The eigenpairs come from Lanczos over all rows."]
        if plan.solver == "sketch":
            whole = plan.sketch_size == plan.total_size and not plan.mc_samples
            part = f"a sketch of {plan.sketch_size:,} of the {plan.total_size:,} rows"
            notes = [f"The eigenpairs come from {'all rows' if whole else part} of the GGN's root."]
        if self.rank is None and rank < available:
            notes.append(
                f"{rank:,} of {available:,} were kept; with more, trial samples underfitted."
            )
        return notes

    def _warnings(self, drift: float, learned: dict[str, Any]) -> list[str]:
        if not learned["spectrum"]:
            return [
                "The curvature is zero at the mode, so the data played no part in the walks. "
                "Look for dead units or saturated outputs."
            ]
        if drift <= learned["drift_limit"] or (self.walk == "image" and self.rank is None):
            return []
        remedy = "Use walk='image' and leave rank out, which keeps samples fitting."
        return [
            f"The samples underfit: their training predictions lie {drift:.3g} nats a row from the "
            f"mode's, and up to {learned['drift_limit']:.2g} would count as fitting. {remedy}"
        ]


def _structure(model: BNN) -> Structure:
    """Avoid a classifier's largest full matrices, which would be factorised dozens of times."""
    is_slow = 1000 < model.num_random <= 2000 and model.likelihood.task == "classification"
    return "kron" if is_slow and not all(b.last for b in model.random_blocks()) else "auto"


def _as_trained(problem: Problem, model: BNN) -> Problem:
    trained = replace(problem, model=model, pretrained=True, points_trained=True)
    return replace(trained, init=None, valid=None)


def _noise_for_new_rows(laplace: GaussianPosterior, problem: Problem) -> Tensor:
    """Return Laplace's noise, plus the variance that its prediction gains on a row it has not seen.

    That gain is the median over a fifth of the rows, which are left out of the curvature. It needs
    no targets, so it holds although the network has trained on them.
    """
    order = torch.randperm(len(problem.rows), generator=seeds.generator(problem.seed, "new rows"))
    count = min(max(len(order) // 5, 1), _NEW_ROWS)
    new, rest = (problem.rows.subset(part.sort().values) for part in (order[:count], order[count:]))
    model = laplace.model.replace(likelihood=laplace.model.likelihood.holding(laplace.values))
    without = run(
        Laplace(structure=laplace.record.settings["structure"]),
        replace(problem, model=model, rows=rest),
    )
    assert isinstance(without, GaussianPosterior)

    def variance(posterior: GaussianPosterior) -> Tensor:
        parts = [posterior.predict(x) for x, _ in new.batches(problem.pass_size())]
        columns = len(laplace.values[NOISE])
        return torch.cat([part.epistemic_std.reshape(-1, columns) for part in parts]).square()

    gain = (variance(without) - variance(laplace)).quantile(0.5, dim=0).clamp_min(0)
    return (laplace.values[NOISE].square() + gain).sqrt()


class _Walks:
    """Independent walks, which the driver takes for the draws of one chain."""

    def __init__(self, kernel: LaplaceDiffusionKernel) -> None:
        self._kernel, self.state = kernel, {"retaken": torch.zeros((), dtype=torch.long)}

    def advance(self, draw: int) -> tuple[Values, Values]:
        values, stats = self._kernel.draw(draw)
        self.state["retaken"].add_(self._kernel.backed_off)
        return {n: v[None] for n, v in values.items()}, {n: v[None] for n, v in stats.items()}

    def outcome(self) -> int:
        return int(self.state["retaken"])
