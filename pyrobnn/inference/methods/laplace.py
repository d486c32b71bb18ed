"""The Laplace approximation behind `fit`."""

import itertools
import math
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.curvature.compute import DEFAULT_RANK
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.guides.laplace import AutoLaplace
from pyrobnn.inference.laplace.expansion import Expansion, Tuned
from pyrobnn.inference.laplace.structure import (
    STRUCTURES,
    check_gaussian_priors,
    choose_mc_samples,
    choose_structure,
)
from pyrobnn.inference.laplace.validation import (
    correct_for_softmax,
    sampled_networks_underfit,
    tune_on_rows,
)
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.methods.map import MAP, score
from pyrobnn.inference.optimize import polish
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.models import BNN, Isotropic
from pyrobnn.posterior import GaussianPosterior, Posterior
from pyrobnn.posterior.base import Values
from pyrobnn.posterior.gaussian import Predictive, prior_precision
from pyrobnn.posterior.links import LINKS
from pyrobnn.settings import check_choice, check_count, check_fields, check_positive

_SMALL_ROUNDS = 5


@dataclass(frozen=True, kw_only=True)
class Laplace(Method):
    """A Gaussian at the mode, with precision (G / likelihood_temperature + δ) / temperature.

    G is the generalised Gauss-Newton matrix, summed over the rows, and δ the prior precision. Prior
    scales and noise that the model leaves out are tuned by the evidence, or on `valid=` if given.
    Unless `pretrained=True`, the mode is refitted under the evidence's choice. For a classifier
    without `valid=`, G is then scaled up to its average over the posterior, as
    `record.learned["curvature_factor"]` shows. With every prior scale given, nothing is scaled.

    Attributes:
        structure: Of G: "full", "kron" (KFAC), "diag", "lowrank", or "auto", which is "full" for up
            to 2000 weights, else "kron", else "diag" if memory is short.
        link: From normal logits to probabilities: "mc", "probit", "centered_probit",
            "pairwise_probit", "bridge" or "normalized_bridge".
        temperature: Multiplies the covariance.
        likelihood_temperature: Divides the log-likelihood, and so G.
        logit_scale: Multiplies the logits in predictions.
        predictive: "linearized", or "sampled" to put weight draws through the network itself,
            which usually underfits.
        tune: "layer" for a prior precision per layer, or "shared" for one.
        rank: The eigenpairs that "lowrank" keeps. Left out, 100.
        mc_samples: Random columns of each row's curvature, or 0 for exact. Left out, it is exact up
            to 20 outputs a row, or 200 for a last layer.
        training: How the mode is found.
    """

    structure: str = "auto"
    link: str = "mc"
    temperature: float = 1.0
    likelihood_temperature: float = 1.0
    logit_scale: float = 1.0
    predictive: str = "linearized"
    tune: str = "layer"
    rank: int | None = None
    mc_samples: int | None = None
    training: MAP = field(default_factory=MAP)
    name = "laplace"
    uses_valid = True

    def __post_init__(self) -> None:
        check_fields(self, check_choice, "structure", choices=STRUCTURES)
        check_fields(self, check_choice, "link", choices=LINKS)
        check_fields(self, check_choice, "predictive", choices=("linearized", "sampled"))
        check_fields(self, check_choice, "tune", choices=("layer", "shared"))
        check_fields(self, check_positive, "temperature", "likelihood_temperature", "logit_scale")
        check_fields(self, check_count, "rank")
        check_fields(self, check_count, "mc_samples", minimum=0)
        if not isinstance(self.training, MAP):
            raise SettingError(f"Laplace(training=...) must be a MAP(...), not {self.training!r}.")
        if self.rank is not None and self.structure != "lowrank":
            raise SettingError("Laplace(rank=...) goes with structure='lowrank'.")
        if self.predictive == "sampled" and self.link != "mc":
            raise SettingError("Sampled networks are averaged as they are, so they take no link.")

    def check(self, model: BNN) -> None:
        super().check(model)
        check_gaussian_priors(model)
        if model.likelihood.task == "regression" and (self.link != "mc" or self.logit_scale != 1):
            raise IncompatibleError("link and logit_scale are for classification; leave them out.")

    def run(self, problem: Problem) -> Posterior:
        choose_structure(problem.model, problem.probe, len(problem.rows), self.structure, self.rank)
        return super().run(problem)

    def _point_stage(self, problem: Problem) -> Method | None:
        return self.training if problem.init is None else None

    def _revisits_data(self, problem: Problem) -> bool:
        return not problem.pretrained

    def _infer(self, problem: Problem) -> Posterior:
        model, found, total = problem.model, problem.probe, len(problem.rows)
        method = replace(
            self,
            structure=choose_structure(model, found, total, self.structure, self.rank),
            mc_samples=choose_mc_samples(model, found, total, self.mc_samples),
        )
        guide = AutoLaplace(
            model, structure=method.structure, rank=self.rank, mc_samples=method.mc_samples
        )
        groups = self._groups(model)

        def expand(model: BNN, values: Values) -> Expansion:
            generator = seeds.generator(problem.seed, "curvature", device=model.network.device)
            with progress_bar(problem.label and f"{problem.label}, curvature", 1):
                return guide.expand(model, problem.rows, values, found, generator)

        def tune(model: BNN, expansion: Expansion) -> Tuned:
            start = Tuned(prior_precision(model))
            return expansion.maximize_evidence(start, groups, self.likelihood_temperature)

        steps = 0
        if problem.pretrained:
            expansion = expand(model, self._first_values(problem))
            tuned = tune(model, expansion)
        else:
            search = _ModeSearch(problem, self.training, self.likelihood_temperature)
            model, values = search.first()
            expansion = expand(model, values)
            tuned = Tuned(prior_precision(model))
            for _ in range(search.rounds if (groups >= 0).any() or values else 0):
                tuned = tune(model, expansion)
                values = expansion.values_at(tuned)
                model = search.again(_with_precision(model, tuned.precision, groups), values)
                expansion, tuned = expand(model, values), Tuned(tuned.precision)
            method, steps = replace(method, training=search.training), search.steps

        build = partial(self._posterior, problem, model, expansion, groups)
        free, rows, size = groups >= 0, problem.rows, problem.pass_size()
        notes, warnings = [], []
        if problem.valid is not None and (free.any() or expansion.values):
            tuned = tune_on_rows(build, tuned, free, problem.valid, size)
            notes.append("What the model left open was tuned on the validation rows.")
        elif free.any() or expansion.values:
            notes.append("What the model left open was tuned by the evidence.")
            if free.any() and model.likelihood.task == "classification":
                temperature = self.likelihood_temperature
                tuned = correct_for_softmax(
                    build, expansion, tuned, groups, temperature, rows, size
                )
        posterior = build(tuned)
        posterior.log_evidence = expansion.log_evidence(tuned, self.likelihood_temperature)
        if self.predictive == "sampled" and sampled_networks_underfit(posterior, rows, size):
            warnings.append(
                "The sampled networks underfit the training rows: the Gaussian is wide along "
                "directions that are harmless only to first order. For networks that still fit, "
                "use LaplaceDiffusion(); for predictions alone, predictive='linearized'."
            )

        learned = {name: value.tolist() for name, value in posterior.values.items()}
        if free.any():
            priors = posterior.model.plan
            blocks = itertools.compress(model.random_blocks(), free.tolist())
            learned["prior_scale"] = {b.name: priors[b].gaussian_scale(b) for b in blocks}
        if tuned.curvature_factor != 1:
            learned["curvature_factor"] = tuned.curvature_factor
        if diagonal := expansion.curvature.diagonal_blocks:
            more = f" and {len(diagonal) - 8} more" if len(diagonal) > 8 else ""
            listed = ", ".join(diagonal[:8]) + more
            notes.append(f"These blocks have no Kronecker form and got a diagonal: {listed}.")
        if method.structure == "lowrank":
            method = replace(method, rank=self.rank or DEFAULT_RANK)
        posterior.record = method._record(
            learned=learned, gradient_steps=steps, notes=tuple(notes), warnings=tuple(warnings)
        )
        return posterior

    def _groups(self, model: BNN) -> Tensor:
        """Number the blocks whose prior precision is tuned together; -1 where it was given."""
        free = torch.tensor([model.plan[block] == Isotropic() for block in model.random_blocks()])
        groups = (
            free.cumsum(0) - 1 if self.tune == "layer" else torch.zeros(len(free), dtype=torch.long)
        )
        return groups.where(free, -1).to(model.network.device)

    def _first_values(self, problem: Problem) -> Values:
        """Return noise scales in the right ratio to each other; tuning finds their common factor."""
        model = problem.model
        sites = model.likelihood.sites(problem.probe.output)
        if all(site.shape == (1,) for site in sites):
            return {site.name: problem.probe.output.new_ones(1) for site in sites}
        return score(model, {}, problem.rows, problem.pass_size())[1]

    def _posterior(
        self, problem: Problem, model: BNN, expansion: Expansion, groups: Tensor, tuned: Tuned
    ) -> GaussianPosterior:
        return GaussianPosterior(
            _with_precision(model, tuned.precision, groups),
            problem.target_shape,
            curvature=expansion.curvature,
            curvature_scale=tuned.curvature_factor
            / (self.likelihood_temperature * tuned.noise_factor**2),
            values=expansion.values_at(tuned),
            log_evidence=math.nan,
            predictive=Predictive(
                linearized=self.predictive == "linearized",
                link=self.link,
                temperature=float(self.temperature),
                logit_scale=float(self.logit_scale),
            ),
        )


class _ModeSearch:
    """Finds the mode, and finds it again each time that the prior or the noise is retuned."""

    def __init__(self, problem: Problem, training: MAP, likelihood_temperature: float) -> None:
        self._problem, self._temperature = problem, likelihood_temperature
        self._polish = problem.is_small and training.epochs is None
        size = problem.target().layout.size
        self.training = (
            training.resolve(problem, size, 1000)
            if self._polish
            else training.resolve(problem, size)
        )
        self.rounds, self.steps = _SMALL_ROUNDS if self._polish else 1, 0

    def first(self) -> tuple[BNN, Values]:
        """Train from the start; return the model at the mode and the likelihood's sites."""
        problem = self._problem
        return self._descend(problem.model.with_weights(problem.start(0)), None, self.training)

    def again(self, model: BNN, values: Values) -> BNN:
        """Train on from the model's weights, with the likelihood's sites held."""
        assert self.training.epochs and self.training.lr
        shorter = replace(
            self.training, epochs=math.ceil(self.training.epochs / 4), lr=self.training.lr / 3
        )
        return self._descend(model.with_weights({}), values, shorter)[0]

    def _descend(self, model: BNN, held: Values | None, training: MAP) -> tuple[BNN, Values]:
        problem = self._problem
        target = DirectTarget(
            model,
            problem.rows,
            problem.probe.output,
            held=held,
            num_data=len(problem.rows) / self._temperature,
        )
        position = target.initial(model.network.weights, problem.pass_size())
        self.steps += training.descend(problem, target, position)
        if self._polish:
            self.steps += polish(target, position, 200)
        values = target.constrain(position)
        own = {site.name: values[site.name] for site in target.sites if site.role == "likelihood"}
        return model.with_weights(values), own


def _with_precision(model: BNN, precision: Tensor, groups: Tensor) -> BNN:
    scales = zip(model.random_blocks(), precision.rsqrt().tolist(), groups.tolist(), strict=True)
    tuned = {block: Isotropic(scale) for block, scale, group in scales if group >= 0}
    return model.replace(plan=model.plan | tuned)
