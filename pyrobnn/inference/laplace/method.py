"""The Laplace approximation behind `fit`."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from pyrobnn import distributed, seeds
from pyrobnn.curvature.compute import DEFAULT_RANK
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.calibration.held_out import HeldOut
from pyrobnn.inference.laplace import joint, language, trained
from pyrobnn.inference.laplace.drift import fitting_temperature
from pyrobnn.inference.laplace.expansion import Tuned
from pyrobnn.inference.laplace.guide import AutoLaplace
from pyrobnn.inference.laplace.mode import ModeSearch
from pyrobnn.inference.laplace.pac_bayes import BoundName, Objective, measure, scale_curvature
from pyrobnn.inference.laplace.points import allowing_for_points
from pyrobnn.inference.laplace.scoring import ScoredRows, sampled_networks_underfit
from pyrobnn.inference.laplace.structure import (
    Structure,
    check_gaussian_priors,
    choose_mc_samples,
    choose_structure,
    factor_rank,
)
from pyrobnn.inference.laplace.tuning import VALID_ROWS, Tuning
from pyrobnn.inference.method import Fault, Method
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.progress import progress_bar
from pyrobnn.inference.targets.point_scores import score_weights
from pyrobnn.inference.training.backoff import backing_off
from pyrobnn.inference.training.folds import is_untrained, unseen_rows
from pyrobnn.inference.training.holding_out import reading_alike
from pyrobnn.inference.training.map import MAP
from pyrobnn.inference.training.noise_floor import floored
from pyrobnn.inference.training.stages import AroundMode
from pyrobnn.models import BNN, Gaussian, NextToken
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.models.sites import Values
from pyrobnn.posterior import GaussianPosterior, Posterior, Record
from pyrobnn.posterior.forms.gaussian import Predictive
from pyrobnn.posterior.predictions.links import Link
from pyrobnn.settings import (
    Count,
    Positive,
    Whole,
)

_RETUNED_WEIGHTS = 1000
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

    On a Pyro model it tunes nothing, has the full structure, and takes only `temperature`,
    `predictive` and `training`.

    Attributes:
        structure: Of G: "full", "kron" (KFAC), "diag", "lowrank", or "auto", which is "full" for up
            to 2000 weights, else "kron", else "diag" if memory is short.
        link: From normal logits to probabilities: "mc", "probit", "centered_probit",
            "pairwise_probit", "pooled_probit", "bridge" or "normalized_bridge". "auto" is "mc",
            or a calibrated "pooled_probit" if a pretrained classifier leaves all its scales out.
            Such a fit also samples the curvature, unless `mc_samples` is given.
        temperature: Multiplies the covariance.
        likelihood_temperature: Divides the log-likelihood, and so G.
        logit_scale: Multiplies the logits in predictions. If it and all prior scales are left out,
            it is set on `valid=` or on rows held out from our own training; otherwise it is 1.
            In an `Ensemble`, those rows then set one more factor, which calibrates the average.
        predictive: "linearized", or "sampled" to put weight draws through the network itself,
            which usually underfits.
        tune: "layer" for a prior precision per layer, or "shared" for one.
        rank: The eigenpairs that "lowrank" keeps. Left out, 100. Under "kron", those of a wide
            factor. Left out, all, but 10 for adapters.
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

    structure: Structure = "auto"
    link: Link | Literal["auto"] = "auto"
    temperature: Positive = 1.0
    likelihood_temperature: Positive = 1.0
    logit_scale: Positive | None = None
    predictive: Literal["linearized", "sampled"] = "linearized"
    tune: Literal["layer", "shared"] = "layer"
    rank: Count | None = None
    mc_samples: Whole | None = None
    training: MAP = field(default_factory=MAP)
    bound: BoundName | None = None
    projection: bool = False
    prior_scaling: Positive | None = None
    curvature_scaling: Positive | None = None
    is_at_mode = has_density = True

    @property
    def uses_valid(self) -> bool:  # type: ignore[override]
        return self.bound is None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.projection and (self.bound is None or self.likelihood_temperature != 1):
            raise SettingError(
                "projection=True weights the likelihood as a bound asks. Give bound='mcallester' "
                "or 'catoni', and leave likelihood_temperature out."
            )
        if self.rank is not None and self.structure not in ("lowrank", "kron"):
            raise SettingError("Laplace(rank=...) goes with structure='lowrank' or 'kron'.")
        if self.predictive == "sampled" and self.link not in ("auto", "mc"):
            raise SettingError("Sampled networks are averaged as they are, so they take no link.")

    def check(self, model: BNN) -> None:
        super().check(model)
        if isinstance(model, PyroModel):
            joint.check(model, self)
            return
        check_gaussian_priors(model)
        if model.likelihood.task == "regression" and (
            self.link not in ("auto", "mc") or self.logit_scale not in (None, 1)
        ):
            raise IncompatibleError("link and logit_scale are for classification; leave them out.")
        closed = self.link not in ("auto", "mc") or self.bound is not None
        if isinstance(model.likelihood, NextToken) and (closed or self.mc_samples == 0):
            raise IncompatibleError("A vocabulary is too large for link, bound or mc_samples=0.")
        if self.bound is not None and model.likelihood.task != "classification":
            raise IncompatibleError("bound= is for a classifier's error rate; leave it out.")

    def check_problem(self, problem: Problem) -> None:
        if self.projection and problem.pretrained:
            raise SettingError("projection=True trains the mode, which pretrained=True forbids.")
        if not isinstance(problem.model, PyroModel):
            sizes = problem.model, problem.probe, len(problem.rows)
            choose_structure(*sizes, self.structure, self.rank)

    def finish(self, posterior: Posterior, problem: Problem) -> Posterior:
        has_points = isinstance(posterior, GaussianPosterior) and problem.model.point_names()
        if problem.valid is None and has_points:
            assert isinstance(posterior, GaussianPosterior)
            ours = is_untrained(problem) and self.training.epochs is None
            return allowing_for_points(posterior, problem, seen=ours)
        return posterior

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        if fault == "underconfident" and settings.get("predictive") == "sampled":
            return '`Laplace(predictive="linearized")`, since sampled networks underfit'
        return "tuning the prior on held-out rows with `fit(..., valid=(x, y))`"

    def for_column(self) -> Method:
        if self.structure not in ("auto", "kron", "diag") or self.link not in ("auto", "mc"):
            raise IncompatibleError(
                "A column is sampled, and its layers become priors one by one. So Laplace needs "
                "structure='kron' or 'diag', and takes no link."
            )
        return replace(self, structure="kron") if self.structure == "auto" else self

    def revisits_data(self, problem: Problem) -> bool:
        return not problem.pretrained

    def predictive_settings(self) -> Predictive:
        """Return the fields that a posterior needs in order to predict."""
        return Predictive(
            linearized=self.predictive == "linearized",
            link="mc" if self.link == "auto" else self.link,
            temperature=float(self.temperature),
            logit_scale=float(self.logit_scale or 1),
            prior_scaling=float(self.prior_scaling or 1),
            curvature_scaling=float(self.curvature_scaling or 1),
        )

    def infer(self, problem: Problem) -> Posterior:
        if isinstance(problem.model, PyroModel):
            return joint.approximate(problem, self)
        if isinstance(problem.model.likelihood, NextToken):
            return self._for_language_model(problem)
        if problem.pretrained:
            usual = self.link == "auto" and self.predictive == "linearized"
            is_open = usual and self._scales_logits(problem.model)
            return self._for_trained_classifier(problem) if is_open else self._fit(problem)

        def fit(lr: float) -> Posterior:
            return replace(self, training=replace(self.training, lr=lr))._fit(problem)

        first = self.training.resolve(problem, problem.target().layout.size).lr
        assert first
        return backing_off(fit, self.training.lr, first)

    def _resolved(self, problem: Problem) -> "Laplace":
        model, probe, rows = problem.model, problem.probe, problem.rows
        structure = choose_structure(model, probe, len(rows), self.structure, self.rank)
        retunes = not problem.pretrained and model.is_open_classifier()  # a dozen times over
        if self.structure == "auto" and structure == "full" and retunes:
            is_cheap = model.num_random <= _RETUNED_WEIGHTS or model.only_head_is_random(probe)
            structure = "full" if is_cheap else "kron"
        return replace(
            self,
            structure=distributed.broadcast(structure),  # the ranks' memories may differ
            mc_samples=choose_mc_samples(model, probe, len(rows), self.mc_samples),
            rank=(self.rank or DEFAULT_RANK)
            if structure == "lowrank"
            else factor_rank(model, structure, self.rank),
            link="mc" if self.link == "auto" else self.link,
        )

    def _for_trained_classifier(self, problem: Problem) -> Posterior:
        method, rows = replace(self._resolved(problem), link="pooled_probit"), problem.rows
        is_exact = method.structure == "full" or problem.model.only_head_is_random(problem.probe)
        if self.mc_samples is None and not is_exact:
            columns = trained.curvature_columns(rows := trained.curvature_rows(problem))
            few = columns < problem.probe.output[0].numel()
            method = replace(method, mc_samples=columns if few else 0)
        tuning = method._expand_sample(problem, problem.model, rows)
        tuned = tuning.correct_for_softmax(
            tuning.by_evidence(), rows, problem.pass_size(), quick=problem.probe
        )
        notes = ("Scales that you left out were tuned by the evidence.", *_structure_notes(tuning))
        posterior = trained.calibrated(method._posterior(tuning, tuned, {}, notes), problem)
        posterior.record = _with_sampled_fit(problem, posterior)
        return posterior

    def _for_language_model(self, problem: Problem) -> Posterior:
        model = problem.model
        if not problem.pretrained:
            model = model.with_weights(self.training.infer(problem).start(0))
        method = replace(self, mc_samples=self.mc_samples or 1, predictive="sampled")
        method, rows = method._resolved(problem), language.curvature_rows(problem)
        tuning = method._expand_sample(problem, model, rows)
        posterior = method._posterior(
            tuning, tuning.by_evidence(), {}, (*_structure_notes(tuning),)
        )
        return language.calibrated(posterior, problem) if tuning.is_open else posterior

    def _fit(self, problem: Problem) -> Posterior:
        model, rows, method = problem.model, problem.rows, self._resolved(problem)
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
            posterior = method._for_prediction(problem, tuning, tuned, search)
        else:
            posterior = method._for_bound(objective, tuning, tuned)
        posterior.record = replace(
            _with_sampled_fit(problem, posterior),
            gradient_steps=search.steps,
            notes=(*posterior.record.notes, *_structure_notes(tuning), *search.notes),
        )
        return posterior

    def _for_prediction(
        self, problem: Problem, tuning: Tuning, tuned: Tuned, search: ModeSearch
    ) -> GaussianPosterior:
        """Finish the tuning for good linearised predictions, and calibrate them."""
        valid, size, scales = problem.valid, problem.pass_size(), search.scales
        tuned = tuning.correct_for_softmax(tuned, problem.rows, size)
        if self._scales_logits(problem.model) and valid is not None:
            scales, _ = tuning.calibration(tuned, valid, size)
        if valid is not None and tuning.is_open:
            tuned = tuning.on_valid(tuned, self.predictive_settings(), scales, valid, size)
        basis = "by the evidence" if valid is None else "on the validation rows"
        notes = (f"Scales that you left out were tuned {basis}.",) * tuning.is_open
        posterior = self._posterior(tuning, tuned, {}, notes).calibrated(scales)
        if problem.ensemble_seed is not None and self._scales_logits(problem.model):
            posterior.held_out = _held_out(problem, posterior, search)
        return posterior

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
        return method._posterior(tuning, tuned, learned, (note,))

    def _posterior(
        self, tuning: Tuning, tuned: Tuned, learned: dict[str, Any], notes: tuple[str, ...]
    ) -> GaussianPosterior:
        predictive = self.predictive_settings()
        posterior = tuning.posterior(tuned, predictive)
        posterior.log_evidence = tuning.log_evidence(tuned)
        settled = {name: getattr(predictive, name) for name in (*_SCALINGS, "logit_scale")}
        posterior.record = replace(self, **settled).record(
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
        if distributed.world_size() > 1:  # on GPUs, the ranks end at slightly different modes
            state = model.network.own_state()
            state, values = distributed.broadcast((state, values), model.network.device)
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

    def _expand_sample(self, problem: Problem, model: BNN, rows: Rows) -> Tuning:
        """Let some of a classifier's rows stand for all, as if the likelihood were colder."""
        temperature = self.likelihood_temperature * len(rows) / len(problem.rows)
        return replace(self, likelihood_temperature=temperature)._expand(problem, model, {}, rows)

    def _first_values(self, problem: Problem) -> Values:
        """Return noise scales in the right ratio; tuning finds their common factor."""
        model = problem.model
        sites = model.likelihood.sites(problem.probe.output)
        if not sites or (isinstance(model.likelihood, Gaussian) and sites[0].shape == (1,)):
            return {site.name: problem.probe.output.new_ones(1) for site in sites}
        noise = score_weights(model, {}, problem.rows, problem.pass_size())[1]
        return floored(noise, model.likelihood, problem.rows)


def _held_out(problem: Problem, posterior: GaussianPosterior, search: ModeSearch) -> HeldOut | None:
    """Return a member's outputs on the rows that the whole ensemble holds out."""
    outputs = search.held_out if posterior.predictive.linearized else None
    if problem.valid is not None:
        with reading_alike(problem):
            rows = ScoredRows(posterior, problem.valid, VALID_ROWS, problem.pass_size())
        outputs = rows.held_out(posterior)
    if outputs is None:
        return None
    link = outputs.link and posterior.predictive.link
    return replace(outputs, link=link, name=unseen_rows(problem, len(outputs)))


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
    rows = problem.rows
    temperature = fitting_temperature(posterior, rows, problem.probe, problem.seed)
    record = replace(posterior.record, fitting_temperature=temperature)
    sampled = not posterior.predictive.linearized
    if sampled and sampled_networks_underfit(posterior, rows, problem.pass_size()):
        return replace(record, warnings=(_UNDERFIT,))
    return record


def _structure_notes(tuning: Tuning) -> Iterator[str]:
    if diagonal := tuning.expansion.curvature.diagonal_blocks:
        more = f" and {len(diagonal) - 8} more" if len(diagonal) > 8 else ""
        listed = ", ".join(diagonal[:8]) + more
        yield f"These blocks have no Kronecker form and got a diagonal: {listed}."
