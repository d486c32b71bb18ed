"""Variational inference behind `fit`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from pyro.infer import autoguide
from torch import Tensor

from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.method import Fault, Method, scaled_call
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.limits import check_memory
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.training.backoff import backing_off
from pyrobnn.inference.training.folds import unseen_rows
from pyrobnn.inference.training.loop import default_epochs, train
from pyrobnn.inference.training.rules import default_lr
from pyrobnn.inference.training.tempering import default_temperature
from pyrobnn.inference.vi.elbo import CorrelatedELBO, MeanFieldELBO
from pyrobnn.inference.vi.guide import AutoSingular, check_low_rank, first_scale
from pyrobnn.inference.vi.rates import COLDEST, ScalesFaster, scale_speedup, warmth
from pyrobnn.inference.vi.stopping import PredictiveStopping
from pyrobnn.inference.vi.svi import train_guide
from pyrobnn.models import BNN
from pyrobnn.network import Layout
from pyrobnn.posterior import MeanFieldPosterior, Posterior
from pyrobnn.posterior.forms.correlated import CorrelatedPosterior, spread
from pyrobnn.settings import (
    Count,
    NonNegative,
    Positive,
    check,
)

Guide: TypeAlias = Literal["mean_field", "singular", "low_rank", "full"]

_STEPS = 4000
_LOOKS = 20  # at the validation rows
_COPIES = 8  # of the covariance's parameters, in Adam, the gradient and the best state


@dataclass(frozen=True, kw_only=True)
class VI(Method):
    """Maximise the evidence lower bound with Adam under a cosine decay.

    With `valid=`, the state that predicts those rows best is kept.

    Attributes:
        guide: A normal over the sites, evaluated without tracing: "mean_field"; "singular", the
            same on the factors of a `LowRank` prior, as in `AutoSingular`; or "low_rank" or "full",
            which name its covariance. Or an `AutoGuide` class, or a function
            `(model, init_loc_fn=...)` that returns a guide; it trains on Pyro's `Trace_ELBO`, under
            an exponential decay, and 400 of its draws are kept.
        epochs: Passes over the data. Left out, enough for about 4000 steps, and at least 10.
        batch_size: Left out, the loader's, or all rows if that is cheap, or 128.
        lr: Adam's first rate. Left out, 0.25 / sqrt(weights), within 0.001 to 0.02, and lower if
            that diverges. A named guide's log scales move faster, so that they settle.
        kl_weight: The factor on the KL term. Only at 1 is the objective the ELBO.
        temperature: The factor on the entropy within the KL term, which scales the variances and
            leaves the prior's pull on the means. Left out, it is below 1 for a network that has
            many weights for its rows, unless `kl_weight` or the scales of normal priors are given.
        anneal: The share of the steps over which that factor rises linearly from 0.
        init_scale: The first standard deviation of every entry. Left out, it is 1% of the prior's,
            all of a learned prior's, or for a factor a tenth of its first means' size.
        patience: Stop after this many epochs without a better score on `valid=`. Left out, it is
            40% of the epochs if those are left out too, and otherwise all of them run.
        rank: That of the "low_rank" covariance. Left out, sqrt(entries), and at most 16.
    """

    guide: str | Callable[..., Any] = "mean_field"
    epochs: Count | None = None
    batch_size: Count | None = None
    lr: Positive | None = None
    kl_weight: Positive = 1.0
    temperature: Positive | None = None
    anneal: NonNegative = 0.0
    init_scale: Positive | None = None
    patience: Count | None = None
    rank: Count | None = None
    uses_valid = trains_points = has_density = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anneal > 1:
            raise SettingError(
                f"VI(anneal=...) is a share of the steps, at most 1, not {self.anneal!r}."
            )
        if isinstance(self.guide, autoguide.AutoGuide):
            raise SettingError("VI(guide=...) takes a guide's class, not a guide: fit builds it.")
        if self.guide is autoguide.AutoDelta or hasattr(self.guide, "laplace_approximation"):
            raise SettingError("That guide trains a single point; use Laplace() or MAP() instead.")
        if self.guide is AutoSingular:
            object.__setattr__(self, "guide", "singular")
        if not callable(self.guide):
            check("VI(guide=...)", self.guide, Guide)
        elif self.temperature not in (None, 1):
            raise SettingError(
                "A Pyro guide takes no temperature; use kl_weight, or a named guide."
            )
        if self.rank is not None and self.guide != "low_rank":
            raise SettingError(
                "VI(rank=...) is the rank of the covariance under guide='low_rank'. The rank of "
                "the weights is set by the prior, LowRank(rank)."
            )
        if self.guide == "singular":
            object.__setattr__(self, "name", "low-rank-vi")

    def check(self, model: BNN) -> None:
        super().check(model)
        size = sum(math.prod(site.shape) for site in model.sites() if not site.point)
        if not size:
            raise IncompatibleError(
                "VI keeps one value of all that RankOne has here, so nothing would be random. Put "
                "it on a layer with a weight matrix."
            )
        if self.guide == "singular":
            check_low_rank(model)
        if self.guide == "full" or self.rank:
            check_memory(
                _COPIES * size * (self.rank or size) * model.network.dtype.itemsize,
                model.network.device,
                f"VI with this covariance over {size:,} random numbers",
                "Use VI(guide='low_rank') with a small rank, or LastLayer() as the prior.",
            )

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        if fault == "overconfident":
            return None
        longer = scaled_call(settings, epochs=4)
        guide = 'VI(guide="singular", ' if settings.get("guide") == "singular" else "VI("
        return f"training for longer, with {longer.replace('VI(', guide)}"

    @property
    def default_prior(self) -> Mapping[str, Any]:
        return {"type": "LowRank"} if self.guide == "singular" else super().default_prior

    def kl_weight_at(self, step: int, steps: int) -> float:
        """Return the factor on the KL term at `step`, which counts from 1, of `steps`."""
        return self.kl_weight * step / max(step, self.anneal * steps)

    def infer(self, problem: Problem) -> Posterior:
        if self.patience is not None and problem.valid is None:
            raise SettingError("VI(patience=...) needs held-out rows; pass them to fit as valid=.")
        first = default_lr(problem.target(points=True).layout.size)
        return backing_off(lambda lr: replace(self, lr=lr)._train(problem), self.lr, first)

    def _train(self, problem: Problem) -> Posterior:
        weights = problem.start(0)
        problem = replace(problem, model=problem.model.with_weights(weights))
        target, batch_size = problem.target(points=True), problem.batch_size(self.batch_size)
        per_epoch = math.ceil(len(problem.rows) / batch_size)
        epochs = self.epochs or default_epochs(per_epoch, _STEPS)
        hasty = self.epochs is None and problem.valid is not None
        rank = min(math.isqrt(target.num_latent), 16) if self.guide == "low_rank" else None
        is_given = self.kl_weight != 1 or callable(self.guide)
        temperature = 1.0 if is_given else default_temperature(problem, target.num_latent)
        method = replace(
            self,
            temperature=self.temperature or temperature,
            epochs=epochs,
            batch_size=batch_size,
            patience=self.patience or (math.ceil(0.4 * epochs) if hasty else None),
            rank=self.rank or rank,
        )
        start = target.initial(weights, problem.pass_size())
        stopping = method._stopping(problem, problem.valid, per_epoch) if problem.valid else None
        fit = method._traced if callable(self.guide) else method._untraced
        posterior, steps = fit(problem, target, start, epochs * per_epoch, stopping)

        notes = [f"The KL term had weight {self.kl_weight:g}."]
        method = replace(method, temperature=posterior.record.settings.get("temperature", 1.0))
        if method.temperature != 1:
            notes.append(
                f"The temperature was {method.temperature:.2g}; at 1 the fit is the ELBO's."
            )
        if stopping is not None and problem.valid is not None:
            notes.append(
                f"Kept the state after epoch {math.ceil(stopping.best_step / per_epoch):,}, the "
                f"best on {unseen_rows(problem, len(problem.valid))}."
            )
        if self.guide == "singular" and "factor" not in target.roles.values():
            notes.append("LowRank kept every layer dense, so this is mean-field VI.")
        record = method.record(gradient_steps=steps, notes=tuple(notes))
        posterior.record = record.with_settings(
            guide=getattr(self.guide, "__name__", str(self.guide))
        )
        return posterior

    def _stopping(self, problem: Problem, valid: Rows, per_epoch: int) -> PredictiveStopping:
        assert self.epochs
        steps = self.epochs * per_epoch
        spacing = min(math.ceil(self.epochs / _LOOKS), self.patience or self.epochs)
        # A draw's pass over the rows costs about a third of an epoch over as many, so this many
        # draws add about a fifth to the time.
        affordable = 0.6 * spacing * len(problem.rows) / len(valid)
        return PredictiveStopping(
            valid,
            first=max(math.ceil(self.anneal * steps), spacing * per_epoch),
            last=steps,
            spacing=spacing * per_epoch,
            patience=math.inf if self.patience is None else self.patience * per_epoch,
            num_samples=min(max(int(affordable), 4), 64),
        )

    def _untraced(
        self,
        problem: Problem,
        target: DirectTarget,
        start: Tensor,
        steps: int,
        stopping: PredictiveStopping | None,
    ) -> tuple[Posterior, int]:
        assert self.batch_size and self.lr and self.temperature
        locs, sites = target.layout.unflatten(start), [s for s in target.sites if not s.point]
        scales = [
            start.new_full(site.shape, self.init_scale or first_scale(site, locs[site.name]))
            for site in sites
        ]
        scale = torch.cat([part.flatten() for part in scales])
        arguments = (target, start, scale, self.batch_size, problem.seed)
        correlated = self.guide in ("low_rank", "full")
        elbo = CorrelatedELBO(*arguments, self.rank) if correlated else MeanFieldELBO(*arguments)
        elbo.temperature, elbo.coldest = self.temperature, COLDEST
        elbo.speedup = scale_speedup(self.lr, steps)
        posterior = partial(_posterior, problem, target, elbo, self.guide == "full")

        def gradient(step: int) -> Tensor:
            return elbo.gradient(self.kl_weight_at(step, steps), warmth(elbo.coldest, step / steps))

        def stop(step: int) -> bool:
            return stopping is not None and stopping.predict(step, [elbo.parameters], posterior)

        taken = train(
            elbo.parameters,
            gradient,
            ScalesFaster(elbo),
            steps=steps,
            lr=self.lr,
            label=problem.label,
            look=stop,
            checkpoint=problem.checkpoint.next("adam"),
            state={"elbo": elbo, "stopping": stopping},
        )
        if stopping is not None:
            stopping.restore([elbo.parameters])
        fitted = posterior()
        fitted.record = fitted.record.with_settings(temperature=elbo.temperature)
        return fitted, taken

    def _traced(
        self,
        problem: Problem,
        target: DirectTarget,
        start: Tensor,
        steps: int,
        stopping: PredictiveStopping | None,
    ) -> tuple[Posterior, int]:
        assert callable(self.guide) and self.batch_size and self.lr
        values = target.constrain(start)
        options = {} if self.init_scale is None else {"init_scale": float(self.init_scale)}
        return train_guide(
            problem,
            partial(self.guide, **options),
            {site.name: values[site.name] for site in target.sites},
            batch_size=self.batch_size,
            steps=steps,
            lr=self.lr,
            kl_weight=partial(self.kl_weight_at, steps=steps),
            stopping=stopping,
        )


def _posterior(
    problem: Problem, target: DirectTarget, elbo: MeanFieldELBO, triangular: bool
) -> Posterior:
    """Copy the present state of a guide into a posterior."""
    random = Layout({site.name: site.shape for site in target.sites if not site.point})
    loc, scale = target.layout.unflatten(elbo.loc.clone()), elbo.log_scale.exp()
    coupling = elbo.coupling if isinstance(elbo, CorrelatedELBO) else None
    marginals = MeanFieldPosterior(
        problem.model.with_weights(problem.model.weights(target.constrain(elbo.loc))),
        problem.target_shape,
        tuple(problem.probe.output.shape[1:]),
        {site.name: loc[site.name] for site in target.sites},
        random.unflatten(scale if coupling is None else scale * spread(coupling)),
    )
    if coupling is None:
        return marginals
    return CorrelatedPosterior(marginals, list(random.shapes), coupling, triangular)
