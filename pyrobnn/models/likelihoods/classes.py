"""Classification from logits."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

import pyro.distributions as dist
import torch
from torch import Tensor
from torch.nn import functional

from pyrobnn.curvature.autodiff.hessians import DiagonalHessian, SoftmaxHessian
from pyrobnn.errors import DataError, IncompatibleError, SettingError
from pyrobnn.models.likelihoods import soft
from pyrobnn.models.likelihoods.base import (
    Likelihood,
    check_known,
    check_labels,
    is_counted,
    refuse_targets,
    reshape_targets,
)
from pyrobnn.models.likelihoods.weighting import (
    BALANCED,
    ClassWeights,
    Reweighted,
    as_class_weights,
    balance,
    weight_table,
)

_CERTAIN = 1e4


@dataclass(frozen=True)
class Categorical(Likelihood):
    """y ~ Categorical(softmax(output)), with labels 0 to K - 1. The network returns logits.

    Targets shaped like the logits are class probabilities, which score Σ_k y_k log p_k as in
    `cross_entropy`. Aligned, they keep that shape and are floats; labels are integers.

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
            if y is not None and output.ndim > 2 and y.shape[1:] == shape[1:]:
                axes = [one for one in (1, -1) if soft.sums_to_one(y, one)]
                if len(axes) > 1:
                    raise DataError(
                        f"Class probabilities of shape {tuple(y.shape)} leave the axis of classes "
                        f"open; say Categorical(class_dim=1) or (class_dim=-1)."
                    )
                axis = axes[0] if axes else 1
            elif y is not None and output.ndim > 2 and y.shape[1:] == shape[1:-1]:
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

        def count(y: Tensor) -> Tensor:
            if self._is_soft(y, self.target_shape(output)):
                return self.logits(y).double().flatten(0, -2).sum(0)
            return y.long()[self.counted(y)].bincount(minlength=classes)

        return replace(self, class_weights=balance(torch.stack([*map(count, targets)]).sum(0)))

    def logits(self, output: Tensor) -> Tensor:
        return output if self._axis == -1 else output.movedim(self._axis, -1)

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        return tuple(self.logits(output).shape[1:-1])

    def align(self, output: Tensor, y: Tensor) -> Tensor:
        if y.shape[1:] == output.shape[1:]:
            return y.to(output.dtype)
        return reshape_targets(y, self.target_shape(output), output).long()

    def check_known(self, y: Tensor, first_row: int = 0) -> None:
        remedy = "Drop such rows, or label them -100 and use Categorical(ignore_index=-100)."
        check_known(y, first_row, remedy)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        if not self.align(output, y).is_floating_point():
            check_labels(y, output.shape[self._axis], first_row, self.ignore_index)
        elif self.ignore_index is None:
            soft.check_probabilities(y, self._axis, first_row)
        else:
            raise DataError("ignore_index marks labels, but y holds class probabilities.")

    def counted(self, y: Tensor) -> Tensor:
        return is_counted(y, self.ignore_index)

    def missed(self, guess: Tensor, y: Tensor) -> Tensor:
        """Return the probability that each guess is wrong, given aligned targets; in float64."""
        if not y.is_floating_point():
            return (guess != y).double()
        return 1 - self.logits(y).gather(-1, guess[..., None])[..., 0].double().clamp_max(1)

    def hidden(self, output: Tensor, y: Tensor) -> Tensor:
        """Make ignored positions certain as well, so that their Hessian is zero too."""
        logits = self.logits(output)
        certain = torch.arange(logits.shape[-1], device=logits.device).ne(0) * -_CERTAIN
        return logits.where(self.counted(y)[..., None], certain.to(logits)).movedim(-1, self._axis)

    def outcomes(self, y: Tensor, target_shape: tuple[int, ...]) -> Tensor:
        return soft.drawn(self.logits(y)) if self._is_soft(y, target_shape) else y

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        plain = dist.Categorical(logits=self.logits(output))
        if self.class_weights is None and self.ignore_index is None:
            return plain
        return Reweighted(plain, partial(self.log_prob, output, values=values))

    def observing(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]
    ) -> tuple[dist.Distribution, Tensor]:
        if not y.is_floating_point():
            return self.distribution(output, values), y

        def log_prob(classes_last: Tensor) -> Tensor:
            return self.log_prob(output, classes_last.movedim(-1, self._axis), values)

        plain = dist.OneHotCategorical(logits=self.logits(output))
        return Reweighted(plain, log_prob), self.logits(y)

    def label_weights(self, output: Tensor, y: Tensor) -> Tensor | None:
        if y.is_floating_point():
            return self.class_counts(y).sum(-1)
        counted = None if self.ignore_index is None else y != self.ignore_index
        if self.class_weights is None:
            return counted
        weights = weight_table(self.class_weights, output)[self._index(y)]
        return weights if counted is None else weights * counted

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        log_probs = self.logits(output).log_softmax(-1)
        if y.is_floating_point():
            return soft.expected(log_probs, self.class_counts(y))
        index = self._index(y).expand(log_probs.shape[:-1]).unsqueeze(-1)
        entries, weights = log_probs.gather(-1, index).squeeze(-1), self.label_weights(output, y)
        return entries if weights is None else (entries * weights).where(weights > 0, 0)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if y.is_floating_point():
            shares = self.class_counts(y)
            slope = self.logits(output).softmax(-1).mul_(shares.sum(-1, keepdim=True)).sub_(shares)
            return slope.mul_(weight).movedim(-1, self._axis), {}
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

    def _is_soft(self, y: Tensor, target_shape: tuple[int, ...]) -> bool:
        """Tell without an output, which targets that are checked allow."""
        has_axis = y.ndim > len(target_shape) + 1 and y.shape[self._axis] > 1
        return has_axis and soft.sums_to_one(y, self._axis)

    def class_counts(self, y: Tensor) -> Tensor:
        """Return soft labels times the class weights, with the classes last."""
        weights = self.class_weights
        return self.logits(y) if weights is None else self.logits(y) * weight_table(weights, y)

    def _index(self, y: Tensor) -> Tensor:
        return y if self.ignore_index is None else y.masked_fill(y == self.ignore_index, 0)

    @property
    def _axis(self) -> int:
        return -1 if self.class_dim is None else self.class_dim


@dataclass(frozen=True)
class Bernoulli(Likelihood):
    """y ~ Bernoulli(sigmoid(output)), with labels 0 and 1. The network returns the logit of 1.

    An output (N, L) with targets (N, L) is multi-label classification. Predictions have a last
    axis of two classes, as `Categorical`'s would. A target between 0 and 1 is the probability of
    1, and scores y log p + (1 - y) log(1 - p).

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

    def num_outputs(self, size: int) -> int:
        if size != 2:
            raise IncompatibleError(
                f"Bernoulli() is for two classes, but y has {size} classes. Use Categorical()."
            )
        return 1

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
        counts = torch.stack([soft.as_pair(y.double()).sum(0) for y in columns])
        return replace(self, class_weights=balance(counts.sum(0).squeeze(0)))

    def logits(self, output: Tensor) -> Tensor:
        return torch.stack([torch.zeros_like(output), output], dim=-1)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        self.align(output, y)
        reason = "Bernoulli needs the labels 0 and 1, or probabilities between them"
        refuse_targets(y, (y < 0) | (y > 1), first_row, reason)

    def missed(self, guess: Tensor, y: Tensor) -> Tensor:
        """Return the probability that each guess is wrong, given aligned targets; in float64."""
        return (guess - y.double()).abs()

    def outcomes(self, y: Tensor, target_shape: tuple[int, ...]) -> Tensor:
        return soft.drawn(soft.as_pair(y)) if y.is_floating_point() else y

    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        plain = dist.Bernoulli(logits=output)
        if self.class_weights is None:
            return plain
        return Reweighted(plain, partial(self.log_prob, output, values=values))

    def observing(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]
    ) -> tuple[dist.Distribution, Tensor]:
        plain = self.distribution(output, values)
        if not y.frac().any():
            return plain, y
        return Reweighted(plain, partial(self.log_prob, output, values=values)), y

    def label_weights(self, output: Tensor, y: Tensor) -> Tensor | None:
        return None if self.class_weights is None else self.class_counts(y.to(output.dtype)).sum(-1)

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        y = y.to(output.dtype)
        if self.class_weights is None:  # around the likelier label, so that nothing cancels
            margin, doubt = (2 * y.round() - 1) * output, y.minimum(1 - y)
            return functional.logsigmoid(margin) - doubt * margin.nan_to_num()
        log_probs = functional.logsigmoid(torch.stack([-output, output], -1))
        return soft.expected(log_probs, self.class_counts(y))

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        if self.class_weights is None:
            return output.sigmoid().sub_(y).mul_(weight), {}
        zero, one = self.class_counts(y).unbind(-1)
        return output.sigmoid().mul_(zero + one).sub_(one).mul_(weight), {}

    def hessian(self, values: Mapping[str, Tensor]) -> DiagonalHessian:
        def information(output: Tensor) -> Tensor:
            p, q = output.sigmoid(), (-output).sigmoid()
            if self.class_weights is None:
                return p * q
            zero, one = weight_table(self.class_weights, output).unbind(-1)
            return p * q / (q / zero + p / one)  # the expected weight, as in `SoftmaxHessian`

        return DiagonalHessian(information)

    def class_counts(self, y: Tensor) -> Tensor:
        """Return how often each target counts as a 0 and as a 1, along a new last axis."""
        weights = self.class_weights
        return soft.as_pair(y) if weights is None else soft.as_pair(y) * weight_table(weights, y)


def _spell(likelihood: Likelihood) -> str:
    given = (f"{name}={value!r}" for name, value in vars(likelihood).items() if value is not None)
    return f"{type(likelihood).__name__}({', '.join(given)})"
