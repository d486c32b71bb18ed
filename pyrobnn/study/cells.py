"""The units of a study's work. Each keeps its result in the cache, so none is done twice."""

import dataclasses
import functools
import math
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pyrobnn import diagnostics
from pyrobnn.data.declared import Data
from pyrobnn.data.splits import Split, load_split
from pyrobnn.errors import DivergenceError
from pyrobnn.inference import METHODS, fit
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior, load
from pyrobnn.settings import build
from pyrobnn.study.arms import Arm, Candidate
from pyrobnn.study.cache import fingerprint, key, remembered, stored
from pyrobnn.study.declared import Study
from pyrobnn.study.model import Model

_AUGMENTED_BATCH = 128  # for methods that set no batch size


@dataclass(frozen=True, eq=False)
class Source:
    """One split of a data set as a worker can load it, with hashes of what it holds.

    Attributes:
        fit_key: Covers the training and validation rows, and how they are fed to a network.
        test_key: Covers the test rows and the OOD sets.
    """

    data: Data
    split: int
    folder: Path | None
    fit_key: str
    test_key: str

    @classmethod
    def of(cls, data: Data, split: int, folder: Path | None, loaded: Split) -> "Source":
        """Describe `loaded`, which `load_split(data, split, folder)` returned."""
        fitted = fingerprint((loaded.train, loaded.valid))
        tested = fingerprint((loaded.test, *loaded.ood.values()))
        fit_key = key(fitted, loaded.preprocessing, data.augment)
        return cls(data, split, folder, fit_key, key(tested, list(loaded.ood)))

    @functools.lru_cache(maxsize=1)  # noqa: B019 (one split stays loaded, on purpose)
    def load(self) -> Split:
        """Return the rows themselves."""
        return load_split(self.data, self.split, self.folder)


@dataclass(frozen=True)
class Run:
    """One model on one split with one seed: what a study's arms and its sweep have in common."""

    study: Study
    source: Source
    model: Model
    seed: int
    cache: Path
    device: str | None

    @property
    def labels(self) -> dict[str, Any]:
        """The columns that identify this run in the results."""
        data = self.source.data.name
        return {
            "data": data,
            "model": self.model.name,
            "split": self.source.split,
            "seed": self.seed,
        }

    @property
    def pretraining(self) -> Candidate:
        """The model and method of the `[pretrain]` stage."""
        stage = self.study.pretrain
        assert stage is not None
        model = dataclasses.replace(self.model, prior=stage.prior or self.model.prior)
        return Candidate(model, build(stage.method, METHODS, "[pretrain]"), "")

    def pretrain(self) -> Path:
        """Fit the network that post-hoc arms and the sweep share; return its posterior's file."""
        return self._fit(self.pretraining, pretrained=False, use_valid=True)

    def score(self, arm: Arm) -> dict[str, Any]:
        """Fit `arm`, choosing from its grid, and return its "tests", "ood" scores and "facts"."""
        return remembered(self.score_file(arm), lambda: self._score(arm))

    def score_file(self, arm: Arm) -> Path:
        """Return where the result of `score` is kept."""
        candidates = arm.candidates(self.model)
        fits = [(self._key(c, arm.pretrained, arm.use_valid), c.choice) for c in candidates]
        name = key(fits, self.source.test_key, self.study.angles, self._scoring)
        return self.cache / "cells" / f"{name}.json"

    def posterior(self, arm: Arm) -> Posterior:
        """Return the posterior that `score` tests."""
        return self._open(self._choose(arm)[0], arm)

    def sweep(self) -> Path:
        """Run the study's sweep on the pretrained network; return its NetCDF file."""
        assert self.study.sweep is not None
        grid, angles = self.study.sweep.grid, self.study.angles

        def write(path: Path) -> None:
            split = self.source.load()
            model = dataclasses.replace(self.model, prior={"type": "LastLayer"})
            trained = self._build(model, pretrained=True)
            trained.network.module.to(self.device)
            tests = {angle: split.rotated(angle) for angle in angles}
            models = {model.name: {self.seed: trained}}
            found = diagnostics.sweep(models, split.train, tests, grid)
            found.to_netcdf(path, engine="h5netcdf")

        start = self._key(self.pretraining, pretrained=False, use_valid=True)
        name = key(start, self.model.name, self.source.test_key, angles, grid)
        return stored(self.cache / "sweeps" / f"{name}.nc", write)

    @property
    def _drawing(self) -> dict[str, Any]:
        return {"num_samples": self.study.num_samples, "seed": self.seed}

    @property
    def _scoring(self) -> dict[str, Any]:
        return {"level": self.study.level, **self._drawing}

    def _key(self, candidate: Candidate, pretrained: bool, use_valid: bool) -> str:
        start = self._key(self.pretraining, False, True) if pretrained else None
        model = candidate.model
        parts = (model.net, model.prior, model.likelihood, candidate.method)
        return key(self.source.fit_key, parts, self.seed, start, use_valid)

    def _build(self, model: Model, pretrained: bool) -> BNN:
        weights = load(self.pretrain()).weights(1)[0] if pretrained else None
        return model.build(self.source.load(), self.seed, weights)

    def _fit(self, candidate: Candidate, pretrained: bool, use_valid: bool) -> Path:
        def write(path: Path) -> None:
            split, method = self.source.load(), candidate.method
            size = getattr(method, "batch_size", None) or _AUGMENTED_BATCH
            fit(
                self._build(candidate.model, pretrained),
                split.augmented(size) if self.source.data.augment else split.train,
                method,
                seed=self.seed,
                pretrained=pretrained,
                valid=split.valid if use_valid else None,
                device=self.device,
                progress=False,
                preprocessing=split.preprocessing,
                checkpoint=progress,
                on_interrupt="raise",
            ).save(path)

        name = self._key(candidate, pretrained, use_valid)
        progress = self.cache / "checkpoints" / key(name, str(self.device))
        path = stored(self.cache / "fits" / f"{name}.safetensors", write)
        shutil.rmtree(progress, ignore_errors=True)
        return path

    def _open(self, candidate: Candidate, arm: Arm) -> Posterior:
        return load(self._fit(candidate, arm.pretrained, arm.use_valid), device=self.device)

    def _choose(self, arm: Arm) -> tuple[Candidate, list[dict[str, Any]]]:
        """Return the candidate with the lowest validation NLL, and every candidate's trial."""
        candidates = arm.candidates(self.model)
        if not arm.grid:
            return candidates[0], []
        trials = [{"choice": c.choice, **self._trial(c, arm)} for c in candidates]
        losses = [t["valid_nll"] if math.isfinite(t["valid_nll"]) else math.inf for t in trials]
        if min(losses) == math.inf:
            raise DivergenceError(f"Every point of the grid diverged. {trials[0].get('error', '')}")
        return candidates[losses.index(min(losses))], trials

    def _trial(self, candidate: Candidate, arm: Arm) -> dict[str, Any]:
        def compute() -> dict[str, Any]:
            try:
                post = self._open(candidate, arm)
            except DivergenceError as error:
                return {"valid_nll": math.inf, "error": str(error)}
            scores = diagnostics.evaluate(post, self.source.load().valid, **self._scoring)
            return {"valid_nll": scores["nll"], **_cost(post)}

        name = key(self._key(candidate, arm.pretrained, arm.use_valid), self._drawing)
        return remembered(self.cache / "trials" / f"{name}.json", compute)

    def _score(self, arm: Arm) -> dict[str, Any]:
        chosen, trials = self._choose(arm)
        post, split = self.posterior(arm), self.source.load()
        facts: dict[str, Any] = _cost(post) | split.baselines
        facts["parameters"] = post.record.num_parameters
        if "kl_weight" in post.record.settings:
            facts["kl_weight"] = post.record.settings["kl_weight"]
        if arm.pretrained:
            facts |= {f"pretrain_{k}": v for k, v in _cost(load(self.pretrain())).items()}
        if trials:
            facts["choice"] = chosen.choice
        if post.record.warnings:
            facts["warnings"] = " ".join(post.record.warnings)
        tests = [
            {"rotation": angle, **diagnostics.evaluate(post, split.rotated(angle), **self._scoring)}
            for angle in self.study.angles
        ]
        ood = [
            {"ood": name, **diagnostics.evaluate_ood(post, split.test, x, **self._drawing)}
            for name, x in split.ood.items()
        ]
        return {"tests": tests, "ood": ood, "trials": trials, "facts": facts}


def _cost(post: Posterior) -> dict[str, Any]:
    return {"seconds": post.record.seconds, "gradient_steps": post.record.gradient_steps}
