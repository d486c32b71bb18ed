"""The Laplace approximation behind `fit`."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from pyrobnn import ranks, seeds
from pyrobnn.curvature.compute import DEFAULT_RANK
from pyrobnn.data.rows import Rows
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.guides.laplace import AutoLaplace
from pyrobnn.inference.holding_out import hold_out, may_overfit
from pyrobnn.inference.laplace.expansion import Tuned
from pyrobnn.inference.laplace.mode import ModeSearch
from pyrobnn.inference.laplace.scoring import sampled_networks_underfit
from pyrobnn.inference.laplace.structure import (
    STRUCTURES,
    check_gaussian_priors,
    choose_mc_samples,
    choose_structure,
)
from pyrobnn.inference.laplace.tuning import Tuning
from pyrobnn.inference.methods.base import Method
from pyrobnn.inference.methods.map import MAP, score
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.models import BNN, Gaussian, Isotropic
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import Values
from pyrobnn.posterior.gaussian import Predictive, prior_precision
from pyrobnn.posterior.links import LINKS
from pyrobnn.settings import check_choice, check_count, check_fields, check_positive

_UNDERFIT = (
    "The sampled networks underfit the training rows: the Gaussian is wide along directions that "
    "are harmless only to first order. For networks that still fit, use LaplaceDiffusion(); for "
    "predictions alone, predictive='linearized'."
)


@dataclass(frozen=True, kw_only=True)
class Laplace(Method):
    """A Gaussian at the mode, with precision (G / likelihood_temperature + δ) / temperature.

    G is the generalised Gauss-Newton matrix, summed over the rows, and δ the prior precision. Prior
    scales and noise that the model leaves out are tuned by the evidence, or on `valid=` if given.
    Unless `pretrained=True`, the mode is refitted under the evidence's choice. For a classifier,
    G is then scaled up to its average over the posterior, as
    `record.learned["curvature_factor"]` shows. With every prior scale given, nothing is scaled.

    Attributes:
        structure: Of G: "full", "kron" (KFAC), "diag", "lowrank", or "auto", which is "full" for up
            to 2000 weights, else "kron", else "diag" if memory is short.
        link: From normal logits to probabilities: "mc", "probit", "centered_probit",
            "pairwise_probit", "bridge" or "normalized_bridge".
        temperature: Multiplies the covariance.
        likelihood_temperature: Divides the log-likelihood, and so G.
        logit_scale: Multiplies the logits in predictions. If it and all prior scales are left out,
            it is set on `valid=` or on rows held out from our own training; otherwise it is 1.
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
    logit_scale: float | None = None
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
        if model.likelihood.task == "regression" and (
            self.link != "mc" or self.logit_scale not in (None, 1)
        ):
            raise IncompatibleError("link and logit_scale are for classification; leave them out.")

    def run(self, problem: Problem) -> Posterior:
        choose_structure(problem.model, problem.probe, len(problem.rows), self.structure, self.rank)
        return super().run(problem)

    def _point_stage(self, problem: Problem) -> Method | None:
        return self.training if problem.init is None else None

    def _revisits_data(self, problem: Problem) -> bool:
        return not problem.pretrained

    def predictive_settings(self) -> Predictive:
        """Return the fields that a posterior needs in order to predict."""
        return Predictive(
            linearized=self.predictive == "linearized",
            link=self.link,
            temperature=float(self.temperature),
            logit_scale=float(self.logit_scale or 1),
        )

    def _infer(self, problem: Problem) -> Posterior:
        model, found, rows, size = problem.model, problem.probe, problem.rows, problem.pass_size()
        method = replace(
            self,
            structure=choose_structure(model, found, len(rows), self.structure, self.rank),
            mc_samples=choose_mc_samples(model, found, len(rows), self.mc_samples),
            rank=(self.rank or DEFAULT_RANK) if self.structure == "lowrank" else None,
        )
        open_priors = all(model.plan[block] == Isotropic() for block in model.random_blocks())
        scales_logits = (
            self.logit_scale is None and open_priors and model.likelihood.task == "classification"
        )
        steps, logit_scale, notes = 0, 1.0, []
        if problem.pretrained:
            tuning = method._expand(problem, model, self._first_values(problem), rows)
            tuned = tuning.by_evidence()
        else:
            # Rows that an earlier stage has trained on cannot be held out any more.
            fresh = problem.init is None and not model.point_names()
            holds_out = scales_logits and fresh and problem.valid is None and may_overfit(problem)
            some, held_out = hold_out(problem) if holds_out else (rows, None)
            search = ModeSearch(problem, self.training, self.likelihood_temperature)
            tuning = method._expand(problem, *search.first(some), some)
            tuned, rounds = Tuned(prior_precision(model)), search.rounds if tuning.is_open else 0
            for left in reversed(range(rounds)):
                tuned = tuning.by_evidence()
                if held_out is not None and not left:
                    corrected = tuning.correct_for_softmax(tuned, some, size)
                    logit_scale, some = tuning.logit_scale(corrected, held_out, size), rows
                    notes.append(
                        f"logit_scale was set on {len(held_out):,} rows, held out at first."
                    )
                values = tuning.values_by_column(tuned, some, size)
                moved = search.again(tuning.model_at(tuned), values, some)
                tuning = method._expand(problem, moved.replace(plan=model.plan), values, some)
                tuned = Tuned(tuned.precision)
            method, steps = replace(method, training=search.training), search.steps

        tuned = tuning.correct_for_softmax(tuned, rows, size)
        if scales_logits and problem.valid is not None:
            logit_scale = tuning.logit_scale(tuned, problem.valid, size)
        tuned = tuned.under_logit_scale(logit_scale)
        method = replace(method, logit_scale=self.logit_scale or logit_scale)
        predictive = method.predictive_settings()
        if problem.valid is not None and tuning.is_open:
            tuned = tuning.on_valid(tuned, predictive, problem.valid, size)
        posterior = tuning.posterior(tuned, predictive)
        unscaled = tuned.under_logit_scale(1 / logit_scale)
        posterior.log_evidence = tuning.expansion.log_evidence(
            unscaled, self.likelihood_temperature
        )
        underfits = not predictive.linearized and sampled_networks_underfit(posterior, rows, size)
        posterior.record = method._record(
            learned=_learned(tuning, tuned),
            gradient_steps=steps,
            notes=(*_notes(tuning, problem.valid is not None), *notes),
            warnings=(_UNDERFIT,) * underfits,
        )
        return posterior

    def _expand(self, problem: Problem, model: BNN, values: Values, rows: Rows) -> Tuning:
        if ranks.count() > 1:  # on GPUs, the ranks' own searches end at slightly different modes
            state = model.network.state_dict({})
            state, values = ranks.from_rank(0, (state, values), model.network.device)
            model = model.with_weights(state)
        guide = AutoLaplace(
            model, structure=self.structure, rank=self.rank, mc_samples=self.mc_samples
        )
        generator = seeds.generator(problem.seed, "curvature", device=model.network.device)
        with progress_bar(problem.label and f"{problem.label}, curvature", 1):
            expansion = guide.expand(model, rows, values, problem.probe, generator)
        return Tuning(
            model, expansion, problem.target_shape, self.tune, self.likelihood_temperature
        )

    def _first_values(self, problem: Problem) -> Values:
        """Return noise scales in the right ratio; tuning finds their common factor."""
        model = problem.model
        sites = model.likelihood.sites(problem.probe.output)
        if not sites or (isinstance(model.likelihood, Gaussian) and sites[0].shape == (1,)):
            return {site.name: problem.probe.output.new_ones(1) for site in sites}
        return score(model, {}, problem.rows, problem.pass_size())[1]


def _learned(tuning: Tuning, tuned: Tuned) -> dict[str, Any]:
    values = tuning.expansion.values_at(tuned)
    learned: dict[str, Any] = {name: value.tolist() for name, value in values.items()}
    if tuning.free.any():
        scales = zip(tuning.model.random_blocks(), tuned.precision.rsqrt().tolist(), strict=True)
        kept = itertools.compress(scales, tuning.free.tolist())
        learned["prior_scale"] = {block.name: scale for block, scale in kept}
    if tuned.curvature_factor != 1:
        learned["curvature_factor"] = tuned.curvature_factor
    return learned


def _notes(tuning: Tuning, on_valid: bool) -> Iterator[str]:
    if tuning.is_open:
        basis = "on the validation rows" if on_valid else "by the evidence"
        yield f"What the model left open was tuned {basis}."
    if diagonal := tuning.expansion.curvature.diagonal_blocks:
        more = f" and {len(diagonal) - 8} more" if len(diagonal) > 8 else ""
        listed = ", ".join(diagonal[:8]) + more
        yield f"These blocks have no Kronecker form and got a diagonal: {listed}."
