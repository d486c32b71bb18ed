"""Ensembles of any method."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pyrobnn import seeds
from pyrobnn.errors import IncompatibleError
from pyrobnn.inference.calibration.stage import calibrate
from pyrobnn.inference.method import Method
from pyrobnn.inference.problem import Problem, with_state_of
from pyrobnn.inference.runtime.workers import finishing, processes
from pyrobnn.inference.training.backoff import DIVERGED
from pyrobnn.inference.training.map import MAP
from pyrobnn.inference.training.stages import run
from pyrobnn.models import BNN
from pyrobnn.posterior import MixturePosterior, Posterior
from pyrobnn.settings import Count


@dataclass(frozen=True, kw_only=True)
class Ensemble(Method):
    """Fit `method` several times from different starts, and average the predictions.

    The default is the deep ensemble of Lakshminarayanan et al. (2017). The first member starts at
    the network's weights, and the others initialise afresh all that is not `Frozen()`.

    Attributes:
        method: How each member is fitted.
        size: The number of members.
    """

    method: Method = field(default_factory=MAP)
    size: Count = 5
    trains_points = trains_statistics = True  # each member sees to its own

    @property
    def uses_valid(self) -> bool:  # type: ignore[override]
        return self.method.uses_valid

    @property
    def single(self) -> Method:
        return self.method.single

    @property
    def default_prior(self) -> Mapping[str, Any]:
        return self.method.default_prior

    def for_column(self) -> Method:
        raise IncompatibleError("A column is one network, so it cannot be an Ensemble's members.")

    def check(self, model: BNN) -> None:
        self.method.check(model)

    def infer(self, problem: Problem) -> Posterior:
        if problem.pretrained and self.method.is_at_mode and self.size > 1:
            raise IncompatibleError(
                f"With pretrained=True, every {type(self.method).__name__} member would be the "
                f"same network. Drop pretrained, or fit the method once."
            )
        members, notes = _calibrated_together(self._members(problem))
        posterior, records = MixturePosterior(members), [member.record for member in members]
        warnings = [
            f"Member {at}: {text}" for at, record in enumerate(records) for text in record.warnings
        ]
        if len(members) < self.size:
            warnings.append(
                f"The fit was interrupted, and has {len(members)} of its {self.size} members."
            )
        if len(members) > 1 and self.method.is_point_estimate and _alike(*members[:2]):
            warnings.append(
                "The members ended as one network, so their spread shows no uncertainty. A "
                "convex problem, such as a last layer, has one mode: use Laplace() or SGHMC()."
            )
        if problem.init is not None and self.size > 1:
            first, second = (problem.start(index) for index in (0, 1))
            if all(first[name].equal(second[name]) for name in first):
                warnings.append(
                    "All members started from the one network in init, so they may agree too well. "
                    "Start from an ensemble or from chains, or drop init."
                )
        backed_off = [
            f"Member {at}: {text}"
            for at, record in enumerate(records)
            for text in record.notes
            if text.startswith(DIVERGED)
        ]
        record = self.record(
            learned={"members": [record.learned for record in records]},
            gradient_steps=sum(record.gradient_steps for record in records),
            notes=(*notes, *backed_off),
            warnings=tuple(warnings),
        )
        posterior.record = record.with_settings(method=records[0].settings)
        return posterior

    def _members(self, problem: Problem) -> list[Posterior]:
        checkpoints = [problem.checkpoint.next("member") for _ in range(self.size)]
        jobs = [
            partial(
                self._member, replace(problem, checkpoint=checkpoint, keeps_partial=False), index
            )
            for index, checkpoint in enumerate(checkpoints)
        ]
        members = {}
        try:
            for index, member in finishing(jobs, problem.workers, problem.model.network.device):
                members[index] = member
        except KeyboardInterrupt:
            if not problem.keeps_partial or not members:
                raise
        return [members[index] for index in sorted(members)]

    def _member(self, problem: Problem, index: int) -> Posterior:
        seed = seeds.derive(problem.seed, "member", index)
        parallel = processes(problem.workers) > 1
        label = (
            None if parallel or not problem.label else f"{problem.label} {index + 1}/{self.size}"
        )
        model = problem.model.with_weights(problem.start(index))
        if problem.init is not None:
            model = with_state_of(model, problem.init, index)
        member = replace(problem, model=model, seed=seed, workers=1, label=label, index=index)
        member = replace(member, ensemble_seed=problem.seed)
        with seeds.seeded(seed):
            return run(self.method, member)


def _calibrated_together(members: list[Posterior]) -> tuple[list[Posterior], tuple[str, ...]]:
    """Calibrate the members' average, if all held out the same rows; also return a note on it.

    Members that are each calibrated make an average that is underconfident, since they err on
    different rows. A dataset with a generator of its own may have shown each member other rows.
    """
    outputs = [member.held_out for member in members]
    for member in members:
        member.held_out = None
    if len(members) < 2 or not all(outputs) or len({one.digest for one in outputs}) > 1:
        return members, ()
    scales = calibrate(outputs)
    note = (
        f"The members' logits were scaled by a further {scales.mean:.3g}, which suits their "
        f"average on {outputs[0].name}."
    )
    return [member.calibrated(scales) for member in members], (note,)


def _alike(first: Posterior, second: Posterior) -> bool:
    """Tell whether each parameter of two members differs by under 1%."""
    one, other = first.model.network.weights, second.model.network.weights
    return all((one[name] - other[name]).norm() <= 0.01 * one[name].norm() for name in one)
