"""The geometry of a `BNN`, from either solver."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from pyrobnn.curvature import GGN, Linearization, OutputHessian
from pyrobnn.curvature.autodiff.pooling import QuickPooling
from pyrobnn.curvature.solvers.lanczos import lanczos
from pyrobnn.curvature.solvers.sketch import priority_sample, row_weights, sketch
from pyrobnn.curvature.solvers.spectrum import Eigenpairs, Spectrum
from pyrobnn.data.inputs.arguments import Inputs
from pyrobnn.data.rows.rows import Rows
from pyrobnn.inference.laplace.diffusion.plan import LANCZOS_STEPS, Plan
from pyrobnn.inference.laplace.drift import divergence
from pyrobnn.inference.laplace.masking import hide_ignored
from pyrobnn.models import BNN
from pyrobnn.posterior.latents import Latents, prior_precision

_DRIFT_ROWS = 2000
_RESOLUTION = 1e-4  # of the prior's precision; smaller eigenvalues may be missed


class NetworkGeometry:
    """The `Geometry` of a `BNN` whose network holds the mode. Only random weights move.

    Args:
        model: The model, bound to the data.
        rows: The training rows.
        held: The likelihood's sites, which stay as they are.
        plan: The solver and its sizes.
        num_data: The number of rows to scale G to, if not `len(rows)`.
        for_draws: Values of the likelihood's sites that draws get in place of `held`'s.
    """

    def __init__(
        self,
        model: BNN,
        rows: Rows,
        held: Mapping[str, Tensor],
        plan: Plan,
        num_data: float | None = None,
        for_draws: Mapping[str, Tensor] | None = None,
    ) -> None:
        model, rows = hide_ignored(model, rows, held)
        self._model, self._rows, self._held, self._plan = model, rows, dict(held), plan
        self._for_draws = self._held | dict(for_draws or {})
        self._latents = Latents(model)
        self._layout, self._mode = self._latents.blocks, self._latents.mode()
        self.origin, self.num_data = torch.zeros_like(self._mode), num_data or len(rows)
        scales = prior_precision(model).rsqrt()
        self._spread = self._layout.spread(scales).to(self._mode)
        self._whitening = scales * (self.num_data / len(rows)) ** 0.5
        generator = torch.Generator().manual_seed(0)
        watched = torch.randperm(len(rows), generator=generator)[:_DRIFT_ROWS]
        self._watched = list(self._batches(rows, watched.sort().values))
        self._at_mode = [self._output({}, x) for x in self._watched]
        self._appeal: Tensor | None = None
        if plan.solver == "sketch" and plan.pool_size < len(rows):
            outputs = (self._output({}, x) for x in self._batches(rows))
            traces = row_weights(outputs, self._hessian, plan.mc_samples, generator).sum(1)
            self._appeal = traces + traces.mean()

    @property
    def _hessian(self) -> OutputHessian:
        return self._model.likelihood.hessian(self._held)

    def spectrum(self, offset: Tensor, rank: int, generator: torch.Generator) -> Spectrum:
        weights = self._weights(offset)
        lin = self._latents.linearization(weights)
        if self._plan.solver == "sketch":
            return self._sketch(lin, weights, generator)
        ggn = GGN(lin, partial(self._batches, self._rows), self._hessian)
        whitening = self._layout.spread(self._whitening).to(offset)
        pairs = lanczos(
            lambda vectors: ggn.multiply(vectors * whitening).mul_(whitening),
            len(offset),
            rank,
            tolerance=0.01,
            max_steps=LANCZOS_STEPS,
            resolution=_RESOLUTION,
            dtype=offset.dtype,
            device=offset.device,
            generator=generator,
        )
        return Eigenpairs(*pairs)

    def drift(self, offset: Tensor, reference: Tensor | None = None) -> float:
        """Do as `Geometry.drift`, from the predictions at `reference` if one is given."""
        before = self._at_mode if reference is None else self.outputs(reference)
        between = partial(divergence, self._model.likelihood, self._held)
        total = sum(map(float, map(between, before, self.outputs(offset))))
        return total / sum(map(len, before))

    def outputs(self, offset: Tensor) -> list[Tensor]:
        """Return the outputs on the rows that `drift` measures, a batch at a time."""
        weights = self._weights(offset)
        return [self._output(weights, x) for x in self._watched]

    def drift_gradient(self, offset: Tensor, reference: Tensor, numbers: Tensor) -> Tensor:
        """Return the gradient by `offset` of the drift from `reference`, summed over some rows."""
        fixed, leaf = self._weights(reference), offset.detach().requires_grad_()
        slope = torch.zeros_like(offset)
        for x in self._batches(self._rows, numbers):
            before = self._output(fixed, x)
            with torch.enable_grad(), QuickPooling():
                after = self._model.network(self._weights(leaf), x)
                total = divergence(self._model.likelihood, self._held, before, after)
                if total.requires_grad:  # or else the output overflowed
                    slope += torch.autograd.grad(total, leaf)[0]
        return slope

    def curved_rows(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw row numbers with replacement, as for a sketch's pool: the uncertain more often."""
        if (appeal := self._appeal) is None or not appeal.any():
            return torch.randint(len(self._rows), (count,), generator=generator)
        at = torch.rand(count, dtype=appeal.dtype, generator=generator) * appeal.sum()
        return torch.searchsorted(appeal.cumsum(0)[:-1], at)

    def whiten(self, changes: Tensor) -> Tensor:
        """Turn changes of the sites, (V, P), into offsets."""
        return changes / self._spread

    def values(self, offset: Tensor) -> dict[str, Tensor]:
        return self._sites(offset) | self._for_draws

    def _sketch(
        self, lin: Linearization, weights: Mapping[str, Tensor], generator: torch.Generator
    ) -> Spectrum:
        """Sketch G from all rows, or from a fresh pool of them that stands for all without bias.

        Half of a pool goes by tr H_n at the mode, and half by chance alone, since a row that was
        certain there need not be so here.
        """
        plan, pool, multiplicity = self._plan, self._rows, None
        if self._appeal is not None and self._appeal.any():
            numbers, chances = priority_sample(self._appeal, plan.pool_size, generator)
            pool, multiplicity = pool.subset(numbers), chances.reciprocal()
        return sketch(
            lin,
            (self._output(weights, x) for x in self._batches(pool)),
            partial(self._batches, pool),
            self._hessian,
            size=plan.sketch_size,
            scales=self._whitening,
            mc_samples=plan.mc_samples,
            multiplicity=multiplicity,
            generator=generator,
        )

    def _weights(self, offset: Tensor) -> dict[str, Tensor]:
        return self._model.weights(self._sites(offset))

    def _sites(self, offset: Tensor) -> dict[str, Tensor]:
        return self._latents.sites.unflatten(torch.addcmul(self._mode, self._spread, offset))

    @torch.no_grad()
    def _output(self, weights: Mapping[str, Tensor], x: Inputs) -> Tensor:
        with QuickPooling():
            return self._model.network(weights, x)

    def _batches(self, rows: Rows, numbers: Tensor | None = None) -> Iterator[Inputs]:
        chosen = rows if numbers is None else rows.subset(numbers)
        return (x for x, _ in chosen.batches(self._plan.batch_size))
