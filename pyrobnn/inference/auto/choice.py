"""The method and run length of a fit that names none. docs/choosing.md gives the reasons."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from pyrobnn import distributed
from pyrobnn.curvature import memory_needed
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.auto.costs import muon_seconds, nominal_seconds, slowness
from pyrobnn.inference.auto.table_model import SAMPLED_ROWS, worth
from pyrobnn.inference.ensemble.method import Ensemble
from pyrobnn.inference.ensemble.table import TableEnsemble
from pyrobnn.inference.ivon.method import IVON
from pyrobnn.inference.laplace.method import Laplace
from pyrobnn.inference.laplace.structure import enough_columns
from pyrobnn.inference.mcmc.mclmc.method import MCLMC
from pyrobnn.inference.mcmc.sampler import Sampler
from pyrobnn.inference.mcmc.sghmc.expanded import PXSGHMC
from pyrobnn.inference.mcmc.sghmc.method import SGHMC
from pyrobnn.inference.method import METHODS, Method
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.runtime.limits import total_memory
from pyrobnn.inference.training.holding_out import MIN_ROWS
from pyrobnn.inference.training.map import MAP
from pyrobnn.inference.vi.method import VI
from pyrobnn.models import Frozen, LowRank, NextToken, RankOne, ScaleMixture
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.network.statistics import has_untrained
from pyrobnn.settings import build, declare

_SECONDS = 20.0  # nominal ones, without a time budget
_FEWEST_STEPS, _USUAL_STEPS = 4000, 14_000  # of a chain, with its warm-up
_CHAINS, _DRAWS, _WARMUP = 4, 250, 100
_TABLE_DRAWS, _FEWEST_TABLE_STEPS, _USUAL_TABLE_STEPS = 100, 1500, 6000
_TABLE_RATE, _TABLE_OVERHEAD = 1.3e9, 2.3e6  # a chain's multiplications: a second, and a step's own
_USUAL_MEMBERS, _MOST_MEMBERS = 5, 10
_MUON_WEIGHTS = 10_000  # fewer are as well off with Adam, whose rate for them is high
_MUON_MEMBERS = 3  # these share the epochs that one network takes under Adam
_REFITTED = 1.25  # Laplace trains a quarter as long again under the prior that it has tuned
_LONGEST = 3  # times the usual epochs, however large the budget
_FULL_WEIGHTS = 600  # beyond these, tuning a full curvature takes longer than training a member
_TUNING_SECONDS = 1.0  # nominal; what Laplace spends beside its passes over the data


def choose(problem: Problem, time_budget: float | None) -> tuple[Method, str]:
    """Return a method, and a sentence on what it is and why.

    Without a budget the choice depends on sizes alone. With one, a few steps are timed. A
    checkpoint remembers the choice, so that neither the clock nor a later rule changes it.
    """
    checkpoint = problem.checkpoint.next("choice")
    if saved := distributed.broadcast(checkpoint.read("state")):
        return build(saved[0]["method"], METHODS, "the checkpoint"), saved[0]["sentence"]
    seconds = _SECONDS if time_budget is None else time_budget / slowness(problem)
    planned = _Planner(problem, seconds, time_budget).plan()
    method, what = distributed.broadcast(planned)  # the ranks' speeds and memories may differ
    sentence = f"No method was given: chose {what}."
    checkpoint.write("state", {"method": declare(method), "sentence": sentence}, {})
    return method, sentence


@dataclass(frozen=True)
class _Planner:
    """Sizes a fit to nominal `seconds`. Only a `budget`, in real ones, cuts training short."""

    problem: Problem
    seconds: float
    budget: float | None

    @property
    def strict(self) -> bool:
        return self.budget is not None

    def plan(self) -> tuple[Method, str]:
        problem, model = self.problem, self.problem.model
        if not model.random_blocks():
            return MAP(epochs=self._epochs_within(1)), "MAP, because no weight is random"
        if _accepts(TableEnsemble(), problem):
            return self._for_table_model()
        gaussian, sampler = _accepts(Laplace(), problem), self._full_batch_sampler()
        if isinstance(model, PyroModel):  # Laplace tunes nothing there, so it comes after sampling
            gaussian = False
        if gaussian and problem.pretrained:
            return Laplace(), "Laplace, because the network is already trained"
        if gaussian and (model.network.has_adapters or isinstance(model.likelihood, NextToken)):
            return IVON(epochs=self._epochs_within(1.2)), "IVON, because it costs one training run"
        if gaussian and has_untrained(model.network.module, model.frozen_modules()):
            return self._laplace("its batch statistics follow the weights to the end of training")
        if gaussian and model.is_open_classifier():
            return self._laplace("it tunes the scales that set a classifier's confidence")
        if sampler is not None:
            chains = f"{type(sampler).__name__} with {sampler.num_chains} chains"
            return sampler, f"{chains}, because the problem is small enough for full batches"
        if gaussian and (size := self._early_stopped_members()) > 1:
            reason = "the network is too large to sample quickly, and its mode would overfit"
            return Ensemble(size=size), f"an ensemble of {size} networks, because {reason}"
        if gaussian:
            return self._laplace("the problem is too large to sample quickly")
        reason = "because the problem is large and Laplace cannot treat these priors"
        if isinstance(model, PyroModel):
            limit = "longer than the time budget" if self.strict else "too long"
            reason = f"because sampling on all rows would take {limit}"
            if _accepts(Laplace(), problem) and model.num_random <= _FULL_WEIGHTS:
                return Laplace(training=MAP(epochs=self._epochs_within(2))), f"Laplace, {reason}"
        for guide in ("singular", "mean_field"):
            if _accepts(VI(guide=guide), problem) and self._suits_vi():
                return VI(guide=guide, epochs=self._epochs_within(1.5)), f"VI, {reason}"
        steps = self.seconds / nominal_seconds(problem, problem.batch_size(None), 2)
        sizes = self._sampler_sizes(2, steps, 30) if self.strict else {}
        return self._sampler()(**sizes), f"{self._sampler().__name__}, {reason}"

    def _for_table_model(self) -> tuple[Method, str]:
        problem, rows = self.problem, len(self.problem.rows)
        cost = _TABLE_OVERHEAD + rows * problem.probe.multiplications
        seconds = self.seconds * (1 if self.strict else max(1, rows / SAMPLED_ROWS))
        affordable, is_small = (
            _TABLE_RATE * seconds / cost,
            worth(rows, problem.model.likelihood) <= SAMPLED_ROWS,
        )
        if rows < MIN_ROWS or (is_small and affordable >= _FEWEST_TABLE_STEPS):
            length = min(affordable / 2 if self.budget else affordable, _USUAL_TABLE_STEPS)
            sampler = MCLMC(
                num_chains=_CHAINS,
                num_samples=_TABLE_DRAWS,
                warmup_steps=_TABLE_DRAWS // 2,
                steps_per_sample=max(1, round(length / (1.5 * _TABLE_DRAWS))),
                energy_variance=2e-4,  # the few scales would take a larger error all on themselves
                time_budget=self.budget,
            )
            return sampler, f"MCLMC with {_CHAINS} chains, because the table is small"
        method = TableEnsemble().resolve(rows)
        assert method.steps and method.batch_size
        if self.strict:
            both = 2 * nominal_seconds(problem, method.batch_size, method.size)
            method = replace(method, steps=max(50, min(int(self.seconds / both), 3 * method.steps)))
        return method, "a stacked ensemble, because the table is too large to sample quickly"

    def _suits_vi(self) -> bool:
        """Tell whether the priors are those made for VI: low rank, rank one or a scale mixture."""
        priors = self.problem.model.plan.values()
        return any(isinstance(prior, LowRank | RankOne | ScaleMixture) for prior in priors)

    def _sampler(self) -> type[SGHMC]:
        return PXSGHMC if _accepts(PXSGHMC(), self.problem) else SGHMC

    def _full_batch_sampler(self) -> Sampler | None:
        """Size chains on full batches, if enough steps of them are affordable.

        Under a budget, that is the first round, after which the chains go on until they converge.
        """
        rows = len(self.problem.rows)
        steps = self.seconds / nominal_seconds(self.problem, rows, _CHAINS)
        if not self.problem.rows.in_memory or steps < _FEWEST_STEPS:
            return None
        length = min(steps / 2 if self.budget else steps, _USUAL_STEPS)
        spacing = max(1, round(length / (_DRAWS + _WARMUP)))
        sizes: dict[str, Any] = {"num_samples": _DRAWS, "warmup_steps": _WARMUP}
        kind = PXSGHMC if _accepts(PXSGHMC(), self.problem) else MCLMC
        return kind(
            num_chains=_CHAINS,
            batch_size=rows,
            steps_per_sample=spacing,
            time_budget=self.budget,
            **sizes,
        )

    @staticmethod
    def _sampler_sizes(chains: int, steps: float, draws: int) -> dict[str, Any]:
        spacing = max(1, round(steps / (2 * draws)))
        sizes = {"num_samples": draws, "warmup_steps": draws, "steps_per_sample": spacing}
        return {"num_chains": chains, **sizes}

    def _laplace(self, reason: str) -> tuple[Method, str]:
        """Size one Laplace fit, and then as many more as there is time for."""
        problem, (usual, epoch) = self.problem, self._usual_training()
        # Exact curvature takes about half an epoch for each output, and there are two passes.
        outputs, columns = problem.probe.output[0].numel(), enough_columns(len(problem.rows))
        sampled = outputs > max(2 * columns, usual / 10)
        fixed = (2 + (columns if sampled else min(outputs, 20))) * epoch + _TUNING_SECONDS
        optimizer: Literal["adam", "muon"] = "adam"
        fewest = 1
        # Where Adam has time to finish several members, they are the better ones.
        hurried = _MUON_MEMBERS * (_REFITTED * usual * epoch + fixed) > _SECONDS
        if hurried and (slower := self._muon_slowdown()):
            optimizer, fewest = "muon", 1 if self.strict else _MUON_MEMBERS
            usual, epoch = math.ceil(usual / _MUON_MEMBERS), slower * epoch
        size = int(self.seconds / (_REFITTED * usual * epoch + fixed))
        size = max(1, min(max(size, fewest), self._most_members()))
        epochs = usual
        if self.strict:
            # `fixed` is a rough figure, and must not leave the network untrained.
            share, each = self.seconds / size, _REFITTED * epoch
            affordable = max((share - fixed) / each, min(share / 2 / each, usual))
            epochs = max(1, min(int(affordable), _LONGEST * usual))
        if epochs < usual:
            reason += f"; the time budget cuts training to {epochs} of the usual {usual} epochs"
        one = Laplace(
            structure="kron" if size > 1 and problem.model.num_random > _FULL_WEIGHTS else "auto",
            mc_samples=columns if sampled else None,
            training=MAP(epochs=epochs, optimizer=optimizer),
        )
        if size == 1:
            return one, f"Laplace, because {reason}"
        what = f"an ensemble of {size} Laplace fits, because {reason}"
        return Ensemble(method=one, size=size), what

    def _muon_slowdown(self) -> float | None:
        """Return the factor that Muon puts on a step's time, if it is worth that."""
        problem, model = self.problem, self.problem.model
        whole = problem.from_scratch and not model.point_names()
        if problem.is_small or not whole or model.num_random < _MUON_WEIGHTS:
            return None
        extra = muon_seconds(problem) / nominal_seconds(problem, problem.batch_size(None))
        return 1 + extra if 0 < extra <= 1 else None

    def _early_stopped_members(self) -> int:
        """Return how many MAP fits to make if a regression has more weights than targets, or 0.

        Such a mode fits the noise, which the evidence cannot undo. MAP stops on held-out rows.
        """
        problem, (usual, epoch) = self.problem, self._usual_training()
        targets = len(problem.rows) * math.prod(problem.target_shape)
        weights = problem.model.num_random
        if problem.model.likelihood.task != "regression" or targets >= weights:
            return 0
        affordable = int(self.seconds / (1.2 * usual * epoch))
        return min(affordable if self.strict else max(affordable, 3), self._most_members())

    def _most_members(self) -> int:
        """Return 1 where members would all be alike, and else what time and memory suggest."""
        problem, model = self.problem, self.problem.model
        free = {block.module for block, p in model.plan.items() if not isinstance(p, Frozen)}
        if not problem.from_scratch or free == {problem.probe.head}:
            return 1
        needed = memory_needed("kron", model.random_blocks(), model.network.dtype)
        most = _MOST_MEMBERS if self.strict else _USUAL_MEMBERS
        return min(most, total_memory(model.network.device) // (4 * needed))

    def _usual_training(self) -> tuple[int, float]:
        """Return the epochs that MAP takes by itself, and the seconds of one."""
        problem = self.problem
        training = MAP().resolve(problem, 1)
        assert training.epochs and training.batch_size
        steps = math.ceil(len(problem.rows) / training.batch_size)
        return training.epochs, steps * nominal_seconds(problem, training.batch_size)

    def _epochs_within(self, cost: float) -> int | None:
        """Return the epochs that the budget allows if the usual ones do not fit, else `None`."""
        usual, epoch = self._usual_training()
        affordable = int(self.seconds / (cost * epoch))
        return max(1, affordable) if self.strict and affordable < usual else None


def _accepts(method: Method, problem: Problem) -> bool:
    try:
        method.check(problem.model)
    except IncompatibleError:
        return False
    return True
