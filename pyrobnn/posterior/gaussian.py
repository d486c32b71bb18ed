"""The Gaussian posterior of the Laplace approximation."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.curvature import Covariance, Curvature, Linearization
from pyrobnn.data.inputs import Inputs, concatenate, in_batches
from pyrobnn.errors import IncompatibleError, warn
from pyrobnn.models import BNN, Bernoulli
from pyrobnn.network.probe import Probe
from pyrobnn.posterior.base import Posterior, Prediction, Values, check_outputs
from pyrobnn.posterior.classification import ClassificationPrediction
from pyrobnn.posterior.components import from_normal, points_needed
from pyrobnn.posterior.latents import Latents, prior_precision
from pyrobnn.posterior.links import link_with_entropy

MAX_OUTPUTS = 128  # with more outputs a row, drawing functions is cheaper than a covariance
_MAX_LINK_OUTPUTS = 1024
_COVARIANCE_BUDGET = 2**22


@dataclass(frozen=True, kw_only=True)
class Predictive:
    """How a Gaussian over weights becomes a prediction; `Laplace` describes the fields."""

    linearized: bool = True
    link: str = "mc"
    temperature: float = 1.0
    logit_scale: float = 1.0
    prior_scaling: float = 1.0
    curvature_scaling: float = 1.0


class GaussianPosterior(Posterior):
    """N(mode, τ · (β · curvature_scale · G + α · prior precision)⁻¹) over the priors' sites.

    The mode and the prior precision are those of `model`, and α, β and τ those of `predictive`.
    The sites are the random weights themselves, unless a learned prior whitens them.

    Attributes:
        curvature: The generalised Gauss-Newton matrix G, in some structure.
        curvature_scale: Its factor, from the likelihood's temperature and the tuned noise.
        values: The likelihood's sites, at their tuned values.
        log_evidence: The Laplace estimate of log p(y | x) at those values, at temperature 1.
        unseen: Only while an ensemble is being fitted, this member's logits on held-out rows.
    """

    form = "gaussian"

    def __init__(
        self,
        model: BNN,
        target_shape: tuple[int, ...],
        *,
        curvature: Curvature,
        curvature_scale: float,
        values: Values,
        log_evidence: float,
        predictive: Predictive,
    ) -> None:
        super().__init__(model, target_shape)
        self.curvature, self.curvature_scale = curvature, curvature_scale
        self.values, self.log_evidence, self.predictive = values, log_evidence, predictive
        self.unseen: Any = None

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance of the priors' sites, flattened in the order of the parameters."""
        return self.curvature.covariance(*self.precision_terms())

    def precision_terms(self) -> tuple[Tensor, float]:
        """Return the precision's multiple of the identity, by block, and its multiple of G."""
        given = self.predictive
        return (
            prior_precision(self.model) * (given.prior_scaling / given.temperature),
            self.curvature_scale * given.curvature_scaling / given.temperature,
        )

    def kl_divergence(self) -> float:
        """Return KL(posterior ‖ prior) over the random weights, in nats."""
        return self.covariance.kl_divergence(prior_precision(self.model), self.second_moments())

    def second_moments(self) -> Tensor:
        """Return the expected squared norm of each block's sites, in float64."""
        return Latents(self.model).squares() + self.covariance.block_traces()

    @property
    def linearization(self) -> Linearization:
        """The network's first-order expansion around the mode."""
        return Latents(self.model).linearization()

    def joint(self, x: Any) -> tuple[Tensor, Tensor]:
        """Return the linearised outputs' mean (rows, K) and covariance (rows · K, rows · K).

        The covariance is of the function, without noise, and is ordered as `mean.flatten()`.
        """
        inputs = concatenate(list(self._read(x)))
        mean, covariance = self.covariance.joint_moments(self.linearization, inputs)
        mean = mean.reshape(len(mean), -1)
        if self.preprocessing is None or self.task != "regression":
            scale = self.predictive.logit_scale
            return mean * scale, covariance.to(mean.dtype) * scale**2
        # A table has one target. Any further output describes its noise, and has no units.
        shifts, scales = torch.zeros_like(mean).double(), torch.ones_like(mean).double()
        shifts[:, 0], scales[:, 0] = (
            self.preprocessing.target_shift,
            self.preprocessing.target_scale,
        )
        return mean * scales + shifts, covariance * scales.flatten().outer(scales.flatten())

    def state(self) -> tuple[dict[str, Any], Values]:
        tensors = {f"curvature/{name}": value for name, value in self.curvature.tensors().items()}
        tensors |= {f"values/{name}": value for name, value in self.values.items()}
        return {
            "structure": self.curvature.structure,
            "curvature_scale": self.curvature_scale,
            "log_evidence": self.log_evidence,
            "predictive": asdict(self.predictive),
        }, tensors

    def start(self, index: int) -> Values:
        return self.model.network.state_dict({})

    def _chunks(self, count: int, seed: int) -> Iterator[Values]:
        latents = Latents(self.model)
        mode = latents.mode()
        for offsets in self._offsets(count, seed):
            yield latents.sites.unflatten(mode + offsets) | self._values(len(offsets))

    def _offsets(self, count: int, seed: int) -> Iterator[Tensor]:
        generator = seeds.generator(seed, "draws", device=self.model.network.device)
        size = min(self._chunk_size(), 32)
        for at in range(0, count, size):
            yield self.covariance.sample(size, generator)[: count - at]

    def _values(self, count: int) -> Values:
        return {name: value.expand(count, *value.shape) for name, value in self.values.items()}

    def _outputs(self, x: Inputs, found: Probe, count: int, seed: int) -> tuple[Tensor, Values]:
        # A network is linear in its last layer, where drawing networks is exact and cheaper.
        if self.model.only_head_is_random(found) or not self.predictive.linearized:
            outputs, _ = super()._outputs(x, found, count, seed)
        else:
            linearization, size = self.linearization, max(1, found.batch_size // 16)
            batches = in_batches(x, size)
            changes = [
                torch.cat([linearization.jvp(batch, offsets) for batch in batches], 1)
                for offsets in self._offsets(count, seed)
            ]
            outputs = torch.cat([linearization.output(batch) for batch in batches]) + torch.cat(
                changes
            )
        return outputs * self.predictive.logit_scale, self._values(count)

    def _predict(self, x: Inputs, found: Probe, num_samples: int | None, seed: int) -> Prediction:
        size, link = found.output[0].numel(), self.predictive.link
        if not self.predictive.linearized or (size > MAX_OUTPUTS and link == "mc"):
            return super()._predict(x, found, num_samples, seed)
        if size > _MAX_LINK_OUTPUTS:
            raise IncompatibleError(
                f"link={link!r} needs the covariance of all {size:,} outputs of a row, and "
                f"{_MAX_LINK_OUTPUTS} is the limit. The default link='mc' has none."
            )
        linearization, step = self.linearization, max(1, _COVARIANCE_BUDGET // size**2)
        parts: list[Any] = []
        for rows in in_batches(x, step):
            moments = self.covariance.output_moments(linearization, rows, dtype=torch.float64)
            if self.task == "regression":
                self._check_grid(*moments, num_samples)
            parts.append(self.from_moments(*moments, num_samples=num_samples, seed=seed))
        return type(parts[0]).join(parts)

    def _check_grid(self, mean: Tensor, covariance: Tensor, num_samples: int | None) -> None:
        check_outputs(covariance[None])
        check_outputs(mean[None])
        needed = points_needed(self.model.likelihood, mean, covariance, self.values)
        if needed > (num_samples or 0):
            warn(
                f"For some rows the posterior is so much wider than the noise that log_prob and "
                f"narrow intervals are inexact. Predict those with num_samples={2 * needed}."
            )

    def from_moments(
        self, mean: Tensor, covariance: Tensor, *, num_samples: int | None = None, seed: int = 0
    ) -> Prediction:
        """Predict from the outputs' mean (rows, ...) and covariance (rows, K, K).

        Give the covariance in float64: under a wide prior, the variance that all logits share
        would swamp their differences in float32.
        """
        check_outputs(covariance[None])
        scale, mean = self.predictive.logit_scale, mean.to(self.model.network.dtype)
        if self.task == "regression":
            check_outputs(mean[None])
            parts = self.model.likelihood, mean, covariance, self.values, self.target_shape
            return from_normal(*parts, num_samples=num_samples, seed=seed)
        arranged = self._logits(mean[None] * scale)
        log_probs, expected_entropy = link_with_entropy(
            self.predictive.link,
            arranged.reshape(-1, arranged.shape[-1]),
            self.logit_covariance(mean, covariance) * scale**2,
            num_samples=num_samples,
            seed=seed,
        )
        return ClassificationPrediction(
            log_probs.reshape(arranged.shape),
            mean.new_ones(1),
            expected_entropy.reshape(arranged.shape[1:-1]),
            self._class_dim,
            ignore_index=self.model.likelihood.ignore_index,
        )

    def logit_covariance(self, mean: Tensor, covariance: Tensor) -> Tensor:
        """Cut out each position's own block: (rows · positions, classes, classes)."""
        if isinstance(self.model.likelihood, Bernoulli):
            return _binary_covariance(
                covariance.diagonal(dim1=1, dim2=2).flatten(), self.predictive.link
            )
        entries = torch.arange(math.prod(mean.shape[1:]), device=mean.device).reshape(
            mean[:1].shape
        )
        index = self.model.likelihood.logits(entries)
        index = index.reshape(-1, index.shape[-1])
        return covariance[:, index[:, :, None], index[:, None, :]].flatten(0, 1)


def _binary_covariance(variance: Tensor, link: str) -> Tensor:
    """Return the covariance of two logits (0, f), given that of f.

    The bridges condition on the logits' sum, so they get two independent halves instead.
    """
    pattern = [[0.5, 0.0], [0.0, 0.5]] if "bridge" in link else [[0.0, 0.0], [0.0, 1.0]]
    return variance[:, None, None] * variance.new_tensor(pattern)
