"""Classification from logits."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from pyrobnn.curvature.hessians import DiagonalHessian, SoftmaxHessian
from pyrobnn.errors import DataError, SettingError
from pyrobnn.models.likelihoods.base import Likelihood, check_labels, is_counted, reshape_targets
from pyrobnn.models.likelihoods.weighting import (
    BALANCED,
    ClassWeights,
    Reweighted,
    as_class_weights,
    balance,
    weight_table,
)


@dataclass(frozen=True)
class Categorical(Likelihood):
    """y ~ Categorical(softmax(output)), with labels 0 to K - 1. The network returns logits.

    Attributes:
        class_dim: The output's axis of classes. Left out, it is read from the labels' shape:
            the second axis for (N, K, H, W) against (N, H, W), the last for (N, T, K) against
            (N, T). Any other axes are positions with a label each.
        class_weights: A label of class k counts `class_weights[k]` times in the fit, as if it were
            repeated. "balanced" is n / (K · n_k), which keeps the total count.
        ignore_index: A label that marks positions to leave out of the fit and of every score,
            such as -100 for padding.
    """

    class_dim: int | None = None
    _: KW_ONLY
    class_weights: ClassWeights = None
    ignore_index: int | None = None
    task = "classification"
    steep = False

    def __repr__(self) -> str:
        return _spell(self)

    def __post_init__(self) -> None:
        weights = as_class_weights(self.class_weights, "Categorical")
        object.__setattr__(self, "class_weights", weights)
        if self.ignore_index is not None and type(self.ignore_index) is not int:
            raise SettingError(f"ignore_index must be a whole number, not {self.ignore_index!r}.")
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
        if isinstance(self.class_weights, tuple) and len(self.class_weights) != shape[axis]:
            raise DataError(
                f"Categorical got {len(self.class_weights)} class weights for {shape[axis]} "
                f"classes; give one for each."
            )
        return replace(self, class_dim=axis)

    def settle(self, output: Tensor, targets: Iterable[Tensor]) -> "Categorical":
        if self.class_weights != BALANCED:
            return self
        classes = output.shape[self._axis]
        labels = (y.long()[is_counted(y, self.ignore_index)] for y in targets)
        counts = torch.stack([part.bincount(minlength=classes) for part in labels]).sum(0)
        return replace(self, class_weights=balance(counts))

    def logits(self, output: Tensor) -> Tensor:
        return output if self._axis == -1 else output.movedim(self._axis, -1)

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return tuple(self.logits(output).shape[1:-1])

    def align(self, output: Tensor, y: Tensor) -> Tensor:
        return reshape_targets(y, self.target_shape(output), output).long()

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        check_labels(y, output.shape[self._axis], first_row, self.ignore_index)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        plain = dist.Categorical(logits=self.logits(output))
        if self.class_weights is None and self.ignore_index is None:
            return plain
        return Reweighted(plain, partial(self.log_prob, output, values=values))

    def label_weights(self, output: Tensor, y: Tensor) -> Tensor | None:
        counted = None if self.ignore_index is None else y != self.ignore_index
        if self.class_weights is None:
            return counted
        weights = weight_table(self.class_weights, output)[self._index(y)]
        return weights if counted is None else weights * counted

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        log_probs = self.logits(output).log_softmax(-1)
        index = self._index(y).expand(log_probs.shape[:-1]).unsqueeze(-1)
        entries, weights = log_probs.gather(-1, index).squeeze(-1), self.label_weights(output, y)
        return entries if weights is None else (entries * weights).where(weights > 0, 0)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        # With the classes next to last, softmax runs along whole rows, which is faster.
        probs = self.logits(output).mT.softmax(-2)
        index = self._index(y).unsqueeze(-2).expand(*probs.shape[:-2], 1, -1)
        slope = probs.scatter_(-2, index, -1.0, reduce="add").mul_(weight).mT
        if (weights := self.label_weights(output, y)) is not None:
            slope.mul_(weights.unsqueeze(-1))
        return slope if self._axis == -1 else slope.movedim(-1, self._axis), {}

    def hessian(self, values: Mapping[str, Tensor]) -> SoftmaxHessian:
        weights = self.class_weights
        return SoftmaxHessian(self._axis, weights and partial(weight_table, weights))  # type: ignore[arg-type]

    def _index(self, y: Tensor) -> Tensor:
        return y if self.ignore_index is None else y.masked_fill(y == self.ignore_index, 0)

    @property
    def _axis(self) -> int:
        return -1 if self.class_dim is None else self.class_dim


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """y ~ Bernoulli(sigmoid(output)), with labels 0 and 1. The network returns the logit of 1.

    An output (N, L) with targets (N, L) is multi-label classification. Predictions have a last
    axis of two classes, as `Categorical`'s would.

    Attributes:
        class_weights: How many times a 0 and a 1 count in the fit: one pair, or one for each of L
            labels. "balanced" is n / (2 · n_k), for each label of an (N, L) output on its own.
    """

    _: KW_ONLY
    class_weights: ClassWeights = None
    task = "classification"
    steep = False

    def __repr__(self) -> str:
        return _spell(self)

    def __post_init__(self) -> None:
        weights = as_class_weights(self.class_weights, "Bernoulli", by_label=True)
        object.__setattr__(self, "class_weights", weights)
        if isinstance(weights, tuple):
            pairs = weights if isinstance(weights[0], tuple) else [weights]
            if any(len(pair) != 2 for pair in pairs):  # type: ignore[arg-type]
                raise SettingError(
                    f"Bernoulli(class_weights=...) takes the pair (weight of 0, weight of 1), or "
                    f"a pair for each label; not {weights!r}."
                )

    def resolve(self, output: Tensor, y: Tensor | None) -> "Bernoulli":
        weights = self.class_weights
        by_label = isinstance(weights, tuple) and isinstance(weights[0], tuple)
        if weights and by_label and output.shape[1:] != (len(weights),):
            raise DataError(
                f"Bernoulli got class weights for {len(weights)} labels, but the output has shape "
                f"{tuple(output.shape)}; give one pair, or one for each column."
            )
        return self

    def settle(self, output: Tensor, targets: Iterable[Tensor]) -> "Bernoulli":
        if self.class_weights != BALANCED:
            return self
        labels = output.shape[1] if output.ndim == 2 else 1
        columns = (y.reshape(-1, labels) for y in targets)
        counts = torch.stack([torch.stack([(y == 0).sum(0), (y == 1).sum(0)], 1) for y in columns])
        return replace(self, class_weights=balance(counts.sum(0).squeeze(0)))

    def logits(self, output: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(output), output], dim=-1)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        check_labels(y, 2, first_row)

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        plain = dist.Bernoulli(logits=output)
        if self.class_weights is None:
            return plain
        return Reweighted(plain, partial(self.log_prob, output, values=values))

    def label_weights(self, output: Tensor, y: Tensor) -> Tensor | None:
        if self.class_weights is None:
            return None
        zero, one = weight_table(self.class_weights, output).unbind(-1)
        return torch.where(y > 0, one, zero)

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        entries, weights = (
            functional.logsigmoid((2 * y - 1) * output),
            self.label_weights(output, y),
        )
        return entries if weights is None else entries * weights

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        slope, weights = output.sigmoid().sub_(y).mul_(weight), self.label_weights(output, y)
        return slope if weights is None else slope.mul_(weights), {}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        def information(output: Tensor) -> Tensor:
            p, q = output.sigmoid(), (-output).sigmoid()
            if self.class_weights is None:
                return p * q
            zero, one = weight_table(self.class_weights, output).unbind(-1)
            return p * q / (q / zero + p / one)  # the expected weight, as in `SoftmaxHessian`

        return DiagonalHessian(information)


def _spell(likelihood: Likelihood) -> str:
    given = (f"{name}={value!r}" for name, value in vars(likelihood).items() if value is not None)
    return f"{type(likelihood).__name__}({', '.join(given)})"
