"""The units of a study's work. Each keeps its result in the cache, so none is done twice."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from pyrobnn import diagnostics
from pyrobnn.data.tables.preprocessing import preprocess
from pyrobnn.diagnostics.guarantees.certificate import Certificate, sampled_errors
from pyrobnn.errors import DivergenceError
from pyrobnn.inference.method import METHODS
from pyrobnn.posterior import GaussianPosterior, Posterior
from pyrobnn.posterior.forms.progressive import ProgressivePosterior
from pyrobnn.settings import build
from pyrobnn.study.arms import Arm, Candidate
from pyrobnn.study.cache import key, remembered, stored
from pyrobnn.study.datasets import Pair, Split
from pyrobnn.study.fits import Fit, with_steps
from pyrobnn.study.model import Model
from pyrobnn.study.results import group_columns
from pyrobnn.study.sources import Source, permuted
from pyrobnn.study.stages import Pretrain, Transfer
from pyrobnn.study.study_file import Study
from pyrobnn.study.transfer_priors import names_earlier_task

Row = dict[str, Any]

# By `choose_by`: the column of a trial, and the sign that makes it a loss.
_CRITERIA = {"nll": ("valid_nll", 1), "accuracy": ("valid_accuracy", -1), "bound": ("bound", 1)}


@dataclass(frozen=True)
class Run:
    """One model on one split with one seed: what a study's arms and its sweep have in common.

    Attributes:
        origin: The rows of the `[transfer]` stage, if there is one.
    """

    study: Study
    source: Source
    origin: Source | None
    model: Model
    seed: int
    cache: Path
    device: str | None

    @property
    def labels(self) -> Row:
        """The columns that identify this run in the results."""
        data = self.source.data.name
        return {
            "data": data,
            "model": self.model.name,
            "split": self.source.split,
            "seed": self.seed,
        }

    @property
    def pretraining(self) -> Fit:
        """The fit of the `[pretrain]` stage, which post-hoc arms and the sweep share."""
        assert self.study.pretrain is not None
        return self._fit(self._staged(self.study.pretrain))

    @property
    def transfer(self) -> Fit:
        """The fit of the `[transfer]` stage, which every data set and split shares."""
        stage = self.study.transfer
        assert stage is not None and self.origin is not None
        fit = self._fit(self._staged(stage), as_trained=stage.pretrained)
        return dataclasses.replace(fit, source=self.origin)

    def shared_fit(self, arm: Arm) -> Fit | None:
        """Return the stage that `arm` builds on, if any."""
        if arm.pretrained:
            return self.pretraining
        return self.transfer if self.study.transfer and arm.transfer else None

    def first_tasks(self, arm: Arm) -> list[Fit]:
        """Return the fit with which each point of the arm's grid begins."""
        return [self._tasks(candidate, arm)[0] for candidate in arm.candidates(self.model)]

    def rows(self) -> Split:
        """Return the split as the model takes it."""
        return self.source.load(self.model, self.cache)

    def score(self, arm: Arm) -> dict[str, Any]:
        """Fit `arm`, choosing from its grid; return its "facts" and the rows of each table."""
        return remembered(self.score_file(arm), lambda: self._score(arm))

    def score_file(self, arm: Arm) -> Path:
        """Return where the result of `score` is kept."""
        study = self.study
        fits = [(self._tasks(c, arm)[-1].key, c.choice) for c in arm.candidates(self.model)]
        tests = (self.source.test_key, study.angles, study.temperatures, self._certifying)
        return self.cache / "cells" / f"{key(fits, tests, study.choose_by, self._scoring)}.json"

    def posterior(self, arm: Arm) -> Posterior:
        """Return the posterior that `score` tests."""
        return self._tasks(self._choose(arm)[0], arm)[-1].posterior()

    def certificate(self, arm: Arm) -> Certificate:
        """Return that posterior's certificate."""
        return self._certify(self._tasks(self._choose(arm)[0], arm)[-1])

    def sweep(self) -> Path:
        """Run the study's sweep on the pretrained network; return its NetCDF file."""
        assert self.study.sweep is not None
        grid, angles = self.study.sweep.grid, self.study.angles

        def write(path: Path) -> None:
            model = dataclasses.replace(self.model, prior={"type": "LastLayer"})
            weights, split = self.pretraining.posterior().weights(1)[0], self.rows()
            trained = model.build(split, self.seed, weights).on_device(self.device)
            tests = {angle: split.rotated(angle) for angle in angles}
            models = {model.name: {self.seed: trained}}
            scores = diagnostics.sweep(models, split.train, tests, grid)
            scores.to_netcdf(path, engine="h5netcdf")

        name = key(self.pretraining.key, self.model.name, self.source.test_key, angles, grid)
        return stored(self.cache / "sweeps" / f"{name}.nc", write)

    @property
    def _drawing(self) -> Row:
        return {"num_samples": self.study.num_samples, "seed": self.seed}

    @property
    def _scoring(self) -> Row:
        return {"level": self.study.level, **self._drawing}

    @property
    def _certifying(self) -> Row:
        stage = self.study.certificate
        return {} if stage is None else vars(stage) | {"tried": self.study.tried, "seed": self.seed}

    def _staged(self, stage: Pretrain | Transfer) -> Candidate:
        model = dataclasses.replace(self.model, prior=stage.prior or self.model.prior)
        return Candidate(model, build(stage.method, METHODS, "a stage"), "")

    def _fit(self, candidate: Candidate, **options: Any) -> Fit:
        where: Row = {"seed": self.seed, "cache": self.cache, "device": self.device}
        options["row_hashes"] = self.study.certificate is not None
        return Fit(source=self.source, candidate=candidate, **where, **options)

    def _tasks(self, candidate: Candidate, arm: Arm) -> list[Fit]:
        """Return a fit for each task of the sequence, or the only one if there is no sequence."""
        stage = self.shared_fit(arm)
        options: Row = {"use_valid": arm.use_valid, "progressive": arm.progressive}
        options["pretraining" if arm.pretrained else "transfer"] = stage
        if self.study.steps:
            method = with_steps(candidate.method, self.study.steps, self.source.num_rows)
            candidate = dataclasses.replace(candidate, method=method)
        first = candidate
        if stage is None and names_earlier_task(candidate.model.prior):  # there is none yet
            first = dataclasses.replace(candidate, model=self.model)
        fits = [self._fit(first, **options)]
        for task in range(1, self.study.permutations or 1):
            fits.append(self._fit(candidate, task=task, previous=fits[-1], **options))
        return fits

    def _choose(self, arm: Arm) -> tuple[Candidate, list[Row]]:
        """Return the best candidate by the study's criterion, and every candidate's trial."""
        candidates = arm.candidates(self.model)
        if not arm.grid:
            return candidates[0], []
        trials = [{"choice": c.choice, **self._trial(self._tasks(c, arm))} for c in candidates]
        column, sign = _CRITERIA[self.study.choose_by]
        losses = [sign * trial.get(column, math.nan) for trial in trials]
        losses = [loss if math.isfinite(loss) else math.inf for loss in losses]
        if min(losses) == math.inf:
            raise DivergenceError(f"Every point of the grid diverged. {trials[0].get('error', '')}")
        return candidates[losses.index(min(losses))], trials

    def _trial(self, fits: list[Fit]) -> Row:
        def compute() -> Row:
            try:
                post, scores = fits[-1].posterior(), {}
                if (valid := self.rows().valid) is not None:
                    scores = _mean([self._evaluate(post, valid, fit.task) for fit in fits])
            except DivergenceError as error:
                return {"valid_nll": math.inf, "error": str(error)}
            kept = {f"valid_{name}": scores[name] for name in ("nll", "accuracy") if name in scores}
            return kept | _cost(post, fits)

        name = key(fits[-1].key, self._drawing)
        trial = remembered(self.cache / "trials" / f"{name}.json", compute)
        certifies = self.study.choose_by == "bound" and "error" not in trial
        return trial | _bound(self._certify(fits[-1])) if certifies else trial

    def _evaluate(self, post: Posterior, rows: Pair, task: int) -> Row:
        if isinstance(post, ProgressivePosterior):
            post = post.tasks[task]
        return diagnostics.evaluate(post, permuted(rows, task, self.source.split), **self._scoring)

    def _certify(self, fit: Fit) -> Certificate:
        def compute() -> Row:
            certificate = diagnostics.certify(
                fit.posterior(), self.rows().train, **self._certifying
            )
            return dataclasses.asdict(certificate)

        name = key(fit.key, self._certifying)
        parts = remembered(self.cache / "certificates" / f"{name}.json", compute)
        return Certificate(notes=tuple(parts.pop("notes")), **parts)

    def _score(self, arm: Arm) -> dict[str, Any]:
        chosen, trials = self._choose(arm)
        fits = self._tasks(chosen, arm)
        post, split = fits[-1].posterior(), self.rows()
        facts = _cost(post, fits) | split.baselines
        facts["parameters"] = post.record.num_parameters
        if "kl_weight" in post.record.settings:
            facts["kl_weight"] = post.record.settings["kl_weight"]
        facts |= group_columns(post, split, **self._scoring)
        if arm.pretrained:
            cost = _cost(self.pretraining.posterior(), [self.pretraining])
            facts |= {f"pretrain_{name}": value for name, value in cost.items()}
        if self.study.certificate:
            facts |= _bound(self._certify(fits[-1])) | {"gibbs_error": self._gibbs_error(post)}
        if trials:
            facts["choice"] = chosen.choice
        if post.record.warnings:
            facts["warnings"] = " ".join(post.record.warnings)
        result = {"trials": trials, "facts": facts}
        if self.study.permutations:
            return result | self._score_sequence(post, fits)
        result["tests"] = [
            {"rotation": angle, **self._evaluate(post, split.rotated(angle), 0)}
            for angle in self.study.angles
        ]
        result["ood"] = [
            {"ood": name, **diagnostics.evaluate_ood(post, split.test, x, **self._drawing)}
            for name, x in split.ood.items()
        ]
        if isinstance(post, GaussianPosterior):
            result["temperatures"] = [
                {"temperature": value, **self._evaluate(post.sampled_at(value), split.test, 0)}
                for value in self.study.temperatures
            ]
        return result

    def _score_sequence(self, post: Posterior, fits: list[Fit]) -> dict[str, list[Row]]:
        """Test each task just after it was learned, and again after the last one."""
        test, count = self.rows().test, len(fits)
        new = [self._evaluate(fit.posterior(), test, fit.task) for fit in fits[:-1]]
        final = [self._evaluate(post, test, fit.task) for fit in fits]
        tasks = [{"task": n, "after": n, **scores} for n, scores in enumerate(new, 1)]
        tasks += [{"task": n, "after": count, **scores} for n, scores in enumerate(final, 1)]
        lost = fmean(a["accuracy"] - b["accuracy"] for a, b in zip(new, final[:-1], strict=True))
        return {"tests": [{"rotation": 0, **_mean(final), "forgetting": lost}], "tasks": tasks}

    def _gibbs_error(self, post: Posterior) -> float:
        """Estimate on the test rows the error that a certificate bounds."""
        rows = post.model.rows(preprocess(self.rows().test, post.preprocessing))
        with torch.no_grad():
            return fmean(sampled_errors(post, rows, self._certifying["num_samples"], self.seed))


def _bound(certificate: Certificate) -> Row:
    return {name: getattr(certificate, name) for name in ("bound", "sampled_error", "kl")}


def _mean(rows: list[Row]) -> Row:
    return {name: fmean(row.get(name, 0) for row in rows) for name in rows[0]}


def _cost(last: Posterior, fits: list[Fit]) -> Row:
    """Add up the cost of a sequence's fits, the last of which is already open."""
    records = [*(fit.posterior().record for fit in fits[:-1]), last.record]
    return {name: sum(getattr(r, name) for r in records) for name in ("seconds", "gradient_steps")}
