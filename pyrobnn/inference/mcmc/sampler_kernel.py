"""A `Sampler` as a Pyro kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from pyrobnn.inference.chains.kernel import Kernel
from pyrobnn.inference.mcmc.sampler import Sampler
from pyrobnn.inference.targets import Target
from pyrobnn.inference.targets.from_call import target_of_call
from pyrobnn.models.sites import Values


class SamplerKernel(Kernel):
    """One chain of `sampler`, whose warm-up is that of Pyro's driver.

    Attributes:
        stats: Those of the last draw.
    """

    def __init__(
        self, model: Callable[..., Any], sampler: Sampler, init_strategy: Callable[..., Any] | None
    ) -> None:
        super().__init__(model, init_strategy)
        self._sampler = sampler
        self.stats: Values = {}

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        chains = self.chains
        chains.position[0, : chains.target.layout.size] = chains.target.layout.flatten(
            params
        ).detach()
        self.stats = chains.advance()
        if self.stats["diverging"].any() and chains.steps > chains.warmup:
            self._divergences.append((chains.steps - chains.warmup) // chains.steps_per_sample - 1)
        return self._params()

    def logging(self) -> dict[str, str]:
        return {
            name: f"{float(self.stats[name][0]):.2e}" for name in ("step_size", "lp") if self.stats
        }

    def diagnostics(self) -> dict[str, Any]:
        return {"divergences": list(self._divergences)}

    def _setup(
        self, warmup_steps: int, args: Sequence[Any], kwargs: dict[str, Any], seed: int
    ) -> Target:
        given = self._given_params
        apart = self._chain > 0 and given is None
        target, position = target_of_call(self.model, args, kwargs, self.init_strategy, apart)
        if given is not None:
            position = target.layout.flatten(given).detach()
        sampler = replace(self._sampler, warmup_steps=warmup_steps)
        self.chains = sampler.chains(target, position[None], [seed])
        self._divergences: list[int] = []
        return target

    def _params(self) -> dict[str, Tensor]:
        layout = self.chains.target.layout
        return layout.unflatten(self.chains.position[0, : layout.size].clone())
