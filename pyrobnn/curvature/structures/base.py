"""What every structure of curvature, and the Gaussian covariance built on it, offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrobnn.curvature.autodiff.jacobians import Jacobian, times
from pyrobnn.curvature.autodiff.linearization import Linearization
from pyrobnn.curvature.autodiff.tape import Tape
from pyrobnn.curvature.layout import BlockLayout
from pyrobnn.curvature.memory import budget, slices
from pyrobnn.data.inputs.arguments import Inputs, num_rows, take, wants_graph
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.settings import NonNegative, check


@dataclass(frozen=True)
class Projection:
    """The part of a linearised prediction that no prior precision or scale changes.

    Attributes:
        curvature: The curvature that made it.
        mean: The network's output, (N, *O).
        parts: For each run of rows, its Jacobians in the form that the structure needs.
    """

    curvature: "Curvature"
    mean: Tensor
    parts: list[Any]


class Curvature(ABC):
    """An approximation of the generalised Gauss-Newton matrix G = Σ_n J_nᵀ H_n J_n.

    Attributes:
        structure: "full", "diag", "kron" or "lowrank".
        layout: The blocks and their flat order.
        dtype: The network's dtype, which results take. Factorisations are in float64.
        device: The network's device.
        diagonal_blocks: The names of the blocks that "kron" could not factor, and for which it
            holds the diagonal of G. Other structures have none.
    """

    diagonal_blocks: tuple[str, ...] = ()

    def __init__(
        self, structure: str, layout: BlockLayout, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.structure, self.layout, self.dtype, self.device = structure, layout, dtype, device

    def tensors(self) -> dict[str, Tensor]:
        """Return what `restore_curvature` needs; its docstring gives the format."""
        marker = torch.zeros(0, dtype=self.dtype, device=self.device)
        return {name: value.contiguous() for name, value in self._tensors().items()} | {
            "dtype": marker
        }

    def covariance(self, prior_precision: Tensor, scale: float = 1.0) -> "Covariance":
        """Return Σ = (scale · G + diag(prior precision))⁻¹, given one precision for each block."""
        check("The scale of the curvature", float(scale), NonNegative)
        precision = torch.as_tensor(prior_precision, dtype=torch.float64).detach().to(self.device)
        count = len(self.layout.blocks)
        if precision.shape != (count,) or not (precision.isfinite() & (precision > 0)).all():
            raise SettingError(
                f"The prior precision must be {count} positive numbers, one for each block, "
                f"not {precision.tolist()}."
            )
        with torch.inference_mode(False):
            return self._covariance(precision.clone(), float(scale))

    def project(self, lin: Linearization, x: Inputs) -> Projection:
        """Do the network's share of predicting at `x`, for any number of `Covariance.moments`.

        The result grows with the rows: by a row's features for a last layer, and by K times its
        layers' outputs, or their weights if those are fewer, otherwise.
        """
        means, parts = [], []
        for tape in self._tapes(lin, x):
            means.append(tape.output)
            parts.append(self._project(tape.jacobians()))
        return Projection(self, torch.cat(means), parts)

    def _tapes(self, lin: Linearization, x: Inputs) -> Iterator[Tape]:
        if list(lin.layout.shapes.items()) != list(self.layout.shapes.items()):
            raise IncompatibleError("The curvature belongs to other blocks than the linearisation.")
        surveyed, width, columns = lin.survey(x), self._width(), None
        if surveyed.head and not width and surveyed.outputs == self.layout.blocks[0].shape[0]:
            # All rows share the gradients, so their K × K rotation is best done seldom.
            columns = 1 + surveyed.outputs // 8
        return lin.tapes(x, columns=columns, width=width, graph=wants_graph(x))

    def _width(self) -> int:
        """How many numbers a prediction holds for each output of a row."""
        return 0

    @abstractmethod
    def _tensors(self) -> dict[str, Tensor]: ...

    @abstractmethod
    def _covariance(self, precision: Tensor, scale: float) -> "Covariance": ...

    @abstractmethod
    def _project(self, jacobians: Sequence[Jacobian]) -> Any: ...


class Covariance(ABC):
    """Σ = (scale · G + diag(prior precision))⁻¹, over the flat weights.

    The moments are those of the linearised network, f(x) ~ N(f(mode, x), J Σ Jᵀ). They are
    differentiable in `x` when grad mode is on and `x` requires grad. They come in the network's
    dtype unless `dtype` names another. Ask for float64 to take differences of logits under a
    tiny prior precision δ: their common variance, which grows as 1/δ, swamps float32.
    """

    def __init__(self, curvature: Curvature) -> None:
        self.curvature = curvature

    @property
    @abstractmethod
    def logdet_precision(self) -> Tensor:
        """ln det Σ⁻¹, a float64 scalar."""

    @abstractmethod
    def block_traces(self) -> Tensor:
        """Return the trace of Σ within each block, (blocks,) in float64."""

    def variances(self) -> Tensor:
        """Return the diagonal of Σ, (P,)."""
        return self._variances().to(self.curvature.dtype)

    def sample(self, n: int, generator: torch.Generator | None = None) -> Tensor:
        """Return `n` draws from N(0, Σ), of shape (n, P)."""
        curvature, size = self.curvature, self.curvature.layout.size
        source = curvature.device if generator is None else generator.device
        draws = torch.randn(n, size, dtype=curvature.dtype, device=source, generator=generator)
        draws = draws.to(curvature.device)
        for run in slices(n, 8 * size, budget(curvature.device)):
            draws[run] = self._colour(draws[run].double())
        return draws

    def kl_divergence(self, precision: Tensor, second_moments: Tensor) -> float:
        """Return KL(N(μ, Σ) ‖ N(0, 1 / precision)), given each block's ‖μ‖² + tr Σ."""
        sizes = precision.new_tensor(self.curvature.layout.block_sizes)
        terms = precision * second_moments - sizes * (1 + precision.log())
        total = float(terms.sum() + self.logdet_precision) / 2
        return 0.0 if total < 0 else total

    def root(self) -> Tensor:
        """Return a dense float64 B with Bᵀ B = Σ, (P, P). It is for small problems."""
        size, device = self.curvature.layout.size, self.curvature.device
        return self._colour(torch.eye(size, dtype=torch.float64, device=device))

    def multiply(self, vectors: Tensor) -> Tensor:
        """Return Σ v for each of `vectors` (V, P)."""
        return self._multiply(vectors.double()).to(self.curvature.dtype)

    def mahalanobis(self, vectors: Tensor) -> Tensor:
        """Return vᵀ Σ⁻¹ v, (V,), for each of `vectors` (V, P). All are in float64."""
        raise NotImplementedError

    def moments(
        self, projected: Projection, *, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return what `output_moments` would for the inputs behind `projected`."""
        if projected.curvature is not self.curvature:
            raise IncompatibleError("The projection was made by another curvature.")
        spreads = [self._finish(part, dtype) for part in projected.parts]
        return projected.mean.to(spreads[0].dtype), torch.cat(spreads)

    def output_moments(
        self, lin: Linearization, x: Inputs, *, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each row's mean (N, *O) and covariance (N, K, K)."""
        means, spreads = [], []
        for tape in self.curvature._tapes(lin, x):
            spreads.append(self._finish(self.curvature._project(tape.jacobians()), dtype))
            means.append(tape.output)
        return torch.cat(means).to(spreads[0].dtype), torch.cat(spreads)

    def joint_moments(
        self, lin: Linearization, x: Inputs, *, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the mean (N, *O) and the covariance (N·K, N·K) across rows, rows outermost."""
        curvature, layout = self.curvature, self.curvature.layout
        means, runs = [], []
        for tape in curvature._tapes(lin, x):
            means.append(tape.output)
            runs.append([part.compact().double() for part in tape.jacobians()])
        strips = []
        for mean, parts in zip(means, runs, strict=True):
            each = 8 * mean[0].numel() * layout.size
            for rows in slices(len(mean), each, budget(curvature.device)):
                dense = layout.from_matrices([part.take(rows).dense() for part in parts])
                matrices = layout.to_matrices(self._multiply(dense.flatten(0, 1)))
                strips.append(torch.cat([times(other, matrices).flatten(0, 1) for other in runs]))
        joint, dtype = torch.cat(strips, dim=1), dtype or curvature.dtype
        return torch.cat(means).to(dtype), ((joint + joint.T) / 2).to(dtype)

    def batch_moments(self, lin: Linearization, x: Inputs, size: int) -> tuple[Tensor, Tensor]:
        """Do as `joint_moments` for each run of `size` rows: (N, *O) and (runs, size·K, size·K)."""
        curvature, layout = self.curvature, self.curvature.layout
        each = 8 * size * lin.survey(x).outputs * layout.size
        means, blocks = [], []
        for runs in slices(num_rows(x) // size, each, budget(curvature.device)):
            some, parts = take(x, slice(runs.start * size, runs.stop * size)), []
            for tape in lin.tapes(some, width=layout.size, graph=wants_graph(x)):
                means.append(tape.output)
                parts.append(layout.from_matrices([part.dense() for part in tape.jacobians()]))
            jacobian = torch.cat(parts).double()
            jacobian = jacobian.reshape(len(jacobian) // size, -1, layout.size)
            blocks.append(self._multiply(jacobian.flatten(0, 1)).view_as(jacobian) @ jacobian.mT)
        joint = torch.cat(blocks)
        return torch.cat(means), ((joint + joint.mT) / 2).to(curvature.dtype)

    def _finish(self, part: Any, dtype: torch.dtype | None) -> Tensor:
        spread = self._spread(part)
        return ((spread + spread.mT) / 2).to(dtype or self.curvature.dtype)

    @abstractmethod
    def _variances(self) -> Tensor: ...

    @abstractmethod
    def _multiply(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def _colour(self, noise: Tensor) -> Tensor:
        """Multiply by a root of Σ that does not depend on an eigensolver's choice of basis."""

    @abstractmethod
    def _spread(self, part: Any) -> Tensor:
        """Return J Σ Jᵀ in float64 for one part of a projection."""
