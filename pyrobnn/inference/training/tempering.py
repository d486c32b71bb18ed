"""The temperature of a variational posterior, where the user gives none."""

import math

from pyrobnn.inference.problem import Problem
from pyrobnn.models import Isotropic, Prior
from pyrobnn.models.pyro_model.model import PyroModel
from pyrobnn.network import Block

_FREE_WEIGHTS = 100
_TARGETS_PER_WEIGHT = {"classification": 10, "regression": 1}


def affordable_temperature(targets: int, size: int, task: str = "classification") -> float:
    """Return min(1, targets / (c · size)), but 1 for up to 100 weights.

    Independent normals at temperature T lose up to T / 2 nats of fit for each weight, also for
    weights that the data hardly need. With c = 10, that is at most 0.05 nats a label. A regression
    has c = 1, the least loss at which its learned noise cannot collapse.
    """
    return min(1.0, targets / max(1, _TARGETS_PER_WEIGHT[task] * (size - _FREE_WEIGHTS)))


def default_temperature(problem: Problem, size: int) -> float:
    """Return what is affordable, unless the exact posterior is what was asked for or is in reach.

    That is so for a Pyro model, and if all layers but the last have normal priors of given scales.
    """
    model = problem.model
    if isinstance(model, PyroModel) or all(
        block.last or _is_given(model.plan[block], block) for block in model.random_blocks()
    ):
        return 1.0
    targets = len(problem.rows) * math.prod(problem.target_shape)
    return affordable_temperature(targets, size, model.likelihood.task)


def _is_given(prior: Prior, block: Block) -> bool:
    return prior != Isotropic() and prior.gaussian_scale(block) is not None
