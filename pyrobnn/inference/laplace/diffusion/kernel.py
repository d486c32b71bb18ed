"""Laplace diffusion as a Pyro kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import IncompatibleError, SettingError
from pyrobnn.inference.chains.kernel import Kernel
from pyrobnn.inference.checks import bind
from pyrobnn.inference.laplace.diffusion.network import NetworkGeometry
from pyrobnn.inference.laplace.diffusion.plan import Solver, make_plan
from pyrobnn.inference.laplace.diffusion.traced import TracedGeometry, find_mode, moving_sites
from pyrobnn.inference.laplace.diffusion.walk import (
    SLACK,
    Geometry,
    Walk,
    fitting_rank,
    take_fitting_walk,
    take_walk,
)
from pyrobnn.inference.laplace.structure import check_gaussian_priors
from pyrobnn.inference.targets import DirectTarget, Target, TracedTarget
from pyrobnn.inference.targets.from_call import rows_of_call
from pyrobnn.inference.targets.point_scores import score_weights
from pyrobnn.models import BNN
from pyrobnn.settings import Count, Positive, check

_TRACED_STEPS = 4


class LaplaceDiffusionKernel(Kernel):
    """Laplace diffusion (Roy et al., 2024): each `sample` is a new walk from the mode.

        MCMC(LaplaceDiffusionKernel(model), num_samples=30, warmup_steps=0).run(x, y)

    Draws are independent, so they need no warm-up, and R-hat and ESS say nothing about them. The
    mode is `initial_params` if given. Otherwise a `BNN`'s network must be trained already, and its
    noise is fitted to the residuals; a hand-written model is optimised by L-BFGS. There, latents
    with normal priors move, constrained ones stay, and G is formed and decomposed whole. The
    kernel tunes no prior; `fit` does.

    Args:
        model: A `BNN` with Gaussian priors, or a small Pyro model.
        rank: As in `LaplaceDiffusion`.
        num_steps: As in `LaplaceDiffusion`.
        walk: As in `LaplaceDiffusion`.
        solver: As in `LaplaceDiffusion`, for a `BNN`.
        memory_budget_gb: As in `LaplaceDiffusion`.
        init_strategy: Where the search for a hand-written model's mode starts, as in Pyro.

    Attributes:
        spectrum: The whitened GGN's eigenpairs at the mode, after `setup`.
        kept_rank: The most eigenpairs that a step uses, after `setup`.
        backed_off: Whether the last walk underfitted, and was taken again with fewer.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        rank: int | None = None,
        num_steps: int | None = None,
        walk: Walk = "image",
        solver: Solver = "auto",
        memory_budget_gb: float = 2.0,
        init_strategy: Callable[..., Any] | None = None,
    ) -> None:
        check("rank", rank, Count | None)
        check("num_steps", num_steps, Count | None)
        check("walk", walk, Walk)
        check("solver", solver, Solver)
        check("memory_budget_gb", memory_budget_gb, Positive)
        if isinstance(model, BNN):
            check_gaussian_priors(model)
        elif solver != "auto":
            raise SettingError(f"solver={solver!r} needs a BNN; leave it out.")
        super().__init__(model, init_strategy)
        self.rank, self.num_steps, self.walk = rank, num_steps, walk
        self.solver, self.memory_budget_gb = solver, memory_budget_gb
        self._drifts: list[float] = []
        self._further: Callable[..., Tensor] | None = None

    # Pyro's interface: one walk at a time, with unconstrained parameters as a dict.

    def _setup(
        self, warmup_steps: int, args: Sequence[Any], kwargs: dict[str, Any], seed: int
    ) -> Target:
        if isinstance(self.model, BNN):
            self._setup_network(self.model, args, kwargs, seed)
        else:
            self._setup_traced(TracedTarget(self.model, args, kwargs, self.init_strategy), seed)
        self._discard, self._drifts = warmup_steps, []
        return self._target

    def _params(self) -> dict[str, Tensor]:
        return self._unconstrain(self.geometry.values(self.geometry.origin))

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        if self._discard:
            self._discard -= 1
            return params
        values, stats = self.draw(len(self._drifts))
        self._drifts.append(float(stats["drift"]))
        return self._unconstrain(values)

    def logging(self) -> dict[str, str]:
        return {"drift": f"{self._drifts[-1]:.2e}"} if self._drifts else {}

    def diagnostics(self) -> dict[str, Any]:
        return {"divergences": [], "rank": self.kept_rank, "drift": list(self._drifts)}

    # The interface of `fit`: any walk, by its number.

    @property
    def keeps_fit(self) -> bool:
        """Whether the rank is the kernel's to lower until samples fit the training rows."""
        return self.rank is None and self.walk == "image"

    def start(
        self, geometry: Geometry, seed: int, *, max_rank: int, num_steps: int, slack: float = SLACK
    ) -> None:
        """Decompose G at the mode, and settle the rank. `num_steps` serves if none was given."""
        self.geometry, self._seed, self._steps = geometry, seed, self.num_steps or num_steps
        generator = seeds.generator(seed, "mode")
        with seeds.seeded(seed, "mode"):
            self.spectrum = geometry.spectrum(geometry.origin, max_rank, generator)
        self.kept_rank, self.backed_off = self.rank or max_rank, False
        if self.keeps_fit:
            self.kept_rank = fitting_rank(geometry, self.spectrum, generator, slack)

    def extend(self, further: Callable[..., Tensor]) -> None:
        """Pass each walk's end through `further(offset, generator=...)`."""
        self._further = further

    def draw(self, index: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Take walk number `index`; return the sites' values at its end, and its statistics."""
        generator = seeds.generator(self._seed, "walk", index)
        options: dict[str, Any] = {"rank": self.kept_rank, "num_steps": self._steps}
        start = self.geometry, self.spectrum
        with seeds.seeded(self._seed, "augmentation", index):
            if self.keeps_fit:
                offset, drifts, self.backed_off = take_fitting_walk(
                    *start, generator=generator, **options
                )
            else:
                offset, drifts = take_walk(*start, walk=self.walk, generator=generator, **options)
            path = torch.tensor(drifts, dtype=torch.float64)
            last = path[-1]
            if self._further is not None:
                offset = self._further(offset, generator=generator)
                last = path.new_tensor(self.geometry.drift(offset))
        stats = {"drift": last, "drift_by_step": path, "distance": offset.norm().double().cpu()}
        return self.geometry.values(offset), stats

    def _setup_network(
        self, model: BNN, args: Sequence[Any], kwargs: dict[str, Any], seed: int
    ) -> None:
        rows, num_data = rows_of_call(model, args, kwargs)
        model, probe, _ = bind(model.with_stored_points(), rows)
        plan = make_plan(
            model,
            rows,
            probe,
            rank=self.rank,
            solver=self.solver,
            memory_budget_gb=self.memory_budget_gb,
        )
        self._target: Target = DirectTarget(model, rows, probe.output)
        if self._given_params is None:
            held = score_weights(model, {}, rows, plan.batch_size)[1]
        else:
            values = self._target.constrain(self._given_mode())
            held = {site.name: values[site.name] for site in model.likelihood.sites(probe.output)}
            model = model.with_weights(model.weights(values))
        geometry = NetworkGeometry(model, rows, held, plan, num_data)
        self.start(geometry, seed, max_rank=plan.rank, num_steps=plan.sizes()[1])

    def _setup_traced(self, target: TracedTarget, seed: int) -> None:
        self._target = target
        size = sum(target.initial[target.layout.slices[n]].numel() for n in moving_sites(target))
        if (needed := 8 * 8 * size**2 / 2**30) > self.memory_budget_gb:
            raise IncompatibleError(
                f"The dense curvature of {size:,} latents needs about {needed:,.3g} GB, but "
                f"memory_budget_gb is {self.memory_budget_gb:g}. Raise that, or use a BNN."
            )
        mode = find_mode(target) if self._given_params is None else self._given_mode()
        self.start(TracedGeometry(target, mode), seed, max_rank=size, num_steps=_TRACED_STEPS)

    def _given_mode(self) -> Tensor:
        assert self._given_params is not None
        if missing := self._target.layout.shapes.keys() - self._given_params.keys():
            raise SettingError(f"initial_params is the mode, but it lacks {sorted(missing)}.")
        return self._target.layout.flatten(self._given_params).detach()

    def _unconstrain(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return self._target.layout.unflatten(self._target.unconstrain(values))
