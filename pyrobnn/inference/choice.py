"""The method and run length of a fit that names none. docs/choosing.md gives the reasons."""

import math
from dataclasses import dataclass
from typing import Any

from pyrobnn import ranks
from pyrobnn.curvature import memory_needed
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference import checks
from pyrobnn.inference.costs import muon_seconds, nominal_seconds, slowness
from pyrobnn.inference.laplace.structure import enough_columns
from pyrobnn.inference.limits import total_memory
from pyrobnn.inference.methods import MAP, METHODS, PXSGHMC, SGHMC, VI, Ensemble, Laplace, Method
from pyrobnn.inference.problem import Problem
from pyrobnn.models import Frozen, LowRank, RankOne, ScaleMixture
from pyrobnn.settings import build, declare

_SECONDS = 20.0  # nominal ones, without a time budget
_FEWEST_STEPS, _USUAL_STEPS = 4000, 10_000  # of a chain, with its warm-up
_FEWEST_CHAINS, _MOST_CHAINS, _DRAWS = 4, 16, 400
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
    place = problem.checkpoint.next("choice")
    if saved := ranks.from_rank(0, place.read("state")):
        return build(saved[0]["method"], METHODS, "the checkpoint"), saved[0]["sentence"]
    seconds = _SECONDS if time_budget is None else time_budget / slowness(problem)
    planned = _Planner(problem, seconds, time_budget is not None).plan()
    method, what = ranks.from_rank(0, planned)  # the ranks' speeds and memories may differ
    sentence = f"No method was given: chose {what}."
    place.write("state", {"method": declare(method), "sentence": sentence}, {})
    return method, sentence


@dataclass(frozen=True)
class _Planner:
    """Sizes a fit to nominal `seconds`. Unless `strict`, no training is cut short for them."""

    problem: Problem
    seconds: float
    strict: bool

    def plan(self) -> tuple[Method, str]:
        problem, model = self.problem, self.problem.model
        if not model.random_blocks():
            return MAP(epochs=self._epochs_within(1)), "MAP, because no weight is random"
        gaussian, sampler = _accepts(Laplace(), problem), self._full_batch_sampler()
        if gaussian and problem.pretrained:
            return Laplace(), "Laplace, because the network is already trained"
        if gaussian and checks.batch_norm_warnings(model):
            return self._laplace("samplers cannot train batch statistics")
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
        for guide in ("singular", "mean_field"):
            if _accepts(VI(guide=guide), problem) and self._suits_vi():
                return VI(guide=guide, epochs=self._epochs_within(1.5)), f"VI, {reason}"
        steps = self.seconds / nominal_seconds(problem, problem.batch_size(None), 2)
        sizes = self._sampler_sizes(2, steps, 30) if self.strict else {}
        return self._sampler()(**sizes), f"{self._sampler().__name__}, {reason}"

    def _suits_vi(self) -> bool:
        """Tell whether the priors are those made for VI: low rank, rank one or a scale mixture."""
        priors = self.problem.model.plan.values()
        return any(isinstance(prior, LowRank | RankOne | ScaleMixture) for prior in priors)

    def _sampler(self) -> type[SGHMC]:
        return PXSGHMC if _accepts(PXSGHMC(), self.problem) else SGHMC

    def _full_batch_sampler(self) -> SGHMC | None:
        """Size chains on full batches, if enough steps of them are affordable.

        Past the usual steps, time goes to more chains, which find more modes, and only then to
        longer ones.
        """
        rows = len(self.problem.rows)

        def steps(chains: int) -> float:
            return self.seconds / nominal_seconds(self.problem, rows, chains)

        if not self.problem.rows.in_memory or steps(_FEWEST_CHAINS) < _FEWEST_STEPS:
            return None
        counts = range(_FEWEST_CHAINS, _MOST_CHAINS + 1)
        chains = max((n for n in counts if steps(n) >= _USUAL_STEPS), default=_FEWEST_CHAINS)
        length = steps(chains) if self.strict else min(steps(chains), _USUAL_STEPS)
        sizes = self._sampler_sizes(chains, length, max(_DRAWS // chains, 50))
        return self._sampler()(batch_size=rows, **sizes)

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
        optimizer, fewest = "adam", 1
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
