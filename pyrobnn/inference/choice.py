"""The method and run length of a fit that names none. docs/choosing.md gives the reasons."""

import math
from dataclasses import dataclass
from typing import Any

from pyrobnn import ranks
from pyrobnn.curvature import memory_needed
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference import checks
from pyrobnn.inference.costs import nominal_seconds, slowness
from pyrobnn.inference.limits import total_memory
from pyrobnn.inference.methods import MAP, PXSGHMC, SGHMC, VI, Ensemble, Laplace, Method
from pyrobnn.inference.problem import Problem
from pyrobnn.models import Frozen, Isotropic, LowRank, RankOne, ScaleMixture

_SECONDS = 20.0  # nominal ones, without a time budget
_FEWEST_STEPS, _USUAL_STEPS = 4000, 10_000  # of a chain, with its warm-up
_FEWEST_CHAINS, _MOST_CHAINS, _DRAWS = 4, 16, 400
_USUAL_MEMBERS, _MOST_MEMBERS = 5, 10
_LONGEST = 3  # times the usual epochs, however large the budget
_FULL_WEIGHTS = 600  # beyond these, tuning a full curvature takes longer than training a member
_TUNING_SECONDS = 1.0  # nominal; what Laplace spends beside its passes over the data


def choose(problem: Problem, time_budget: float | None) -> tuple[Method, str]:
    """Return a method, and a sentence on what it is and why.

    Without a budget the choice depends on sizes alone. With one, a few steps are timed, and a
    checkpoint remembers the result.
    """
    speed = 1.0
    if time_budget is not None:
        place = problem.checkpoint.next("timing")
        speed = ranks.from_rank(0, (place.read("state") or [slowness(problem)])[0])
        place.write("state", speed, {})
    planner = _Planner(problem, (time_budget or _SECONDS) / speed, bool(time_budget))
    method, what = ranks.from_rank(0, planner.plan())  # the ranks' memories may differ
    return method, f"No method was given: chose {what}."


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
        if gaussian and self._is_open_classifier():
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

    def _is_open_classifier(self) -> bool:
        model = self.problem.model
        priors = (model.plan[block] for block in model.random_blocks())
        return model.likelihood.task == "classification" and all(p == Isotropic() for p in priors)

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
        outputs = problem.probe.output[0].numel()
        sampled = outputs > max(2, usual / 10) and len(problem.rows) >= 10_000
        fixed = (2 + (1 if sampled else min(outputs, 20))) * epoch + _TUNING_SECONDS
        size = int(self.seconds / (1.25 * usual * epoch + fixed))  # a quarter more to refit
        size = max(1, min(size, self._most_members()))
        epochs = usual
        if self.strict:
            # `fixed` is a rough figure, and must not leave the network untrained.
            share, each = self.seconds / size, 1.25 * epoch
            affordable = max((share - fixed) / each, min(share / 2 / each, usual))
            epochs = max(1, min(int(affordable), _LONGEST * usual))
        if epochs < usual:
            reason += f"; the time budget cuts training to {epochs} of the usual {usual} epochs"
        weights = sum(block.size for block in problem.model.random_blocks())
        one = Laplace(
            structure="kron" if size > 1 and weights > _FULL_WEIGHTS else "auto",
            mc_samples=1 if sampled else None,
            training=MAP(epochs=epochs),
        )
        if size == 1:
            return one, f"Laplace, because {reason}"
        return Ensemble(
            method=one, size=size
        ), f"an ensemble of {size} Laplace fits, because {reason}"

    def _early_stopped_members(self) -> int:
        """Return how many MAP fits to make if a regression has more weights than targets, or 0.

        Such a mode fits the noise, which the evidence cannot undo. MAP stops on held-out rows.
        """
        problem, (usual, epoch) = self.problem, self._usual_training()
        targets = len(problem.rows) * math.prod(problem.target_shape)
        weights = sum(block.size for block in problem.model.random_blocks())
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
