"""The Laplace approximation behind `fit`."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pyrobnn import ranks, seeds
from pyrobnn.curvature.compute import DEFAULT_RANK
from pyrobnn.data.rows import Rows
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.guides.laplace import AutoLaplace
from pyrobnn.inference.holding_out import reading_alike
from pyrobnn.inference.laplace.drift import fitting_temperature
from pyrobnn.inference.laplace.expansion import Tuned
from pyrobnn.inference.laplace.members import calibrated_together
from pyrobnn.inference.laplace.mode import ModeSearch
from pyrobnn.inference.laplace.pac_bayes import BOUNDS, Objective, measure, scale_curvature
from pyrobnn.inference.laplace.scoring import ScoredRows, Unseen, sampled_networks_underfit
from pyrobnn.inference.laplace.structure import (
    STRUCTURES,
    check_gaussian_priors,
    choose_mc_samples,
    choose_structure,
)
from pyrobnn.inference.laplace.tuning import VALID_ROWS, Tuning
from pyrobnn.inference.methods.around_mode import AroundMode
from pyrobnn.inference.methods.map import MAP
from pyrobnn.inference.one_network import score_weights
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.progress import progress_bar
from pyrobnn.models import BNN, Gaussian
from pyrobnn.posterior import GaussianPosterior, Posterior, Record
from pyrobnn.posterior.base import Values
from pyrobnn.posterior.gaussian import Predictive
from pyrobnn.posterior.links import LINKS
from pyrobnn.settings import check_choice, check_count, check_fields, check_positive

_SCALINGS = ("curvature_scaling", "prior_scaling")
_UNDERFIT = (
    "The sampled networks underfit the training rows: the Gaussian is wide along directions that "
    "are harmless only to first order. For networks that still fit, use LaplaceDiffusion(); for "
    "predictions alone, predictive='linearized'."
)


@dataclass(frozen=True, kw_only=True)
class Laplace(AroundMode):
    """A Gaussian at the mode, with precision (β G / likelihood_temperature + α δ) / temperature.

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
            In an `Ensemble`, those rows then set one more factor, which calibrates the average.
        predictive: "linearized", or "sampled" to put weight draws through the network itself,
            which usually underfits.
        tune: "layer" for a prior precision per layer, or "shared" for one.
        rank: The eigenpairs that "lowrank" keeps. Left out, 100.
        mc_samples: Random columns of each row's curvature, or 0 for exact. Left out, it is exact up
            to 20 outputs a row, or 200 for a last layer.
        training: How the mode is found.
        bound: "mcallester" or "catoni" tunes a classifier's β, α and open prior scales on that
            PAC-Bayes objective instead, with no held-out rows.
        projection: Train the mode on that objective too (frequentist projection).
        prior_scaling: α. Like β and `temperature`, it changes the covariance alone, and neither
            the mode nor the prior. Left out, it is 1 unless `bound` tunes it.
        curvature_scaling: β, likewise.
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
    bound: str | None = None
    projection: bool = False
    prior_scaling: float | None = None
    curvature_scaling: float | None = None
    name = "laplace"

    @property
    def uses_valid(self) -> bool:  # type: ignore[override]
        return self.bound is None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fields(self, check_choice, "structure", choices=STRUCTURES)
        check_fields(self, check_choice, "link", choices=LINKS)
        check_fields(self, check_choice, "predictive", choices=("linearized", "sampled"))
        check_fields(self, check_choice, "tune", choices=("layer", "shared"))
        check_fields(self, check_positive, "temperature", "likelihood_temperature", "logit_scale")
        check_fields(self, check_positive, *_SCALINGS)
        check_fields(self, check_choice, "bound", choices=BOUNDS)
        if not isinstance(self.projection, bool):
            raise SettingError(
                f"Laplace(projection=...) is true or false, not {self.projection!r}."
            )
        if self.projection and (self.bound is None or self.likelihood_temperature != 1):
            raise SettingError(
                "projection=True weights the likelihood as a bound asks. Give bound='mcallester' "
                "or 'catoni', and leave likelihood_temperature out."
            )
        check_fields(self, check_count, "rank")
        check_fields(self, check_count, "mc_samples", minimum=0)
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
        if self.bound is not None and model.likelihood.task != "classification":
            raise IncompatibleError("bound= is for a classifier's error rate; leave it out.")

    def run(self, problem: Problem) -> Posterior:
        if self.projection and problem.pretrained:
            raise SettingError("projection=True trains the mode, which pretrained=True forbids.")
        choose_structure(problem.model, problem.probe, len(problem.rows), self.structure, self.rank)
        return super().run(problem)

    def _revisits_data(self, problem: Problem) -> bool:
        return not problem.pretrained

    def predictive_settings(self) -> Predictive:
        """Return the fields that a posterior needs in order to predict."""
        return Predictive(
            linearized=self.predictive == "linearized",
            link=self.link,
            temperature=float(self.temperature),
            logit_scale=float(self.logit_scale or 1),
            prior_scaling=float(self.prior_scaling or 1),
            curvature_scaling=float(self.curvature_scaling or 1),
        )

    def _infer(self, problem: Problem) -> Posterior:
        model, found, rows = problem.model, problem.probe, problem.rows
        structure = choose_structure(model, found, len(rows), self.structure, self.rank)
        method = replace(
            self,
            structure=ranks.from_rank(0, structure),  # the ranks' memories may differ
            mc_samples=choose_mc_samples(model, found, len(rows), self.mc_samples),
            rank=(self.rank or DEFAULT_RANK) if self.structure == "lowrank" else None,
        )
        expand, objective = partial(method._expand, problem), self._objective(problem)
        search = ModeSearch(problem, self.training, self.likelihood_temperature, expand)
        if problem.pretrained:
            tuning = expand(model, self._first_values(problem), rows)
            tuned = tuning.by_evidence()
        else:
            method = replace(method, training=search.training)
            if objective is not None and self.projection:
                tuning, tuned = search.by_projection(objective)
            else:
                tuning, tuned = search.by_evidence(self._scales_logits(model))
        if objective is None:
            posterior = method._for_prediction(problem, tuning, tuned, search.logit_scale)
            if problem.ensemble_seed is not None and self._scales_logits(model):
                posterior.unseen = _unseen(problem, posterior, search)
        else:
            posterior = method._for_bound(objective, tuning, tuned)
        posterior.record = replace(
            _with_sampled_fit(problem, posterior),
            gradient_steps=search.steps,
            notes=(*posterior.record.notes, *_structure_notes(tuning), *search.notes),
        )
        return posterior

    def _as_members(self, fits: list[Posterior]) -> tuple[Sequence[Posterior], tuple[str, ...]]:
        members = [fit for fit in fits if isinstance(fit, GaussianPosterior)]
        unseen = [member.unseen for member in members]
        for member in members:
            member.unseen = None
        # A dataset with a generator of its own may have shown each member other rows.
        if len(members) < 2 or not all(unseen) or len({own.digest for own in unseen}) > 1:
            return fits, ()
        members, note = calibrated_together(members, unseen)
        return members, (note,)

    def _for_prediction(
        self, problem: Problem, tuning: Tuning, tuned: Tuned, logit_scale: float
    ) -> GaussianPosterior:
        """Finish the tuning for good linearised predictions."""
        valid, size = problem.valid, problem.pass_size()
        tuned = tuning.correct_for_softmax(tuned, problem.rows, size)
        if self._scales_logits(problem.model) and valid is not None:
            logit_scale, _ = tuning.logit_scale(tuned, valid, size)
        tuned = tuned.under_logit_scale(logit_scale)
        method = replace(self, logit_scale=self.logit_scale or logit_scale)
        if valid is not None and tuning.is_open:
            tuned = tuning.on_valid(tuned, method.predictive_settings(), valid, size)
        basis = "by the evidence" if valid is None else "on the validation rows"
        notes = (f"What the model left open was tuned {basis}.",) * tuning.is_open
        return method._posterior(tuning, tuned, logit_scale, {}, notes)

    def _for_bound(self, objective: Objective, tuning: Tuning, tuned: Tuned) -> GaussianPosterior:
        """Finish the tuning for a low PAC-Bayes objective."""
        names = [name for name in _SCALINGS if getattr(self, name) is None]
        # Only α / τ and β / τ matter. With both free, the best α / τ is 1.
        start = replace(self, **dict.fromkeys(names, self.temperature)).predictive_settings()  # type: ignore[arg-type]
        tuned, best = scale_curvature(objective, tuning, tuned, start, next(iter(names), None))
        method = replace(self, **{name: getattr(best, name) for name in _SCALINGS})
        terms = measure(objective, tuning, tuned, best)
        learned = {"approximate_bound": objective.value(terms), "kl": terms.kl}
        note = (
            f"The scales were tuned on the {self.bound!r} objective, which came to "
            f"{objective.value(terms):.3g}. That is an approximation; certify gives a bound."
        )
        return method._posterior(tuning, tuned, 1.0, learned, (note,))

    def _posterior(
        self,
        tuning: Tuning,
        tuned: Tuned,
        logit_scale: float,
        learned: dict[str, Any],
        notes: tuple[str, ...],
    ) -> GaussianPosterior:
        predictive = self.predictive_settings()
        posterior = tuning.posterior(tuned, predictive)
        unscaled = tuned.under_logit_scale(1 / logit_scale)
        posterior.log_evidence = tuning.expansion.log_evidence(
            unscaled, self.likelihood_temperature
        )
        settled = {name: getattr(predictive, name) for name in (*_SCALINGS, "logit_scale")}
        posterior.record = replace(self, **settled)._record(
            learned=_learned(tuning, tuned) | learned, notes=notes
        )
        return posterior

    def _objective(self, problem: Problem) -> Objective | None:
        if self.bound is None:
            return None
        return Objective(self.bound, len(problem.rows), math.prod(problem.target_shape))

    def _scales_logits(self, model: BNN) -> bool:
        return self.logit_scale is None and self.bound is None and model.is_open_classifier()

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
        return score_weights(model, {}, problem.rows, problem.pass_size())[1]


def _unseen(problem: Problem, posterior: GaussianPosterior, search: ModeSearch) -> Unseen | None:
    if problem.valid is None:
        return search.unseen if posterior.predictive.linearized else None
    with reading_alike(problem):
        rows = ScoredRows(posterior, problem.valid, VALID_ROWS, problem.pass_size())
    return rows.unseen(posterior)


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


def _with_sampled_fit(problem: Problem, posterior: GaussianPosterior) -> Record:
    """Return the posterior's record, with how well its sampled networks fit the training rows."""
    record, rows = posterior.record, problem.rows
    if posterior.curvature.structure != "lowrank":
        temperature = fitting_temperature(posterior, rows, problem.probe, problem.seed)
        record = replace(record, fitting_temperature=temperature)
    sampled = not posterior.predictive.linearized
    if sampled and sampled_networks_underfit(posterior, rows, problem.pass_size()):
        return replace(record, warnings=(_UNDERFIT,))
    return record


def _structure_notes(tuning: Tuning) -> Iterator[str]:
    if diagonal := tuning.expansion.curvature.diagonal_blocks:
        more = f" and {len(diagonal) - 8} more" if len(diagonal) > 8 else ""
        listed = ", ".join(diagonal[:8]) + more
        yield f"These blocks have no Kronecker form and got a diagonal: {listed}."
