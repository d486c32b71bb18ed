"""Classification from logits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from pyrobnn.curvature.hessians import DiagonalHessian, SoftmaxHessian
from pyrobnn.errors import DataError, SettingError
from pyrobnn.models.likelihoods.base import Likelihood, check_labels, reshape_targets


@dataclass(frozen=True)
class Categorical(Likelihood):
    """y ~ Categorical(softmax(output)), with labels 0 to K - 1. The network returns logits.

    Attributes:
        class_dim: The output's axis of classes. Left out, it is read from the labels' shape:
            the second axis for (N, K, H, W) against (N, H, W), the last for (N, T, K) against
            (N, T). Any other axes are positions with a label each.
    """

    class_dim: int | None = None
    task = "classification"

    def __post_init__(self) -> None:
        if self.class_dim is not None and (type(self.class_dim) is not int or not self.class_dim):
            raise SettingError(f"class_dim must be an axis after the rows, not {self.class_dim!r}.")

    def resolve(self, output: Tensor, y: Tensor | None) -> "Categorical":
        shape, axis = tuple(output.shape), self.class_dim
        if axis is None:
            axis = 1
            if y is None and output.ndim > 2:
                raise DataError(
                    f"Without labels, logits of shape {shape} leave the axis of classes open; say "
                    f"Categorical(class_dim=1) or (class_dim=-1)."
                )
            if y is not None and output.ndim > 2 and y.shape[1:] == shape[1:-1]:
                if y.shape[1:] == shape[2:]:
                    raise DataError(
                        f"Logits of shape {shape} and labels of shape {tuple(y.shape)} leave the "
                        f"axis of classes open; say Categorical(class_dim=1) or (class_dim=-1)."
                    )
                axis = -1
        axis = axis - output.ndim if axis > 0 else axis
        if not -output.ndim < axis < 0 or shape[axis] < 2:
            raise DataError(
                f"Categorical needs a logit for each of at least two classes, but the output has "
                f"shape {shape}. For a single logit use Bernoulli()."
            )
        return replace(self, class_dim=axis)

    def logits(self, output: Tensor) -> Tensor:
        return output if self._axis == -1 else output.movedim(self._axis, -1)

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return tuple(self.logits(output).shape[1:-1])

    def align(self, output: Tensor, y: Tensor) -> Tensor:
        return reshape_targets(y, self.target_shape(output), output).long()

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        check_labels(y, output.shape[self._axis], first_row)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.Categorical(logits=self.logits(output))

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        log_probs = self.logits(output).log_softmax(-1)
        return log_probs.gather(-1, y.expand(log_probs.shape[:-1]).unsqueeze(-1)).squeeze(-1)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        # With the classes next to last, softmax runs along whole rows, which is faster.
        probs = self.logits(output).mT.softmax(-2)
        index = y.unsqueeze(-2).expand(*probs.shape[:-2], 1, -1)
        slope = probs.scatter_(-2, index, -1.0, reduce="add").mul_(weight).mT
        return slope if self._axis == -1 else slope.movedim(-1, self._axis), {}

    def hessian(self, values: Mapping[str, Tensor]) -> SoftmaxHessian:
        return SoftmaxHessian(self._axis)

    @property
    def _axis(self) -> int:
        return -1 if self.class_dim is None else self.class_dim


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """y ~ Bernoulli(sigmoid(output)), with labels 0 and 1. The network returns the logit of 1.

    Predictions have a last axis of two classes, as `Categorical`'s would.
    """

    task = "classification"

    def logits(self, output: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(output), output], dim=-1)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        check_labels(y, 2, first_row)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        return dist.Bernoulli(logits=output)

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        return functional.logsigmoid((2 * y - 1) * output)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        return output.sigmoid().sub_(y).mul_(weight), {}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        return DiagonalHessian(lambda output: output.sigmoid() * (-output).sigmoid())
