"""Class weights: their checks, and a distribution whose log density carries them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.errors import SettingError
from pyrobnn.settings import Positive, check

BALANCED = "balanced"
ClassWeights: TypeAlias = tuple[float, ...] | tuple[tuple[float, ...], ...] | str | None


def as_class_weights(given: Any, owner: str, *, by_label: bool = False) -> ClassWeights:
    """Check weights and return them as tuples; `by_label` allows a list for each label."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None or given == BALANCED:
        return given
    if not isinstance(given, list | tuple) or not given:
        raise SettingError(
            f"{owner}(class_weights=...) takes a list with a number for each class, in the order "
            f"of the labels, or {BALANCED!r}; not {given!r}."
        )
    if by_label and all(isinstance(part, list | tuple) for part in given):
        return tuple(as_class_weights(part, owner) for part in given)  # type: ignore[return-value]
    for weight in given:
        check(f"Each of {owner}(class_weights=...)", weight, Positive)
    return tuple(map(float, given))


def weight_table(weights: ClassWeights, like: Tensor) -> Tensor:
    """Return settled weights as a tensor with the classes last."""
    if weights == BALANCED:
        raise SettingError(
            "class_weights='balanced' is counted over all rows by `fit`. To call the model "
            "directly, give the numbers."
        )
    return like.new_tensor(weights)


def balance(counts: Tensor) -> Any:
    """Return n / (classes · n_k) over the classes that occur; the rest get 1. Classes are last."""
    present = counts > 0
    weights = counts.sum(-1, keepdim=True) / (present.sum(-1, keepdim=True) * counts.double())
    return weights.where(present, 1.0).tolist()


class Reweighted(dist.TorchDistribution):
    """Draws as `base` does, but scores by `log_prob`, which weights, softens or ignores targets."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, base: Any, log_prob: Callable[[Tensor], Tensor]) -> None:
        self.base, self._log_prob = base, log_prob
        super().__init__(base.batch_shape, base.event_shape, validate_args=False)

    @property
    def support(self) -> Any:
        return self.base.support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Reweighted":
        return Reweighted(self.base.expand(batch_shape), self._log_prob)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.sample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        entries = self._log_prob(value)
        return entries.expand(torch.broadcast_shapes(entries.shape, self.batch_shape))
