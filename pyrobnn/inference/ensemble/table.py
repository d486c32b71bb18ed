"""Several `TableNet`s trained as one batch, under recipes that held-out rows choose between."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.data.rows.rows import Rows
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.calibration.held_out import HeldOut, total_nll
from pyrobnn.inference.calibration.stage import calibrate, widest_harmless
from pyrobnn.inference.ensemble.last_layers import last_layer_offsets
from pyrobnn.inference.method import Method
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training.backoff import backing_off
from pyrobnn.inference.training.folds import unseen_rows
from pyrobnn.inference.training.holding_out import MIN_ROWS, hold_out
from pyrobnn.inference.training.loop import train
from pyrobnn.inference.training.rules import Adam
from pyrobnn.models import BNN, Isotropic, LogScale
from pyrobnn.models.likelihoods.noise import NOISE
from pyrobnn.models.nets import TableNet
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Posterior
from pyrobnn.posterior.base import Scales
from pyrobnn.posterior.forms.draws import DrawsPosterior
from pyrobnn.posterior.predictions.readout import Readout
from pyrobnn.posterior.shares import best_shares
from pyrobnn.settings import Count, Positive


class _Recipe(NamedTuple):
    """Whether a member has waves, a factor on its log prior, and a penalty on its scales' sum."""

    waves: bool
    prior_weight: float
    penalty: float


_RECIPES = (
    _Recipe(False, 0.03, 3),
    _Recipe(True, 0.05, 1),
    _Recipe(True, 0.1, 10),
    _Recipe(True, 1, 1),
)
_LR, _DECAY, _SCALE_RATE = 8e-3, 0.2, 3.0
_WARMUP, _MEMORY = 100, 100  # steps
_WAVES_ON, _WAVES_OFF = 1.0, -20.0  # where their shared log scale starts
_PATIENCE, _LEAST_SHARE = 0.3, 0.1


@dataclass(frozen=True, kw_only=True)
class TableEnsemble(Method):
    """The method for a `TableNet` on more rows than a sampler can take at every step.

    Four networks train as one batch, from smooth to detailed and under weaker or full priors, each
    until its running average of weights stops improving on held-out rows. Stacking on those rows
    gives each recipe a share. `size` more networks then follow the recipes in those shares, on all
    rows. The posterior is the equal mixture of these and of the first ones that earned a
    share, calibrated on those rows. Each gets four draws from a Laplace approximation in its last
    layers, which are narrowed if they harm those rows.

    Attributes:
        size: The number of networks in the second round.
        steps: The most steps of each round. Left out, 2,500 to 10,000, by the rows.
        batch_size: Left out, 256 to 1,024, by the rows.
        lr: Adam's first rate. Left out, it is 0.008, and lower if that diverges.
    """

    size: Count = 4
    steps: Count | None = None
    batch_size: Count | None = None
    lr: Positive | None = None
    name = "table-ensemble"
    uses_valid = True

    def check(self, model: BNN) -> None:
        priors = {type(prior) for prior in model.plan.values()}
        if type(model.network.module) is not TableNet or priors - {Isotropic, LogScale}:
            raise IncompatibleError(
                "TableEnsemble needs the network and the priors of table_model. For another "
                "model, use Ensemble()."
            )

    def check_problem(self, problem: Problem) -> None:
        if problem.valid is None and len(problem.rows) < MIN_ROWS:
            raise IncompatibleError(f"TableEnsemble needs {MIN_ROWS} rows. Use MCLMC() on fewer.")

    def resolve(self, rows: int) -> Self:
        """Fill in the sizes that were left out."""
        steps = round(min(max(18 * math.sqrt(rows), 2500), 10_000), -2)
        size = min(rows, 256 if rows <= 100_000 else 512 if rows <= 400_000 else 1024)
        return replace(self, steps=self.steps or int(steps), batch_size=self.batch_size or size)

    def infer(self, problem: Problem) -> Posterior:
        method = self.resolve(len(problem.rows))
        return backing_off(lambda lr: replace(method, lr=lr)._fit(problem), self.lr, _LR)

    def _fit(self, problem: Problem) -> Posterior:
        rows, valid = (problem.rows, problem.valid) if problem.valid else hold_out(problem)
        trial = _Members(self, replace(problem, rows=rows), range(len(_RECIPES)), 0)
        steps = trial.train(valid) * len(_RECIPES)
        held_out = [trial.held_out(position, valid) for position in trial.kept]
        shares = best_shares(np.stack([_log_scores(member) for member in held_out], 1))
        chosen = np.searchsorted(shares.cumsum(), (np.arange(self.size) + 0.5) / self.size).tolist()
        final = _Members(self, problem, chosen, len(_RECIPES))
        final.ends = trial.ends[chosen]
        steps += final.train(None) * self.size
        useful = np.flatnonzero(shares >= _LEAST_SHARE).tolist()
        generator = seeds.generator(problem.seed, "last layers")
        has_scale = problem.model.likelihood.task == "classification" or any(
            site.name == NOISE for site in final.target.likelihood_sites
        )
        voters = [*useful, *chosen]
        scales = calibrate([held_out[at] for at in voters]) if has_scale else Scales()
        offsets = {
            at: last_layer_offsets(trial.target, trial.kept[at], generator) for at in {*voters}
        }
        drawn = {at: trial.held_out(trial.kept[at], valid, offsets[at]) for at in offsets}

        def loss(factor: float) -> float:
            under = scales._replace(spread=factor * scales.mean)
            return total_nll([drawn[at].under(under) for at in voters])

        # Where a network separates its classes, the curvature vanishes, and the draws are wild.
        spread = widest_harmless(loss, len(valid))
        pairs = [(trial.kept[at], offsets[at]) for at in useful]
        pairs += [(one, last_layer_offsets(final.target, one, generator)) for one in final.kept]
        members = [center + spread * torch.cat([some, -some]) for center, some in pairs]
        # Any run of draws then holds every member.
        draws = final.target.constrain(torch.stack(members, 1).flatten(0, 1)[None])
        if NOISE in draws:
            draws[NOISE] = draws[NOISE] * scales.noise
        posterior = DrawsPosterior(
            problem.model, problem.target_shape, draws, logit_scale=scales.mean
        )
        named = unseen_rows(problem, len(valid))
        posterior.record = self.record(
            gradient_steps=steps,
            learned={
                "shares": shares.round(3).tolist(),
                "best_steps": trial.ends.tolist(),
                "spread_scale": spread,
            },
            notes=(
                f"On {named}, stacking gave the smooth network {shares[0]:.0%}, and those "
                f"with waves {1 - shares[0]:.0%}. {len(useful) + self.size} networks are kept.",
            ),
        )
        return posterior


class _Members:
    """Networks under some recipes, as the rows of one position.

    Attributes:
        kept: Each one's averaged weights at its step in `ends`, which held-out rows may set.
    """

    resumable = ("_average", "kept", "ends", "losses", "_gradients")

    def __init__(
        self, method: TableEnsemble, problem: Problem, recipes: range | list[int], first: int
    ) -> None:
        self._method, self._problem, self.target = method, problem, problem.target()
        layout, numbers = self.target.layout, range(first, first + len(recipes))
        self._position = torch.stack(
            [self.target.initial(problem.start(at), problem.pass_size()) for at in numbers]
        )
        self._decays, self._penalties = (torch.zeros_like(self._position) for _ in range(2))
        self._rates = torch.ones_like(self._position)
        views = [
            layout.unflatten(t)
            for t in (self._position, self._decays, self._penalties, self._rates)
        ]
        start, decays, penalties, rates = views
        weights = self._position.new_tensor([_RECIPES[number].prior_weight for number in recipes])
        self._precision = weights[:, None] * self.target.precision
        for at, recipe in enumerate(_RECIPES[number] for number in recipes):
            for name, shape in layout.shapes.items():
                decays[name][at] = _DECAY * (len(shape) > 1)
                if name in ("input_scales", "wave_scales"):
                    penalties[name][at, :-1], rates[name][at] = recipe.penalty, _SCALE_RATE
                    rates[name][at, -1] = 0  # the penalty would only move the size there
            if "wave_scales" in start:
                start["wave_scales"][at, -1] = _WAVES_ON if recipe.waves else _WAVES_OFF
        generators = [seeds.generator(problem.seed, "batches", at) for at in numbers]
        self._gradients = self.target.gradients(
            self._position, method.batch_size, generators, quadratic=False
        )
        self._average, self.kept = self._position.clone(), self._position.clone()
        self.ends = torch.zeros(len(recipes), dtype=torch.long)
        self.losses = torch.full((len(recipes),), math.inf, dtype=torch.float64)

    def train(self, valid: Rows | None) -> int:
        """Train until `valid` stops improving, or without it until `ends`; return the steps."""
        steps, lr = self._method.steps, self._method.lr
        assert steps and lr

        def gradient(step: int) -> Tensor:
            self._average.lerp_(self._position, max(1 / _MEMORY, min(1, 4 / step)))
            slope = self._gradients().addcmul_(self._penalties, self._position.clamp_max(20).exp())
            return slope.addcmul_(self._position - self.target.center, self._precision).view(-1)

        def look(step: int) -> bool:
            if valid is None:
                better = self.ends >= step
            else:
                scores = [_log_scores(self.held_out(one, valid)).mean() for one in self._average]
                losses = -torch.tensor(scores).nan_to_num(-math.inf)
                better, self.losses = losses < self.losses, losses.minimum(self.losses)
                self.ends[better] = step
            self.kept[better] = self._average[better]
            return step >= int(self.ends.max()) + (0 if valid is None else _PATIENCE * steps)

        return train(
            self._position.view(-1),
            gradient,
            _AdamW(self._rates.view(-1), self._decays.view(-1)),
            steps=steps,
            lr=lr,
            look=look,
            label=self._problem.label,
            checkpoint=self._problem.checkpoint.next("adam"),
            state={"members": self},
        )

    def held_out(self, position: Tensor, valid: Rows, offsets: Tensor | None = None) -> HeldOut:
        """Return one network's outputs on `valid`, and how `offsets` move them."""
        model, values, outputs = self._problem.model, self.target.constrain(position), []
        for x, y in valid.batches(self._problem.pass_size()):
            mean, moves = model.network(model.weights(values), x), None
            if offsets is not None:
                others = model.weights(self.target.constrain(position + offsets))
                moves = model.network.map(others, x) - mean
            outputs.append((mean, moves, y))
        own: Values = self.target.likelihood_values(values, 1)
        return HeldOut(Readout(model.likelihood, self._problem.target_shape), outputs, own)


@dataclass(frozen=True)
class _AdamW(Adam):
    """Adam with a warm-up, and for each entry a factor on the rate and a decoupled decay."""

    rates: Tensor
    decays: Tensor

    def update(
        self, parameters: Tensor, gradient: Tensor, state: Values, step: int, lr: float
    ) -> None:
        lr, before = lr * min(1, step / _WARMUP), parameters.clone()
        super().update(parameters, gradient, state, step, lr)
        parameters.sub_(before).mul_(self.rates).add_(before).addcmul_(
            before, self.decays, value=-lr
        )


def _log_scores(member: HeldOut) -> np.ndarray:
    """Return each row's log-likelihood."""
    likelihood = member.readout.likelihood
    scores = (
        likelihood.log_prob(output, likelihood.align(output, y), member.values).reshape(len(y), -1)
        for output, _, y in member.batches
    )
    return torch.cat(list(scores)).sum(1).double().numpy(force=True)
