"""Priors that a study declares before the posterior that they come from exists."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.models import BNN, Isotropic, Likelihood, Prior, declared
from pyrobnn.models.likelihoods import LIKELIHOODS
from pyrobnn.models.plan import Priors
from pyrobnn.models.priors import PRIORS
from pyrobnn.models.sites import Site
from pyrobnn.network import Block
from pyrobnn.posterior import GaussianPosterior, Posterior, centered_prior
from pyrobnn.settings import Positive, Settings, build
from pyrobnn.study.code import own


class FromEarlierTask(Settings, Prior):
    """Stands for a prior from the earlier task. Until then it passes checks as a Gaussian does."""

    @abstractmethod
    def of(self, earlier: Posterior) -> Mapping[str, Prior]:
        """Return the prior itself, by parameter."""

    def sites(self, block: Block, like: Tensor) -> list[Site]:
        return Isotropic().sites(block, like)

    def gaussian_scale(self, block: Block) -> float:
        return Isotropic().gaussian_scale(block)


@dataclass(frozen=True)
class Learned(FromEarlierTask):
    """The earlier task's `posterior.as_prior(temperature)`.

    Attributes:
        curvature_scaling: A further factor on that Laplace posterior's curvature. Towards 0, the
            prior becomes isotropic in each layer.
    """

    temperature: Positive | None = None
    curvature_scaling: Positive = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.curvature_scaling != 1 and self.temperature is None:
            raise SettingError("With a curvature_scaling, Learned needs its temperature too.")

    def of(self, earlier: Posterior) -> Mapping[str, Prior]:
        if self.curvature_scaling != 1:
            if not isinstance(earlier, GaussianPosterior):
                raise IncompatibleError("curvature_scaling needs an earlier fit by Laplace.")
            scaling = earlier.predictive.curvature_scaling * self.curvature_scaling
            earlier = earlier.with_predictive(curvature_scaling=scaling)
        return earlier.as_prior(self.temperature)


@dataclass(frozen=True)
class Centered(FromEarlierTask):
    """`centered_prior(posterior, scale)`: N(the earlier task's weights, scale²)."""

    scale: Positive

    def of(self, earlier: Posterior) -> Mapping[str, Prior]:
        return centered_prior(earlier, self.scale)


_PLACEHOLDERS = {"Learned": Learned, "Centered": Centered}


def names_earlier_task(table: Mapping[str, Any] | None) -> bool:
    """Tell whether a `prior` table takes any layer's prior from an earlier task."""
    if table is None:
        return False
    parts = (part for part in table.values() if isinstance(part, Mapping))
    return table.get("type") in tuple(_PLACEHOLDERS) or any(map(names_earlier_task, parts))


def start_from(model: BNN, earlier: Posterior, *, fresh_head: bool) -> BNN:
    """Move the model to the earlier task's weights and buffers.

    With `fresh_head`, the last layer keeps its own, unless its prior comes from that task.
    """
    state, weights = earlier.start(0), model.network.module.state_dict()
    head = {block.module for block in model.plan if block.last}
    for block, prior in model.plan.items():
        if block.module in head and fresh_head and not isinstance(prior, FromEarlierTask):
            weights = {name: value for name, value in weights.items() if name not in block.shapes}
    for name, value in list(weights.items()):
        if state[name].shape == value.shape:
            weights[name] = state[name]
        elif name.rpartition(".")[0] not in head:
            raise IncompatibleError(
                f"{name!r} is {tuple(state[name].shape)} on the source task but "
                f"{tuple(value.shape)} here. Give both sets one image_size and number of channels."
            )
    return model.with_weights(weights)


def with_earlier_priors(model: BNN, earlier: Posterior) -> BNN:
    """Return the model with what each `FromEarlierTask` prior stands for."""
    placeholders = {prior for prior in model.plan.values() if isinstance(prior, FromEarlierTask)}
    if not placeholders:
        return model
    made = {prior: prior.of(earlier) for prior in placeholders}
    priors = {
        name: made[prior][name] if isinstance(prior, FromEarlierTask) else prior
        for block, prior in model.plan.items()
        for name in block.shapes
    }
    return BNN(model.network.module, priors, likelihood=model.likelihood)


def build_priors(table: Any, where: str) -> Priors:
    """Build a study's `prior` table, which may also name `Learned` and `Centered`."""
    return declared.build_priors(table, where, PRIORS | _PLACEHOLDERS | own(Prior))


def build_likelihood(table: Any, where: str) -> Likelihood:
    """Build a likelihood's table, which may name one from `--code`."""
    return build(table, LIKELIHOODS | own(Likelihood), where)
