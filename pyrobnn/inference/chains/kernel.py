"""What a kernel must do to work under every driver in `pyro.infer.mcmc`."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.inference.targets import Target


class Kernel(MCMCKernel):
    """A Pyro kernel whose chains are the same kind in turn as in forked or spawned processes.

    Attributes:
        transforms: From each site's support to the real line. It is `None` until `setup`, so that
            a parent of processes, whose own kernel never ran, asks for it.
    """

    def __init__(self, model: Callable[..., Any], init_strategy: Callable[..., Any] | None) -> None:
        self.model, self.init_strategy = model, init_strategy
        self.transforms: dict[str, Any] | None = None
        self._given: dict[int, dict[str, Tensor]] = {}
        self._chain = 0
        self._run_state: set[str] = set()

    @property
    def initial_params(self) -> dict[str, Tensor]:
        """The unconstrained start of the chain."""
        return self._given_params or self._params()

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        # Pyro sets every process's start on this one kernel, in order, before any of them runs.
        chain = _chain_number()
        self._given = (self._given if chain else {}) | {chain: params}

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        self._chain, before = _chain_number(), set(vars(self))
        # Pyro seeds process i with seed + i, so that seed 0's second chain is seed 1's first.
        seed = seeds.derive(int(torch.randint(2**62, ())), "chain", self._chain)
        with seeds.seeded(seed, "setup"):
            target = self._setup(warmup_steps, args, kwargs, seed)
        self.transforms = {name: move.inv for name, move in target.transforms.items()}
        self._run_state |= vars(self).keys() - before
        if "save_params" in before:  # Pyro packs a draw in this order, and unpacks it sorted
            self.save_params: list[str] = sorted(self.save_params)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what `setup` built, which a spawned process builds for itself."""
        kept = {name: value for name, value in vars(self).items() if name not in self._run_state}
        return kept | {"transforms": None}

    @property
    def _given_params(self) -> dict[str, Tensor] | None:
        return self._given.get(self._chain, self._given.get(0))

    @abstractmethod
    def _setup(
        self, warmup_steps: int, args: Sequence[Any], kwargs: dict[str, Any], seed: int
    ) -> Target:
        """Start chain number `_chain` on the model's arguments; return its target."""

    @abstractmethod
    def _params(self) -> dict[str, Tensor]:
        """Return where the chain is, unconstrained."""


def _chain_number() -> int:
    """Return the number of the chain for which Pyro's driver is calling, or 0.

    The driver does not pass it on, and a kernel cannot count for itself: processes have a copy
    each, and the next chain of a run looks the same as the first chain of the next run.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == "pyro.infer.mcmc.api":
            caller, names = frame.f_code.co_qualname, frame.f_locals
            if caller.startswith("_Worker."):
                return names["self"].chain_id
            if caller == "_gen_samples" and names["chain_id"] is not None:
                return names["chain_id"]
        frame = frame.f_back
    return 0
