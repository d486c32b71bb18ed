"""Stochastic-gradient Hamiltonian Monte Carlo as a Pyro kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from pyro.infer.mcmc.mcmc_kernel import MCMCKernel
from torch import Tensor

from pyrobnn import seeds
from pyrobnn.errors import DivergenceError, SettingError
from pyrobnn.inference.kernels.dynamics import Coefficients, Noise, update
from pyrobnn.inference.kernels.step_size import StepSizeFinder
from pyrobnn.inference.targets import DirectTarget, Target
from pyrobnn.inference.targets.from_call import target_of_call
from pyrobnn.settings import check_choice, check_count, check_positive

SCHEDULES = ("constant", "cyclical")

# εγ when the friction is left out. Minibatch noise and the jumps of a cyclical step heat a chain,
# and so does its fall towards the posterior early in the warm-up; each needs more friction.
_FULL_BATCH_DECAY, _HEATED_DECAY, _FIRST_DECAY = 0.005, 0.05, 0.1
_MAX_RESTARTS = 20


class SGHMCKernel(MCMCKernel):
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
        init_strategy: Where a hand-written model starts, as in Pyro. A `BNN` starts at its network.
    """

    resumable: tuple[str, ...] = (
        *("position", "momentum", "steps", "finders", "_gradients", "_noise", "_coefficients"),
        *("_step_sizes", "_caution", "_next_tuning", "_lowest_noise"),
        *("_safe_position", "_safe_potential", "_energies"),
    )

    def __init__(
        self,
        model: Callable[..., Any],
        *,
        step_size: float | None = None,
        friction: float | None = None,
        temperature: float = 1.0,
        steps_per_sample: int = 50,
        batch_size: int | None = None,
        schedule: str = "constant",
        sgld: bool = False,
        init_strategy: Callable[..., Any] | None = None,
    ) -> None:
        check_dynamics(step_size, friction, temperature, schedule, sgld)
        check_count("steps_per_sample", steps_per_sample)
        if batch_size is not None:
            check_count("batch_size", batch_size)
        self.model, self.init_strategy = model, init_strategy
        self.step_size, self.friction, self.temperature = step_size, friction, temperature
        self.steps_per_sample, self.batch_size = steps_per_sample, batch_size
        self.schedule, self.sgld = schedule, sgld
        self.transforms: dict[str, Any] = {}  # Pyro's driver keeps the dict that it first sees
        self._given_params: dict[str, Tensor] | None = None
        self._chains_started = 0
        self.stats: dict[str, Tensor] = {}

    # Pyro's interface: one chain, with parameters as a dict.

    @property
    def initial_params(self) -> dict[str, Tensor]:
        """The unconstrained start of the chain."""
        return self._given_params or self._params()

    @initial_params.setter
    def initial_params(self, params: dict[str, Tensor]) -> None:
        self._given_params = params

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        fresh = self._chains_started > 0
        target, position = target_of_call(self.model, args, kwargs, self.init_strategy, fresh)
        self._chains_started += 1
        if self._given_params is not None:
            position = target.layout.flatten(self._given_params).detach()
        self.transforms.update({name: move.inv for name, move in target.transforms.items()})
        self.start(target, position[None], [int(torch.randint(2**62, ()))], warmup_steps)

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        self.position[0] = self.target.layout.flatten(params).detach()
        self.advance()
        return self._params()

    def logging(self) -> dict[str, str]:
        return {
            name: f"{float(self.stats[name][0]):.2e}" for name in ("step_size", "lp") if self.stats
        }

    def diagnostics(self) -> dict[str, Any]:
        return {"divergences": list(self._divergences)}

    # The interface of `fit`: several chains at once, on a flat buffer.

    def start(
        self, target: Target, position: Tensor, chain_seeds: Sequence[int], warmup_steps: int
    ) -> None:
        """Put chains at rest at `position`, (chains, size), each with random streams of its own."""
        self.target, self.position = target, position.clone()
        self.momentum = torch.zeros_like(position)
        self.steps = 0
        self._warmup = warmup_steps * self.steps_per_sample
        self._divergences: list[int] = []
        batches = [seeds.generator(seed, "batches") for seed in chain_seeds]
        self._gradients = target.gradients(self.position, self.batch_size, batches)
        noise = [seeds.generator(seed, "noise", device=position.device) for seed in chain_seeds]
        self._noise = Noise(position, noise)
        self._coefficients = Coefficients(*(position.new_zeros(0) for _ in range(3)))
        self.finders = [
            StepSizeFinder(target, self.batch_size, seed, position) for seed in chain_seeds
        ]
        self._step_sizes = [self.step_size or 0.0] * len(position)
        self._caution = [1.0] * len(position)
        self._next_tuning = 0
        self._noise_sites = target.has_role("likelihood").nonzero()[:, 0].to(position.device)
        self._lowest_noise = self.position[:, self._noise_sites]
        self._minibatches = self.batch_size is not None and self.batch_size < target.num_data
        self._safe_position: Tensor = self.position.clone()
        self._safe_potential: Tensor | None = None
        self._energies = position.new_full((2, len(position)), math.inf)

    def advance(self) -> None:
        """Take the steps up to the next draw, which is then `position`, and fill in `stats`."""
        length, cyclical = self.steps_per_sample, self.schedule == "cyclical"
        self._diverged = torch.zeros(len(self.position), dtype=torch.bool)
        for at in range(length):
            if self.steps == self._next_tuning or (self.steps % 10 == 0 and self._outgrown()):
                if at and self.step_size is None:  # the last draw ended with a check
                    self._check()
                self._tune()
            gradient = self._gradients()
            if self._safe_potential is None:
                self._safe_potential = self._gradients.potential()
            factor = (1 + math.cos(math.pi * at / length)) / 2 if cyclical else 1.0
            noise, decay_factor = next(self._noise), 1.0 if self.sgld else factor
            update(
                self.position,
                self.momentum,
                gradient,
                noise,
                self._coefficients,
                factor,
                decay_factor,
            )
            self.steps += 1
        potential = self._check()
        self.stats = {
            "lp": -potential,
            "step_size": self._coefficients.step_size[:, 0],
            "kinetic_temperature": self._kinetic_temperature(),
            "diverging": self._diverged,
        }
        if self._diverged.any() and self.steps > self._warmup:
            self._divergences.append((self.steps - self._warmup) // length - 1)

    @property
    def step_sizes(self) -> list[float]:
        """Each chain's present ε."""
        return list(self._step_sizes)

    @property
    def frictions(self) -> list[float]:
        """Each chain's present γ, for the weights."""
        return [self._decay(step_size) / step_size for step_size in self._step_sizes]

    def _params(self) -> dict[str, Tensor]:
        return self.target.layout.unflatten(self.position[0].clone())

    def _decay(self, step_size: float) -> float:
        """Return εγ."""
        if self.sgld:
            return 1.0
        if self.friction is not None:
            return step_size * self.friction
        heated = self._minibatches or self.schedule == "cyclical"
        settled = _HEATED_DECAY if heated else _FULL_BATCH_DECAY
        return _FIRST_DECAY if self.steps < self._warmup / 8 else settled

    def _decays(self, step_size: Tensor, decay: Tensor) -> Tensor:
        """Spread εγ, (chains, 1), over the sites. Here all share it."""
        return decay

    def _kinetic_temperature(self, entries: Tensor | slice = slice(None)) -> Tensor:
        """Return mean r², less the factor 1 / (1 - εγ/2) that finite steps put on it."""
        at_rest = self.schedule == "cyclical" and not self.sgld
        squares = self.momentum.square()
        squares = squares if at_rest else squares * (1 - self._coefficients.decay / 2)
        return squares[:, entries].mean(1)

    def _outgrown(self) -> bool:
        """Tell whether a learned noise scale is well below any at which ε was found.

        The curvature goes as its inverse square. A step that is left too large need not blow up:
        the noise scale can rise to absorb it, which hides the curvature from the next tuning.
        """
        if self.step_size is not None or not len(self._noise_sites):
            return False
        return bool((self.position[:, self._noise_sites] < self._lowest_noise - 0.2).any())

    def _margin(self) -> float:
        """Leave room where the likelihood's curvature can soar between tunings."""
        model = self.target.model if isinstance(self.target, DirectTarget) else None
        return 0.5 if model and model.likelihood.steep else 1.0

    def _ceiling(self) -> float:
        """Limit the first steps on a product of sites, whose curvature soars as they warm up."""
        products = {"expansion", "scale"} & set(self.target.roles.values())
        if self.steps >= 150 or not products or not isinstance(self.target, DirectTarget):
            return math.inf
        return 0.02 / math.sqrt(float(self.target.precision.max()))

    def _tune(self) -> None:
        """Set the coefficients, and the step at which to set them next."""
        if self.step_size is None:
            falling = self.steps < self._warmup / 4
            noise = self.position[:, self._noise_sites]
            rose = (noise > self._lowest_noise + 0.5).any(1).tolist()
            self._lowest_noise = self._lowest_noise.minimum(noise)
            for chain, finder in enumerate(self.finders):
                decay = self._decay(1.0) if self.friction is None or self.sgld else None
                found = finder.find(
                    self.position[chain], decay, self.friction, self.temperature, falling
                )
                found = min(found * self._margin() * self._caution[chain], self._ceiling())
                old = self._step_sizes[chain]
                if not found > 0:
                    raise self._divergence(chain)
                if not self.steps:
                    self._step_sizes[chain] = found / 2
                elif self.steps <= self._warmup or self.steps < 200:
                    # The estimate is noisy: trust it at once only when it asks for less.
                    most = (1.1 if rose[chain] else 2) * old
                    self._step_sizes[chain] = min(math.sqrt(old * found), 1.2 * found, most)
                else:
                    self._step_sizes[chain] = min(old, (1.4 if self._minibatches else 1.15) * found)
        self._set_coefficients()
        following = max(self.steps + 10, int(1.35 * self.steps))
        self._next_tuning = min(following, self._warmup) if self.steps < self._warmup else following

    def _set_coefficients(self) -> None:
        step_size = self.position.new_tensor(self._step_sizes)[:, None]
        decay = self.position.new_tensor([self._decay(size) for size in self._step_sizes])[:, None]
        self._coefficients = Coefficients.of(
            step_size, self._decays(step_size, decay), self.temperature
        )

    def _check(self) -> Tensor:
        """Return the potentials. Restart a chain that blew up under a found ε, or else raise."""
        assert self._safe_potential is not None
        potential, safe = self._gradients.potential(), self._safe_potential
        room = (self.position.shape[1] + self.target.num_data + 10) * max(self.temperature, 1)
        limit = safe + (10 if self.step_size is None else 100) * (room + safe.abs())
        bad = ~((potential <= limit) & self.position.sum(1).isfinite())
        flung = self._was_flung(potential)
        if self.step_size is None:
            bad |= flung
        else:
            self._diverged |= flung.cpu()
        for chain in bad.nonzero().flatten().tolist():
            if self.step_size is not None or self._caution[chain] < 0.7**_MAX_RESTARTS:
                raise self._divergence(chain)
            self.position[chain], self.momentum[chain] = self._safe_position[chain], 0
            self._caution[chain] *= 0.7 if self.steps > self._warmup / 4 else 0.95
            self._step_sizes[chain] /= 2
            self._diverged[chain] = True
            self._set_coefficients()
        potential = safe.where(bad, potential)
        self._energies = torch.stack([potential, self.momentum.square().sum(1) / 2])
        if self.step_size is None:
            self._safe_position, self._safe_potential = self.position.clone(), potential
        return potential

    def _was_flung(self, potential: Tensor) -> Tensor:
        """Mark the chains that gained more energy since the last check than heat can give.

        A chain that strays where ε is unstable is thrown out, and friction brings it back in time.
        Its draws until then are finite but wild. A noisy potential hides that, but not the
        momentum.
        """
        if self.steps < max(self._warmup / 2, 200):
            return torch.zeros_like(potential, dtype=torch.bool)
        size, (before, moving) = self.position.shape[1], self._energies
        heat = (size + 10 * math.sqrt(size) + 25) * max(self.temperature, 0.1)
        kinetic = self.momentum.square().sum(1) / 2
        if self.finders[0].noisy:
            return kinetic > 3 * moving + heat
        return potential + kinetic > before + moving + heat

    def _divergence(self, chain: int) -> DivergenceError:
        advice = "Check that inputs and targets are near unit scale and that the model is finite."
        if self.step_size is not None:
            top = self.finders[chain].top_eigenvalue(self._safe_position[chain])
            advice = (
                f"At the start, stability needed a step_size below {2 / math.sqrt(top):.2g}, and "
                f"usually needs less later. Lower it, or leave it out to have it found."
            )
        return DivergenceError(
            f"SGHMC diverged by step {self.steps}, at step_size={self._step_sizes[chain]:.3g}. "
            f"{advice}"
        )


def check_dynamics(
    step_size: float | None, friction: float | None, temperature: float, schedule: str, sgld: bool
) -> None:
    """Raise `SettingError` on settings that make no sampler."""
    if step_size is not None:
        check_positive("step_size", step_size)
    if friction is not None:
        check_positive("friction", friction)
    check_positive("temperature", temperature, zero=True)
    if step_size is not None and friction is not None and step_size * friction > 1:
        raise SettingError(
            f"step_size × friction is {step_size * friction:g}, but it is the share of the "
            f"momentum lost in a step, so it cannot pass 1. Lower either."
        )
    check_choice("schedule", schedule, SCHEDULES)
    if not isinstance(sgld, bool):
        raise SettingError(f"sgld must be True or False, not {sgld!r}.")
    if sgld and friction is not None:
        raise SettingError("SGLD has no momentum, so it takes no friction; leave friction out.")
