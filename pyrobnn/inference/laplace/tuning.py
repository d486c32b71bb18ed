"""Settling what a model leaves open, once the curvature at its mode is known."""

import math

import torch

from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.calibration.held_out import HeldOut
from pyrobnn.inference.calibration.search import minimize_on_grid
from pyrobnn.inference.calibration.stage import best_mean, calibrate
from pyrobnn.inference.laplace.expansion import Expansion, Tuned
from pyrobnn.inference.laplace.scoring import ScoredRows
from pyrobnn.inference.training.noise_floor import floored
from pyrobnn.models import BNN, Gaussian, Isotropic
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.models.sites import Values
from pyrobnn.network.probe import Probe
from pyrobnn.posterior import GaussianPosterior
from pyrobnn.posterior.base import Scales
from pyrobnn.posterior.forms.gaussian import Predictive
from pyrobnn.posterior.latents import prior_precision

VALID_ROWS, _TRAINING_ROWS, _QUICK_ROWS = 2000, 600, 256
_NOISE_GRID, _RATIO_GRID = [-2.0, -1, 0, 1, 2, 3], [-6.0, -3, 0, 3, 6, 9, 12]
_PLAIN = Predictive()


class Tuning:
    """The prior precisions and the noise of one expansion.

    Args:
        model: Holds the mode. Blocks with `Isotropic()` are tuned, and the others left alone.
        expansion: The curvature at that mode.
        target_shape: For the posteriors that this makes.
        tune: "layer" for a precision per block, or "shared" for one.
        likelihood_temperature: As in `Laplace`.

    Attributes:
        free: Which random blocks are tuned.
    """

    def __init__(
        self,
        model: BNN,
        expansion: Expansion,
        target_shape: tuple[int, ...],
        tune: str,
        likelihood_temperature: float,
    ) -> None:
        self.model, self.expansion = model, expansion
        self._target_shape, self._temperature = target_shape, float(likelihood_temperature)
        opened = set(model.open_blocks())
        left_out = [block in opened for block in model.random_blocks()]
        self.free = torch.tensor(left_out, device=model.network.device)
        groups = self.free.cumsum(0) - 1 if tune == "layer" else torch.zeros_like(self.free).long()
        self._groups = groups.where(self.free, -1)

    @property
    def is_open(self) -> bool:
        """Whether there is anything to tune."""
        return bool(self.free.any() or self.expansion.entries)

    def by_evidence(self, likelihood_temperature: float | None = None) -> Tuned:
        """Maximise the Laplace evidence, at another temperature than its own if one is given."""
        start = Tuned(prior_precision(self.model))
        temperature = likelihood_temperature or self._temperature
        return self.expansion.maximize_evidence(start, self._groups, temperature)

    def roughly_by_evidence(self, near: Tuned) -> Tuned:
        """Do as `by_evidence` from a good guess, for a mode that will move again."""
        return self.expansion.maximize_evidence(near, self._groups, self._temperature, rough=True)

    def log_evidence(self, tuned: Tuned) -> float:
        """Return the Laplace evidence at these values."""
        return self.expansion.log_evidence(tuned, self._temperature)

    def model_at(self, tuned: Tuned) -> BNN:
        """Return the model with the tuned prior scales written in."""
        scales = tuned.precision.rsqrt().tolist()
        blocks = zip(self.model.random_blocks(), scales, self.free.tolist(), strict=True)
        priors = {block: Isotropic(scale) for block, scale, free in blocks if free}
        return self.model.replace(plan=self.model.plan | priors)

    def posterior(self, tuned: Tuned, predictive: Predictive = _PLAIN) -> GaussianPosterior:
        """Return the posterior at these values. Its `log_evidence` is for the caller to fill."""
        return GaussianPosterior(
            self.model_at(tuned),
            self._target_shape,
            curvature=self.expansion.curvature,
            curvature_scale=tuned.curvature_factor / (self._temperature * tuned.noise_factor**2),
            values=self.expansion.values_at(tuned),
            log_evidence=math.nan,
            predictive=predictive,
        )

    def values_by_column(self, tuned: Tuned, rows: Rows, batch_size: int) -> Values:
        """Return the likelihood's sites, with each of several noise scales tuned for itself.

        The evidence tunes their common factor. Its optimum for column k has σ² = (mean squared
        residual) / (1 - mean variance of the output / σ²), which is iterated here once.
        """
        values = self.expansion.values_at(tuned)
        if not isinstance(self.model.likelihood, Gaussian) or not values or len(values[NOISE]) == 1:
            return values
        posterior, squares, variances = self.posterior(tuned), [], []
        for x, y in rows.some_batches(_TRAINING_ROWS, batch_size):
            prediction = posterior.predict(x)
            squares.append((prediction.mean - y).square().flatten(1))
            variance = prediction.epistemic_std.square().masked_fill(y.isnan(), math.nan)
            variances.append(variance.flatten(1))
        left = (1 - torch.cat(variances).nanmean(0) / values[NOISE] ** 2).clamp_min(0.02)
        noise = (torch.cat(squares).nanmean(0) / left).sqrt()
        # A column may be missing in all these rows.
        return floored(
            {NOISE: values[NOISE].where(noise.isnan(), noise)}, self.model.likelihood, rows
        )

    def correct_for_softmax(
        self, tuned: Tuned, rows: Rows, batch_size: int, *, quick: Probe | None = None
    ) -> Tuned:
        """Scale a classifier's curvature up to its average over the posterior, and retune.

        At the mode, a confidently classified row has almost no curvature, yet it forbids large
        moves. So the Laplace posterior is too wide and its predictions are underconfident. The
        Gaussian that maximises the linearised network's ELBO has the curvature averaged over itself
        instead. We approximate that average by s · G, with one number s ≥ 1: the rate at which
        spread really costs the training rows log-likelihood, measured on up to 600 of them, over
        the rate tr(GΣ) / 2 that the expansion predicts. Where the expansion is exact, s = 1.

        A regression, or a model with every prior scale given, is left as it is. With `quick`, the
        probe, s is measured on fewer rows and by forward passes alone, to about a tenth.
        """
        if self.model.likelihood.task != "classification" or not self.free.any():
            return tuned
        count = quick.affordable(_QUICK_ROWS) if quick else _TRAINING_ROWS
        some = ScoredRows(self.posterior(tuned), rows, count, batch_size, quick=bool(quick))
        for _ in range(10):
            posterior, old = self.posterior(tuned), tuned.curvature_factor
            determined = posterior.determined()  # s · tr(GΣ) / T
            real = len(rows) * some.spread_cost(posterior) / self._temperature
            factor = max(1.0, 2 * old * real / max(determined, 1e-3))
            if abs(math.log(factor / old)) < (0.2 if quick else 0.05):
                break
            tuned = self.expansion.maximize_evidence(
                tuned, self._groups, self._temperature / factor
            )
            tuned = tuned._replace(curvature_factor=factor)
        return tuned

    def calibration(
        self, tuned: Tuned, rows: Rows, batch_size: int
    ) -> tuple[Scales, HeldOut | None]:
        """Return the scales that suit a classifier's held-out rows, and its outputs under them.

        With few rows for the weights, the mode is much shorter than the posterior mean, so the
        mean logits are too small.
        """
        plain = self.posterior(tuned)
        some = ScoredRows(plain, rows, VALID_ROWS, batch_size)
        if (held_out := some.held_out(plain)) is None:
            return best_mean(lambda scales: some.total_nll(plain.calibrated(scales))), None
        scales = calibrate([held_out])
        return scales, held_out.under(scales)

    def on_valid(
        self, start: Tuned, predictive: Predictive, scales: Scales, rows: Rows, batch_size: int
    ) -> Tuned:
        """Minimise the NLL of up to 2000 held-out rows, under a calibration.

        One factor on the free precisions is searched, so `start`'s ratios between layers stay, and
        one on the noise.
        """
        some = ScoredRows(self.posterior(start, predictive), rows, VALID_ROWS, batch_size)
        logs = {"ratio": 0.0, "noise": 0.0}

        def candidate(ratio: float, noise: float) -> Tuned:
            # At a fixed ratio of prior to noise, the two directions hardly interact.
            precision = start.precision * math.exp(ratio - 2 * noise)
            noise_factor = start.noise_factor * math.exp(noise)
            precision = precision.where(self.free, start.precision)
            return Tuned(precision, noise_factor, start.curvature_factor)

        def search(name: str, grid: list[float]) -> None:
            def loss(at: float) -> float:
                posterior = self.posterior(candidate(**logs | {name: at}), predictive)
                return some.total_nll(posterior.calibrated(scales))

            logs[name] = minimize_on_grid(loss, grid, extend=name == "noise")

        for _ in range(2 if self.expansion.entries and self.free.any() else 1):
            if self.expansion.entries:
                search("noise", _NOISE_GRID)
            if self.free.any():
                search("ratio", _RATIO_GRID)
        return candidate(**logs)
