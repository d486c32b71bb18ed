"""From a network's outputs, drawn or normal, to a prediction of its targets."""

import math
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from pyrobnn.errors import DivergenceError
from pyrobnn.models import Bernoulli, Categorical, Likelihood
from pyrobnn.models.sites import Values
from pyrobnn.posterior.predictions.classification import ClassificationPrediction, entropy
from pyrobnn.posterior.predictions.components import from_draws, from_normal
from pyrobnn.posterior.predictions.links import link_with_entropy, pooled
from pyrobnn.posterior.predictions.predictive_draws import PredictiveDraws
from pyrobnn.posterior.predictions.regression import RegressionPrediction

Prediction: TypeAlias = RegressionPrediction | ClassificationPrediction


@dataclass(frozen=True)
class Readout:
    """A likelihood, with the shape in which the user gave one row's targets."""

    likelihood: Likelihood
    target_shape: tuple[int, ...]

    @property
    def is_regression(self) -> bool:
        """Whether the targets are numbers rather than classes."""
        return self.likelihood.task == "regression"

    def from_draws(self, outputs: Tensor, values: Values) -> Any:
        """Average draws of the outputs, (draws, rows, ...), and of the likelihood's sites."""
        if self.is_regression:
            check_outputs(outputs)
            own = {site.name: values[site.name] for site in self.likelihood.sites(outputs[0])}
            return from_draws(self.likelihood.plain, outputs, own, self.target_shape)
        ignored = self.likelihood.ignore_index
        return ClassificationPrediction.from_logits(self.logits(outputs), self.class_dim, ignored)

    def from_moments(
        self,
        mean: Tensor,
        covariance: Tensor,
        values: Values,
        link: str,
        num_samples: int | None = None,
        seed: int = 0,
    ) -> Any:
        """Integrate over normal outputs with a mean (rows, ...) and a covariance (rows, K, K).

        Give the covariance in float64: under a wide prior, the variance that all logits share
        would swamp their differences in float32.
        """
        check_outputs(covariance[None])
        if self.is_regression:
            check_outputs(mean[None])
            parts = self.likelihood.plain, mean, covariance, values, self.target_shape
            return from_normal(*parts, num_samples=num_samples, seed=seed)
        arranged = self.logits(mean[None])
        log_probs, expected_entropy = link_with_entropy(
            link,
            arranged.reshape(-1, arranged.shape[-1]),
            self.logit_covariance(mean, covariance, link),
            num_samples=num_samples,
            seed=seed,
        )
        return ClassificationPrediction(
            log_probs.reshape(arranged.shape),
            mean.new_ones(1),
            expected_entropy.reshape(arranged.shape[1:-1]),
            self.class_dim,
            ignore_index=self.likelihood.ignore_index,
        )

    def from_pooled(self, mean: Tensor, variance: Tensor) -> ClassificationPrediction:
        """Apply `links.pooled` to mean outputs (rows, ...) and a variance for each label."""
        logits = self.logits(mean[None])
        check_outputs(variance)
        log_probs, temperature = pooled(logits, variance.reshape(logits.shape[1:-1]))
        expected_entropy, ignored = (
            entropy(log_probs[0]) / temperature,
            self.likelihood.ignore_index,
        )
        weights = mean.new_ones(1)
        return ClassificationPrediction(
            log_probs, weights, expected_entropy, self.class_dim, ignore_index=ignored
        )

    def in_chains(
        self, outputs: Tensor, values: Values, chains: int, units: Any
    ) -> PredictiveDraws:
        """Keep drawn outputs apart. `units` is a regression's shift and scale, or `None`."""
        if self.is_regression:
            mixture = self.from_draws(outputs, values)
            return PredictiveDraws.from_mixture(mixture, values, chains, units)
        logits, ignored = (
            self.logits(outputs).unflatten(0, (chains, -1)),
            self.likelihood.ignore_index,
        )
        values = {name: value.unflatten(0, (chains, -1)) for name, value in values.items()}
        return PredictiveDraws(logits, values, ignore_index=ignored, class_dim=self.class_dim)

    def logits(self, outputs: Tensor) -> Tensor:
        """Turn a classifier's (draws, rows, ...) outputs into logits with the classes last."""
        check_outputs(outputs)
        shape = self.likelihood.target_shape(outputs[0])
        if math.prod(shape) == math.prod(self.target_shape):  # else sequences of another length
            shape = self.target_shape
        return self.likelihood.logits(outputs).reshape(*outputs.shape[:2], *shape, -1)

    def logit_covariance(self, mean: Tensor, covariance: Tensor, link: str) -> Tensor:
        """Cut out each position's own block: (rows · positions, classes, classes)."""
        if isinstance(self.likelihood.plain, Bernoulli):
            # The logits are (0, f). A bridge conditions on their sum, so it gets two halves.
            pattern = [[0.5, 0.0], [0.0, 0.5]] if "bridge" in link else [[0.0, 0.0], [0.0, 1.0]]
            variance = covariance.diagonal(dim1=1, dim2=2).flatten()
            return variance[:, None, None] * variance.new_tensor(pattern)
        entries = torch.arange(mean[0].numel(), device=mean.device).reshape(mean[:1].shape)
        index = self.likelihood.logits(entries)
        index = index.reshape(-1, index.shape[-1])
        return covariance[:, index[:, :, None], index[:, None, :]].flatten(0, 1)

    @property
    def class_dim(self) -> int:
        """Where probabilities have their classes, counted from the end."""
        if isinstance(plain := self.likelihood.plain, Categorical) and self.target_shape:
            return plain.class_dim or -1
        return -1


def check_outputs(outputs: Tensor) -> None:
    """Raise rather than let NaN pass as a prediction."""
    if not outputs.sum().item() < math.inf and (outputs.isnan() | outputs.isposinf()).any():
        raise DivergenceError(
            "The network's output is not finite for some of these inputs. Check that they are on "
            "the scale of the training data."
        )
