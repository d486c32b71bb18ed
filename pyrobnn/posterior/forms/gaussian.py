"""The Gaussian posterior of the Laplace approximation."""

import copy
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.curvature import Covariance, Curvature, Linearization
from pyrobnn.curvature.structures.blockwise import BlockwiseCurvature
from pyrobnn.curvature.structures.restore import restore_curvature
from pyrobnn.data.inputs.arguments import Inputs, concatenate, in_batches
from pyrobnn.data.inputs.containers import as_tensor
from pyrobnn.data.rows.rows import Rows
from pyrobnn.data.tables.preprocessing import Encoded
from pyrobnn.errors import DataError, IncompatibleError
from pyrobnn.models import BNN
from pyrobnn.models.sites import Values
from pyrobnn.models.units import along_output
from pyrobnn.network.probe import Probe, probe_network
from pyrobnn.posterior.base import Posterior, Scales
from pyrobnn.posterior.io.packing import Saved, nest
from pyrobnn.posterior.latents import Latents, prior_precision
from pyrobnn.posterior.passes import Passes
from pyrobnn.posterior.predictions.readout import Prediction
from pyrobnn.posterior.serving.members import Member
from pyrobnn.posterior.tables import predicting
from pyrobnn.posterior.tokens import Drawn
from pyrobnn.posterior.transfer import LearnedPrior, PriorBuilder
from pyrobnn.posterior.updating import bayes_step

MAX_OUTPUTS = 128  # with more outputs a row, drawing functions is cheaper than a covariance
_MAX_LINK_OUTPUTS = 1024
_COVARIANCE_BUDGET = 2**22
_MARGIN = 10  # at the fitting temperature itself, some drawn networks still lose several nats


@dataclass(frozen=True, kw_only=True)
class Predictive:
    """How a Gaussian over weights becomes a prediction.

    `Laplace` describes the first fields. `spread_scale` is calibration's factor on the deviations.
    `link_mean` and `link_spread` are its factors on the logits and on their deviations within
    "pooled_probit", which leave the Gaussian as it is.
    """

    linearized: bool = True
    link: str = "mc"
    temperature: float = 1.0
    logit_scale: float = 1.0
    prior_scaling: float = 1.0
    curvature_scaling: float = 1.0
    spread_scale: float = 1.0
    link_mean: float = 1.0
    link_spread: float = 1.0

    @property
    def is_pooled(self) -> bool:
        """Whether a row's logits share one variance."""
        return self.linearized and self.link == "pooled_probit"


class GaussianPosterior(Posterior):
    """N(mode, τ · (β · curvature_scale · G + α · prior precision)⁻¹) over the priors' sites.

    The mode and the prior precision are those of `model`. `predictive` has α, β and τ, which is its
    `temperature` times the square of its `spread_scale`.

    The sites are the random weights themselves, unless a learned prior whitens them.

    Attributes:
        curvature: The generalised Gauss-Newton matrix G, in some structure.
        curvature_scale: Its factor, from the likelihood's temperature and the tuned noise.
        values: The likelihood's sites, at their tuned values.
        log_evidence: The Laplace estimate of log p(y | x) at those values, at temperature 1.
        shift: After `update`, the mean less the mode, around which the network stays linearised.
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
        shift: Tensor | None = None,
    ) -> None:
        super().__init__(model, target_shape)
        self.curvature, self.curvature_scale = curvature, curvature_scale
        self.values, self.log_evidence, self.predictive = values, log_evidence, predictive
        self.shift = shift

    @cached_property
    def covariance(self) -> Covariance:
        """The covariance of the priors' sites, flattened in the order of the parameters."""
        return self.curvature.covariance(*self.precision_terms())

    @property
    def logit_scale(self) -> float:  # type: ignore[override]
        """The factor on the logits in predictions."""
        return self.predictive.logit_scale

    def precision_terms(self) -> tuple[Tensor, float]:
        """Return the precision's multiple of the identity, by block, and its multiple of G."""
        given = self.predictive
        temperature = given.temperature * given.spread_scale**2
        return (
            prior_precision(self.model) * (given.prior_scaling / temperature),
            self.curvature_scale * given.curvature_scaling / temperature,
        )

    def kl_divergence(self) -> float:
        """Return KL(posterior ‖ prior) over the random weights, in nats."""
        return self.covariance.kl_divergence(prior_precision(self.model), self.second_moments())

    def determined(self) -> float:
        """Return MacKay's γ: how many directions the data fix, rather than the prior."""
        left_to_prior = self.precision_terms()[0] @ self.covariance.block_traces()
        return self.curvature.layout.size - float(left_to_prior)

    def second_moments(self) -> Tensor:
        """Return the expected squared norm of each block's sites, in float64."""
        squares = self.curvature.layout.block_sums(self._mean_sites().double().square())
        return squares + self.covariance.block_traces()

    @property
    def linearization(self) -> Linearization:
        """The network's first-order expansion around the mode."""
        return Latents(self.model).linearization()

    def joint(self, x: Any, *, batched: bool | None = None) -> tuple[Tensor, Tensor]:
        """Return the linearised outputs' mean (rows, K) and covariance (rows · K, rows · K).

        The covariance is of the function, without noise, and is ordered as `mean.flatten()`.

        Args:
            x: Inputs, as for `predict`.
            batched: Whether `x` is one tensor (batches, rows, ...). Both results then lead with
                that axis. Left out, it is so if only that gives outputs like those of the fit.
        """
        if self.preprocessing is not None and not isinstance(x, Encoded):
            return predicting.joint(self.preprocessing, x, self.joint)
        if batched or (batched is None and self._is_batched(x)):
            whole = as_tensor(x, "x")
            inputs, lead = next(self._read(whole.flatten(0, 1))), whole.shape[:2]
            mean, covariance = self.covariance.batch_moments(self.linearization, inputs, lead[1])
        else:
            inputs = concatenate(list(self._read(x)))
            mean, covariance = self.covariance.joint_moments(self.linearization, inputs)
            lead = mean.shape[:1]
        mean = self._shifted(mean, inputs)
        if (units := self.model.target_units) is None:
            factor = self.predictive.logit_scale
            return mean.reshape(*lead, -1) * factor, covariance.to(mean.dtype) * factor**2
        shift, scale = along_output(units, self.model.likelihood, mean)
        scales = scale.expand_as(mean[: lead[-1]]).flatten()
        return (mean * scale + shift).reshape(*lead, -1), covariance * scales.outer(scales)

    def _is_batched(self, x: Any) -> bool:
        if getattr(x, "ndim", 0) < 3 or len(self.target_shape) > 1:
            return False

        def suits(rows: Tensor) -> bool:
            try:
                output = probe_network(self.model.network, self.model.inputs(rows[:2])).output
            except DataError:
                return False
            return len(self.model.likelihood.target_shape(output)) <= 1 and output.ndim <= 2

        return not suits(whole := as_tensor(x, "x").detach()) and suits(whole[0])

    def _shifted(self, mean: Tensor, x: Inputs) -> Tensor:
        """Move the network's output to the linearised network's mean."""
        return mean if self.shift is None else mean + self.linearization.jvp(x, self.shift[None])[0]

    def _mean_sites(self) -> Tensor:
        mode = Latents(self.model).mode()
        return mode if self.shift is None else mode + self.shift

    def start(self, index: int) -> Values:
        if self.shift is None:
            return super().start(index)
        sites = Latents(self.model).sites.unflatten(self._mean_sites())
        return self.model.network.state_dict(self.model.weights(sites))

    def _taking_in(self, rows: Rows, seed: int) -> Self:
        other = self.with_predictive()
        other.curvature, other.shift = bayes_step(self, rows, seed)
        other.log_evidence = math.nan
        if self.record.head is not None:  # the network is linear in it
            other.model, other.shift = self.model.with_weights(other.start(0)), None
        return other

    def _served(self, count: int | None, seed: int) -> list[tuple[float, Member]]:
        if not self.predictive.linearized:
            member = super()._served(count, seed)[0][1]
            member.logit_scale *= self.predictive.link_mean
            return [(1.0, member)]
        return [(1.0, self.passes.served(count, seed))]

    @property
    def passes(self) -> Passes:
        """The linearised network, by forward passes alone."""
        return Passes(self)

    def weights(self, n: int, *, seed: int = 0) -> list[Values]:
        """Draw `n` state dicts of networks that score about as `predict` does.

        The Gaussian is that of the linearised network. It is wide along directions that are
        harmless only to first order, so real networks are drawn with the prior's share of the
        precision times min(10 / T, 1 / T²), with T the `record.fitting_temperature`. They keep the
        spread that the data determine, and far from the data differ less than `predict` allows;
        `LaplaceDiffusion` gives networks with more. A last layer, a linear regression and
        `predictive="sampled"` get the Gaussian's own draws, as `sample` always does.
        """
        factor = self.record.fitting_temperature
        last_layer = all(block.last for block in self.model.random_blocks())
        if factor == 1 or last_layer or not self.predictive.linearized:
            return super().weights(n, seed=seed)
        if factor is None:
            raise IncompatibleError(
                "This posterior has no record of the temperature at which networks drawn from it "
                "fit the data. Fit it again, or use LaplaceDiffusion() for networks that fit."
            )
        scaling = self.predictive.prior_scaling * min(_MARGIN, 1 / factor) / factor
        return Posterior.weights(self.with_predictive(prior_scaling=scaling), n, seed=seed)

    def networks(self, count: int | None, seed: int) -> list[Drawn]:
        factor = self.logit_scale * self.predictive.link_mean
        draw = partial(super().networks, count, seed)
        return [
            one._replace(factor=factor) for one in self._kept((count, seed, self.covariance), draw)
        ]

    def state(self) -> tuple[dict[str, Any], Values]:
        tensors = nest("curvature", self.curvature.tensors()) | nest("values", self.values)
        tensors |= {} if self.shift is None else {"shift": self.shift}
        return {
            "structure": self.curvature.structure,
            "curvature_scale": self.curvature_scale,
            "log_evidence": self.log_evidence,
            "predictive": asdict(self.predictive),
        }, tensors

    @classmethod
    def restore(cls, saved: Saved) -> Posterior:
        state, blocks = saved.state, saved.model.random_blocks()
        return cls(
            saved.model,
            saved.target_shape,
            curvature=restore_curvature(state["structure"], saved.tensors("curvature"), blocks),
            curvature_scale=state["curvature_scale"],
            values=saved.tensors("values"),
            log_evidence=state["log_evidence"],
            predictive=Predictive(**state["predictive"]),
            shift=saved.tensors().get("shift"),
        )

    def count_parameters(self) -> int:
        return super().count_parameters() + self.model.num_random  # the mode

    def with_predictive(self, **fields: Any) -> Self:
        """Return a copy with these fields of its `Predictive` replaced, and the same record."""
        other = copy.copy(self)
        vars(other).pop("covariance", None)
        other.predictive = replace(self.predictive, **fields)
        return other

    def calibrated(self, scales: Scales) -> Self:
        """Return a copy under these factors. The prior and the curvature stay as they are."""
        ratio = scales.spread / scales.mean  # a factor on the logits moves their spread too
        spread, logit_scale = self.predictive.spread_scale * ratio, self.logit_scale * scales.mean
        other = self._rescaled(ratio**2, spread_scale=spread, logit_scale=logit_scale)
        other.values = {name: value * scales.noise for name, value in self.values.items()}
        learned: dict[str, Any] = {name: value.tolist() for name, value in other.values.items()}
        learned |= {} if spread == 1 else {"spread_scale": spread}
        other.record = other.record.with_settings(logit_scale=logit_scale).noting(**learned)
        return other

    def sampled_at(self, temperature: float) -> Self:
        """Return what the same fit gives under `predictive="sampled"` and this temperature."""
        factor = temperature / self.predictive.temperature
        other = self._rescaled(factor, linearized=False, link="mc", temperature=temperature)
        settings = {"predictive": "sampled", "link": "mc", "temperature": temperature}
        other.record = other.record.with_settings(**settings)
        return other

    def _rescaled(self, factor: float, **fields: Any) -> Self:
        """Do as `with_predictive`, for fields that multiply the covariance by `factor`."""
        other, fitting = self.with_predictive(**fields), self.record.fitting_temperature
        other.record = replace(
            self.record, fitting_temperature=fitting and min(1.0, fitting / factor)
        )
        return other

    def _as_prior(self, builder: PriorBuilder) -> LearnedPrior:
        if isinstance(self.curvature, BlockwiseCurvature):
            return builder.from_blocks(self.curvature, *self.precision_terms())
        if self.curvature.structure == "lowrank":
            raise IncompatibleError(
                "A low-rank Laplace posterior cannot serve as a prior. Fit the source with "
                "structure='kron', 'diag' or 'full'."
            )
        return builder.from_root(self.covariance.root())

    def sample_chunks(self, count: int, seed: int) -> Iterator[Values]:
        latents, mode = Latents(self.model), self._mean_sites()
        for offsets in self._offsets(count, seed):
            yield latents.sites.unflatten(mode + offsets) | self._values(len(offsets))

    def _offsets(self, count: int, seed: int) -> Iterator[Tensor]:
        generator = seeds.generator(seed, "draws", device=self.model.network.device)
        size = min(self._chunk_size(), 32)
        for at in range(0, count, size):
            yield self.covariance.sample(size, generator)[: count - at]

    def _values(self, count: int) -> Values:
        return {name: value.expand(count, *value.shape) for name, value in self.values.items()}

    def _unscaled_outputs(
        self, x: Inputs, probe: Probe, count: int, seed: int
    ) -> tuple[Tensor, Values]:
        # A network is linear in its last layer, where drawing networks is exact and cheaper.
        if self.model.only_head_is_random(probe) or not self.predictive.linearized:
            return super()._unscaled_outputs(x, probe, count, seed)
        linearization = self.linearization
        batches = in_batches(x, max(1, probe.batch_size // 16))
        changes = [
            torch.cat([linearization.jvp(batch, offsets) for batch in batches], 1)
            for offsets in self._offsets(count, seed)
        ]
        mean = torch.cat([linearization.output(batch) for batch in batches])
        return self._shifted(mean, x) + torch.cat(changes), self._values(count)

    def offsets(self, x: Inputs, probe: Probe, count: int) -> tuple[Tensor, Tensor]:
        """Return the mean outputs, (rows, ...), and `count` drawn functions' offsets from them."""
        mean = self._shifted(self.linearization.output(x), x) * self.logit_scale
        return mean, self._outputs(x, probe, count, 0)[0] - mean

    def _predict(self, x: Inputs, probe: Probe, num_samples: int | None, seed: int) -> Prediction:
        if self.predictive.is_pooled:
            mean, variance = self.passes.pooled_moments(x, probe, num_samples, seed)
            given, scale = self.predictive, self.logit_scale
            variance = variance * (scale * given.link_spread) ** 2
            return self.readout.from_pooled(mean * (scale * given.link_mean), variance)
        size, link = probe.output[0].numel(), self.predictive.link
        if not self.predictive.linearized or (size > MAX_OUTPUTS and link == "mc"):
            return super()._predict(x, probe, num_samples, seed)
        if size > _MAX_LINK_OUTPUTS:
            raise IncompatibleError(
                f"link={link!r} needs the covariance of all {size:,} outputs of a row, and "
                f"{_MAX_LINK_OUTPUTS} is the limit. The default link='mc' has none."
            )
        linearization, step = self.linearization, max(1, _COVARIANCE_BUDGET // size**2)
        parts: list[Any] = []
        for rows in in_batches(x, step):
            mean, spread = self.covariance.output_moments(linearization, rows, dtype=torch.float64)
            moments = self._shifted(mean, rows), spread
            parts.append(self.from_moments(*moments, num_samples=num_samples, seed=seed))
        return type(parts[0]).join(parts)

    def from_moments(
        self, mean: Tensor, covariance: Tensor, *, num_samples: int | None = None, seed: int = 0
    ) -> Prediction:
        """Predict from the network's mean (rows, ...) and covariance (rows, K, K), in float64."""
        moments, link = self.scaled_moments(mean, covariance), self.predictive.link
        return self.readout.from_moments(*moments, self.values, link, num_samples, seed)

    def scaled_moments(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        """Put the `logit_scale` on the network's moments."""
        mean, scale = mean.to(self.model.network.dtype), self.logit_scale
        return (mean, covariance) if scale == 1 else (mean * scale, covariance * scale**2)
