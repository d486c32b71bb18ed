"""One fit of a study, with the fits that it builds on. Each is kept in the cache."""

import dataclasses
import math
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from pyrobnn.errors import IncompatibleError
from pyrobnn.inference import fit, fit_progressive
from pyrobnn.inference.method import Method
from pyrobnn.models import BNN
from pyrobnn.posterior import Posterior, load
from pyrobnn.study import timm_net
from pyrobnn.study.arms import Candidate
from pyrobnn.study.cache import key, stored
from pyrobnn.study.datasets import Split
from pyrobnn.study.model import load_declared
from pyrobnn.study.sources import Source, permuted
from pyrobnn.study.transfer_priors import start_from, with_earlier_priors

_AUGMENTED_BATCH = 128  # for methods that set no batch size


@dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """All that defines a posterior, and nothing else but where to compute and keep it.

    Attributes:
        use_valid: Whether `fit` gets the validation rows.
        pretraining: The fit whose weights are taken as the mode.
        as_trained: Take a timm network's own weights and head as the mode, and its own
            predictions as the labels.
        transfer: The fit on a source task, which gives the start and any learned priors.
        task: The place in a sequence, which sets the order of the pixels.
        previous: The fit of the task before. It takes over from `transfer`, unless `progressive`.
        progressive: Add a column to `previous`.
        row_hashes: Keep the rows' hashes in the file, as a certificate needs.
    """

    source: Source
    candidate: Candidate
    seed: int
    cache: Path
    device: str | None
    use_valid: bool = True
    pretraining: "Fit | None" = None
    as_trained: bool = False
    transfer: "Fit | None" = None
    task: int = 0
    previous: "Fit | None" = None
    progressive: bool = False
    row_hashes: bool = False

    @cached_property
    def key(self) -> str:
        """The hash that names its file."""
        model = self.candidate.model
        parts = (model.net, model.prior, model.likelihood, model.pyro, self.candidate.method)
        earlier = [each and each.key for each in (self.pretraining, self.transfer, self.previous)]
        order = self.task and (self.task, self.source.split)
        flags = (self.use_valid, self.as_trained, self.progressive, self.row_hashes)
        return key(self.source.fit_key, parts, self.seed, earlier, order, flags)

    def rows(self) -> Split:
        """Return the split as the network takes it, before any permutation."""
        split = self.source.load(self.candidate.model, self.cache)
        if not self.as_trained:
            return split
        classes = timm_net.trained_classes(self.candidate.model.net["name"])
        return dataclasses.replace(split, sizes=split.sizes | {"num_classes": classes})

    def file(self) -> Path:
        """Return the posterior's file, after fitting it if the cache has none."""
        path = stored(self.cache / "fits" / f"{self.key}.safetensors", self._write)
        shutil.rmtree(self._checkpoint, ignore_errors=True)
        return path

    def posterior(self) -> Posterior:
        """Return the posterior, on the study's device."""
        path, model = self.file(), self.candidate.model
        if model.net["type"] != timm_net.TIMM:
            return load_declared(path, self.device)
        return load(path, model.build(self.rows(), self.seed).network.module, device=self.device)

    def model(self) -> BNN:
        """Return the model that is fitted, with the weights and priors that earlier fits give."""
        weights = self.pretraining.posterior().weights(1)[0] if self.pretraining else None
        before = self.previous if self.previous and not self.progressive else self.transfer
        earlier = before.posterior() if before else None
        model = self.candidate.model.build(self.rows(), self.seed, weights)
        if earlier is None:
            return model
        return with_earlier_priors(
            start_from(model, earlier, fresh_head=before is self.transfer), earlier
        )

    @property
    def _checkpoint(self) -> Path:
        return self.cache / "checkpoints" / key(self.key, str(self.device))

    def _write(self, path: Path) -> None:
        model, method = self.model(), self.candidate.method
        earlier = self.previous.posterior() if self.previous and self.progressive else None
        split, number = self.rows(), self.source.split
        train: Any = permuted(split.train, self.task, number)
        valid = permuted(split.valid, self.task, number) if split.valid and self.use_valid else None
        if self.as_trained:
            with torch.no_grad():
                outputs = torch.cat([model.network({}, x) for x in train[0].split(64)])
            train = train[0], outputs.argmax(1)
        if self.source.data.augment:
            train = split.augmented(getattr(method, "batch_size", None) or _AUGMENTED_BATCH)
        options: dict[str, Any] = {"seed": self.seed, "valid": valid, "device": self.device}
        options |= {"progress": False, "on_interrupt": "raise"}
        if self.progressive:
            posterior: Posterior = fit_progressive(model, train, method, earlier=earlier, **options)
        else:
            posterior = fit(
                model,
                train,
                method,
                pretrained=self.as_trained or self.pretraining is not None,
                preprocessing=split.preprocessing,
                checkpoint=self._checkpoint,
                **options,
            )
        self.candidate.model.save(posterior, split, path, self.row_hashes)


def with_steps(method: Any, steps: int, num_rows: int) -> Method:
    """Fill in the epochs that make at least `steps` steps, wherever a method leaves them out."""
    for inner in ("training", "method"):
        if isinstance(getattr(method, inner, None), Method):
            changed = with_steps(getattr(method, inner), steps, num_rows)
            method = dataclasses.replace(method, **{inner: changed})
    if getattr(method, "epochs", 0) is not None:
        return method
    if method.batch_size is None:
        raise IncompatibleError(f"'steps' needs a batch_size for {type(method).__name__}.")
    per_epoch = math.ceil(num_rows / method.batch_size)
    return dataclasses.replace(method, epochs=math.ceil(steps / per_epoch))
