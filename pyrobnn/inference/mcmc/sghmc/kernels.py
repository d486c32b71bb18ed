"""SGHMC and PX-SGHMC as Pyro kernels."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from pyrobnn.inference.mcmc.sampler_kernel import SamplerKernel
from pyrobnn.inference.mcmc.sghmc.dynamics import Schedule
from pyrobnn.inference.mcmc.sghmc.expanded import PXSGHMC
from pyrobnn.inference.mcmc.sghmc.method import SGHMC
from pyrobnn.settings import Count, check


class SGHMCKernel(SamplerKernel):
    """SGHMC (Chen, Fox and Guestrin, 2014) with unit mass and no Metropolis test.

    It runs under `pyro.infer.MCMC` on a `BNN` or any Pyro model with continuous latents. One
    `sample` is `steps_per_sample` gradient steps, so `warmup_steps` counts discarded draws.

    Args:
        model: The Pyro model.
        step_size: ε, a time step: at temperature 0 the sampler is momentum SGD on the potential
            with rate ε². Left out, it follows the curvature through the warm-up, and afterwards
            only shrinks, if the chain reaches a stiffer region.
        friction: γ; each step loses the share εγ of the momentum. Left out, that share is 0.5% on
            full batches and 5% on minibatches or in cycles.
        temperature: T, of the whole posterior.
        steps_per_sample: Gradient steps between draws.
        batch_size: Rows per step, for a `BNN`. A hand-written model subsamples in its own plate.
        schedule: "constant", or "cyclical": ε falls along a half cosine from `step_size` to
            nearly 0 before each draw, and then starts again.
        sgld: Forget the momentum at every step, which gives SGLD with step ε².
        init_strategy: Where a hand-written model starts, as in Pyro. A `BNN`'s first chain starts
            at its network, and each other one as far from there as keeps the network's fit.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        step_size: float | None = None,
        friction: float | None = None,
        temperature: float = 1.0,
        steps_per_sample: int = 50,
        batch_size: int | None = None,
        schedule: Schedule = "constant",
        sgld: bool = False,
        init_strategy: Callable[..., Any] | None = None,
    ) -> None:
        check("steps_per_sample", steps_per_sample, Count)
        sampler = SGHMC(
            step_size=step_size,
            friction=friction,
            temperature=temperature,
            steps_per_sample=steps_per_sample,
            batch_size=batch_size,
            schedule=schedule,
            sgld=sgld,
        )
        super().__init__(model, sampler, init_strategy)


class PXSGHMCKernel(SGHMCKernel):
    """`SGHMCKernel`'s update, with a friction of their own for the factors (Kim et al., 2025).

    The factors are the sites whose role is "expansion". An `Expanded` prior declares them, and a
    hand-written model marks them with `pyro.sample(..., infer={"role": "expansion"})`.

    Args:
        model: The Pyro model.
        expansion_friction: The factors' γ. Left out, it is a tenth of the other sites' `friction`,
            or as much more as keeps minibatch noise from heating them by over 2%.
        **options: As for `SGHMCKernel`.
    """

    def __init__(
        self, model: Callable[..., Any], *, expansion_friction: float | None = None, **options: Any
    ) -> None:
        super().__init__(model, **options)
        self._sampler = PXSGHMC(**asdict(self._sampler), expansion_friction=expansion_friction)
