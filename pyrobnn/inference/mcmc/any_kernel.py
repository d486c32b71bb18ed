"""Any Pyro kernel behind `fit`."""

import contextlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import torch
from pyro.infer.mcmc import HMC, NUTS, RandomWalkKernel
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch.distributions import Transform
from torch.distributions.transforms import identity_transform

from pyrobnn import seeds
from pyrobnn.data.rows.rows import Batch
from pyrobnn.errors import DivergenceError, IncompatibleError, SettingError
from pyrobnn.inference.chains.driver import Sampling, run_chains
from pyrobnn.inference.chains.remedies import chain_remedy
from pyrobnn.inference.mcmc.approach import approach
from pyrobnn.inference.method import Fault, Method
from pyrobnn.inference.problem import Problem
from pyrobnn.inference.training.rules import default_lr
from pyrobnn.models.pyro_model.tracing import Trace
from pyrobnn.models.sites import Values
from pyrobnn.posterior import Posterior
from pyrobnn.settings import Count, Whole, check_choice

_APPROACH_STEPS = 300

KERNELS: dict[str, Callable[..., Any]] = {
    kind.__name__: kind for kind in (HMC, NUTS, RandomWalkKernel)
}
"""The kernels that `MCMC` takes by name, as TOML files give them."""


@dataclass(frozen=True)
class MCMC(Method):
    """Any Pyro kernel, on all rows, with the workers, checkpoints and report of every method.

    Each chain has a kernel of its own, and first takes 300 Adam steps unless it is warm-started.
    A kernel's state is its own, so a resumed chain repeats its warm-up and then goes on from its
    last saved draw.

    Attributes:
        kernel: Builds the kernel as `kernel(model, **options)`, as the class `pyro.infer.NUTS`
            does. Or the name of one of Pyro's or of ours, such as "HMC" or "MCLMCKernel".
        num_samples: Draws kept per chain.
        num_chains: The number of chains.
        warmup_steps: Draws discarded per chain first, as the kernel is told.
        options: The kernel's other arguments.
    """

    kernel: Callable[..., Any] | str
    num_samples: Count = 250
    num_chains: Count = 4
    warmup_steps: Whole = 200
    _: KW_ONLY
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.kernel, MCMCKernel):
            raise SettingError(
                "MCMC takes a kernel's class, or a function of the model, and not a kernel: fit "
                "builds one for each chain."
            )
        super().__post_init__()
        if isinstance(self.kernel, str):
            check_choice("MCMC(kernel=...)", self.kernel, KERNELS)
            object.__setattr__(self, "kernel", KERNELS[self.kernel])
        assert callable(self.kernel)
        try:
            inspect.signature(self.kernel).bind(None, **self.options)
        except TypeError as error:
            raise SettingError(
                f"The kernel cannot be built as kernel(model, **options): {error}."
            ) from None

    def declaration(self) -> dict[str, Any]:
        """Return the settings as JSON, with functions by name."""
        kernel, options = self.kernel, dict(self.options)
        if isinstance(kernel, partial):
            options, kernel = kernel.keywords | options, kernel.func
        plain = json.dumps([kernel, options], default=lambda v: getattr(v, "__name__", repr(v)))
        sizes = {
            name: int(getattr(self, name)) for name in ("num_samples", "num_chains", "warmup_steps")
        }
        return {
            "type": "MCMC",
            **dict(zip(("kernel", "options"), json.loads(plain), strict=True)),
            **sizes,
        }

    @classmethod
    def remedy(cls, fault: Fault, settings: Mapping[str, Any]) -> str | None:
        remedy = chain_remedy(fault, settings)
        return remedy and remedy.replace("`MCMC(", "`MCMC(..., ")

    def check_problem(self, problem: Problem) -> None:
        problem.check_full_batch("MCMC", 0, min(problem.workers, self.num_chains))

    def infer(self, problem: Problem) -> Posterior:
        problem = problem.in_memory()
        parts = [(range(at, at + 1), range(self.num_samples)) for at in range(self.num_chains)]
        sample = run_chains(
            problem, Sampling(partial(_Chain, self, problem), parts, self.warmup_steps, 0)
        )
        posterior, diverged = sample.posterior(problem.model, problem), sample.stats["diverging"]
        notes = [f"{int(diverged.sum())} of {diverged.numel()} draws diverged."] * bool(
            diverged.any()
        )
        posterior.record = self.record(notes=(*sample.notes, *notes), warnings=sample.warnings)
        return posterior


class _Chain:
    """A kernel, driven as `pyro.infer.MCMC` drives it."""

    def __init__(self, method: MCMC, problem: Problem, numbers: range) -> None:
        self._method, self._problem, self._target = method, problem, problem.target()
        self._number, self._next = numbers.start, -method.warmup_steps
        self._kernel: Any = None
        self.state: dict[str, Any] = {"params": {}}

    def advance(self, draw: int) -> tuple[Values, Values]:
        params = self.state["params"]
        if self._kernel is None:
            saved = dict(params)
            self._start()
            for at in range(self._next, min(draw, 0)):  # the chain was resumed
                self._sample(at)
            if saved:
                params.update(saved)
                getattr(self._kernel, "clear_cache", dict)()
        before = self._divergences() if draw > 0 else 0
        self._sample(draw)
        if draw < 0:
            return {}, {}
        values = {name: self._transforms[name].inv(value) for name, value in params.items()}
        position = self._target.position_of(values)
        if not position.isfinite().all():
            raise DivergenceError(
                f"The kernel's draw {draw} is not finite. Give it a shorter step."
            )
        stats = {"diverging": torch.tensor([self._divergences() > before])}
        return self._problem.model.stored(self._target.constrain(position[None])), stats

    def outcome(self) -> None:
        if self._kernel is not None:
            self._kernel.cleanup()

    def _start(self) -> None:
        method, problem, target = self._method, self._problem, self._target
        assert callable(method.kernel)
        with seeds.seeded(problem.seed, "kernel", self._number):
            position = target.initial(problem.start(self._number), problem.pass_size())
            if not problem.pretrained and problem.init is None:
                approach(
                    target, position, None, 0, steps=_APPROACH_STEPS, lr=default_lr(len(position))
                )
            model, rows = problem.model.traceable(), problem.rows.tensors()
            kernel = self._kernel = method.kernel(model, **method.options)
            if not isinstance(kernel, MCMCKernel):
                raise SettingError(f"kernel(model) must return an MCMCKernel, not {kernel!r}.")
            free = {name: value.clone() for name, value in target.free_sites(position).items()}
            supports = _supports(model, rows, free)
            given = getattr(kernel, "transforms", None) or {}
            with torch.enable_grad():
                kernel.initial_params = {
                    name: given[name](supports[name](value)) if name in given else value
                    for name, value in free.items()
                }
                kernel.setup(method.warmup_steps, *rows)
        chosen = getattr(kernel, "transforms", None)
        self._transforms = {name: move.inv for name, move in supports.items()}
        if chosen is not None:  # a site that it lacks is sampled as it is
            self._transforms = {name: chosen.get(name, identity_transform) for name in supports}
        self.state["params"].update(kernel.initial_params)

    @torch.enable_grad()
    def _sample(self, draw: int) -> None:
        params = self.state["params"]
        with seeds.seeded(self._problem.seed, "kernel", self._number, draw):
            drawn = self._kernel.sample(dict(params))
        params.update({name: drawn[name].detach() for name in params})

    def _divergences(self) -> int:
        with contextlib.suppress(ZeroDivisionError):  # HMC's acceptance rate, before any draw
            return len(self._kernel.diagnostics().get("divergences", ()))
        return 0


def _supports(model: Callable[..., Any], rows: Batch, free: Values) -> dict[str, Transform]:
    """Return the map onto each site's support. Kernels take those as fixed, so they must be."""
    maps, values = [], []
    for shift in (0, 0.5):
        trace = Trace(lambda site, _, shift=shift: free[site["name"]] + shift, {}, "")  # type: ignore[misc]
        trace.run(lambda *_, y: model(*rows), rows[1], None)
        maps.append({name: move for name, (_, move) in trace.free.items()})
        values.append({name: move(free[name]) for name, move in maps[-1].items()})
    for name in free:
        if not values[0][name].equal(values[1][name]):
            raise IncompatibleError(
                f"The bounds of {name!r} depend on another site, which Pyro's kernels would miss. "
                f"Use MCLMC() or NUTS()."
            )
    return maps[0]
