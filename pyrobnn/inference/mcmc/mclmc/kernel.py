"""MCLMC as a Pyro kernel."""

from collections.abc import Callable
from typing import Any

from pyrobnn.inference.mcmc.mclmc.method import MCLMC
from pyrobnn.inference.mcmc.sampler_kernel import SamplerKernel
from pyrobnn.settings import Count, check


class MCLMCKernel(SamplerKernel):
    """`MCLMC` under `pyro.infer.MCMC`, on a `BNN` or any Pyro model with continuous latents.

    One `sample` is `steps_per_sample` steps, so `warmup_steps` counts discarded draws. The model
    must not subsample. The arguments are those of `MCLMC`, and `SGHMCKernel`'s `init_strategy`.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        step_size: float | None = None,
        decoherence_length: float | None = None,
        energy_variance: float = MCLMC.energy_variance,
        steps_per_sample: int = 40,
        init_strategy: Callable[..., Any] | None = None,
    ) -> None:
        check("steps_per_sample", steps_per_sample, Count)
        sampler = MCLMC(
            step_size=step_size,
            decoherence_length=decoherence_length,
            energy_variance=energy_variance,
            steps_per_sample=steps_per_sample,
        )
        super().__init__(model, sampler, init_strategy)
