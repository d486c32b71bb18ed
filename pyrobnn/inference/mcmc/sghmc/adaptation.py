"""Setting SGHMC's step size and friction as it runs, and restarting chains that blow up."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyrobnn.errors import DivergenceError
from pyrobnn.inference.mcmc.chains import Adaptation, Chains
from pyrobnn.inference.mcmc.sghmc.dynamics import Dynamics, coefficients
from pyrobnn.inference.mcmc.sghmc.noise_scale import NoiseScale
from pyrobnn.inference.mcmc.sghmc.stability import Stability
from pyrobnn.inference.targets import DirectTarget
from pyrobnn.inference.targets.step_size import StepSizeFinder
from pyrobnn.models.sites import Values

# εγ when the friction is left out. Minibatch noise and the jumps of a cyclical step heat a chain,
# and so does its fall towards the posterior early in the warm-up; each needs more friction.
_FULL_BATCH_DECAY, _HEATED_DECAY, _FIRST_DECAY = 0.005, 0.05, 0.1
_LEAST_CAUTION = 1e-8  # a chain that fails at this share of its stable step fails at any


class Outcome(NamedTuple):
    """Of chains that ran together: each one's last γ, and what went wrong."""

    frictions: list[float]
    evaluations: int
    stuck: bool
    backed_off: int


class StepSizeAdaptation(Adaptation):
    """Keeps the coefficients of `dynamics.update` in the chains' state.

    An ε that was left out follows the curvature through the warm-up, at growing intervals, and
    afterwards only shrinks. A chain that fails under it goes on from its last good state.
    """

    resumable: tuple[str, ...] = (
        *("_finders", "_step_sizes", "_caution"),
        *("_next_tuning", "_lowest_noise", "_stability"),
    )

    def __init__(self, chains: Chains, dynamics: Dynamics) -> None:
        super().__init__(chains)
        target, position, size = chains.target, chains.position, chains.batch_size
        self._given, self._target, self._adapts = dynamics, target, dynamics.step_size is None
        self._steps, self._warmup, self._cycle = 0, chains.warmup, chains.steps_per_sample
        self._minibatches = size is not None and size < target.num_data
        self._stability = Stability(chains, dynamics.temperature, self._adapts)
        self._finders = [StepSizeFinder(target, size, seed, position) for seed in chains.seeds]
        self._step_sizes = [dynamics.step_size or 0.0] * len(position)
        self._caution, self._next_tuning = [1.0] * len(position), 0
        self._diverged = torch.zeros(len(position), dtype=torch.bool)
        self._is_noise = target.has_role("likelihood").to(position.device)
        self._lowest_noise = position[:, self._is_noise]
        self._noise_scale = NoiseScale.of(target) if self._adapts else None

    def gradient(self, steps: int) -> Tensor:
        self._steps, at, tenth = steps, steps % self._cycle, steps % 10 == 0
        if steps == self._next_tuning or (tenth and self._needs_tuning()):
            if at and self._adapts:  # the last draw ended with a check
                self._check()
            self._tune()
        elif at and tenth and self._is_kicked():
            self._check()
        gradient = self._gradients()
        if self._noise_scale and not self._minibatches:
            self._noise_scale.soften(gradient)
        if self._stability.safe_potential is None:
            self._stability.safe_potential = self._gradients.potential()
        if self._given.schedule == "cyclical":
            factor = (1 + math.cos(math.pi * at / self._cycle)) / 2
            self._state.update(step_factor=factor, decay_factor=1.0 if self._given.sgld else factor)
        return gradient

    def end_draw(self, steps: int) -> Values:
        self._steps = steps
        potential = self._check()
        diverged, self._diverged = self._diverged, torch.zeros_like(self._diverged)
        return {
            "lp": -potential,
            "step_size": self._state["step_size"][:, 0],
            # On noise-free targets a noise scale falls for ever, and its speed is not heat.
            "kinetic_temperature": self._kinetic_temperature(~self._is_noise),
            "diverging": diverged,
        }

    def outcome(self, chains: Chains) -> Outcome:
        self._steps = chains.steps
        frictions = [self._decay(step_size) / step_size for step_size in self._step_sizes]
        stuck = self._given.temperature > 0 and self._is_stuck(chains, frictions)
        evaluations = sum(finder.evaluations for finder in self._finders)
        return Outcome(frictions, evaluations, stuck, sum(share < 1 for share in self._caution))

    def _needs_tuning(self) -> bool:
        """Tell whether a learned noise scale is well below any at which ε was found.

        The curvature goes as its inverse square. A step that is left too large need not blow up:
        the noise scale can rise to absorb it, which hides the curvature from the next tuning.
        """
        if not self._adapts or not self._lowest_noise.numel():
            return False
        return bool((self._position[:, self._is_noise] < self._lowest_noise - 0.2).any())

    def _tune(self) -> None:
        """Set the coefficients, and the step at which to set them next."""
        steps, warmup, given = self._steps, self._warmup, self._given
        if self._adapts:
            noise = self._position[:, self._is_noise]
            rose = (noise > self._lowest_noise + 0.5).any(1).tolist()
            self._lowest_noise = self._lowest_noise.minimum(noise)
            decay = self._decay(1.0) if given.friction is None else None
            for chain, finder in enumerate(self._finders):
                largest = finder.find(
                    self._position[chain],
                    decay,
                    given.friction,
                    given.temperature,
                    steps < warmup / 4,
                )
                new = min(largest * self._margin() * self._caution[chain], self._ceiling())
                old = self._step_sizes[chain]
                if not new > 0:  # the curvature is not finite here
                    self._restart(chain)
                elif not steps:
                    self._step_sizes[chain] = new / 2
                elif steps <= warmup or steps < 200:
                    # The estimate is noisy: trust it at once only when it asks for less.
                    most = (1.1 if rose[chain] else 2) * old
                    self._step_sizes[chain] = min(math.sqrt(old * new), 1.2 * new, most)
                else:
                    self._step_sizes[chain] = min(old, (1.4 if self._minibatches else 1.15) * new)
        self._set_coefficients()
        following = max(steps + 10, int(1.35 * steps))
        self._next_tuning = min(following, warmup) if steps < warmup else following

    def _margin(self) -> float:
        """Leave room where the likelihood's curvature can soar between tunings."""
        steep = isinstance(self._target, DirectTarget) and self._target.model.likelihood.steep
        return 0.5 if steep else 1.0

    def _ceiling(self) -> float:
        """Limit the first steps on a product of sites, whose curvature soars as they warm up."""
        products = {"expansion", "scale"} & set(self._target.roles.values())
        if self._steps >= 150 or not products or not isinstance(self._target, DirectTarget):
            return math.inf
        return 0.02 / math.sqrt(float(self._target.precision.max()))

    def _set_coefficients(self) -> None:
        step_size = self._position.new_tensor(self._step_sizes)[:, None]
        decay = self._position.new_tensor([self._decay(size) for size in self._step_sizes])[:, None]
        decay = self._decay_by_site(step_size, decay)
        if self._noise_scale and self._given.friction is None:
            decay = decay.expand_as(self._position).clone()
            self._noise_scale.damp(step_size, decay)
        self._state.update(coefficients(step_size, decay, self._given.temperature))

    def _decay(self, step_size: float) -> float:
        """Return εγ."""
        if self._given.sgld:
            return 1.0
        if self._given.friction is not None:
            return step_size * self._given.friction
        heated = self._minibatches or self._given.schedule == "cyclical"
        settled = _HEATED_DECAY if heated else _FULL_BATCH_DECAY
        return _FIRST_DECAY if self._steps < self._warmup / 8 else settled

    def _decay_by_site(self, step_size: Tensor, decay: Tensor) -> Tensor:
        """Spread εγ, (chains, 1), over the sites. Here all share it."""
        return decay

    def _kinetic_temperature(self, entries: Tensor | slice = slice(None)) -> Tensor:
        """Return mean r², less the factor 1 / (1 - εγ/2) that finite steps put on it."""
        at_rest = self._given.schedule == "cyclical" and not self._given.sgld
        squares = self._state["momentum"].square()
        squares = squares if at_rest else squares * (1 - self._state["decay"] / 2)
        return squares[:, entries].mean(1)

    def _is_kicked(self) -> bool:
        """Tell whether a batch with an outlier has thrown a chain, before friction hides that.

        A learned noise scale would rise to absorb the misfit, and the potential would look calm.
        """
        if self._noise_scale is None or not self._minibatches:
            return False
        potential, noisy = self._stability.energies[0], self._finders[0].noisy
        return bool(self._stability.gained_energy(potential, self._steps, noisy).any())

    def _check(self) -> Tensor:
        """Return the potentials. Restart a chain that blew up, or raise if its ε was given."""
        potential, safe = self._gradients.potential(), self._stability.safe_potential
        failed, gained = self._stability.check(potential, self._steps, self._finders[0].noisy)
        self._diverged |= gained.cpu()
        for chain in failed.nonzero().flatten().tolist():
            self._restart(chain)
        self._stability.remember(potential := safe.where(failed, potential))
        return potential

    def _restart(self, chain: int) -> None:
        """Go on from the chain's last good state, with half its step."""
        if not self._adapts or not self._steps or self._caution[chain] < _LEAST_CAUTION:
            raise self._divergence(chain)
        self._stability.reset(chain)
        self._caution[chain] *= 0.7 if self._steps > self._warmup / 4 else 0.95
        self._step_sizes[chain] /= 2
        self._diverged[chain] = True
        self._set_coefficients()

    def _divergence(self, chain: int) -> DivergenceError:
        if self._adapts:
            where = "however short the step" if self._steps else "where the chain starts"
            return DivergenceError(
                f"The log posterior, its gradient or its curvature is not finite {where}. Look for "
                f"an exponential that overflows, or a logarithm, root or division that meets zero."
            )
        top = self._finders[chain].top_eigenvalue(self._stability.safe_position[chain])
        return DivergenceError(
            f"SGHMC diverged by step {self._steps}, at step_size={self._given.step_size:.3g}. At "
            f"the start, stability needed a step_size below {2 / math.sqrt(top):.2g}, and usually "
            f"needs less later. Lower it, or leave it out to have it found."
        )

    def _is_stuck(self, chains: Chains, frictions: list[float]) -> bool:
        """Tell whether some chain had too little time to cross even its stiffest direction."""
        for chain, (start, end) in enumerate(zip(chains.first, chains.position, strict=True)):
            if (end - start).norm() < 0.05 * end.norm():
                top = self._finders[chain].top_eigenvalue(end)
                time = self._step_sizes[chain] * (chains.steps - chains.warmup)
                # The relaxation time is 1 / sqrt(λ) with little friction, and γ / λ with much.
                if time < 3 * max(1 / math.sqrt(top), frictions[chain] / top):
                    return True
        return False
