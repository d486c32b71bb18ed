"""What a likelihood must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, Literal

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.hessians import MatrixHessian, OutputHessian
from pyrobnn.data.inputs.arguments import check_finite
from pyrobnn.errors import DataError
from pyrobnn.models.likelihoods.fisher import fisher
from pyrobnn.models.likelihoods.summaries import cumulative
from pyrobnn.models.sites import Site


class Likelihood(ABC):
    """The distribution of targets given a network's output. Subclasses are frozen dataclasses.

    `distribution` is all that one needs. Add `sites` for parameters to learn, `target_shape` if a
    target takes several outputs, and `cdf` if the distribution has none. The other methods follow
    from those, and are overridden only for speed.

    `output` has shape (rows, ...). `distribution`, `log_prob`, `cdf` and `logits` also take leading
    axes for draws or chains, against which `values`, the likelihood's own sites, are made to
    broadcast. A row's entries are independent. Where output and targets have one shape, each
    entry depends on its own output alone.

    Attributes:
        standardizes: Whether table preprocessing may shift and scale the targets. That suits noise
            that is added to a mean, and not counts or other targets with a bounded range.
        steep: Whether the curvature can grow without bound as the output changes. SGHMC then
            approaches the mode before it samples, and takes shorter steps.
    """

    task: ClassVar[Literal["regression", "classification"]] = "regression"
    standardizes: ClassVar[bool] = False
    steep: ClassVar[bool] = True
    ignore_index: int | None = None
    ignore_nan: bool = False
    mean_weight: float = 1.0

    @property
    def plain(self) -> "Likelihood":
        """The likelihood of one exact observation, which predictions use."""
        return self

    def plain_targets(self, y: Tensor) -> Tensor:
        """Return the targets as `plain` takes them."""
        return y

    def resolve(self, output: Tensor, y: Tensor | None) -> "Likelihood":
        """Return a copy with whatever depends on the shapes of the data filled in."""
        return self

    def settle(self, output: Tensor, targets: Iterable[Tensor]) -> "Likelihood":
        """Return a copy with whatever depends on all the checked targets filled in."""
        return self

    def sites(self, output: Tensor) -> list[Site]:
        """Declare the likelihood's own random variables."""
        return []

    def initialize(self, output: Tensor, y: Tensor) -> dict[str, Tensor]:
        """Return values of those sites that suit this output and these aligned targets."""
        sites = self.sites(output)
        if not sites:
            return {}
        dtype, output, y = output.dtype, output.detach().double(), y.double()
        free = [output.new_zeros(site.shape, requires_grad=True) for site in sites]
        search = torch.optim.LBFGS(free, max_iter=30, line_search_fn="strong_wolfe")

        def values() -> dict[str, Tensor]:
            return {s.name: s.transform(part) for s, part in zip(sites, free, strict=True)}

        def loss() -> Tensor:
            search.zero_grad()
            starts = values()
            total = self.log_prob(output, y, starts).sum()
            for site, part in zip(sites, free, strict=True):
                volume = site.transform.log_abs_det_jacobian(part, starts[site.name])
                total = total + (site.entry.log_prob(starts[site.name]) + volume).sum()
            mean = -total / y.numel()
            mean.backward()
            return mean

        search.step(loss)
        return {name: value.detach().to(dtype) for name, value in values().items()}

    def typical_values(self, output: Tensor) -> dict[str, Tensor]:
        """Return values of the sites that are allowed, for trials where any will do."""
        return {s.name: s.transform(output.new_zeros(s.shape)) for s in self.sites(output)}

    def holding(self, values: Mapping[str, Tensor]) -> "Likelihood":
        """Return a copy with the noise scale in `values` given, if it has one to give."""
        return self

    def in_units_of(self, scale: float | tuple[float, ...]) -> "Likelihood":
        """Return a copy for targets divided by `scale`, one or one per column, if it can be."""
        return self

    def num_outputs(self, size: int) -> int:
        """Return how many outputs a network needs for so many targets or classes."""
        return size

    def target_shape(self, output: Tensor) -> tuple[int, ...]:
        """Return the shape of one row of aligned targets."""
        return tuple(output.shape[1:])

    def align(self, output: Tensor, y: Tensor) -> Tensor:
        """Give `y` the shape and dtype that `distribution` expects. Nothing is broadcast."""
        return reshape_targets(y, self.target_shape(output), output).to(output.dtype)

    def check_known(self, y: Tensor, first_row: int = 0) -> None:
        """Raise `DataError` if a target is infinite, or is missing and cannot be left out."""
        check_finite({"y": y}, first_row)

    def check(self, output: Tensor, y: Tensor, first_row: int = 0) -> None:
        """Raise `DataError` if a target is impossible. `y` is as the user gave it."""
        y = self.align(output, y)
        with pyro.validation_enabled(False):
            support = self.distribution(output[:1], self.typical_values(output)).support
        wrong = ~support.check(y) & self.counted(y)
        refuse_targets(y, wrong, first_row, f"{self} allows only {support}")

    def counted(self, y: Tensor) -> Tensor:
        """Mark the targets that are neither missing nor ignored."""
        return torch.ones_like(y, dtype=torch.bool)

    def hidden(self, output: Tensor, y: Tensor) -> Tensor:
        """Return `output`, made constant wherever its aligned target does not count."""
        return output

    def outcomes(self, y: Tensor, target_shape: tuple[int, ...]) -> Tensor:
        """Return the user's targets, with a label drawn in place of each soft one."""
        return y

    @abstractmethod
    def distribution(self, output: Tensor, values: Mapping[str, Tensor]) -> dist.Distribution:
        """Return the distribution of every entry of the aligned targets."""

    def observing(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]
    ) -> tuple[dist.Distribution, Tensor]:
        """Return what a Pyro site needs to observe aligned targets, soft or missing ones too."""
        return self.distribution(output, values), y

    def log_prob(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """Return `distribution(...).log_prob(y)`; subclasses skip building the distribution."""
        return self.distribution(output, values).log_prob(y)

    def cdf(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor:
        """For regression, return each entry's P(Y ≤ y), where `y` may be any real number."""
        return cumulative(self.distribution(output, values), y)

    def gradient(
        self, output: Tensor, y: Tensor, values: Mapping[str, Tensor], weight: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Differentiate -weight · Σ log_prob with respect to the output and to each of `values`."""
        leaves = {name: value.detach().requires_grad_() for name, value in values.items()}
        output = output.detach().requires_grad_()
        with torch.enable_grad():
            loss = -weight * self.log_prob(output, y, leaves).sum()
        first, *rest = torch.autograd.grad(loss, [output, *leaves.values()])
        return first, dict(zip(leaves, rest, strict=True))

    def hessian(self, values: Mapping[str, Tensor]) -> OutputHessian:
        """Return the Fisher information: the expected Hessian of -log_prob in the output."""
        precise = {name: value.detach().double() for name, value in values.items()}

        def information(output: Tensor) -> Tensor:
            diagonal = self.target_shape(output) == output.shape[1:]
            matrices = fisher(
                lambda some: self.distribution(some, precise), output, diagonal=diagonal
            )
            return matrices.reshape(len(output), -1) if diagonal else matrices

        return MatrixHessian(information)

    def misfit(self, output: Tensor, y: Tensor, values: Mapping[str, Tensor]) -> Tensor | None:
        """If `values` are noise scales, return each entry's 1 + ∂ log_prob / ∂ log scale.

        That is the squared standardised residual under normal noise. Laplace tunes the noise by it.
        """
        return None

    def logits(self, output: Tensor) -> Tensor:
        """For classification, return the logits with the classes on the last axis."""
        raise NotImplementedError(f"{type(self).__name__} has no classes.")

    def label_weights(self, output: Tensor, y: Tensor) -> Tensor | None:
        """Return how many times each aligned target counts in `log_prob`, or `None` for once."""
        return None


class TargetError(DataError):
    """A target that the likelihood rules out, with what a table needs to name it in its own way."""

    row: int
    reason: str


def reshape_targets(y: Tensor, shape: tuple[int, ...], output: Tensor) -> Tensor:
    """Reshape `y` to (rows, *shape), which may only add or drop axes of length one."""
    if y.shape[1:] == shape:
        return y
    if [n for n in y.shape[1:] if n != 1] != [n for n in shape if n != 1]:
        raise DataError(
            f"The network's output has shape {_show(output.shape[1:])}, which needs targets of "
            f"shape {_show(shape)}, but y has shape {_show(y.shape[1:])}."
        )
    return y.reshape(len(y), *shape)


def check_known(y: Tensor, first_row: int, remedy: str, ignore_nan: bool = False) -> None:
    """Raise `DataError` naming the first target that is infinite or, unless allowed, NaN."""
    if y.is_floating_point():
        check_finite({"y": y.masked_fill(y.isnan(), 0)}, first_row)
        check_finite({} if ignore_nan else {"y": y}, first_row, remedy)


def refuse_targets(y: Tensor, wrong: Tensor, first_row: int, reason: str) -> None:
    """Raise `DataError` naming the first row with a `wrong` target."""
    if len(bad := wrong.nonzero()):
        row = first_row + int(bad[0, 0])
        value = y[tuple(bad[0])].item()
        error = TargetError(
            f"y has the value {value:g} in row {row} (counting from 0), but {reason}."
        )
        error.row, error.reason = row, reason
        raise error


def is_counted(y: Tensor, ignore_index: int | None) -> Tensor:
    """Mark the labels that are not ignored."""
    if ignore_index is None:
        return torch.ones_like(y, dtype=torch.bool)
    return y.long() != ignore_index  # in uint8, 156 would pass for -100


def check_labels(
    y: Tensor, num_classes: int, first_row: int = 0, ignore_index: int | None = None
) -> None:
    """Raise `DataError` naming the first row whose label is not one of 0 to `num_classes` - 1."""
    labels = y.long()
    outside = ((labels < 0) | (labels >= num_classes)) & is_counted(y, ignore_index)
    bad = ((labels != y) | outside).nonzero()
    if len(bad):
        label = y[tuple(bad[0])].item()
        hint = f" To leave it out, use Categorical(ignore_index={label:g})."
        raise DataError(
            f"y has the label {label:g} in row {first_row + int(bad[0, 0])} "
            f"(counting from 0), but the network's {num_classes} classes are the whole numbers "
            f"0 to {num_classes - 1}.{hint if label in (-100, 255) else ''}"
        )


def _show(shape: tuple[int, ...]) -> str:
    return f"(N, {', '.join(map(str, shape))})" if shape else "(N,)"
