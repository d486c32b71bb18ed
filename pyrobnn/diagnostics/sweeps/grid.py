"""Laplace posteriors of one trained network over a grid of settings, sharing all that they can.

| Work | Done once for each |
|---|---|
| The network below a random last layer | row |
| The curvature and its eigendecomposition | structure |
| The Jacobians of a test row | structure |
| The covariance of its outputs | structure, prior precision and pair of temperatures |
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.inputs.arguments import Inputs, named_parts
from pyrobnn.data.rows.rows import Rows
from pyrobnn.diagnostics.scores.evaluation import Tally, score
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference import AutoLaplace
from pyrobnn.inference.laplace.expansion import Expansion, Tuned
from pyrobnn.inference.laplace.method import Laplace
from pyrobnn.inference.laplace.tuning import Tuning
from pyrobnn.inference.preparation.standardizing import for_methods
from pyrobnn.inference.targets.point_scores import score_weights
from pyrobnn.models import BNN, Categorical, Isotropic
from pyrobnn.models.head import Head
from pyrobnn.network.probe import Probe, probe_network
from pyrobnn.posterior import ClassificationPrediction, GaussianPosterior
from pyrobnn.posterior.forms.gaussian import MAX_OUTPUTS
from pyrobnn.posterior.latents import Latents
from pyrobnn.posterior.predictions.links import link_log_probs

Setting = tuple[float | None, Laplace]  # a prior precision, or None for the model's own priors

_MAX_ROWS = 2048
_MAX_NUMBERS = 2**25  # in a run of rows, and in their Jacobians


class Grid:
    """The posteriors that `fit(model, train, method, pretrained=True)` gives for each setting.

    Args:
        model: A trained model, bound to `train`.
        probe: Its probe.
        advance: Called with the number of rows just read.
    """

    def __init__(
        self,
        model: BNN,
        probe: Probe,
        train: Rows,
        settings: Sequence[Setting],
        seed: int,
        advance: Callable[[int], None],
    ) -> None:
        if Latents(model).whitening and any(precision for precision, _ in settings):
            raise IncompatibleError(
                "The grid's 'prior_precision' would replace the model's learned prior. Drop that "
                "key, or sweep a model with Isotropic()."
            )
        self._in_units, model = model, for_methods(model)
        self._whole, self._probe, self._model = model, probe, model
        self._settings, self._seed, self._advance = settings, seed, advance
        self._head: Head | None = None
        # Features with positions may differ in length from one batch of a loader to the next.
        if model.only_head_is_random(probe) and (train.in_memory or probe.output.ndim == 2):
            self._head = Head(model, probe)
            self._model = self._head.model
            inputs, targets = zip(*self._runs(train), strict=True)
            train = self._model.rows((torch.cat(inputs), torch.cat(targets)))  # type: ignore[arg-type]
        self._train, self._expansions = train, self._expand(train)
        if self._model is model:
            advance(len(train))
        self._tuned: dict[Any, tuple[Tuning, Tuned]] = {}

    def scores(self, test: Rows) -> list[dict[str, float]]:
        """Return `evaluate`'s scores for each setting."""
        tallies = [Tally() for _ in self._settings]
        linearization = Latents(self._model).linearization()
        sharing: dict[str, dict[Any, list[int]]] = {}
        for index, (precision, method) in enumerate(self._settings):
            key = precision, method.likelihood_temperature, method.temperature
            sharing.setdefault(method.structure, {}).setdefault(key, []).append(index)
        units = self._in_units.target_units
        for x, standard in self._runs(test):
            y = self._in_units.raw_targets(standard)
            for structure, groups in sharing.items():
                projected = None
                if self._probe.output[0].numel() <= MAX_OUTPUTS:
                    projected = self._expansions[structure].curvature.project(linearization, x)
                for indices in groups.values():
                    posts = [self._posterior(*self._settings[index]) for index in indices]
                    for index, prediction in zip(
                        indices, self._predict(posts, x, projected), strict=True
                    ):
                        raw = prediction if units is None else prediction.rescaled(*units)
                        tallies[index].add(score(raw, y, with_doubt=False))
        return [tally.summary() for tally in tallies]

    def _predict(self, posts: list[GaussianPosterior], x: Inputs, projected: Any) -> Iterator[Any]:
        """Predict with posteriors that have one covariance."""
        if projected is not None:
            mean, covariance = posts[0].covariance.moments(projected, dtype=torch.float64)
        for post in posts:
            # A closed-form link draws only for the mutual information, which no score needs.
            link, scale = post.predictive.link, post.predictive.logit_scale
            draws = None if link == "mc" else 1
            if projected is None:
                yield post.predict(x, num_samples=draws, seed=self._seed)
            elif draws and mean.ndim == 2 and isinstance(post.model.likelihood, Categorical):
                log_probs = link_log_probs(link, mean * scale, covariance * scale**2)
                unused = mean.new_full(mean.shape[:1], math.nan)
                yield ClassificationPrediction(
                    log_probs[None],
                    mean.new_ones(1),
                    unused,
                    ignore_index=post.model.likelihood.ignore_index,
                )
            else:
                yield post.from_moments(mean, covariance, num_samples=draws, seed=self._seed)

    def _runs(self, rows: Rows) -> Iterator[tuple[Inputs, Tensor]]:
        """Yield runs of rows as the swept model takes them: as features, if it is the head."""
        probe = self._probe
        numbers = sum(part[0].numel() for part in named_parts(next(rows.batches(1))[0]).values())
        if self._head is None:
            numbers += probe.output[0].numel() * min(probe.activations, self._model.num_random)
        room = 8 if probe.output.is_cuda else 1  # a GPU pays for each run, not for its size
        for x, y in rows.batches(max(1, room * min(_MAX_ROWS, _MAX_NUMBERS // numbers))):
            if self._head is not None:
                # Every batch reads all the weights, so its activations should outweigh them.
                stored = sum(block.size for block in self._whole.plan)
                size = max(probe.batch_size, min(stored // probe.activations, 4 * probe.batch_size))
                x = self._head.features(x, size)
            yield x, y
            self._advance(len(y))

    def _expand(self, train: Rows) -> Mapping[str, Expansion]:
        model, values = self._model, {}
        probe = probe_network(model.network, next(train.batches(2))[0])
        if model.likelihood.sites(probe.output):
            values = score_weights(model, {}, train, probe.batch_size)[1]
        return {
            structure: AutoLaplace(model, structure=structure).expand(
                model,
                train,
                values,
                probe,
                seeds.generator(self._seed, "curvature", device=model.network.device),
            )
            for structure in dict.fromkeys(method.structure for _, method in self._settings)
        }

    def _posterior(self, precision: float | None, method: Laplace) -> GaussianPosterior:
        """Set the prior precision if it is given, and tune whatever is left open as `fit` would."""
        model, heat = self._model, method.likelihood_temperature
        key = method.structure, precision, heat
        if key not in self._tuned:
            if precision is not None:
                priors = dict.fromkeys(model.random_blocks(), Isotropic(precision**-0.5))
                model = model.replace(plan=model.plan | priors)
            shape = model.likelihood.target_shape(self._probe.output)
            tuning = Tuning(model, self._expansions[method.structure], shape, method.tune, heat)
            size = self._probe.batch_size
            self._tuned[key] = (
                tuning,
                tuning.correct_for_softmax(tuning.by_evidence(), self._train, size),
            )
        tuning, tuned = self._tuned[key]
        return tuning.posterior(tuned, method.predictive_settings())
